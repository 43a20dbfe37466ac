"""The store: where a batch gets its samples, so that what was read once is not read again.

It looks in three places. Samples that it keeps are served as the collator read them: those of a stream's buffer, and
those of a data set whose other pieces are still to come. Any other is fetched from the data set, and its texts are
looked up in the token files that measuring wrote.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, groupby

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.draws import Draws
from varlen.collate.groups import FieldGroup, GroupRows
from varlen.collate.pipeline import Pipeline
from varlen.collate.work import Work
from varlen.errors import SampleError
from varlen.forms import ColumnGuard
from varlen.io.arrow import RowBatch
from varlen.io.ragged import Ragged
from varlen.kinds.lookup import common_type
from varlen.layout.columns import Column
from varlen.loading.cache.tokens import TokenStore
from varlen.loading.datasets import SampleReader

MOST_BYTES = 512 << 20
"""The memory that one process spends on split samples. Past it, their arrays go to a temporary file."""

_BYTES_OF_A_FIELD = 1024  # the objects around a value
_PIECES_WORTH_A_FILE = 8  # a sample with fewer is read again for each of its batches
_SEGMENT = 256 << 20
_LONG_LIST = 256  # a longer list of ids is kept as an array, in a ninth of the memory


def is_kept(group: FieldGroup) -> bool:
    """Whether a buffer keeps the group as it was read. Media is read again, because it is large once decoded."""
    return group.leader.kind.tokenized or not group.leader.kind.sequence or group.leader.field.length.splits


class ReadSamples:
    """Samples as the collator read them: some or all of their field groups, and what the others are read from.

    Attributes:
        chunks: the samples themselves, in the lists or tables that they came in. None are kept if all groups are.
    """

    def __init__(self, groups: dict[str, list[Column]], chunks: Sequence[Sequence[object]] = ()) -> None:
        self.groups, self.chunks = groups, chunks
        self._starts = list(accumulate(map(len, chunks), initial=0))
        self._first_rows = {
            name: list(accumulate(counts, initial=0))
            for name, columns in groups.items()
            if (counts := columns[0].counts) is not None
        }

    @classmethod
    def of(cls, pipeline: Pipeline, work: Work, samples: Sequence[object]) -> ReadSamples:
        """What a buffer keeps of the samples in `work`, which has dropped those that are at fault."""
        groups = {group.name: work.groups[group.name].columns for group in pipeline.groups if is_kept(group)}
        for name in pipeline.tokenizers.keys() & groups.keys():
            column = groups[name][0]
            if type(column.values) is list and max(column.lengths, default=0) > _LONG_LIST:
                column.values = list(map(_compact_ids, column.values))
        return cls(groups, () if len(groups) == len(pipeline.groups) else [_select(samples, work.kept)])

    @classmethod
    def join(cls, parts: Sequence[ReadSamples]) -> ReadSamples:
        groups = {name: list(map(_joined, zip(*(part.groups[name] for part in parts)))) for name in parts[0].groups}
        return cls(groups, [chunk for part in parts for chunk in part.chunks])

    def rows(self, group: FieldGroup, places: Sequence[int]) -> GroupRows:
        """One group's rows of the samples at these places, in this order."""
        if group.name not in self.groups:
            return self._read_again(group, places)
        if (firsts := self._first_rows.get(group.name)) is None:
            return GroupRows([_taken(column, places, None) for column in self.groups[group.name]])
        rows = [row for at in places for row in range(firsts[at], firsts[at + 1])]
        counts = [firsts[at + 1] - firsts[at] for at in places]
        owners = np.repeat(np.arange(len(counts)), counts).tolist()
        return GroupRows([_taken(column, rows, counts) for column in self.groups[group.name]], owners=owners)

    def samples_at(self, places: Sequence[int]) -> list[Sequence[object]]:
        """The samples at these ascending places, chunk by chunk."""
        by_chunk = groupby(places, lambda place: bisect_right(self._starts, place) - 1) if self.chunks else ()
        return [_select(self.chunks[at], [place - self._starts[at] for place in own]) for at, own in by_chunk]

    def _read_again(self, group: FieldGroup, places: Sequence[int]) -> GroupRows:
        distinct, order = np.unique(places, return_inverse=True)
        read = [group.read(samples, common_type(samples), None) for samples in self.samples_at(distinct.tolist())]
        return ReadSamples.join([ReadSamples({group.name: rows.columns}) for rows in read]).rows(group, order.tolist())


class Store:
    """Gives samples by index, as `Pipeline.read` would. A copy in another process keeps nothing at first.

    Args:
        reader, tokens: for a data set. A stream's buffer has neither, and only what it is told to `keep`.
        guard: where the loader did not measure the data set, and so has not seen its columns.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        reader: SampleReader | None = None,
        tokens: TokenStore | None = None,
        guard: ColumnGuard | None = None,
    ) -> None:
        self.pipeline, self._reader, self._tokens, self._guard = pipeline, reader, tokens, guard
        self._buffer: ReadSamples | None = None
        self._places: dict[int, int] = {}  # in the buffer, by index
        self._long: dict[int, ReadSamples] = {}
        self._epoch, self._size = 0, 0
        self._overflow = _Overflow()
        if tokens:
            _ = tokens.index  # opens the files here, so that forked workers share them
        if reader and isinstance(no_rows := reader.fetch([]), RowBatch):
            pipeline.read(no_rows, [], 0)  # opens the columns here, so that forked workers need not in every epoch

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.pipeline, self._reader, self._tokens, self._guard)

    def keep(self, indices: Sequence[int], buffer: ReadSamples) -> None:
        self._buffer, self._places = buffer, dict(zip(indices, range(len(indices))))

    def read(self, indices: Sequence[int], epoch: int, pieces: Sequence[int] = ()) -> Work:
        """`pieces` says how many each sample has, where a field splits. Those with several are kept for the epoch."""
        if not (indices and (self._buffer or pieces)):
            return self._read_afresh(indices, epoch)
        work = Work(len(indices), indices, Draws(self.pipeline.recipe.seed, epoch, indices))
        if self._buffer:
            samples, places = self._buffer, list(map(self._places.__getitem__, indices))
        else:
            samples, places = self._read_long(work, indices, epoch, pieces)
        work.groups = {group.name: samples.rows(group, places) for group in self.pipeline.groups}
        return work

    def everything(self, index: int) -> list[object]:
        """All that the buffer has of one sample."""
        buffer = self._buffer
        assert buffer
        kept = [buffer.rows(group, [self._places[index]]) for group in filter(is_kept, self.pipeline.groups)]
        values = [list(column.values) for rows in kept for column in rows.columns]
        return [*values, *(sample for chunk in buffer.samples_at([self._places[index]]) for sample in chunk)]

    def _read_long(
        self, work: Work, indices: Sequence[int], epoch: int, pieces: Sequence[int]
    ) -> tuple[ReadSamples, list[int]]:
        """The samples that are kept, joined with the others, and the place there of each entry of `work`."""
        if epoch != self._epoch:  # so that transforms run again, and changed values are noticed
            self._long, self._epoch, self._size, self._overflow = {}, epoch, 0, _Overflow()
        positions = [position for position, index in enumerate(indices) if index in self._long]
        parts = [self._long[indices[position]] for position in positions]
        if missing := [position for position, index in enumerate(indices) if index not in self._long]:
            fresh = self._read_afresh([indices[position] for position in missing], epoch)
            parts.append(ReadSamples({name: rows.columns for name, rows in fresh.groups.items()}))
            positions += (own := [missing[position] for position in fresh.kept])
            work.faults = {missing[position]: fault for position, fault in fresh.faults.items()}
            faulty = _faulty(fresh.groups.values())
            for at, position in enumerate(own):
                if pieces[position] > 1 and at not in faulty:
                    self._keep_long(indices[position], parts[-1], at, pieces[position])
        work.kept = sorted(positions)
        return ReadSamples.join(parts), sorted(range(len(positions)), key=positions.__getitem__)

    def _read_afresh(self, indices: Sequence[int], epoch: int) -> Work:
        samples = self._reader.fetch(indices) if self._reader else []
        if self._guard:
            self._guard.check(samples, indices)
        return self.pipeline.read(samples, indices, epoch, self._tokens)

    def _keep_long(self, index: int, read: ReadSamples, at: int, pieces: int) -> None:
        is_full = self._size > MOST_BYTES
        if is_full and pieces < _PIECES_WORTH_A_FILE:
            return
        assert self._reader
        groups = {group.name: read.rows(group, [at]).columns for group in self.pipeline.groups}
        with contextlib.suppress(OSError):  # with no room on the disk either, the sample is read again
            for group in self.pipeline.groups:
                for member, column in zip(group.members, groups[group.name]):
                    self._size += _BYTES_OF_A_FIELD
                    is_new = member.name in self.pipeline.transforms or member.name in self.pipeline.tokenizers
                    if member.kind.sequence and (is_new or not self._reader.in_memory):
                        column.values, column.form = [self._own(value, is_full) for value in column.values], None
            self._long[index] = ReadSamples(groups)

    def _own(self, value: object, is_full: bool) -> object:
        """The value in memory that the data set cannot change. Views of files cost none, and stay as they are."""
        if type(value) is list and value:
            with contextlib.suppress(SampleError):  # fill names what is wrong with it
                value = as_array(value)
        if not isinstance(value, np.ndarray) or _is_mapped(value):
            self._size += 0 if _is_mapped(value) else getattr(value, "nbytes", 0)
            return value
        if is_full:
            return self._overflow.add(value)
        self._size += value.nbytes
        return value.copy()


class _Overflow:
    """Keeps arrays in temporary files without a name, which last as long as a view of them does."""

    def __init__(self) -> None:
        self._free = 0

    def add(self, values: np.ndarray) -> np.ndarray:
        size = -(-values.nbytes // 64) * 64 or 64
        if size > self._free:
            if shutil.disk_usage(tempfile.gettempdir()).free < 8 * max(size, _SEGMENT):
                raise OSError("the temporary folder is nearly full")
            with tempfile.TemporaryFile() as file:
                # Reserved first: writing through a map to a full disk would kill the process.
                getattr(os, "posix_fallocate", lambda fd, _, size: os.ftruncate(fd, size))(
                    file.fileno(), 0, max(size, _SEGMENT)
                )
                self._segment = mmap.mmap(file.fileno(), 0)
            self._free = len(self._segment)
        self._free -= size
        kept = np.ndarray(values.shape, values.dtype, self._segment, self._free)
        kept[...] = values
        return kept


def _joined(columns: Sequence[Column]) -> Column:
    """Ids that lie in Arrow's memory or a token file stay flat, which spares fill an array for each."""
    if len(columns) == 1:
        return columns[0]
    flat = [column.values for column in columns if type(column.values) is Ragged]
    if len(flat) < len(columns) or (values := Ragged.join(flat)) is None:
        return Column.concatenate(columns)
    joined = Column.concatenate([Column((), c.lengths, c.marks, c.faults, c.absent, c.counts) for c in columns])
    joined.values = values
    return joined


def _taken(column: Column, rows: Sequence[int], counts: list[int] | None) -> Column:
    """`Column.select`, which also keeps the faults, and flat values flat."""
    values, lengths = column.values, list(map(column.lengths.__getitem__, rows))
    return Column(
        values.take(rows, lengths) if type(values) is Ragged else list(map(values.__getitem__, rows)),
        lengths,
        column.marks and list(map(column.marks.__getitem__, rows)),
        column.faults and {at: column.faults[row] for at, row in enumerate(rows) if row in column.faults},
        column.absent and frozenset(at for at, row in enumerate(rows) if row in column.absent),
        counts,
    )


def _select(samples: Sequence[object], places: Sequence[int]) -> Sequence[object]:
    if isinstance(samples, RowBatch):
        return samples.select(places)
    return [samples[at] for at in places]


def _faulty(groups: Collection[GroupRows]) -> set[int]:
    faults = ((rows.owners, row) for rows in groups for column in rows.columns for row in column.faults)
    return {row if owners is None else owners[row] for owners, row in faults}


def _compact_ids(ids: object) -> object:
    """A list with anything but small whole numbers stays as it is, for the collator to judge."""
    if type(ids) is list and len(ids) > _LONG_LIST:
        with contextlib.suppress(TypeError, OverflowError):
            return np.frombuffer(array("i", ids), dtype=np.int32)
    return ids


def _is_mapped(value: object) -> bool:
    """Whether an array is a view of a mapped file or of Arrow's memory."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return isinstance(value, mmap.mmap) or type(value).__module__.startswith("pyarrow")
