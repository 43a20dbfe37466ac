"""Fill: one writer copies the kept steps of any field into one allocation, and checks them as it does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from varlen._util.arrays import cast_exactly, casts_safely, copy_exactly, storage_dtype
from varlen.collate import bulk
from varlen.collate.gather import Gathered, map_or_raise, read, source_or_array
from varlen.collate.memory import Allocator, starts_as_zeros
from varlen.errors import SampleError, VarlenError
from varlen.io.ragged import Ragged
from varlen.io.source import Source, is_in_memory
from varlen.kinds.base import Kind
from varlen.kinds.classes import IGNORED_ID
from varlen.kinds.lookup import common_type
from varlen.kinds.tokens import Tokens, tokenizer_of
from varlen.layout.columns import CONTAINERS
from varlen.layout.place import Placement
from varlen.layout.planes import BatchPlane

_SCATTER_UNDER = 2048  # the width up to which writing over padding beats a piece of it for each row
_INTERLEAVE_UNDER = 1 << 20  # the bytes in a row up to which one concatenation beats a copy for each sample


class ArrayWriter:
    """Writes values of `kind` in its field's dtype, or as `targets`: int64, padded with -100, time second.

    Attributes:
        unknown: the id of the tokenizer's unknown token, if it has one.
    """

    def __init__(self, kind: Kind, targets: bool = False) -> None:
        field, tokenizer = kind.field, tokenizer_of(kind)
        self.allocator = Allocator(field.name)
        self._field = field
        self._dtype = storage_dtype("int64" if targets else field.dtype)
        self._pad = IGNORED_ID if targets else kind.pad
        self._out_axis = 1 if targets else field.out_axis
        self._vocab_size = kind.options.vocab_size if isinstance(kind, Tokens) else None
        self._ranks = kind.ranks
        self._shape = field.shape
        self._step = kind.step if field.shape is None else field.shape
        self._planes = bool(kind.spatial_axes)
        self._fixed_axes = slice(-2) if self._planes else slice(None)  # the axes of a step on which samples must agree
        self._finite = field.finite and self._dtype.kind == "f"
        self._checks = self._finite or self._vocab_size is not None or field.dtype == "bfloat16"
        # A label may hold the id that losses ignore, and a text may not.
        self._ignored = kind.pad if field.follows or kind.holds_labels else None
        self._bulk = self._out_axis == 1 and not self._planes
        self._takes_flat = 1 in self._ranks and not self._shape
        # GPT-2 calls its end-of-text token unknown, though it has no unknown text.
        known = tokenizer is None or tokenizer.unk in (tokenizer.pad, tokenizer.bos, tokenizer.eos)
        self.unknown = None if known else getattr(tokenizer, "unk", None)

    def write(
        self,
        values: Sequence[Any],
        place: Placement,
        whole: bool = True,
        form: type | None = None,
        plane: BatchPlane | None = None,
    ) -> np.ndarray:
        """Write each value, which has its planned size or, unless `whole`, may be empty. Raises `BadSamples`.

        `form` is the values' type, if known. A stack is cut to its box in `plane` already.
        """
        try:
            out = self._in_bulk(values, place, form) if self._bulk and whole else None
        except bulk.UNFIT:
            out = None
        return self._singly(values, place, plane) if out is None else out

    def as_grid(self, out: np.ndarray) -> np.ndarray:
        """An output, seen as `[rows, width, ...]`."""
        return out if self._out_axis == 1 else np.moveaxis(out, self._out_axis, 1)

    def validate(self, value: object) -> None:
        """Raise what writing this value would, whichever others are in its batch, without reading a file."""
        if len(array := self._shaped(value)) and is_in_memory(array):
            self._check_values(cast_exactly(read(array), self._dtype), array)

    def takes_all(self, dtype: np.dtype) -> bool:
        """Whether no sequence of single numbers of this dtype can be at fault."""
        return self._takes_flat and not self._checks and casts_safely(dtype, self._dtype)

    def _in_bulk(self, values: Sequence[Any], place: Placement, form: type | None) -> np.ndarray | None:
        if type(values) is Ragged and self._takes_flat:
            return self._from_flat(values, place)
        if not all(place.sizes):  # an empty value may be of any form, and one that is absent is a list
            real = list(compress(values, place.sizes))
            if (form := common_type(real)) in CONTAINERS:
                values = [value if size else real[0][:0] for value, size in zip(values, place.sizes)]
        elif form is None:
            form = common_type(values)
        if form not in CONTAINERS or not values:
            return None
        step = () if form is list else tuple(values[0].shape)[1:]
        if not step and self._takes_flat and (place.width < _SCATTER_UNDER or form is list):
            out = self.allocator.new((len(place.filled), place.width), self._dtype, self._pad)
            bulk.scatter(values, form, place, out)
        elif len(step) + 1 not in self._ranks or self._shape not in (None, step):
            return None
        elif place.width * math.prod(step) * self._dtype.itemsize <= _INTERLEAVE_UNDER:
            out = self.allocator.new((place.rows, place.width, *step), self._dtype)
            bulk.interleave(values, form, place, out, self._pad)
        else:
            return None
        if self._checks:
            self._check(out if step else out[place.mask])
        return out

    def _from_flat(self, values: Ragged, place: Placement) -> np.ndarray:
        shape, is_full = (len(place.filled), place.width), place.is_full
        grid = values.filling(shape) if is_full else values.padded(place.gaps(), place.left, self._pad)
        if grid is not None:
            copy_exactly(out := self.allocator.new(shape, self._dtype), grid.reshape(shape))
        else:
            out = self.allocator.new(shape, self._dtype, self._pad)
            out[place.mask] = cast_exactly(values.flat(), self._dtype)
        if self._checks:
            self._check(out if is_full else out[place.mask])
        return out

    def _singly(self, values: Sequence[Any], place: Placement, plane: BatchPlane | None) -> np.ndarray:
        arrays = map_or_raise(self._shaped, values)
        is_known = any(map(len, arrays))
        step = self._common_step(arrays) if is_known else self._step_of_empties(values)
        if plane:  # arrays without a slice may still tell a size
            step = (*step[:-2], *(plane.size or step[-2:]))
        grid = self.as_grid(out := self._allocate((place.rows, place.width, *step), is_known))
        pads, slots = bool(self._pad) or not starts_as_zeros(out), place.slots()

        def copy(at: int) -> None:
            value, (row, start) = arrays[at], slots[at]
            slot = grid[row, start : start + place.sizes[at]]
            if pads and value.shape != slot.shape:
                slot[...] = self._pad
            if len(value):
                self._copy(slot[plane.boxes[at].target] if plane else slot, value)

        map_or_raise(copy, range(len(arrays)))
        for row, filled in enumerate(place.filled if pads else ()):
            grid[row, slice(place.width - filled) if place.left else slice(filled, None)] = self._pad
        return out

    def _shaped(self, value: object) -> np.ndarray | Source:
        array = source_or_array(value)
        if len(array) and len(array.shape) not in self._ranks:
            raise SampleError(
                f"found the shape {array.shape}; {self._field.kind} takes values of rank "
                f"{' or '.join(map(str, self._ranks))}. Reshape it, or use kind: array",
                "wrong_shape",
            )
        if self._shape is not None:
            self._check_step(array, self._shape[self._fixed_axes], "the recipe's")
        return array

    def _step_of_empties(self, values: Sequence[Any]) -> tuple[int, ...]:
        """The recipe's `shape`, else the largest that the empty arrays tell, else what the kind knows."""
        told = [tuple(value.shape[1:]) for value in values if len(getattr(value, "shape", ())) in self._ranks]
        if not told or self._shape is not None:
            return self._step
        rank = max(map(len, told))
        return tuple(max(sizes) for sizes in zip(*(step for step in told if len(step) == rank)))

    def _common_step(self, arrays: list[Any]) -> tuple[int, ...]:
        """The sizes of a step that most samples have. The others are at fault."""
        steps = Counter(array.shape[1:][self._fixed_axes] for array in arrays if len(array))
        [(common, _)] = steps.most_common(1)
        if len(steps) > 1:
            map_or_raise(lambda array: self._check_step(array, common, "the other samples'"), arrays)
        return (*common, 0, 0) if self._planes else common

    def _check_step(self, array: np.ndarray | Source, expected: tuple[int, ...], whose: str) -> None:
        if len(array) and array.shape[1:][self._fixed_axes] != expected:
            apart = " before the height and width" if self._planes else ""
            raise SampleError(
                f"its steps have the shape {array.shape[1:]}, and {whose} {expected}{apart}. "
                "Only one axis may vary: set axis to that one, or fix the sample",
                "wrong_shape",
            )

    def _allocate(self, shape: tuple[int, ...], known: bool) -> np.ndarray:
        """The output whose grid has this `shape`. A step that is not `known` gets the axes it needs."""
        axis = self._out_axis
        if not -len(shape) <= axis < len(shape):
            if known:
                raise VarlenError(
                    f"fields.{self._field.name}.out_axis: found {axis}, but the output has only {len(shape)} axes"
                )
            shape = (*shape, *[0] * (max(axis + 1, -axis) - len(shape)))
        sizes = [shape[0], *shape[2:]]
        sizes.insert(axis % len(shape), shape[1])
        return self.allocator.new(tuple(sizes), self._dtype)

    def _copy(self, slot: np.ndarray, value: np.ndarray | Source) -> None:
        array = value.read() if isinstance(value, Source) else value
        if array.shape != slot.shape:
            raise SampleError(f"its header gives the shape {slot.shape}, and it holds {array.shape}", "corrupt_file")
        copy_exactly(slot, array)
        self._check_values(slot, value)

    def _check_values(self, cast: np.ndarray, value: np.ndarray | Source) -> None:
        """Check `value`, which is `cast` in the field's dtype, but not the padding between a follower's values."""
        if self._checks:
            self._check(cast[value.real()[0]] if isinstance(value, Gathered) and value.pad is not None else cast)

    def _check(self, array: np.ndarray) -> None:
        if self._finite and not np.isfinite(array).all():
            raise SampleError("holds NaN or infinity, and the field says finite: true. Fix the sample", "not_finite")
        if self._field.dtype == "bfloat16":
            wide = torch.from_numpy(np.array(array))
            if (wide.bfloat16().isinf() & wide.isfinite()).any():
                raise SampleError("holds a value too large for bfloat16; use float32", "lossy_cast")
        size = self._vocab_size
        if size and array.size and not 0 <= array.min() <= array.max() < size:
            outside = array[~((array >= 0) & (array < size)) & (array != self._ignored)]
            if outside.size:
                raise SampleError(
                    f"found the id {outside[0]}; vocab_size allows 0 to {size - 1}. "
                    "Check that the tokenizer is the model's",
                    "out_of_range",
                )
