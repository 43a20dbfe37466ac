"""Digests of what some samples hold, and of the files that they name, by which a cache knows that it is stale."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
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
from varlen.loading import digests
from varlen.recipe.schema import Field


def given_values(pipeline: Pipeline, samples: Sequence[object]) -> Iterator[tuple[Field, object, Callable[[], Any]]]:
    """Each field with each key that it reads, and what fetches the samples' values for that key."""
    form = common_type(samples)
    for member in pipeline.fields.values():
        for which, each in enumerate(member.reader.inputs):
            for at, key in enumerate(each.keys):
                yield member.field, key, partial(member.reader.given, samples, form, which, at)


def of_contents(pipeline: Pipeline, samples: Sequence[object], values: bool, files: bool) -> tuple[str, str]:
    """Digests of the `values` that can change a length, and of the `files`' sizes and times. Empty without any."""
    if type(samples) is RowBatch:
        samples = samples.table.undecoded().fetch(samples.indices)
    pickled, stamps = io.BytesIO(), []
    for field, key, fetch in given_values(pipeline, samples):
        if files and key in field.path_keys:
            stamps += [each for value in fetch() for each in _stamps(value, pipeline.setups[field.name].root)]
        if values and field.dtype:
            try:
                _ValuePickler(pickled, floats=field.name in pipeline.transforms).dump(list(fetch()))
            except (pickle.PicklingError, TypeError, AttributeError, ValueError):
                pickled.write(uuid.uuid4().bytes)  # values that cannot be compared count as changed
    return digests.of_bytes([pickled.getbuffer()]) if values else "", digests.of_json(stamps) if stamps else ""


class _ValuePickler(pickle.Pickler):
    """Equal values give equal bytes. Unless `floats`, an array of floats counts only by its shape, and is not read."""

    def __init__(self, file: io.BytesIO, floats: bool) -> None:
        super().__init__(file, 4)
        self.fast, self._floats = True, floats  # `fast` leaves out which of the values are one object

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | Tensor) or value.dtype == object:
            return NotImplemented
        is_read = self._floats or "float" not in str(value.dtype)
        data = (value if isinstance(value, np.ndarray) else as_array(value)).tobytes() if is_read else b""
        return tuple, ((tuple(value.shape), str(value.dtype), digests.of_bytes([data])),)


def _stamps(value: object, root: Path | None) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = value.get("path")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike | Mapping | list):
        yield from (each for item in value for each in _stamps(item, root))
    elif isinstance(value, str | os.PathLike):
        with contextlib.suppress(SampleError, OSError):  # a missing file counts by having no stamp
            path = resolve(value, root)
            yield from map(stamp, sorted(path.rglob("*")) if path.is_dir() else [path])
