"""Several rows for one sample: the pieces of a split, and alternatives that share steps."""

from __future__ import annotations

import numpy as np

from varlen.errors import SampleError
from varlen.recipe.schema import Field
from varlen.testing.cutting import AllowedCut, own_places, pick, shifts
from varlen.testing.tokens import Reading


def pieces(field: Field, reading: Reading) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each piece's steps, and those of them that it may learn."""
    everything = list(range(len(reading.steps) + reading.specials))
    limit, overlap = (field.length.max or 0) + shifts(field), field.length.overlap
    if len(everything) <= limit:
        return [(np.array(everything, int), np.array(everything, int))]
    opening = len(reading.frame.head) + field.length.keep_first
    if reading.separator_at is not None:
        opening += reading.separator_at + len(reading.frame.separator)
    closing = 0 if field.eos == "if_complete" else len(reading.frame.tail)
    front, text, back = np.split(np.array(everything), [opening, max(len(everything) - closing, opening)])
    room = limit - len(front) - len(back)
    if room <= overlap:
        raise SampleError(f"a piece has room for {room} steps, and overlaps the one before by {overlap}")
    found: list[tuple[np.ndarray, np.ndarray]] = []
    seen, start = np.zeros(0, int), 0
    while True:
        steps, last = np.concatenate([front, text[start : start + room], back]), start + room >= len(text)
        new = np.setdiff1d(steps if last else np.setdiff1d(steps, back), seen)
        found.append((steps, new))
        if last:
            return found
        seen, start = np.concatenate([front, text[start : start + room]]), start + room - overlap


def around_alternative(reading: Reading) -> tuple[int, int, int] | None:
    """The counts of special tokens, and of steps before and after an alternative. Rows share steps if these agree."""
    own = reading.alternative
    return None if own is None else (reading.specials, own.start, len(reading.steps) - own.stop)


def plan_like(field: Field, reading: Reading, longest: Reading, kept: AllowedCut, train: bool) -> AllowedCut:
    """The plan of an alternative, given the one that its sample's `longest` has `kept`."""
    everything = np.arange(len(reading.steps) + reading.specials)
    if not kept.cut:
        return AllowedCut(everything, [])
    own, model = (own_places(each)[each.alternative] for each in (reading, longest))
    shared, model_shared = (
        np.setdiff1d(everything, own),
        np.setdiff1d(np.arange(len(longest.steps) + longest.specials), model),
    )
    stays = np.isin(model_shared, kept.sure)
    limit = (field.length.max or 0) + shifts(field)
    if len(everything) <= limit and stays[: len(stays) - (field.eos == "if_complete")].all():
        return AllowedCut(everything, [])
    room, chosen = min(len(own), limit - stays.sum()), np.flatnonzero(np.isin(model, kept.sure))
    if (np.diff(chosen) > 1).any():
        taken = np.asarray(pick(field, reading, own, room, train))
    else:
        taken = own[min(chosen[0] if len(chosen) else 0, len(own) - room) :][:room]
    return AllowedCut(np.sort(np.concatenate([shared[stays], taken])), [], cut=True)
