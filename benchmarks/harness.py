"""Times varlen and its peers in turn, in one process, after seeing that they give the same tensors."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

LIMIT = "one copy"


class Skip(Exception):
    """A case that cannot run here, and why."""


def real_data(name):
    folder = os.environ.get("VARLEN_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise Skip(f"needs {name} under VARLEN_DATA")
    return Path(folder) / name


@dataclass
class Case:
    """One row of the table. Every contender takes one of `inputs`; those that make batches give tuples of tensors.

    `limit` is timed like a peer and not compared. `floors` are the least ratios that varlen promises, by peer.
    """

    ours: Callable
    peers: dict[str, Callable]
    inputs: list
    floors: dict[str, float] = field(default_factory=dict)
    limit: Callable | None = None
    same: Callable | None = None
    per_call: int = 1
    least_rounds: int = 8


def assert_equal(ours, theirs):
    assert theirs, "a peer gave nothing to compare"
    for mine, other in zip(ours, theirs):
        assert torch.equal(mine, torch.as_tensor(other).to(mine.dtype)), "a peer's output differs"


def run(case, seconds):
    """For each peer, varlen's median seconds for one input and the peer's."""
    times = {name: duel(case, peer, case.same or assert_equal, seconds) for name, peer in case.peers.items()}
    return times | ({LIMIT: duel(case, case.limit, None, seconds)} if case.limit else {})


def duel(case, peer, same, seconds):
    """The two take turns over all inputs. The first round's outputs are compared, and it counts only if alone."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < case.least_rounds or time.perf_counter() < end:
        outputs = [], []
        rounds.append([turn(work, case, None if rounds else kept) for work, kept in zip((case.ours, peer), outputs)])
        for pair in zip(*outputs) if same else ():
            same(*pair)
    return [statistics.median(taken) for taken in zip(*(rounds[1:] or rounds))]


def turn(work, case, outputs):
    start = time.perf_counter()
    for each in case.inputs:
        work(each) if outputs is None else outputs.append(work(each))
    return (time.perf_counter() - start) / len(case.inputs) / case.per_call
