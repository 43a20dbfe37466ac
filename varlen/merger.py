"""`Merger`: from a model's outputs on padded, packed, split or tiled batches back to whole samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from varlen.batch import Batch, contents_of, layout_of
from varlen.errors import VarlenError, brief
from varlen.layout.marks import UNMARKED, Marks, step_numbers
from varlen.layout.planes import Box
from varlen.layout.unpadding import check_stride, in_original_axes

_IGNORED = -100  # among labels, it stands where another piece has the label


class Merger:
    """Gathers values from batches, in any order, and gives them back by sample.

    Args:
        field: with a field's name, it takes a value for each step of that field, and gives a tensor over each
            sample's own steps: no padding, no special tokens, and the mean where pieces overlap. For a field that
            follows a list of words, those steps are the words. Without a name, it takes one value for each piece,
            and gives their mean.
        stride: the values have one step for every `stride` of the field.

    >>> import varlen
    >>> recipe = {"fields": {"x": {"kind": "array", "length": {"policy": "split", "max": 3, "overlap": 1}}}}
    >>> batch = varlen.build_collator(recipe)([[1, 2, 3, 4, 5]])
    >>> merger = varlen.Merger("x")
    >>> merger.add(batch, batch["x"] * 10)  # in place of a model's output
    >>> merger.result()
    {0: tensor([10., 20., 30., 40., 50.])}
    """

    def __init__(self, field: str | None = None, *, stride: int = 1) -> None:
        check_stride(stride)
        if stride > 1 and field is None:
            raise VarlenError("stride counts the steps of a field. Name it, as in Merger('audio', stride=320)")
        self._field, self._stride = field, stride
        self._samples: dict[int, MergedSample] = {}
        self._shape: tuple[int, ...] | None = None
        self._seen = 0
        self._has_parts = False

    def add(self, batch: Batch, values: Tensor | np.ndarray) -> None:
        """Add `values`, which are `[rows, steps, ...]` like the field's output, or `[pieces, ...]` without a field.

        They are copied to the CPU, without gradients. Batches of a plain collator do not know their samples'
        indices, so their samples are numbered in the order in which they come.
        """
        if not isinstance(batch, Mapping) or not isinstance(values, Tensor | np.ndarray):
            raise VarlenError(
                f"Merger.add takes a batch and a tensor, and got a {type(batch).__name__} and {brief(values)}. "
                "Pass one of the model's outputs, such as its logits"
            )
        contents = contents_of(batch, "the layout that Merger needs")
        if not contents.kept:
            self._seen += contents.given
            return
        self._has_parts |= contents.parts is not None
        tensor = torch.as_tensor(values).detach().cpu()
        numbers = contents.pieces or [(0, 1)] * len(contents.kept)
        pieces = self._by_step(batch, tensor, self._field, numbers) if self._field else _by_piece(tensor, numbers)
        for shape in {piece.step_shape for piece in pieces if len(piece.values)}:
            if self._shape not in (None, shape):
                remedy = "Use a Merger for each output" if self._field else "For a value at each step, name the field"
                raise VarlenError(
                    f"each value has the shape {list(shape)}, and earlier ones had {list(self._shape)}. {remedy}"
                )
            self._shape = shape
        for index, piece in zip(batch.indices or [self._seen + at for at in contents.kept], pieces):
            _add(self._samples, index, piece)
        self._seen += contents.given

    def result(self, *, all_ranks: bool = False, original: bool = False) -> dict[int, Tensor]:
        """Each sample's values by its index, in rising order.

        Args:
            all_ranks: join what every rank of `torch.distributed` has gathered. Every rank must then call this.
            original: give an image's values in the axes and the size of its file, with zeros where it was cut.
        """
        samples = self._samples
        if all_ranks and dist.is_available() and dist.is_initialized():
            gathered = [samples] * dist.get_world_size()
            dist.all_gather_object(gathered, samples)
            samples = {}
            for index, part in (item for own in gathered for item in own.items()):
                _add(samples, index, part)
        for index, sample in samples.items():
            if len(sample.numbers) < sample.total:
                raise VarlenError(
                    f"sample {index} has {sample.total} pieces, and the Merger has seen {len(sample.numbers)}. Add "
                    "every batch of the epoch; on several ranks, call result(all_ranks=True) on each"
                )
        return {index: self._finished(samples[index], original) for index in sorted(samples)}

    def pop_complete(self, *, original: bool = False) -> dict[int, Tensor]:
        """As `result`, for the samples that have all their pieces by now. The Merger then forgets those.

        Call it after each `add`, and only the samples that are under way take memory.
        """
        if self._has_parts:
            raise VarlenError(
                "under batching.packing: concat, a batch does not tell whether a document has further parts. Call "
                "result() after the epoch, or use length.policy: split"
            )
        complete = sorted(index for index, sample in self._samples.items() if len(sample.numbers) == sample.total)
        return {index: self._finished(self._samples.pop(index), original) for index in complete}

    def _finished(self, sample: MergedSample, original: bool) -> Tensor:
        if original and self._stride > 1:
            raise VarlenError("original=True needs a value for each voxel, and this Merger has a stride. Leave it out")
        units, values = sample.known()
        if original:
            values = in_original_axes(values, units, sample.size, sample.box, str(self._field))
        elif self._stride > 1 and len(units) and units[-1] >= len(units):
            raise VarlenError(
                "the model gives fewer steps than a piece has strides, which leaves gaps between the pieces. "
                "Raise length.overlap by one stride"
            )
        elif sample.by_word and len(units) < sample.size:
            gap = torch.nan if values.is_floating_point() else _IGNORED if values.is_signed() else 0
            known, values = values, values.new_full((sample.size, *values.shape[1:]), gap)
            values[units] = known
        return values[0] if sample.one_step else values

    def _by_step(
        self, batch: Batch, values: Tensor, key: str, numbers: Sequence[tuple[int, int]]
    ) -> list[MergedSample]:
        layout = layout_of(batch, key, "Merger")
        if layout.owners is not None:
            raise VarlenError(
                f"{key!r} has a row for each alternative, and not one sequence for each sample. "
                f"batch.unpad(values, like={key!r}) gives each row's values"
            )
        if self._has_parts and not layout.cuts:
            raise VarlenError(
                "batching.packing: concat has taken these rows straight from token files, or joined them under "
                f"isolate: false, so they do not know their documents. Use length.policy: split for {key!r} instead"
            )
        pieces = []
        for at, (own, length) in enumerate(zip(batch.unpad(values, key, stride=self._stride), layout.lengths)):
            own, steps = own[None] if layout.one_step else own, step_numbers(layout.cuts.get(at), length)
            marks, (number, total) = Marks(*layout.special[at]) if layout.special else UNMARKED, numbers[at]
            if words := layout.words and layout.words[at]:
                units, size = words
            else:
                units, size = marks.unit_of(steps, length), marks.content(length)
            if self._stride > 1:
                units, size = self._strided(units, total > 1), -(-size // self._stride)
            units = units[: len(own)]
            box = layout.boxes[at] if layout.boxes and own.ndim > 2 else None
            real = own[torch.from_numpy(units >= 0)]
            pieces.append(
                MergedSample({number}, total, real, units[units >= 0], size, layout.one_step, bool(words), box)
            )
        return pieces

    def _strided(self, units: np.ndarray, is_piece: bool) -> np.ndarray:
        """The model's step for each `stride` of a row's steps."""
        starts = units[:: self._stride]
        if (units < 0).any() or (is_piece and (starts % self._stride).any()):
            raise VarlenError(
                f"the model's steps do not line up with the sample's at the stride {self._stride}. Make length.max "
                "and length.overlap multiples of it, and use no special tokens"
            )
        return starts // self._stride if is_piece else np.arange(len(starts))


def _add(samples: dict[int, MergedSample], index: int, part: MergedSample) -> None:
    if index in samples:
        samples[index].add(part, f"sample {index}")
    else:
        samples[index] = part


def _by_piece(values: Tensor, numbers: Sequence[tuple[int, int]]) -> list[MergedSample]:
    if values.ndim == 0 or len(values) != len(numbers):
        raise VarlenError(
            f"the values have the shape {list(values.shape)}, and the batch has {len(numbers)} pieces or samples. "
            "Pass one value for each; for a value at each step, name the field, as in Merger('input_ids')"
        )
    only = np.zeros(1, dtype=np.int64)
    return [MergedSample({at}, total, own[None].clone(), only, 1, True) for (at, total), own in zip(numbers, values)]


@dataclass
class MergedSample:
    """One piece of a sample, or several as their running mean, so that no piece needs to be kept.

    Attributes:
        numbers: the pieces that it holds, of the sample's `total`.
        units: the step or word of the sample that each of `values` is for. The sample has `size` of them.
        one_step: it is a picture or a value for each piece, which is merged as one step and given without that axis.
        by_word: the units are words, and one that no piece has keeps its place.
        box: for a stack, which part of its plane the values are for.
        counts: once it is more than one piece, how many have given each value.
    """

    numbers: set[int]
    total: int
    values: Tensor
    units: np.ndarray
    size: int
    one_step: bool = False
    by_word: bool = False
    box: Box | None = None
    counts: Tensor | None = None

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

    def known(self) -> tuple[np.ndarray, Tensor]:
        """The units that some piece has, and their values."""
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
