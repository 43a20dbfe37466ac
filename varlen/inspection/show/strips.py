"""A batch's rows, taken apart for tables and pictures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from varlen.batch import layout_of
from varlen.collate.groups import CompiledField
from varlen.features.tokenizers.simple import Bytes
from varlen.inspection.chunks import Chunk
from varlen.inspection.visible import visible
from varlen.kinds.classes import IGNORED_ID


@dataclass(frozen=True)
class Strip:
    """One sample of one sequence field, where it lies in the batch.

    Attributes:
        row, start, width: its row, its first column there, and the width of the batch.
        values: its real steps.
        before, kept: how many steps it had, and which of them survived.
        tokens, targets: for ids, each step as text and what is learned there, None for nothing.
    """

    place: str
    row: int
    start: int
    width: int
    values: np.ndarray
    before: int
    kept: np.ndarray
    tokens: list[str] | None
    targets: list[str | None] | None

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    @property
    def cut(self) -> int:
        return self.before - len(self.kept)

    def gaps(self) -> list[tuple[int, int]]:
        """Each cut: the step of the strip before which it lies, and how many steps it took."""
        sizes = np.diff(self.kept, prepend=-1, append=self.before) - 1
        return [(min(int(at), len(self.values)), int(sizes[at])) for at in np.flatnonzero(sizes)]


def strips(chunk: Chunk, places: list[str]) -> dict[str, list[Strip]]:
    members = [member for member in chunk.pipeline.fields.values() if member.kind.sequence]
    return {member.name: _strips(chunk, member, places) for member in members}


def _strips(chunk: Chunk, member: CompiledField, places: list[str]) -> list[Strip]:
    batch, field = chunk.batch, member.field
    place = layout_of(batch, member.name).place
    key = next((key for key, extra in field.extras.items() if extra == "targets"), None)
    key = member.name if member.kind.holds_labels else key
    answers = batch.unpad(key) if key else [None] * batch.size
    result = []
    for name, (row, start), values, (before, kept), answer in zip(
        places, place.slots(), batch.unpad(member.name), batch.steps(member.name), answers
    ):
        tokens = _pieces(member, values.long().tolist()) if member.kind.tokenized else None
        targets = None if answer is None else [piece or None for piece in _pieces(member, answer.long().tolist())]
        array = (values.float() if values.is_floating_point() else values).numpy()
        result.append(Strip(name, row, start, place.width, array, before, kept, tokens, targets))
    return result


def _pieces(member: CompiledField, ids: list[int]) -> list[str]:
    """Each id as safe text; nothing for the id that losses ignore."""
    tokenizer, classes = member.kind.tokenizer, member.field.classes or ()
    pieces = [classes[each] if 0 <= each < len(classes) else str(each) for each in ids]
    if tokenizer:
        known = [at for at, each in enumerate(ids) if 0 <= each < (tokenizer.size or each + 1)]
        for at, piece in zip(known, tokenizer.pieces([ids[at] for at in known])):
            pieces[at] = piece
    if isinstance(tokenizer, Bytes):
        _spell_characters(ids, pieces)
    return [
        "" if each == IGNORED_ID else visible(piece).replace(" ", "␣") or str(each) for each, piece in zip(ids, pieces)
    ]


def _spell_characters(ids: list[int], pieces: list[str]) -> None:
    """A character of several bytes stands at its first, and dots at the others."""
    for at, first in enumerate(ids):
        size = 2 + (first >= 0xE0) + (first >= 0xF0)
        try:
            if first >= 0xC2:
                pieces[at : at + size] = [bytes(ids[at : at + size]).decode(), *"·" * (size - 1)]
        except ValueError:
            continue  # it was cut in two, and stays as numbers
