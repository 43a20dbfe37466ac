"""Memory and descriptors over many batches from two workers. Both should stay flat.

python -m benchmarks.soak [BATCHES]
"""

import itertools
import sys

import numpy as np
import psutil

import varlen

RECIPE = {
    "fields": {
        "ids": {"kind": "text", "length": {"source": "outlier", "policy": "window", "max": 256}, "targets": {}},
        "scan": {"kind": "image", "optional": True, "length": {"source": "noise", "max": 4}},
        "label": {"kind": "label"},
    },
    "batching": {"batch_size": 8},
}


def main(batches=100_000):
    rng = np.random.default_rng(0)
    scan = np.ones((6, 128, 128), np.float32)  # a batch that has one travels as shared memory
    lengths = rng.integers(2, 400, 16_000)
    samples = [(rng.integers(0, 50257, n), None if at % 80 else scan, at) for at, n in enumerate(lengths)]
    loader = varlen.build_loader(RECIPE, samples, num_workers=2, persistent_workers=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    print("| Batches | Private MB: main, workers | Descriptors: main, workers |\n| --- | --- | --- |")
    for done, _ in enumerate(itertools.islice(epochs, batches), 1):
        if done % (batches // 10) == 0:
            processes = [psutil.Process(), *psutil.Process().children()]
            memory = ", ".join(f"{each.memory_full_info().uss / 1e6:.0f}" for each in processes)
            print(f"| {done:,} | {memory} | {', '.join(str(each.num_fds()) for each in processes)} |", flush=True)
    print(f"{loader.stats().samples:,} samples were counted")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
