"""One sample's values, put together from its pieces as a running mean, so that no piece needs to be kept."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from varlen.errors import VarlenError
from varlen.layout.planes import Box
from varlen.layout.unpadding import in_original_axes

_IGNORED = -100  # among labels, it stands where another piece has the label


@dataclass
class MergedSample:
    """One piece, or several that were merged.

    Attributes:
        numbers: the pieces that it holds, of the sample's `total`.
        units: the step or word of the sample that each of `values` is for. The sample has `size` of them.
        by_word: the units are words, and one that no piece has keeps its place.
        box: for a stack, which part of its plane the values are for.
        counts: once it is more than one piece, how many have given each value.
    """

    numbers: set[int]
    total: int
    values: Tensor
    units: np.ndarray
    size: int
    by_word: bool = False
    box: Box | None = None
    counts: Tensor | None = None
    dtype: torch.dtype = field(init=False)

    def __post_init__(self) -> None:
        self.dtype = self.values.dtype

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of one step's values, up to the plane, which differs between samples."""
        return tuple(self.values.shape[1 : -2 if self.box else None])

    def add(self, other: MergedSample, name: str) -> None:
        """Take in more pieces of the same sample, which `name` names in messages."""
        if self.box and other.box and not self.box.is_tile and self.box.source != other.box.source:
            raise VarlenError(f"the pieces of {name} are different windows of its plane. Make them with train=False")
        counts = self._make_whole() if self.counts is None else self.counts
        region, at = other.box.source if other.box and other.box.is_tile else ..., torch.from_numpy(other.units)
        known, weight = counts[region][at], 1 if other.counts is None else other.counts
        old, new = self.values[region][at], other.values.to(self.values.dtype)
        if old.is_floating_point():
            share = weight / (known + weight).clamp(min=1).to(old.dtype)
            mean = torch.where((old == new) | (share == 0), old, old * (1 - share) + new * share)
            merged = torch.where(known == 0, new, mean)
        else:
            is_label = old.is_signed()
            keeps = (known > 0) & ~((old == _IGNORED) & is_label)
            if (keeps & (old != new) & ~((new == _IGNORED) & is_label) & (weight > 0)).any():
                raise VarlenError(
                    f"the pieces of {name} give different integers where they overlap, and classes have no mean. "
                    "Merge the scores, such as the logits, and take the argmax of the result"
                )
            merged = torch.where(keeps | (weight == 0), old, new)
        self.values[region][at], counts[region][at] = merged, known + weight
        self.numbers |= other.numbers

    def result(self, gapless: bool = False) -> Tensor:
        """The values of the units that some piece has. With `gapless`, none may be lacking between those."""
        units, values = self._known()
        if gapless and len(units) and units[-1] >= len(units):
            raise VarlenError(
                "the model gives fewer steps than a piece has strides, which leaves gaps between the pieces. "
                "Raise length.overlap by one stride"
            )
        if not self.by_word or len(units) == self.size:
            return values
        gap = torch.nan if values.is_floating_point() else _IGNORED if values.is_signed() else 0
        by_word = values.new_full((self.size, *values.shape[1:]), gap)
        by_word[units] = values
        return by_word

    def in_original_axes(self, key: str) -> Tensor:
        slices, values = self._known()
        return in_original_axes(values, slices, self.size, self.box, key)

    def _known(self) -> tuple[np.ndarray, Tensor]:
        if self.counts is None:
            return self.units, self.values
        units = np.flatnonzero(self.counts.reshape(self.size, -1).any(dim=1) if self.size else [])
        return units, self.values[units].to(self.dtype)

    def _make_whole(self) -> Tensor:
        """Give the values room for every unit, and tiles room for the whole plane. Returns the counts."""
        piece, at, box = self.values, torch.from_numpy(self.units), self.box
        tile = box if box and box.is_tile else None
        shape = (self.size, *piece.shape[1:-2], *tile.size) if tile else (self.size, *piece.shape[1:])
        dtype = torch.promote_types(piece.dtype, torch.float32) if piece.is_floating_point() else piece.dtype
        plane = tile.size if tile else ()
        self.values = torch.zeros(shape, dtype=dtype)
        self.counts = torch.zeros((self.size, *[1] * (len(shape) - 1 - len(plane)), *plane), dtype=torch.int32)
        region = tile.source if tile else ...
        self.values[region][at], self.counts[region][at] = piece.to(dtype), 1
        self.units = np.arange(self.size)
        if tile:
            self.box = tile._replace(source=(..., slice(0, plane[0]), slice(0, plane[1])))
        return self.counts
