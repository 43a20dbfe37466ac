"""States from the middle of an epoch, with the samples that came before and after them. A release records its own:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/states.py
"""

import json
import pickle
import tempfile
import warnings
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import IterableDataset

import varlen

FOLDERS = {"0.1.0": Path(__file__).parents[1] / "fixtures/v1", "0.2.0": Path(__file__).parents[1] / "fixtures/v2"}
WINDOWS = {"source": "outlier", "policy": "window", "max": 24}
REJECTS = {"source": "outlier", "max": 30}
SPLIT = {"policy": "split", "max": 16}
MIX = {"shares": {"small": 1, "large": 1}}


class Case(NamedTuple):
    """`runs` has the world size and the batches of each run that led to the state, in the second epoch."""

    data: str
    batching: dict
    length: dict | None = None
    options: dict | None = None
    runs: tuple = ((2, 4),)
    since: str = "0.1.0"
    fields: dict | None = None  # in place of one plain text field


# Loading fills in keys of these fields that it once left alone.
PROMPTS = {"ids": {"kind": "text", "generate": True, "length": {"source": "noise", "max": 20, "anchor": "head"}}}
SAME_WAVE = {"kind": "audio", "key": "ids", "follows": "ids"}
REPEATED = {"ids": {"kind": "audio", "pad": {"mode": "repeat"}}, "clean": SAME_WAVE}
RESAMPLED = {"ids": {"kind": "audio", "sample_rate": 8000}, "clean": SAME_WAVE}
BUFFER, SHARDED = {"buffer_size": 64}, {"buffer_size": 32, "sharded": True}
CASES = {
    "rows": Case("list", {"batch_size": 8}, REJECTS),
    "tokens": Case("list", {"max_tokens": 200}, WINDOWS, runs=((2, 3), (3, 2))),
    "buckets": Case("list", {"max_tokens": 200, "buckets": 3, "shuffle": False}),
    "bucket shares": Case("list", {"batch_size": 8, "buckets": [20], "bucket_shares": [0.5, 1]}),
    "two budgets": Case("list", {"batch_size": 8, "max_tokens": 256, "drop_last": True}),
    "packed": Case("list", {"pack": 64, "batch_size": 2, "uneven": "repeat"}),
    "packed, alike": Case("alike", {"pack": 100, "batch_size": 4}),
    "flat": Case("list", {"pack": "flat", "max_tokens": 200}, REJECTS),
    "evaluation": Case("list", {"pack": 64, "batch_size": 2}, WINDOWS, {"train": False}),
    "stream": Case("stream", {"pack": "flat", "max_tokens": 200}, REJECTS, BUFFER, ((2, 4), (1, 1))),
    "default buffer": Case("stream", {"max_tokens": 200}, WINDOWS),
    "own state": Case("resumable", {"pack": 64, "batch_size": 2}, REJECTS, BUFFER, ((2, 7),)),
    "datasets": Case("parquet", {"batch_size": 8}, WINDOWS, BUFFER, ((2, 6),)),
    "one length": Case("parquet", {"batch_size": 8}, {"source": "noise", "max": 1}, BUFFER, ((2, 6),)),
    "prompts": Case("list", {"max_tokens": 200}, fields=PROMPTS),
    "waveform follower": Case("waveforms", {"max_tokens": 200}, fields=RESAMPLED),
    "repeating follower": Case("waveforms", {"max_tokens": 200}, since="0.2.0", fields=REPEATED),
    "split": Case("list", {"batch_size": 8}, SPLIT, since="0.2.0"),
    "causal pieces": Case("causal", {"batch_size": 8}, SPLIT, since="0.2.0"),
    "by length": Case("list", {"max_tokens": 200, "evaluate": "by_length"}, None, {"train": False}, since="0.2.0"),
    "mix": Case("mix", {"max_tokens": 200, "mix": MIX}, since="0.2.0"),
    "mix of rows": Case("mix", {"batch_size": 1, "mix": MIX}, runs=((2, 40),), since="0.2.0"),
    "mix, dropping": Case("mix", {"max_tokens": 200, "drop_last": True, "mix": MIX}, since="0.2.0"),
    "split stream": Case("stream", {"batch_size": 8}, SPLIT, BUFFER, ((2, 6),), "0.2.0"),
    "sharded": Case("parquet", {"batch_size": 8}, WINDOWS, {**SHARDED, "num_workers": 2}, ((1, 11),), "0.2.0"),
}


class Plain(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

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


def data_of(kind, folder):
    count, low, high = (600, 23, 46) if kind == "alike" else (240, 1, 40)
    lengths = (low + np.arange(count) ** 2 * 7919 % 997 % (high - low)).tolist()
    samples = [{"ids": list(range(100 * index, 100 * index + length))} for index, length in enumerate(lengths)]
    if kind == "parquet":
        from datasets.io.parquet import ParquetDatasetReader

        paths = [str(folder / f"{shard}.parquet") for shard in range(4)]
        for shard, path in enumerate(paths):
            pq.write_table(pa.Table.from_pylist(samples[shard::4]), path)
        return ParquetDatasetReader(paths, cache_dir=str(folder), streaming=True).read()
    if kind == "waveforms":
        return [{"ids": np.float32(sample["ids"])} for sample in samples]
    if kind == "mix":
        return {"small": samples[:30], "large": samples[30:]}
    return {"stream": Plain, "resumable": Resumable}.get(kind, list)(samples)


def run(case, folder, world_size, state, batches=None):
    """The first id of each sample or piece that the ranks get, and the state after them."""
    field = {"kind": "text", **({"length": case.length} if case.length else {})}
    field |= {"targets": {}} if case.data == "causal" else {}
    recipe = {"seed": 5, "fields": case.fields or {"ids": field}, "batching": case.batching, "warn_drop_rate": 1}
    seen = []
    for rank in range(world_size):
        loader = varlen.build_loader(
            recipe, data_of(case.data, folder), rank=rank, world_size=world_size, **case.options or {}
        )
        loader.load_state_dict(state) if state else loader.set_epoch(1)
        seen += [int(ids[0]) for batch in islice(loader, batches) for ids in batch.unpad("ids")]
    return sorted(
        seen if case.length and case.length.get("policy") == "split" else (first // 100 for first in seen)
    ), loader.state_dict()


def record(case, folder):
    before, state = [], None
    for world_size, batches in case.runs:
        seen, state = run(case, folder, world_size, state, batches)
        before += seen
    return {"state": state, "before": sorted(before), "after": run(case, folder, world_size, state)[0]}


LENGTHS_RECIPES = {
    name: {"fields": fields, "batching": {"batch_size": 8}}
    for name, fields in {"lengths": {"ids": {"kind": "text", "length": REJECTS}}, "prompt_lengths": PROMPTS}.items()
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    release = varlen.__version__
    FOLDERS[release].mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        lines = [
            f"{json.dumps(name)}:{json.dumps(record(case, Path(temporary)), separators=(',', ':'))}"
            for name, case in CASES.items()
            if case.since <= release
        ]
    (FOLDERS[release] / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, recipe in LENGTHS_RECIPES.items():
        lengths = varlen.measure(recipe, data_of("list", None))
        (FOLDERS[release] / f"{name}.pickle").write_bytes(pickle.dumps(lengths, 4))
