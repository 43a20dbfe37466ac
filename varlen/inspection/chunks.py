"""The data on its way through a recipe, a few samples at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from varlen.batch import layout_of
from varlen.collate.pipeline import Pipeline
from varlen.errors import MissingExtraError, SampleError, VarlenError
from varlen.forms.guard import column_names
from varlen.inspection.data import Data, Numbered
from varlen.io.tables.rows import BadRow
from varlen.kinds.lookup import common_type
from varlen.layout.contents import FieldLayout

_STEPS = 1 << 20  # a chunk is halved while one long sample would pad it to more steps than this


class Chunk:
    """A batch of numbered samples, in which nothing that is wrong with one of them is raised.

    Attributes:
        offered: every sample that could be read, by index, whether it was kept or not.
        samples, indices: those that the batch holds. A split sample is listed once for each piece.
        faults: what is wrong with the others.
    """

    def __init__(self, pipeline: Pipeline, some: Numbered, faults: list[SampleError] | None = None) -> None:
        self.pipeline, self.faults = pipeline, faults or []
        for index, bad in (each for each in some if type(each[1]) is BadRow):
            self.faults.append(SampleError(bad.error.cause, "corrupt_file", index=index))
            self.faults[-1].__cause__ = bad.error
        some = [each for each in some if type(each[1]) is not BadRow]
        self.offered = dict(some)
        self.work = pipeline.read([sample for _, sample in some], [index for index, _ in some], 0)
        self.batch = pipeline.finish(self.work, report=self.faults)
        self.faults.sort(key=lambda fault: fault.index or 0)
        self.samples, self.indices = [some[at][1] for at in self.batch.kept], self.batch.indices or []

    @cached_property
    def columns(self) -> list[str]:
        """The names that any of the kept samples has."""
        names = column_names(self.samples, common_type(self.samples))
        return sorted(name for name in names if isinstance(name, str))


class FieldRows:
    """One field of a chunk. A row is a sample, a piece of one, or one of its alternatives.

    Attributes:
        column: each row's value as its kind read it, before any cut or cast.
        owners, indices: each row's sample, as its place in the chunk and as its index in the data.
    """

    def __init__(self, chunk: Chunk, name: str) -> None:
        self.chunk, self.batch, self.name = chunk, chunk.batch, name
        self.member, self.group = chunk.pipeline.fields[name], chunk.pipeline.group_of[name]
        self.field, self.kind = self.member.field, self.member.kind
        rows = chunk.work.groups[self.group.name]
        rows = rows.key_by_key() if self.group.rows_by_key else rows
        self.column = rows.columns[self.group.members.index(self.member)]
        self.owners = np.arange(self.batch.size) if rows.owners is None else np.array(rows.owners, dtype=np.int64)
        self.indices = np.array(chunk.indices, dtype=np.int64)[self.owners]

    @cached_property
    def given(self) -> dict[int, Any]:
        """Each sample's value as the data set gave it, by index; of several parts, the first."""
        samples = self.chunk.samples
        return dict(zip(self.chunk.indices, self.member.reader.given(samples, common_type(samples))))

    @property
    def layout(self) -> FieldLayout:
        return layout_of(self.batch, self.name)

    def array(self, key: str | None = None) -> np.ndarray:
        """The field's data, or another output, for NumPy, which unlike torch wakes no threads for one quick look."""
        tensor = self.batch[key or self.name]
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def count(self, flags: np.ndarray) -> np.ndarray:
        """For each row, how many of its real steps are flagged. `flags` has the shape of the field's ids."""
        place = self.layout.place
        hits = np.flatnonzero(np.moveaxis(flags, self.field.out_axis, 1)[place.mask])
        return np.diff(np.searchsorted(hits, place.offsets()))


def chunks(pipeline: Pipeline, data: Data) -> Iterator[Chunk]:
    fields = pipeline.recipe.fields.values()
    count = min(1 if field.traits.spatial_axes else field.traits.samples_per_read // 2 for field in fields)
    if any("attention" in field.extras.values() for field in fields):
        count = min(count, 4)  # its mask is square
    for some in data.chunks(count, 0, _STEPS) if pipeline.concat or pipeline.splitting else data.chunks(count):
        yield from _bounded(pipeline, some)


class Unbatchable(SampleError):
    """A sample on which the collator fails in a way that `on_error: reject` does not catch."""


def _bounded(pipeline: Pipeline, some: Numbered) -> Iterable[Chunk]:
    """The samples as one chunk, or in halves: to keep it small, or to find the one that no batch can hold."""
    try:
        if len(some) == 1 or len(some) * _longest(pipeline, some) <= _STEPS:
            return [Chunk(pipeline, some)]
    except MissingExtraError:
        raise
    except Exception as error:
        if len(some) == 1:
            cause = str(error) if isinstance(error, VarlenError) else f"it raised {error!r}. Fix the code that reads it"
            return [Chunk(pipeline, [], [Unbatchable(cause, index=some[0][0])])]
    return (chunk for half in (some[: len(some) // 2], some[len(some) // 2 :]) for chunk in _bounded(pipeline, half))


def _longest(pipeline: Pipeline, some: Numbered) -> int:
    """About the most steps in a sample, from a look at the values alone."""
    samples, longest = [sample for _, sample in some if sample is not None and type(sample) is not BadRow], 0
    for member in pipeline.fields.values():
        if member.leads and (not member.field.length.max or member.field.length.splits):
            for part in range(len(member.reader.inputs)):
                values = member.reader.given(samples, common_type(samples), part)
                sized = (len(value) for value in values if type(value) in (str, list) or getattr(value, "ndim", 0) > 0)
                longest = max(longest, max(sized, default=0))
    return longest
