"""Derive: masks, positions and the other extras, from the truncation and the placement. Never from values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import cast

import numpy as np

from varlen.collate.memory import Allocator
from varlen.features.tokenizers import PairTemplate
from varlen.kinds import Kind
from varlen.kinds.classes import IGNORED_ID
from varlen.kinds.sequence_label import SequenceLabelOptions
from varlen.kinds.tokens import targets_of, tokenizer_of
from varlen.layout.columns import Column
from varlen.layout.contents import FieldLayout
from varlen.layout.marks import step_numbers
from varlen.layout.place import Placement
from varlen.layout.planes import Box
from varlen.layout.truncation import Truncation


@dataclass(slots=True, eq=False)
class FieldResult:
    """One field of one batch, as far as it is written. Its extras, its layout and its statistics are made from this.

    Attributes:
        column: the field's own, and `leader` that whose steps the `truncation` counts.
        owners: with `each`, the sample that each value belongs to.
        grid: once it is filled, the field's output, seen as `[rows, width, ...]`.
        boxes: for images, where each sample's plane lies in the batch's.
        targets: the language-model targets, as `[rows, width]`, and `target_count` how many are not ignored.
        unknown: how many real tokens are the unknown token.
    """

    kind: Kind
    allocator: Allocator
    column: Column
    leader: Column
    truncation: Truncation
    place: Placement
    owners: list[int] | None = None
    grid: np.ndarray = field(init=False)
    boxes: list[Box] | None = field(init=False, default=None)
    targets: np.ndarray | None = field(init=False, default=None)
    target_count: int = field(init=False, default=0)
    unknown: int = field(init=False, default=0)

    def kept_steps(self, at: int) -> np.ndarray:
        """The steps of the leader's value `at` that are in the batch."""
        return step_numbers(self.truncation.cuts.get(at), self.leader.lengths[at])[: self.place.sizes[at]]

    def layout(self) -> FieldLayout:
        """What the batch remembers of this field. It holds no value, so it is cheap to keep and to send."""
        leader, special, words = self.leader, None, None
        if leader.marks:
            special = [(marks.head, marks.tail, marks.separator) for marks in leader.marks]
            if self.column is not leader and any(marks.word is not None for marks in leader.marks):
                words = [
                    None if marks.word is None else (marks.first_of_unit(self.kept_steps(at), length), marks.words)
                    for at, (marks, length) in enumerate(zip(leader.marks, leader.lengths))
                ]
        place, cuts, one_step = self.place, self.truncation.cuts, self.kind.one_step
        return FieldLayout(
            place, self.boxes, leader.lengths, cuts, special, words, self.owners, one_step, self.target_count
        )

    def real_and_padded(self) -> tuple[int, int]:
        """How many steps are real and how many there are in all. Where the field has planes, pixels are counted."""
        place = self.place
        if self.boxes is None:
            return sum(place.filled), len(place.filled) * place.width
        real = sum(size * math.prod(box.kept) for size, box in zip(place.sizes, self.boxes))
        return real, place.rows * place.width * math.prod(self.grid.shape[-2:])


def _on_real_steps(result: FieldResult, flat: np.ndarray, dtype: type, pad: int = 0) -> np.ndarray:
    """`[rows, width, ...]`, with the values of `flat` on the real steps and `pad` on the others."""
    shape, is_full = (result.place.rows, result.place.width, *flat.shape[1:]), result.place.is_full
    grid = result.allocator.new(shape, np.dtype(dtype), None if is_full else pad)
    if is_full:
        grid[...] = flat.reshape(shape)
    else:
        grid[result.place.mask] = flat
    return grid


def _by_sample(result: FieldResult, of_sample: Callable[[int], object], pad: int, *step: int) -> np.ndarray:
    """`[rows, width, *step]` integers: what `of_sample` gives for the steps of each sample, and `pad` on the others."""
    place = result.place
    grid = result.allocator.new((place.rows, place.width, *step), np.dtype(np.int64), pad)
    for at, ((row, start), size) in enumerate(zip(place.slots(), place.sizes)):
        grid[row, start : start + size] = of_sample(at)
    return grid


def _from_marks(result: FieldResult, name: str, pad: int, *step: int) -> np.ndarray:
    """The kept steps of the array that each sample's marks have under `name`."""

    def of_sample(at: int) -> object:
        values = getattr(result.column.marks_at(at), name, None)
        return pad if values is None else values[result.kept_steps(at)]

    return _by_sample(result, of_sample, pad, *step)


def _like_data(result: FieldResult, grid: np.ndarray) -> np.ndarray:
    """A grid of ids, with time on the axis on which the field has it."""
    return grid if result.kind.field.out_axis % 2 else np.ascontiguousarray(grid.T)


def is_present(column: Column) -> np.ndarray:
    flags = np.ones(len(column.lengths), dtype=bool)
    flags[list(column.absent)] = False
    return flags


def present(result: FieldResult) -> np.ndarray:
    """A sample is present if one of its alternatives is."""
    if (counts := result.column.counts) is None:
        return is_present(result.column)
    return np.bincount(np.array(result.owners, dtype=np.int64), is_present(result.column), len(counts)) > 0


def mask(result: FieldResult) -> np.ndarray:
    """A follower that is absent from a sample has no real steps there, though its leader has."""
    if not result.column.absent:
        return result.place.mask
    return _on_real_steps(result, result.place.per_step(is_present(result.column)), bool)


def lengths(result: FieldResult) -> np.ndarray:
    return mask(result).sum(1, np.int64) if result.column.absent else result.place.counts().copy()


def _real_only(result: FieldResult, grid: np.ndarray) -> np.ndarray:
    return grid * mask(result) if result.column.absent else grid


def segments(result: FieldResult) -> np.ndarray:
    rows = result.place.row_of
    if rows is None:
        return mask(result).astype(np.int32)
    numbers = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    return _real_only(result, _on_real_steps(result, result.place.per_step(numbers), np.int32))


def token_types(result: FieldResult) -> np.ndarray:
    """The tokenizer's own types; where it has none, 0 up to the second text and 1 from there."""
    tokenizer = tokenizer_of(result.kind)
    types = np.array((tokenizer.pair if tokenizer and tokenizer.has_token_types else PairTemplate()).types)

    def of_sample(at: int) -> np.ndarray:
        marks = result.leader.marks_at(at)
        separator = range(0) if marks.separator is None else marks.separator
        ends = [marks.head, separator.start, separator.stop, result.leader.lengths[at] - marks.tail]
        return types[np.searchsorted(ends, result.kept_steps(at), side="right")]

    return _by_sample(result, of_sample, 0)


def learned(result: FieldResult) -> np.ndarray:
    """The loss mask: where there are targets, exactly those. Otherwise the steps of the parts and turns to learn."""
    if result.targets is not None:
        return result.targets != IGNORED_ID
    given, place = result.truncation.learned, result.place
    flags = _on_real_steps(result, np.concatenate(given), bool) if given else place.mask
    for (row, start), marks in zip(place.slots(), result.column.marks or ()):
        flags[row, start : start + marks.head] = False  # opening special tokens are never learned
    return flags


def shift_labels(result: FieldResult) -> np.ndarray:
    """The target that each step predicts. No sample's first token is a target, so none comes from the next sample."""
    targets = np.asarray(result.targets)
    if getattr(targets_of(result.kind), "shift", False):
        return targets.copy()
    shifted = result.allocator.new(targets.shape, targets.dtype, IGNORED_ID)
    shifted[:, :-1] = targets[:, 1:]
    return shifted


def offsets(result: FieldResult) -> np.ndarray:
    """Each token's first character and the one after its last, in its own text; 0, 0 on any other step.

    For a picture or a stack, the first row and column that its crop has kept.
    """
    if result.boxes is not None:
        return _pairs([side.start for side in box.source[1:]] for box in result.boxes)
    return _from_marks(result, "offsets", 0, 2)


def seq_idx(result: FieldResult) -> np.ndarray:
    """Each step's sample, numbered from 0 in its row. A row's padding counts as one more."""
    numbers = segments(result)
    return np.where(numbers > 0, numbers - 1, numbers.max(axis=1, keepdims=True, initial=0))


def attention(result: FieldResult) -> np.ndarray:
    """True, or 0, where a query may attend. No query is left without a key, which would give NaN."""
    options, place = result.kind.field.attention, result.place
    additive = options.form == "additive"
    if options.causal or place.row_of is not None:
        shape = (place.rows, 1, place.width, place.width)
        result.allocator.check(shape, math.prod(shape) * (4 if additive else 1))
        allowed = result.allocator.new(shape, np.dtype(bool), False)
        block = np.tri(max(place.sizes, default=0), dtype=bool) if options.causal else None
        for at, ((row, start), size) in enumerate(zip(place.slots(), place.sizes)):
            if at not in result.column.absent:
                own = slice(start, start + size)
                allowed[row, 0, own, own] = True if block is None else block[:size, :size]
        steps = np.arange(place.width)
        allowed[:, 0, steps, steps] = True
    else:
        allowed = mask(result)[:, None, None, :]
        allowed[lengths(result) == 0, 0, 0, :1] = True
    return np.where(allowed, np.float32(0), np.finfo(np.float32).min) if additive else allowed


def pixel_mask(result: FieldResult) -> np.ndarray:
    place = result.place
    real = result.allocator.new((place.rows, place.width, *result.grid.shape[-2:]), np.dtype(bool), False)
    for at, ((row, start), size, box) in enumerate(zip(place.slots(), place.sizes, result.boxes or ())):
        real[row, start : start + size][box.target] = at not in result.column.absent
    return real[:, 0] if result.kind.one_step else real


def _pairs(pairs: Iterable[Sequence[int]]) -> np.ndarray:
    """`[values, 2]`: a height and a width for each."""
    return np.array(list(pairs), dtype=np.int64).reshape(-1, 2)


def decoder_inputs(result: FieldResult) -> np.ndarray:
    """The labels one step to the right, as transformers' encoder-decoder models make them."""
    options, place, labels = cast(SequenceLabelOptions, result.kind.options), result.place, result.grid
    pad = options.decoder_pad
    if pad is None:
        pad = getattr(tokenizer_of(result.kind), "pad", None) or 0
    inputs = result.allocator.new(labels.shape, np.dtype(np.int64), pad)
    np.copyto(inputs[:, 1:], labels[:, :-1], "unsafe", where=mask(result)[:, :-1] & (labels[:, :-1] != IGNORED_ID))
    for row, start in place.slots():
        inputs[row, start : start + 1] = options.decoder_start
    return _like_data(result, inputs)


STEPWISE: dict[str, Callable[[FieldResult], object]] = {
    "mask": mask,
    "padding_mask": lambda result: ~mask(result),
    "int_mask": lambda result: result.place.mask.astype(np.int64),
    "int32_mask": lambda result: result.place.mask.astype(np.int32),
    "positions": lambda result: _real_only(result, _on_real_steps(result, result.place.positions(), np.int64)),
    "segments": segments,
    "seq_idx": seq_idx,
    "token_types": token_types,
    "own_token_types": token_types,
    "learned": learned,
    "shift_labels": shift_labels,
    "offsets": offsets,
    "word_ids": lambda result: _from_marks(result, "word", -1),
}
"""The extras that are `[rows, width]`, whatever the field's `out_axis`."""

EXTRAS = STEPWISE | {
    "lengths": lengths,
    "present": present,
    "counts": lambda result: np.array(result.column.counts, dtype=np.int64),
    "targets": lambda result: _like_data(result, np.asarray(result.targets)),
    "attention": attention,
    "cu_seqlens": lambda result: np.fromiter(accumulate(result.place.stretches(), initial=0), np.int32),
    "max_seqlen": lambda result: max(result.place.stretches(), default=0),
    "pixel_mask": pixel_mask,
    "sizes": lambda result: _pairs(box.kept for box in result.boxes or ()),
    "original_sizes": lambda result: _pairs(box.scaled_from or box.size for box in result.boxes or ()),
    "grid": lambda result: _pairs(getattr(value, "grid", (0, 0)) for value in result.column.values),
    "decoder_inputs": decoder_inputs,
    "use_cache": lambda result: False,
}
"""Each extra by its name in `Field.extras`."""
