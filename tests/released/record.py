"""Writes the fixtures of `test_shipped_recipes.py`. It is run with the released code first on the path:

PYTHONPATH=CHECKOUT_OF_7bd965b python tests/released/record.py
"""

import json
import pickle
from pathlib import Path

import numpy as np
from samples import datasets

import varlen

FOLDER = Path(__file__).parents[1] / "fixtures/v1/shipped"
SAVED = ("clinic", "mri_segmentation")


def record(name, samples):
    loader = varlen.build_loader(name, samples, cache=FOLDER / f"{name}.cache.npz")
    arrays, states = {}, []
    for number, batch in enumerate([*passed(loader, states), *passed(loader, states)]):
        arrays[f"{number}/indices"] = batch.indices
        arrays.update((f"{number}/{key}", np.asarray(value)) for key, value in batch.items())
    np.savez_compressed(FOLDER / f"{name}.batches.npz", **arrays)
    if name in SAVED:
        (FOLDER / f"{name}.batch.pickle").write_bytes(pickle.dumps(batch))
    return states


def passed(loader, states):
    for batch in loader:
        states.append(loader.state_dict())
        yield batch


if __name__ == "__main__":
    assert varlen.__version__ == "0.1.0"
    FOLDER.mkdir(exist_ok=True)
    states = {name: record(name, samples) for name, samples in datasets().items()}
    (FOLDER / "states.json").write_text(json.dumps(states) + "\n")
