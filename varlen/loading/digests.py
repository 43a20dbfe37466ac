"""Short digests by which a state, a cache or measured lengths recognise what they belong to."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from varlen.recipe.schema import Recipe


def of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """A digest of integer arrays that does not depend on their dtype or byte order."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, dtype="<i4").data)
    return digest.hexdigest()[:16]


def of_fields(recipe: Recipe) -> str:
    """Changes with what the recipe says about samples; padding and outputs change no length."""
    return of_json({name: _chosen(field, ("pad", "outputs")) for name, field in recipe.fields.items()})


def of_batches(recipe: Recipe, train: bool) -> str:
    """Changes with whatever changes an epoch's batches."""
    return of_json([_chosen(recipe.fields), _chosen(recipe.batching), recipe.seed, train])


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _chosen(value: Any, aside: tuple[str, ...] = ()) -> Any:
    """The recipe's keys that are not at their default, so that a key added later spoils no old state."""
    if dataclasses.is_dataclass(value):
        return {
            key.name: _chosen(getattr(value, key.name))
            for key in dataclasses.fields(value)
            if "doc" in key.metadata and key.name not in aside and getattr(value, key.name) != key.default
        }
    if isinstance(value, Mapping):
        return {name: _chosen(item) for name, item in value.items()}
    return [_chosen(item) for item in value] if isinstance(value, tuple) else value
