"""Packed plans that are made in another way today. Run with the released code first on the path, it records them:

PYTHONPATH=CHECKOUT_OF_7bd965b python tests/released/packed_states.py
"""

import hashlib
import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import varlen

RECORD = Path(__file__).parents[1] / "fixtures/v1/packed_states.json"
# The batching keys, the samples, and their least and greatest length.
CASES = {
    "alike": ({"pack": 1024, "batch_size": 4}, 700, 235, 470),
    "wide": ({"pack": 131072, "batch_size": 2}, 120, 30_000, 60_000),
    "wide and flat": ({"pack": "flat", "max_tokens": 40_000}, 300, 1, 20_000),
    "stream": ({"pack": 100, "batch_size": 4}, 1300, 23, 46),
}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return ([1] * length for length in self.lengths)


def build(name):
    batching, count, low, high = CASES[name]
    recipe = {"seed": 5, "fields": {"ids": {"kind": "text"}}, "batching": batching}
    lengths = low + np.arange(count) * 7919 % (high - low)
    if name == "stream":
        return varlen.build_loader(recipe, Stream(lengths), buffer_size=640, rank=1, world_size=2)
    return varlen.build_sampler(recipe, lengths, rank=1, world_size=2)


def digest_of_two_passes(source):
    batches = [getattr(batch, "indices", batch) for _ in range(2) for batch in source]
    return hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]


def record(name):
    running, resumed = build(name), build(name)
    list(islice(running, 5))
    resumed.load_state_dict(running.state_dict())
    return {"state": running.state_dict(), "digest": digest_of_two_passes(resumed)}


if __name__ == "__main__":
    assert varlen.__version__ == "0.1.0"
    RECORD.write_text(json.dumps({name: record(name) for name in CASES}) + "\n")
