"""Check the outputs that a sequence field gives beside its data."""

from __future__ import annotations

import numpy as np

from varlen.errors import brief
from varlen.recipe.schema import Field
from varlen.testing.contract import IGNORED
from varlen.testing.grid import Grid
from varlen.testing.sequences import GroupChecker


def check_extra(group: GroupChecker, field: Field, key: str, extra: str) -> None:
    asserter = group.asserter
    grid = group.grid.without([field.name not in expectation.values for expectation in group.expectations])
    sizes = group.grid.stretches()
    if extra in ("use_cache", "max_seqlen"):
        found, expected = asserter.batch[key], False if extra == "use_cache" else max(sizes, default=0)
        if type(found) is not type(expected) or found != expected:
            asserter.fail(field, key, f"found {brief(found)}, expected {expected}")
    elif extra == "cu_seqlens":
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        asserter.expect(field, key, offsets, lambda at: f"entry {at[0]}")
    elif extra == "lengths":
        asserter.expect(field, key, (grid.owners() >= 0).sum(axis=1, dtype=np.int64), group.row)
    elif extra == "attention":
        asserter.expect(field, key, grid.attention(field), group.row)
    elif extra == "decoder_inputs":
        asserter.expect(field, key, _decoder_inputs(group, field, grid), group.place, field.out_axis)
    else:
        asserter.expect(field, key, _by_step(group, field, extra, grid), group.place)


def _by_step(group: GroupChecker, field: Field, extra: str, grid: Grid) -> np.ndarray:
    makers = {
        "mask": lambda: grid.owners() >= 0,
        "padding_mask": lambda: grid.owners() < 0,
        "int_mask": lambda: (grid.owners() >= 0).astype(np.int64),
        "positions": grid.positions,
        "segments": grid.segments,
        "token_types": lambda: _token_types(group, own=False),
        "own_token_types": lambda: _token_types(group, own=True),
        "seq_idx": grid.sample_numbers,
        "learned": lambda: _learned(group),
        "offsets": lambda: _of_tokens(group, extra, (2,), 0),
        "word_ids": lambda: _of_tokens(group, extra, (), -1),
        "pixel_mask": lambda: group.real_pixels(field),
    }
    return makers[extra]()


def check_answers(group: GroupChecker, field: Field) -> None:
    """Each row points at its answer's first and last token if it holds all of them, and else at its own start."""
    places = np.full((len(group.expectations), 2), IGNORED)
    for number, (expectation, kept, (_, start, size)) in enumerate(
        zip(group.expectations, group.kept, group.grid.slots)
    ):
        if (answer := expectation.values.get(field.name)) is not None:
            held = np.flatnonzero(np.isin(kept[:size], answer))
            places[number] = start + (held[[0, -1]] if 0 < len(held) == len(answer) else 0)
    expected = {"both": places, "start": places[:, 0], "end": places[:, 1]}[field.edge]
    group.asserter.expect(field, field.name, expected, group.asserter.sample)


def _learned(group: GroupChecker) -> np.ndarray:
    if group.masked and group.targets is not None:
        return group.targets != IGNORED
    learned = np.zeros((group.grid.rows, group.grid.width), bool)
    for number, (track, kept) in enumerate(zip(group.tracks, group.kept)):
        learned[group.grid.cells(number)] = track.loss_mask(kept)
    return learned


def _of_tokens(group: GroupChecker, extra: str, shape: tuple[int, ...], padding: int) -> np.ndarray:
    grid = np.full((group.grid.rows, group.grid.width, *shape), padding, np.int64)
    for number, (track, kept) in enumerate(zip(group.tracks, group.kept)):
        grid[group.grid.cells(number)] = track.by_token(extra)[kept[: track.size]]
    return grid


def _token_types(group: GroupChecker, own: bool) -> np.ndarray:
    """Which text of a pair each step is of; with `own`, as the tokenizer has it, though that be all 0."""
    types = np.zeros((group.grid.rows, group.grid.width), np.int64)
    for number, (track, kept) in enumerate(zip(group.tracks, group.kept)):
        given = track.reading.frame.types
        head, first, separator, second, tail = given if any(given) or own else (0, 0, 0, 1, 1)
        texts = np.where(np.arange(len(track.reading.steps)) < (track.reading.separator_at or 0), first, second)
        types[group.grid.cells(number)] = track.framed(texts, head, separator, tail)[kept[: track.size]]
    return types


def _decoder_inputs(group: GroupChecker, field: Field, grid: Grid) -> np.ndarray:
    """The padded labels, which are checked by now, moved right behind the start, as transformers does it."""
    tokenizer = group.contract.tokenizers[field.name]
    pads = (field.decoder_pad, tokenizer.pad if tokenizer else None, 0)
    pad = next(each for each in pads if each is not None)
    labels = group.found[field.name].astype(np.int64)
    labels[(grid.owners() < 0) | (labels == IGNORED)] = pad
    inputs = np.roll(labels, 1, axis=1)
    inputs[:, :1] = pad
    for row, start, _ in group.grid.slots:
        inputs[row, start : start + 1] = field.decoder_start or 0
    return inputs
