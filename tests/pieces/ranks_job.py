"""One rank of a prediction job: merged outputs of length-grouped batches, saved for the test to compare."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import varlen
from tests.pieces.jobs import LONG_TEXTS, long_texts, stand_in

if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    results = {}
    for name, (field, overrides) in LONG_TEXTS.items():
        merger, seen = varlen.Merger(field), []
        for batch in varlen.build_loader(varlen.load_recipe(name, overrides), long_texts(data, name), train=False):
            merger.add(batch, stand_in(batch, by_token=field is not None))
            seen += batch.indices
        results[name] = {"merged": merger.result(all_ranks=True), "seen": seen}
    torch.save(results, out / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
