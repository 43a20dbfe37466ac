"""A batch: a dict of the recipe's outputs that knows where its samples lie."""

from __future__ import annotations

import weakref
from collections.abc import Callable, ItemsView, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varlen._util.pickles import open_earlier_pickles
from varlen.errors import VarlenError, brief, nearest
from varlen.layout.contents import Contents, FieldLayout, as_plain_data, contents_from
from varlen.layout.marks import step_numbers
from varlen.layout.place import Placement
from varlen.layout.unpadding import as_rows, check_stride, in_original_axes, without_padding


class LostError(VarlenError, AttributeError):
    """The batch does not know what was asked. Frameworks probe batches with `hasattr`, which this satisfies."""


class Batch(dict[str, Any]):
    """The recipe's outputs by key, and nothing else, so that `model(**batch)` works.

    Frameworks rebuild a batch as `type(batch)({key: f(value) for key, value in batch.items()})`. The result is
    the same batch if `f` left any of its tensors alone. Any other `Batch(mapping)` has the keys alone, and says so
    when asked for more.
    """

    _contents: Contents | None = None
    _weight = 1.0
    _last_listed: weakref.ref[Batch] | None = None  # the batch whose `items` were asked for last

    def __init__(
        self,
        outputs: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        contents: Contents | None = None,
        weight: float = 1.0,
        /,
        **more: object,
    ) -> None:
        dict.__init__(self, outputs, **more)
        if contents is None and (original := Batch._last_listed and Batch._last_listed()) and self._rebuilds(original):
            contents, weight = original._contents, original._weight
        self._contents, self._weight = contents, weight

    def _rebuilds(self, original: Batch) -> bool:
        """Whether it has the same keys and shapes, and one of the very same tensors."""
        pairs = [(value, original.get(key)) for key, value in super().items() if isinstance(value, Tensor)]
        same_shapes = all(own.shape == getattr(other, "shape", None) for own, other in pairs)
        return self.keys() == original.keys() and same_shapes and any(own is other for own, other in pairs)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        if not torch.compiler.is_compiling():
            Batch._last_listed = weakref.ref(self)
        return super().items()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only pickles of earlier releases come here. A `__new__` would keep `torch.compile` from tracing a batch."""
        open_earlier_pickles()  # which replaces this method
        self.__setstate__(state)

    def __reduce__(self) -> tuple[object, ...]:
        return from_plain_data, (dict(self), self._contents and as_plain_data(self._contents), self._weight)

    @property
    def kept(self) -> list[int]:
        """The positions, in the list given to the collator, of the samples that the batch holds.

        Where a field splits, this and `indices` have an entry for each piece, and `size` counts pieces.
        """
        return list(contents_of(self, "kept").kept)

    @property
    def indices(self) -> list[int] | None:
        """Their indices in the data set under `build_loader`; None from a plain collator, which is not told."""
        contents = contents_of(self, "indices")
        return None if contents.indices is None else [int(contents.indices[at]) for at in contents.kept]

    @property
    def size(self) -> int:
        """The number of samples, which in a packed batch is not the number of rows."""
        return len((self._contents or contents_of(self, "size")).kept)

    @property
    def weight(self) -> float:
        """What to multiply the batch's mean loss by, so that every token or sample counts the same in training.

        A loader sets it. From a plain collator it is 1.

        >>> import varlen
        >>> recipe = {"fields": {"ids": {"kind": "text"}}, "batching": {"max_tokens": 8}}
        >>> samples = [{"ids": [1] * length} for length in (2, 8, 2, 2)]
        >>> [(batch.size, batch.weight) for batch in varlen.build_collator(recipe).micro_batches(samples)]
        [(1, 0.25), (3, 0.75)]
        """
        contents_of(self, "weight")
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        self._weight = float(weight)

    def _with(self, change: Callable[[Tensor], Tensor]) -> Batch:
        outputs = {key: change(value) if isinstance(value, Tensor) else value for key, value in super().items()}
        return Batch(outputs, self._contents, self._weight)

    def copy(self) -> Batch:
        """A shallow copy that still knows its samples."""
        return self._with(lambda tensor: tensor)

    def to(
        self,
        device: torch.device | torch.dtype | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Batch:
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
        """The values of `keys`, or all values in order.

        >>> Batch(x=1, y=2).astuple("y", "x")
        (2, 1)
        """
        for key in keys:
            if key not in self:
                raise VarlenError(f"the batch has no key {key!r}, only {', '.join(self)}.{nearest(key, self)}")
        return tuple(self[key] for key in keys or self)

    def unpad(
        self, field: str | Tensor, like: str | None = None, *, original: bool = False, stride: int = 1
    ) -> list[Tensor]:
        """A view of each sample, with the varying axis first. It undoes padding and packing.

        Args:
            field: a field, or an extra with a value for each step, such as the targets. It may also be a tensor,
                such as a model's output, whose rows and steps lie as those of the key `like` do.
            original: give an image's values in the axes and the size of its file, with zeros where it was cut.
            stride: the tensor has one step for every `stride` of `like`. A sample gets `ceil(length / stride)`.

        >>> import varlen
        >>> batch = varlen.build_collator({"fields": {"x": {"kind": "text"}}})([[1, 2, 3, 4], [5]])
        >>> batch.unpad("x")
        [tensor([1, 2, 3, 4]), tensor([5])]
        >>> batch.unpad(batch["x"][:, ::2], like="x", stride=2)
        [tensor([1, 3]), tensor([5])]
        """
        if isinstance(field, str) == (like is not None):
            raise VarlenError('unpad takes a key, as in unpad("ids"), or values and a key: unpad(logits, like="ids")')
        key = field if isinstance(field, str) else str(like)
        layout, axis = layout_of(self, key, "unpad"), contents_of(self, "unpad").axes[key]
        check_stride(stride)
        if stride > 1 and (original or like is None):
            raise VarlenError(
                "stride is for a model's output, as in unpad(logits, like=KEY), and not for original=True"
            )
        own, values = self[key], None if like is None else _as_tensor(field, key)
        if layout.one_step:  # a picture is a stack of one slice
            own, values = own[:, None], None if values is None else values[:, None]
        grid = own.movedim(axis.axis, 1) if values is None else as_rows(values, own, layout, axis, stride, key)
        samples = without_padding(grid, layout, axis, stride)
        if original:
            boxes = layout.boxes if layout.boxes and axis.has_plane and grid.ndim > 3 else [None] * len(samples)
            samples = [
                in_original_axes(sample, kept, length, box, key)
                for sample, (length, kept), box in zip(samples, self.steps(key), boxes)
            ]
        if layout.one_step:  # an absent picture has no slice, and so no pixels
            return [stack[0] if len(stack) else stack.new_empty((*stack.shape[1:-2], 0, 0)) for stack in samples]
        return samples

    def nested(self, field: str) -> Tensor:
        """The samples as a jagged nested tensor. Only their steps are jagged, so planes stay padded."""
        place = layout_of(self, field, "nested").place
        if layout_of(self, field).one_step:
            raise VarlenError(f"nested: the pictures of {field!r} vary in two axes. Use unpad, or set patches")
        grid = self[field].movedim(contents_of(self, "nested").axes[field].axis, 1)
        values = grid[torch.from_numpy(place.mask).to(grid.device)]
        offsets = torch.from_numpy(place.offsets()).to(grid.device)
        sizes = {"min_seqlen": min(place.sizes, default=0), "max_seqlen": max(place.sizes, default=0)}
        return torch.nested.nested_tensor_from_jagged(values, offsets, **sizes)  # type: ignore[arg-type]

    def steps(self, field: str) -> list[tuple[int, np.ndarray]]:
        """For each sample, how many steps it had before the policy, and which were kept. Special tokens count.

        >>> import varlen
        >>> field = {"kind": "text", "length": {"source": "noise", "max": 2}}
        >>> varlen.build_collator({"fields": {"x": field}})([[5, 6, 7, 8]]).steps("x")
        [(4, array([1, 2]))]
        """
        layout = layout_of(self, field, "steps")
        return [(length, step_numbers(layout.cuts.get(at), length).copy()) for at, length in enumerate(layout.lengths)]


def from_plain_data(outputs: dict[str, Any], contents: dict[str, Any] | None, weight: float) -> Batch:
    """Pickled batches name this function, so it stays here."""
    return Batch(outputs, None if contents is None else contents_from(contents), weight)


def _as_tensor(values: object, key: str) -> Tensor:
    if not isinstance(values, Tensor | np.ndarray) or values.ndim == 0:
        raise VarlenError(f"found {brief(values)}; expected a tensor with a value for each step of {key!r}")
    return torch.as_tensor(values)


def as_filler(batch: Batch) -> Batch:
    """The same tensors as a batch of no samples and weight 0, for a rank that must keep step with the others."""
    contents = contents_of(batch, "size")
    fields = {
        name: FieldLayout(Placement([], [0] * layout.place.rows, layout.place.width, False), None, [], {})
        for name, layout in contents.fields.items()
    }
    return Batch(batch, contents._replace(kept=[], fields=fields, pieces=contents.pieces and []), 0.0)


def contents_of(batch: Batch, purpose: str) -> Contents:
    """What the batch knows of its samples, or an error that says that `purpose` cannot be served."""
    if (contents := getattr(batch, "_contents", None)) is None:
        raise LostError(
            f"{purpose} is not available: this Batch is a copy that has only the keys, as training frameworks make "
            "them. Use the loader's own batch, or add what you need to the recipe as an output or a meta field"
        )
    return contents


def layout_of(batch: Batch, key: str, purpose: str = "its layout") -> FieldLayout:
    """Where the samples of an output with steps lie."""
    contents = contents_of(batch, purpose)
    if key not in contents.axes:
        raise VarlenError(
            f"{purpose}: {key!r} has no steps. The keys that do: {', '.join(contents.axes)}."
            f"{nearest(key, contents.axes)}"
        )
    return contents.fields[contents.axes[key].field]
