"""Check the outputs that a sequence field gives beside its data."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from varlen.errors import brief
from varlen.recipe.schema import Field
from varlen.testing.contract import IGNORED
from varlen.testing.cutting import own_places
from varlen.testing.grid import Grid
from varlen.testing.sequences import Family
from varlen.testing.tokens import Reading


def check_extra(family: Family, field: Field, key: str, extra: str) -> None:
    witness = family.witness
    grid = family.grid.without([field.name not in verdict.values for verdict in family.verdicts])
    sizes = family.grid.stretches()
    if extra in ("use_cache", "max_seqlen"):
        found, expected = witness.batch[key], False if extra == "use_cache" else max(sizes, default=0)
        if type(found) is not type(expected) or found != expected:
            witness.fail(field, key, f"found {brief(found)}, expected {expected}")
    elif extra == "cu_seqlens":
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        witness.expect(field, key, offsets, lambda at: f"entry {at[0]}")
    elif extra == "lengths":
        witness.expect(field, key, (grid.owners() >= 0).sum(axis=1, dtype=np.int64), family.row)
    elif extra == "attention":
        witness.expect(field, key, grid.attention(field), family.row)
    elif extra == "decoder_inputs":
        witness.expect(field, key, _decoder_inputs(family, field, grid), family.place, field.out_axis)
    else:
        witness.expect(field, key, _by_step(family, field, extra, grid), family.place)


def _by_step(family: Family, field: Field, extra: str, grid: Grid) -> np.ndarray:
    makers = {
        "mask": lambda: grid.owners() >= 0,
        "padding_mask": lambda: grid.owners() < 0,
        "int_mask": lambda: (grid.owners() >= 0).astype(np.int64),
        "positions": grid.positions,
        "segments": grid.segments,
        "token_types": lambda: _token_types(family, own=False),
        "own_token_types": lambda: _token_types(family, own=True),
        "seq_idx": grid.sample_numbers,
        "learned": lambda: _learned(family),
        "offsets": lambda: _of_tokens(family, lambda reading: reading.offsets, (2,), 0),
        "word_ids": lambda: _of_tokens(family, lambda reading: reading.words, (), -1),
        "pixel_mask": lambda: family.real_pixels(field),
    }
    return makers[extra]()


def check_answers(family: Family, field: Field) -> None:
    """Each row points at its answer's first and last token if it holds all of them, and else at its own start."""
    places = np.full((len(family.verdicts), 2), IGNORED)
    for number, (verdict, kept, (_, start, size)) in enumerate(zip(family.verdicts, family.kept, family.grid.slots)):
        if (answer := verdict.values.get(field.name)) is not None:
            held = np.flatnonzero(np.isin(kept[:size], answer))
            places[number] = start + (held[[0, -1]] if 0 < len(held) == len(answer) else 0)
    expected = places[:, {"both": slice(None), "start": 0, "end": 1}[field.edge]]
    family.witness.expect(field, field.name, expected, family.witness.sample)


def _learned(family: Family) -> np.ndarray:
    if family.masked and family.targets is not None:
        return family.targets != IGNORED
    learned = np.zeros((family.grid.rows, family.grid.width), bool)
    for number, (track, kept) in enumerate(zip(family.tracks, family.kept)):
        own = track.causal_targets(kept) != IGNORED if family.leader.targets else track.learned(kept)[kept]
        learned[family.grid.cells(number)] = own
    return learned


def _of_tokens(
    family: Family, facts: Callable[[Reading], np.ndarray | None], shape: tuple[int, ...], elsewhere: int
) -> np.ndarray:
    """What each sample's reading says about each of its own steps, where those are in the batch."""
    grid = np.full((family.grid.rows, family.grid.width, *shape), elsewhere, np.int64)
    for number, (track, kept) in enumerate(zip(family.tracks, family.kept)):
        whole = np.full((len(track.reading.steps) + track.reading.specials, *shape), elsewhere)
        if (own := facts(track.reading)) is not None:
            whole[own_places(track.reading)] = own
        grid[family.grid.cells(number)] = whole[kept[: track.size]]
    return grid


def _token_types(family: Family, own: bool) -> np.ndarray:
    """Which text of a pair each step is of; with `own`, as the tokenizer has it, though that be all 0."""
    types = np.zeros((family.grid.rows, family.grid.width), np.int64)
    for number, (track, kept) in enumerate(zip(family.tracks, family.kept)):
        given = track.reading.frame.types
        head, first, seam, second, tail = given if any(given) or own else (0, 0, 0, 1, 1)
        texts = np.where(np.arange(len(track.reading.steps)) < (track.reading.seam_at or 0), first, second)
        types[family.grid.cells(number)] = track.framed(texts, head, seam, tail)[kept[: track.size]]
    return types


def _decoder_inputs(family: Family, field: Field, grid: Grid) -> np.ndarray:
    """The padded labels, which are checked by now, moved right behind the start, as transformers does it."""
    tokenizer = family.contract.tokenizers[field.name]
    pads = (field.decoder_pad, tokenizer.pad if tokenizer else None, 0)
    pad = next(each for each in pads if each is not None)
    labels = family.found[field.name].astype(np.int64)
    labels[(grid.owners() < 0) | (labels == IGNORED)] = pad
    inputs = np.roll(labels, 1, axis=1)
    inputs[:, :1] = pad
    for row, start, _ in family.grid.slots:
        inputs[row, start : start + 1] = field.decoder_start or 0
    return inputs
