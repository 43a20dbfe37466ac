"""Digests of what some samples hold, and of the files that they name, by which a cache knows that it is stale."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError
from varlen.io.arrow import RowBatch
from varlen.io.files import stamp
from varlen.io.paths import resolve
from varlen.kinds.lookup import common_type


class _ValuePickler(pickle.Pickler):
    """Equal values give equal bytes. Unless `floats`, an array of floats counts only by its shape, and is not read."""

    def __init__(self, file: io.BytesIO, floats: bool) -> None:
        super().__init__(file, 4)
        self.fast, self._floats = True, floats  # `fast` leaves out which of the values are one object

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | Tensor) or value.dtype == object:
            return NotImplemented
        is_read = self._floats or "float" not in str(value.dtype)
        return tuple, ((tuple(value.shape), str(value.dtype), _sha1(_bytes(value)) if is_read else ""),)


def _bytes(value: np.ndarray | Tensor) -> bytes:
    return (value if isinstance(value, np.ndarray) else as_array(value)).tobytes()


def _sha1(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


def of_values(pipeline: Pipeline, samples: Sequence[object]) -> str:
    """Changes with whatever the recipe reads of the samples that can change a length."""
    form, file = common_type(samples), io.BytesIO()
    for name, member in pipeline.fields.items():
        pickler, field = _ValuePickler(file, floats=name in pipeline.transforms), pipeline.recipe.fields[name]
        for which, each in enumerate(member.reader.inputs if field.dtype else ()):
            for key in range(len(each.keys)):
                try:
                    pickler.dump(list(member.reader.given(samples, form, which, key)))
                except (pickle.PicklingError, TypeError, AttributeError, ValueError):
                    return uuid.uuid4().hex  # values that cannot be compared count as changed
    return _sha1(file.getvalue())


def of_files(pipeline: Pipeline, samples: Sequence[object]) -> str:
    """Changes with the size and the time of each file that the samples name. Empty if they name none."""
    if type(samples) is RowBatch:
        samples = samples.table.undecoded().fetch(samples.indices)
    form, stamps = common_type(samples), []
    for name, member in pipeline.fields.items():
        field, root = pipeline.recipe.fields[name], pipeline.setups[name].root
        for which, each in enumerate(member.reader.inputs):
            for at, key in enumerate(each.keys):
                values = member.reader.given(samples, form, which, at) if key in field.path_keys else ()
                stamps += [stamp for value in values for stamp in _stamps(value, root)]
    return _sha1(" ".join(stamps).encode()) if stamps else ""


def _stamps(value: object, root: Path | None) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = value.get("path")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike | Mapping | list):
        yield from (each for item in value for each in _stamps(item, root))
    elif isinstance(value, str | os.PathLike):
        with contextlib.suppress(SampleError, OSError):  # a missing file counts by having no stamp
            path = resolve(value, root)
            yield from map(stamp, sorted(path.rglob("*")) if path.is_dir() else [path])
