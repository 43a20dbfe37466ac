"""Time and memory of planning an epoch, from one to ten million lengths, and the cost of restoring a state.

    python -m benchmarks.planning [--samples 10000000]

Lengths are log-normal, like those of instructions. Memory is the peak of what Python and NumPy
allocate, the lengths given aside, in a run of its own because tracing is slow.
"""

from __future__ import annotations

import argparse
import time
import tracemalloc
from collections import deque
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.harness import Case
from varlen.loading import build_sampler

BATCHINGS = {
    "32 rows": {"batch_size": 32},
    "8,192 steps": {"max_tokens": 8192},
    "five buckets, 32 rows": {"batch_size": 32, "buckets": 5},
    "8 packed rows of 1,024": {"batch_size": 8, "pack": 1024},
}


def build(batching, lengths, world_size=1):
    recipe = {"fields": {"ids": {"kind": "text"}}, "batching": batching}
    return build_sampler(recipe, lengths, rank=0, world_size=world_size)


def whole_epoch(batching, lengths):
    deque(build(batching, lengths), maxlen=0)


def wide_rows(samples):
    """A row of the speed table. The peer is varlen itself, on rows of 1,024 and lengths in the same proportion."""
    shares = np.random.default_rng(0).uniform(0.23, 0.46, samples)

    def plan(width, _):
        lengths = (shares * width).astype(np.int32)
        return width, lengths, list(build({"pack": width, "batch_size": 1}, lengths))

    def fill(width, lengths, rows):
        assert sorted(index for row in rows for index in row) == list(range(samples))
        assert max(lengths[row].sum() for row in rows) <= width
        return lengths.sum() / (width * len(rows))

    def as_full(wide, narrow):
        fills = fill(*wide), fill(*narrow)
        assert fills[0] > fills[1] - 0.01
        print("  rows of 131,072 are {:.2%} full, and those of 1,024 {:.2%}".format(*fills))

    peers = {"varlen at 1,024": partial(plan, 1024)}
    return Case(partial(plan, 131072), peers, [None], dict.fromkeys(peers, 0.25), same=as_full, least_rounds=3)


CASES = {f"planning rows of 128k for {count:,} long samples": partial(wide_rows, count) for count in (3000, 100_000)}


def seconds(work, *arguments):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return sorted(times)[1]


def megabytes(work, *arguments):
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def first_batch(sampler, state):
    sampler.load_state_dict(state)
    next(iter(sampler))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=10_000_000)
    large = parser.parse_args().samples
    small = large // 10
    lengths = np.random.default_rng(0).lognormal(4.6, 0.95, large).clip(1, 1024).astype(np.int32)

    print(f"| Build, plan and hand out an epoch | {small:,} | {large:,} | Growth | Peak memory |")
    print("| --- | --- | --- | --- | --- |")
    for name, batching in BATCHINGS.items():
        few, many = (seconds(whole_epoch, batching, lengths[:size]) for size in (small, large))
        peak = megabytes(whole_epoch, batching, lengths)
        print(f"| {name} | {few:.2f} s | {many:.2f} s | {many / few:.1f}× | {peak:.0f} MB |")

    print(f"\n| Restored in an epoch of {large:,}, on 8 ranks | To the first batch |\n| --- | --- |")
    sampler = build(BATCHINGS["32 rows"], lengths, 8)
    for name, step in (("start", 0), ("middle", len(sampler) // 2), ("end", len(sampler) - 1)):
        running = build(BATCHINGS["32 rows"], lengths, 8)
        deque(islice(running, step), maxlen=0)
        print(f"| at its {name} | {seconds(first_batch, sampler, running.state_dict()):.2f} s |")


if __name__ == "__main__":
    main()
