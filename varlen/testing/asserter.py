"""Assertions on a batch, whose messages name the field, the sample and the key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from varlen.errors import brief
from varlen.recipe.schema import Field
from varlen.testing.numbers import same

Place = Callable[[tuple[int, ...]], str]
"""Names the sample that an index into an output belongs to."""


class BatchAsserter:
    """Reads a batch by its keys alone. `positions` are those of the samples that it should hold."""

    def __init__(self, batch: Mapping[str, Any], positions: list[int], dropped: list[str]) -> None:
        self.batch = batch
        self.positions = positions
        self._dropped = dropped

    def fail(self, field: Field, key: str, what: str, place: str = "") -> NoReturn:
        raise AssertionError(", ".join(filter(None, [f"field {field.name!r}", place, f"key {key!r}: {what}"])))

    def sample(self, index: tuple[int, ...]) -> str:
        """The `Place` of an output with an entry for each sample."""
        return f"sample {self.positions[index[0]]}"

    def holds(self) -> str:
        return "; ".join([f"It should hold the samples {self.positions}", *self._dropped])

    def array(self, field: Field, key: str, dtype: object, axis: int = 1) -> np.ndarray:
        """A tensor of the batch, which must have `dtype`, with its `axis` moved to second place."""
        tensor = self.batch[key]
        if not isinstance(tensor, Tensor):
            self.fail(field, key, f"found {brief(tensor)}, expected a tensor")
        if tensor.dtype != getattr(torch, str(dtype)):
            self.fail(field, key, f"found the dtype {tensor.dtype}, expected torch.{dtype}")
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        if axis == 1:
            return array
        if array.ndim < 2 or not -array.ndim <= axis < array.ndim:
            self.fail(field, key, f"found the shape {array.shape}, which has no steps along axis {axis}")
        return np.moveaxis(array, axis, 1)

    def need_shape(self, field: Field, key: str, found: np.ndarray, shape: tuple[int, ...]) -> None:
        if found.shape != shape:
            self.fail(field, key, f"found the shape {found.shape}, expected {shape}. {self.holds()}")

    def compare(
        self, field: Field, key: str, found: np.ndarray, expected: np.ndarray, place: Place, why: str = ""
    ) -> None:
        """The field's own data is compared as its dtype rounds it, and an extra exactly."""
        self.need_shape(field, key, found, expected.shape)
        equal = same(found, expected, field) if key == field.name else found == expected
        if not equal.all():
            index = tuple(np.argwhere(~equal)[0].tolist())
            count = f"{(~equal).sum()} of {equal.size} values differ"
            what = f"found {found[index]} at {list(index)}, expected {expected[index]}; {count}{why}"
            self.fail(field, key, what, place(index))

    def expect(self, field: Field, key: str, expected: np.ndarray, place: Place, axis: int = 1) -> None:
        self.compare(field, key, self.array(field, key, expected.dtype, axis), expected, place)
