"""A batch's rows, taken apart for tables and pictures."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from varlen._util.arrays import as_array
from varlen.collate.field import CompiledField
from varlen.features.tokenizers.simple import Bytes
from varlen.inspection.chunks import FieldRows
from varlen.inspection.visible import visible
from varlen.io.source import Source
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.planes import Box

_MOST_CLASSES = 256


class SliceView(NamedTuple):
    """The middle one of a stack's kept slices, with its whole plane."""

    number: int  # among the stack's slices, from 0
    pixels: np.ndarray  # [H, W], or [H, W, 3] for colour
    masks: list[np.ndarray]  # [H, W] class ids, from each follower that holds them
    box: Box
    plane: tuple[int, ...]  # the batch's height and width
    aspect: float  # a pixel's height over its width


@dataclass
class SampleView:
    """One sample, piece or alternative of one sequence field, and where it lies in the batch.

    Attributes:
        row, start, width: its row, its first column there, and the width of the batch.
        values: its real steps.
        before, kept: how many steps it had, and which of them survived.
        tokens, targets: for ids, each step as text and what is learned there, empty for nothing.
        learned: for ids, whether each has a target, or is marked in the output `learned`.
        middle: for a stack that leads, its middle slice.
    """

    member: CompiledField
    place: str
    row: int
    start: int
    width: int
    values: np.ndarray
    before: int
    kept: np.ndarray
    tokens: list[str]
    targets: list[str]
    learned: list[bool]
    middle: SliceView | None

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    @property
    def cut(self) -> int:
        return self.before - len(self.kept)

    @property
    def gaps(self) -> dict[int, int]:
        """Each cut: the kept step before which it lies, and how many steps it took."""
        sizes = np.diff(self.kept, prepend=-1, append=self.before) - 1
        return {min(int(at), len(self.values)): int(sizes[at]) for at in np.flatnonzero(sizes)}


def sample_views(rows: FieldRows, places: list[str]) -> list[SampleView]:
    """A sequence field's rows. `places` says where each of the batch's samples is in the data."""
    batch, member, place = rows.batch, rows.member, rows.layout.place
    key = rows.name if rows.kind.holds_labels and rows.kind.tokenized else rows.field.output_key("targets")
    answers, marks = (batch.unpad(each) if each else None for each in (key, rows.field.output_key("learned")))
    views = []
    for at, (slot, values, (before, kept)) in enumerate(
        zip(place.slots(), batch.unpad(rows.name), batch.steps(rows.name))
    ):
        tokens = _token_texts(member, values.long().tolist()) if rows.kind.tokenized else []
        targets = _token_texts(member, answers[at].long().tolist()) if answers else [""] * len(tokens)
        learned = marks[at].tolist() if marks and not answers else list(map(bool, targets))
        array = (values.float() if values.is_floating_point() else values).numpy()
        if rows.layout.one_step:
            array = array[None]
        elif side := rows.field.option("patches"):  # drawn side by side, like slices
            array = np.moveaxis(array.reshape(len(array), side, side, array.shape[1] // side**2), 3, 1)
        if rows.kind.spatial_axes and at in rows.column.absent:
            array, before, kept = array[:0], 0, kept[:0]  # an absent mask, whose place is filled with padding
        has_slices = member.leads and rows.layout.boxes and len(kept) and all(rows.layout.boxes[at].size)
        middle = _slice_view(rows, at, int(kept[len(kept) // 2])) if has_slices else None
        where = places[rows.owners[at]], *slot, place.width
        views.append(SampleView(member, *where, array, before, kept, tokens, targets, learned, middle))
    return views


def _token_texts(member: CompiledField, ids: list[int]) -> list[str]:
    """Each id as safe text; nothing for the id that losses ignore."""
    tokenizer, classes = member.tokenizer, member.field.option("classes") or ()
    pieces = [classes[each] if 0 <= each < len(classes) else str(each) for each in ids]
    if tokenizer:
        known = [at for at, each in enumerate(ids) if 0 <= each < (tokenizer.size or each + 1)]
        for at, piece in zip(known, tokenizer.pieces([ids[at] for at in known])):
            pieces[at] = piece
    # A character of several bytes stands at its first, and dots at the others. One that was cut stays as numbers.
    for at, first in enumerate(ids if isinstance(tokenizer, Bytes) else ()):
        size = 2 + (first >= 0xE0) + (first >= 0xF0)
        with contextlib.suppress(ValueError):
            if first >= 0xC2:
                pieces[at : at + size] = [bytes(ids[at : at + size]).decode(), *"·" * (size - 1)]
    spelt = (visible(piece).replace(" ", "␣") for piece in pieces)
    return ["" if each == IGNORED_ID else piece or str(each) for each, piece in zip(ids, spelt)]


def _slice_view(rows: FieldRows, at: int, number: int) -> SliceView:
    stack = rows.column.values[at]
    pixels, geometry = _slice_of(stack, number), getattr(stack, "geometry", None)
    is_colour = len(pixels) == 3 and geometry is None and len(rows.field.inputs) == 1
    followers = [
        FieldRows(rows.chunk, each.name).column.values[at] for each in rows.group.followers if each.kind.spatial_axes
    ]
    masks = [_class_ids(own) for each in followers if len(each) and _is_mask(own := _slice_of(each, number))]
    aspect = float(geometry.spacing[1] / geometry.spacing[2]) if geometry and geometry.size == stack.size else 1.0
    values = rows.batch[rows.name]
    plane = (values if rows.layout.one_step else values.movedim(rows.field.out_axis, 1)).shape[-2:]
    shown = np.moveaxis(pixels, 0, -1) if is_colour else pixels[0]
    return SliceView(number, shown, masks, (rows.layout.boxes or ())[at], tuple(plane), aspect)


def _slice_of(stack: object, number: int) -> np.ndarray:
    """One slice, as `[C, H, W]`."""
    pixels = stack.take(slice(number, number + 1)) if isinstance(stack, Source) else as_array(stack)[number]
    return pixels.reshape(-1, *pixels.shape[-2:])


def _is_mask(pixels: np.ndarray) -> bool:
    return np.array_equal(pixels, np.round(pixels)) and len(np.unique(pixels)) <= _MOST_CLASSES


def _class_ids(pixels: np.ndarray) -> np.ndarray:
    """A mask's slice as ids, also from a channel for each class."""
    if len(pixels) == 1:
        return pixels[0].astype(np.int64)
    first = int((pixels.sum(axis=0) == 1).all())  # one-hot channels start with the background
    return np.where(pixels.any(axis=0), pixels.argmax(axis=0) + 1 - first, 0)
