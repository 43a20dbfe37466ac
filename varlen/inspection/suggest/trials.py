"""Running the data through a suggested recipe: first to measure it, then to see that the recipe works."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.errors import REASONS, DataError
from varlen.inspection.chunks import collated
from varlen.inspection.data import Data, Progress
from varlen.inspection.suggest.model import Model
from varlen.io.tables.rows import BadRow
from varlen.recipe.schema import Recipe

_CHUNK = 64
_TRIED = 512  # samples, spread over the data, that go through the finished recipe
_MANY_REJECTED = 0.2
_BY_THE_RECIPE = ("none", "no_targets", "ctc")  # reasons that are no fault of the data


class Measurement(NamedTuple):
    """By field, the lengths of the samples that have it; and how many cannot be read, with the first's fault."""

    lengths: dict[str, np.ndarray]
    unreadable: int
    first_fault: str


def read_chunks(source: Data, progress: Progress | None, lap: int) -> Iterator[tuple[int, list[object]]]:
    """The samples with the index of the first, a few at a time. `lap` is 0 or 1, of two passes over the data."""
    size = source.size or 0
    samples = source.samples()
    for start in range(0, size, _CHUNK):
        chunk = list(itertools.islice(samples, _CHUNK))
        for index, sample in enumerate(chunk, start):
            if isinstance(sample, BadRow):
                error = sample.error
                raise error if error.path else DataError(error.cause, None, source.place(index))
        yield start, chunk
        if progress:
            progress((lap * size + start + len(chunk)) // 2, size)


def measure_draft(source: Data, recipe: Recipe, model: Model, progress: Progress | None) -> Measurement:
    """`recipe` has no limits yet, and rejects what it cannot read."""
    pipeline, source = Pipeline(recipe, model.given, source.root), Data(source.dataset, recipe)
    parts: dict[str, list[np.ndarray]] = {}
    unreadable, first = 0, ""
    for start, chunk in read_chunks(source, progress, 1):
        measured = measure_samples(pipeline, chunk, range(start, start + len(chunk)))
        for name, lengths in (measured.lengths | measured.longest).items():
            given = (measured.reasons == 0) & ((lengths > 0) | (not recipe.fields[name].optional))
            parts.setdefault(name, []).append(lengths[given])
        for at in np.flatnonzero(measured.reasons).tolist():
            if REASONS[measured.reasons[at]] not in _BY_THE_RECIPE:
                unreadable += 1
                for fault in () if first else collated(pipeline, [(start + at, chunk[at])]).faults:
                    first = f"{source.place(start + at)}, field {fault.field!r}: {fault.cause}"
    return Measurement({name: np.concatenate(each) for name, each in parts.items()}, unreadable, first)


def try_recipe(source: Data, recipe: Recipe, model: Model) -> str:
    """Why the finished recipe is of no use, if it rejects many samples. Else nothing."""
    pipeline, source = Pipeline(recipe, model.given, source.root), Data(source.dataset, recipe)
    indices = np.unique(np.linspace(0, (source.size or 1) - 1, _TRIED, dtype=np.int64)).tolist()
    reasons: Counter[str] = Counter()
    for start in range(0, len(indices), _CHUNK):
        some = indices[start : start + _CHUNK]
        codes = measure_samples(pipeline, list(map(source.sample, some)), some).reasons
        reasons.update(REASONS[code] for code in codes[codes > 0].tolist())
    del reasons["none"]
    if reasons.total() <= _MANY_REJECTED * len(indices):
        return ""
    share, reason = reasons.total() / len(indices), reasons.most_common(1)[0][0]
    return f"the recipe rejects {share:.0%} of the samples, mostly as {reason}. varlen check says why"
