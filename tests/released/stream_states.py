"""Stream states of 0.1.0, with digests of the batches that came after them. To record them again:

PYTHONPATH=CHECKOUT_OF_7bd965b python tests/released/stream_states.py
"""

import hashlib
import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.io.parquet import ParquetDatasetReader
from torch.utils.data import IterableDataset

import varlen

RECORD = Path(__file__).parents[1] / "fixtures/v1/stream_states.json"
WINDOWS = {"source": "outlier", "policy": "window", "max": 24}
REJECTS = {"source": "outlier", "max": 30}
# The stream, its size, the field's length, batching, options of the loader, and the batches before the state.
CASES = {
    "default buffer, packed": ("plain", 20_000, WINDOWS, {"pack": 4096, "batch_size": 1}, {"world_size": 16}, 3),
    "default buffer, tokens": ("plain", 20_000, WINDOWS, {"max_tokens": 16384}, {"world_size": 4}, 4),
    "rejects, flat": ("plain", 900, REJECTS, {"pack": "flat", "max_tokens": 200}, {"buffer_size": 128}, 9),
    "own state, packed": ("resumable", 900, REJECTS, {"pack": 64, "batch_size": 2}, {"buffer_size": 100}, 20),
    "datasets": ("parquet", 900, WINDOWS, {"batch_size": 8}, {"buffer_size": 96}, 15),
    "datasets, one length": ("parquet", 900, {"source": "noise", "max": 1}, {"batch_size": 8}, {"buffer_size": 96}, 15),
    "datasets, shuffled": ("shuffled", 900, WINDOWS, {"pack": 64, "batch_size": 2}, {"buffer_size": 96}, 15),
    "evaluation": ("plain", 900, WINDOWS, {"max_tokens": 100}, {"buffer_size": 96, "train": False}, 20),
}


class Plain(IterableDataset):
    def __init__(self, size):
        lengths = np.random.default_rng(0).integers(1, 40, size).tolist()
        self.samples = [{"ids": list(range(index, index + length))} for index, length in enumerate(lengths)]

    def __iter__(self):
        return iter(self.samples)


class Resumable(Plain):
    at = 0

    def __iter__(self):
        while self.at < len(self.samples):
            self.at += 1
            yield self.samples[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def build(name, folder):
    kind, size, length, batching, options, _ = CASES[name]
    stream = (Resumable if kind == "resumable" else Plain)(size)
    if kind in ("parquet", "shuffled"):
        paths = [str(folder / f"{shard}.parquet") for shard in range(3)]
        for shard, path in enumerate(paths):
            pq.write_table(pa.Table.from_pylist(stream.samples[shard::3]), path)
        stream = ParquetDatasetReader(paths, cache_dir=str(folder), streaming=True).read()
        stream = stream.shuffle(seed=0, buffer_size=50, max_buffer_input_shards=1) if kind == "shuffled" else stream
    cfg = {"fields": {"ids": {"kind": "text", "length": length}}, "batching": batching, "warn_drop_rate": 1}
    return varlen.build_loader(cfg, stream, **{"rank": 1, "world_size": 2, **options})


def digest_of_two_passes(loader):
    batches = [(batch.indices, batch["ids"].tolist()) for _ in range(2) for batch in loader]
    return hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]


def record(name, folder):
    running, resumed = build(name, folder), build(name, folder)
    list(islice(running, CASES[name][-1]))
    resumed.load_state_dict(state := running.state_dict())
    return {"state": state, "digest": digest_of_two_passes(resumed)}


if __name__ == "__main__":
    assert not hasattr(varlen, "Loader"), "this is not 0.1.0"
    with tempfile.TemporaryDirectory() as temporary:
        RECORD.write_text(json.dumps({name: record(name, Path(temporary)) for name in CASES}) + "\n")
