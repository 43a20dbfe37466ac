"""Short digests of plain data, and a recipe's sections as plain data."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping

import numpy as np


def of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """A digest of integer arrays that does not depend on their dtype or byte order."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, dtype="<i4").data)
    return digest.hexdigest()[:16]


def of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def chosen_keys(section: object, without: Collection[str] = ()) -> dict[str, object]:
    """The keys of a recipe's section that are not at their default, so that a key added later changes no digest.

    The keys that a field's kind declares count as the field's own.
    """
    assert dataclasses.is_dataclass(section)
    chosen = {}
    for key in dataclasses.fields(section):
        value = getattr(section, key.name)
        if key.name == "options" and dataclasses.is_dataclass(value):
            chosen.update(chosen_keys(value, without))
        elif key.metadata.get("derived"):
            continue  # not a key: loading fills it in
        elif key.name not in without and value != key.default:
            chosen[key.name] = _plain(value)
    return chosen


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return chosen_keys(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
