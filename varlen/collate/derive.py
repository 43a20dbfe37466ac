"""Derive: masks, positions and the other extras, from the plan and the placement. Never from values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from varlen.collate.fill import Filled
from varlen.collate.memory import Allocator
from varlen.features.tokenizers import PairTemplate
from varlen.kinds import Kind
from varlen.layout.columns import UNMARKED, Column, Plan
from varlen.layout.place import Placement


class Scene:
    """One field of one batch, once it is filled. `column` is the leader's, and `absent` the field's own."""

    __slots__ = ("absent", "allocator", "column", "filled", "kind", "place", "plan", "targets")

    def __init__(
        self,
        kind: Kind,
        allocator: Allocator,
        column: Column,
        absent: frozenset[int],
        plan: Plan,
        place: Placement,
        filled: Filled,
    ) -> None:
        self.kind = kind
        self.allocator = allocator
        self.column = column
        self.absent = absent
        self.plan = plan
        self.place = place
        self.filled = filled
        self.targets: Any = None

    def grid(self, flat: Any, dtype: type) -> np.ndarray:
        """`[rows, width]`, with a value on each real step and zero on padding."""
        grid = self.allocator.full((self.place.rows, self.place.width), np.dtype(dtype), 0)
        grid[self.place.mask] = flat
        return grid

    def like_data(self, grid: np.ndarray) -> np.ndarray:
        """A grid of ids, with time on the axis on which the field has it."""
        return grid if self.kind.field.out_axis % 2 else np.ascontiguousarray(grid.T)


def present(samples: int, absent: frozenset[int]) -> np.ndarray:
    flags = np.ones(samples, dtype=bool)
    flags[list(absent)] = False
    return flags


def _present(scene: Scene) -> np.ndarray:
    return present(len(scene.place.sizes), scene.absent)


def mask(scene: Scene) -> np.ndarray:
    """A follower that is absent from a sample has no real steps there, though its leader has."""
    return scene.grid(scene.place.spread(_present(scene)), bool) if scene.absent else scene.place.take_mask()


def lengths(scene: Scene) -> np.ndarray:
    return mask(scene).sum(1, np.int64) if scene.absent else scene.place.take_counts()


def _real_only(scene: Scene, grid: np.ndarray) -> np.ndarray:
    return grid * mask(scene) if scene.absent else grid


def positions(scene: Scene) -> np.ndarray:
    return _real_only(scene, scene.grid(scene.place.positions(), np.int64))


def segments(scene: Scene) -> np.ndarray:
    rows = scene.place.row_of
    if rows is None:
        return mask(scene).astype(np.int32)
    numbers = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    return _real_only(scene, scene.grid(scene.place.spread(numbers), np.int32))


def token_types(scene: Scene) -> np.ndarray:
    """The tokenizer's own types; where it has none, 0 up to the second text and 1 from there."""
    tokenizer, column = scene.kind.tokenizer, scene.column
    types = np.array((tokenizer.pair if tokenizer and tokenizer.has_token_types else PairTemplate()).types)
    flat = [np.zeros(0, dtype=np.int64)]
    for at, (length, size) in enumerate(zip(column.lengths, scene.place.sizes)):
        marks = column.marks[at] if column.marks else UNMARKED
        seam = range(0) if marks.seam is None else marks.seam
        own = np.repeat(types, np.diff([0, marks.head, seam.start, seam.stop, length - marks.tail, length]))
        flat.append(own[scene.plan.cuts.get(at, slice(None))][:size])
    return scene.grid(np.concatenate(flat), np.int64)


def attention(scene: Scene) -> np.ndarray:
    """True, or 0, where a query may attend. No query is left without a key, which would give NaN."""
    options, place = scene.kind.field.attention, scene.place
    additive = options.form == "additive"
    if options.causal or place.row_of is not None:
        scene.allocator.check((place.rows, 1, place.width, place.width), 4 if additive else 1)
        allowed = scene.allocator.full((place.rows, 1, place.width, place.width), np.dtype(bool), False)
        block = np.tri(max(place.sizes, default=0), dtype=bool) if options.causal else None
        for at, ((row, start), size) in enumerate(zip(place.slots(), place.sizes)):
            if at not in scene.absent:
                own = slice(start, start + size)
                allowed[row, 0, own, own] = True if block is None else block[:size, :size]
        steps = np.arange(place.width)
        allowed[:, 0, steps, steps] = True
    else:
        allowed = mask(scene)[:, None, None, :]
        allowed[lengths(scene) == 0, 0, 0, :1] = True
    return np.where(allowed, np.float32(0), np.finfo(np.float32).min) if additive else allowed


def pixel_mask(scene: Scene) -> np.ndarray:
    place, filled = scene.place, scene.filled
    real = scene.allocator.full((place.rows, place.width, *filled.grid.shape[-2:]), np.dtype(bool), False)
    for at, ((row, start), size, box) in enumerate(zip(place.slots(), place.sizes, filled.boxes or ())):
        real[row, start : start + size][box.target] = at not in scene.absent
    return real


def decoder_inputs(scene: Scene) -> np.ndarray:
    """The labels one step to the right, as transformers' encoder-decoder models make them."""
    field, place, labels = scene.kind.field, scene.place, scene.filled.grid
    pad = field.decoder_pad
    if pad is None:
        pad = getattr(scene.kind.tokenizer, "pad", None) or 0
    inputs = scene.allocator.full(labels.shape, np.dtype(np.int64), pad)
    np.copyto(inputs[:, 1:], labels[:, :-1], "unsafe", where=mask(scene)[:, :-1] & (labels[:, :-1] != -100))
    for row, start in place.slots():
        inputs[row, start : start + 1] = field.decoder_start
    return scene.like_data(inputs)


EXTRAS: dict[str, Callable[[Scene], Any]] = {
    "mask": mask,
    "lengths": lengths,
    "present": _present,
    "targets": lambda scene: scene.like_data(scene.targets),
    "padding_mask": lambda scene: ~mask(scene),
    "int_mask": lambda scene: scene.place.mask.astype(np.int64),
    "positions": positions,
    "segments": segments,
    "token_types": token_types,
    "own_token_types": token_types,
    "attention": attention,
    "cu_seqlens": lambda scene: scene.place.offsets().astype(np.int32),
    "max_seqlen": lambda scene: max(scene.place.sizes, default=0),
    "pixel_mask": pixel_mask,
    "decoder_inputs": decoder_inputs,
    "use_cache": lambda scene: False,
}
"""Each extra by its name in `Field.extras`."""

STEPWISE = frozenset({"mask", "padding_mask", "int_mask", "positions", "segments", "token_types", "own_token_types"})
"""The extras that are `[rows, width]`, whatever the field's `out_axis`."""
