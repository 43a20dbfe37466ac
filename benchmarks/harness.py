"""Times varlen and its peers in turn, in one process, after seeing that they give the same tensors."""

import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch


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
    least_rounds: int = 7


def assert_equal(ours, theirs):
    assert theirs, "a peer gave nothing to compare"
    for mine, other in zip(ours, theirs):
        assert torch.equal(mine, torch.as_tensor(other).to(mine.dtype)), "a peer's output differs"


def run(case, seconds):
    """Each contender's median seconds for one input, over rounds in which all take turns in a shuffled order."""
    for each in case.inputs:
        ours = case.ours(each)
        for peer in case.peers.values():
            (case.same or assert_equal)(ours, peer(each))
    del ours
    contenders = {"varlen": case.ours, **case.peers, **({"one copy": case.limit} if case.limit else {})}
    times = {name: [] for name in contenders}
    order, end = random.Random(0), time.perf_counter() + seconds
    while len(times["varlen"]) < case.least_rounds or time.perf_counter() < end:
        for name in order.sample(list(contenders), len(contenders)):
            work, start = contenders[name], time.perf_counter()
            for each in case.inputs:
                work(each)
            times[name].append((time.perf_counter() - start) / len(case.inputs) / case.per_call)
    return {name: statistics.median(taken) for name, taken in times.items()}
