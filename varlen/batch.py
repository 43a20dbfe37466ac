"""A batch: a dict of the recipe's outputs that knows where its samples lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from varlen.errors import VarlenError, nearest
from varlen.io.source import Steps
from varlen.layout.place import Placement
from varlen.layout.planes import Box


class LostError(VarlenError, AttributeError):
    """The batch does not know what was asked. Frameworks probe batches with `hasattr`, which this satisfies."""


class Spot(NamedTuple):
    """Where one sequence field's samples lie, and what they were cut from."""

    place: Placement
    boxes: list[Box] | None
    before: list[int]
    cuts: dict[int, Steps]


Keys = dict[str, tuple[str, int, bool]]
"""For each output with a step axis: its field, that axis, and whether it has the field's plane."""


class Batch(dict[str, Any]):
    """The recipe's outputs by key, and nothing else, so that `model(**batch)` works.

    `Batch(mapping)` makes one from any mapping, as frameworks do. That one has the keys alone, and
    says so when asked for more.
    """

    _kept: Sequence[int]
    _indices: Sequence[int] | None  # of all the samples given
    _spots: dict[str, tuple[Any, ...]]  # each a `Spot`, which is quicker to make and to send as a plain tuple
    _keys: Keys

    def _known(self, what: str) -> None:
        if "_kept" not in self.__dict__:
            raise LostError(
                f"{what} is lost: this Batch was rebuilt from its keys, as training frameworks do. Ask the "
                "collator's own batch, or carry what you need as an output or a meta field"
            )

    @property
    def kept(self) -> list[int]:
        """The positions, in the list given to the collator, of the samples that the batch holds."""
        self._known("kept")
        return list(self._kept)

    @property
    def indices(self) -> list[int] | None:
        """Their indices in the data set under `build_loader`; None from a plain collator, which is not told."""
        self._known("indices")
        return None if self._indices is None else [int(self._indices[at]) for at in self._kept]

    @property
    def size(self) -> int:
        """The number of samples, which in a packed batch is not the number of rows."""
        self._known("size")
        return len(self._kept)

    def _with(self, change: Callable[[Tensor], Tensor]) -> Batch:
        batch = Batch({key: change(value) if isinstance(value, Tensor) else value for key, value in self.items()})
        batch.__dict__.update(self.__dict__)
        return batch

    def copy(self) -> Batch:
        """A shallow copy that still knows its samples."""
        return self._with(lambda tensor: tensor)

    def to(self, device: Any = None, dtype: torch.dtype | None = None, non_blocking: bool = False) -> Batch:
        """A batch with every tensor on `device`. A `dtype` applies to the float tensors alone, as in a module."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not dtype.is_floating_point:
            raise VarlenError(f"Batch.to: found {dtype}; expected a float dtype. Set others in the recipe")

        def move(tensor: Tensor) -> Tensor:
            if dtype is None or not tensor.is_floating_point():
                return tensor.to(device=device, non_blocking=non_blocking)
            cast = tensor.to(device=device, dtype=dtype, non_blocking=non_blocking)
            # An additive mask stays at the lowest finite value.
            lowest = (tensor == torch.finfo(tensor.dtype).min).to(cast.device)
            return cast.masked_fill(lowest, torch.finfo(dtype).min)

        return self._with(move)

    def pin_memory(self) -> Batch:
        """A batch with every tensor in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self._with(lambda tensor: tensor.pin_memory())

    def astuple(self, *keys: str) -> tuple[Any, ...]:
        """The values of `keys`, or all values in order."""
        for key in keys:
            if key not in self:
                raise VarlenError(f"the batch has no key {key!r}, only {', '.join(self)}.{nearest(key, self)}")
        return tuple(self[key] for key in keys or self)

    def _spot(self, key: str, what: str) -> Spot:
        self._known(what)
        if key not in self._keys:
            raise VarlenError(
                f"{what}: {key!r} has no steps. The keys that do: {', '.join(self._keys)}.{nearest(key, self._keys)}"
            )
        return Spot(*self._spots[self._keys[key][0]])

    def unpad(self, field: str) -> list[Tensor]:
        """A view for each sample, varying axis first: the inverse of padding and packing.

        `field` may also be an extra with a value for each step, such as the targets.
        """
        place, boxes, _, _ = self._spot(field, "unpad")
        _, axis, has_plane = self._keys[field]
        grid = self[field].movedim(axis, 1)
        samples = [grid[row, start : start + size] for (row, start), size in zip(place.slots(), place.sizes)]
        return [sample[box.target] for sample, box in zip(samples, boxes)] if boxes and has_plane else samples

    def nested(self, field: str) -> Tensor:
        """The samples as a jagged nested tensor. Only their steps are jagged, so planes stay padded."""
        place = self._spot(field, "nested").place
        grid = self[field].movedim(self._keys[field][1], 1)
        values = grid[torch.from_numpy(place.take_mask()).to(grid.device)]
        offsets = torch.from_numpy(place.offsets()).to(grid.device)
        sizes = {"min_seqlen": min(place.sizes, default=0), "max_seqlen": max(place.sizes, default=0)}
        return torch.nested.nested_tensor_from_jagged(values, offsets, **sizes)  # type: ignore[arg-type]

    def steps(self, field: str) -> list[tuple[int, np.ndarray]]:
        """For each sample, how many steps it had before the policy, and which were kept. Special tokens count."""
        _, _, before, cuts = self._spot(field, "steps")
        return [(length, np.arange(length)[cuts.get(at, slice(None))]) for at, length in enumerate(before)]


def spot_of(batch: Batch, field: str) -> Spot:
    """For varlen's own commands: where a sequence field's samples lie."""
    return batch._spot(field, "its layout")
