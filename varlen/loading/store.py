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
from collections.abc import Sequence
from itertools import accumulate, groupby

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.draws import Draws
from varlen.collate.groups import FieldGroup
from varlen.collate.pipeline import Pipeline
from varlen.collate.work import GroupRows, Work
from varlen.errors import SampleError
from varlen.forms import ColumnGuard
from varlen.io.arrow import RowBatch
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
        groups = {
            name: list(map(Column.concatenate, zip(*(part.groups[name] for part in parts)))) for name in parts[0].groups
        }
        return cls(groups, [chunk for part in parts for chunk in part.chunks])

    def rows(self, group: FieldGroup, places: Sequence[int]) -> GroupRows:
        """One group's rows of the samples at these places, in this order."""
        if group.name not in self.groups:
            return self._read_again(group, places)
        rows = GroupRows(self.groups[group.name])
        if (firsts := self._first_rows.get(group.name)) is None:
            return rows.select(places)
        return rows.with_alternatives([range(firsts[at], firsts[at + 1]) for at in places])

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
        self._epoch: int | None = None
        is_whole = not (pipeline.splitting or pipeline.concat or pipeline.transforms or tokens)
        self._is_light = is_whole and all(is_kept(each) and each.leader.field.dtype for each in pipeline.groups)
        if tokens:
            _ = tokens.index  # opens the files here, so that forked workers share them
        if reader:
            reader.open_columns(pipeline)

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.pipeline, self._reader, self._tokens, self._guard)

    @property
    def can_read_ahead(self) -> bool:
        """Whether reading samples before their batch is due changes nothing, and takes little memory."""
        table = self._reader.table if self._reader and self._is_light else None
        return table is not None and not table.can_change

    def keep(self, indices: Sequence[int], buffer: ReadSamples) -> None:
        self._buffer, self._places = buffer, dict(zip(indices, range(len(indices))))

    def read(self, indices: Sequence[int], epoch: int, pieces: Sequence[int] = ()) -> Work:
        """`pieces` says how many each sample has, where a field splits. Those with several are kept for the epoch."""
        if self._reader and epoch != self._epoch:  # so that transforms run again, and changed values are noticed
            self._reader.check_unchanged()
            self._epoch, self._long, self._memory = epoch, dict[int, ReadSamples](), _Memory()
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
        positions = [position for position, index in enumerate(indices) if index in self._long]
        parts = [self._long[indices[position]] for position in positions]
        if missing := [position for position, index in enumerate(indices) if index not in self._long]:
            fresh = self._read_afresh([indices[position] for position in missing], epoch, to_keep=True)
            parts.append(ReadSamples({name: rows.columns for name, rows in fresh.groups.items()}))
            positions += (own := [missing[position] for position in fresh.kept])
            work.faults = {missing[position]: fault for position, fault in fresh.faults.items()}
            for at, position in enumerate(own):
                if pieces[position] > 1:
                    self._keep_long(indices[position], parts[-1], at, pieces[position])
        work.kept = sorted(positions)
        return ReadSamples.join(parts), sorted(range(len(positions)), key=positions.__getitem__)

    def _read_afresh(self, indices: Sequence[int], epoch: int, to_keep: bool = False) -> Work:
        samples = self._reader.fetch(indices, to_keep) if self._reader else []
        if self._guard:
            self._guard.check(samples, indices)
        return self.pipeline.read(samples, indices, epoch, self._tokens)

    def _keep_long(self, index: int, read: ReadSamples, at: int, pieces: int) -> None:
        pipeline, memory = self.pipeline, self._memory
        if memory.size > MOST_BYTES and pieces < _PIECES_WORTH_A_FILE:
            return
        groups = {group.name: read.rows(group, [at]).columns for group in pipeline.groups}
        memory.size += _BYTES_OF_A_FIELD * len(pipeline.fields)
        with contextlib.suppress(OSError):  # with no room on the disk either, the sample is read again
            for group in pipeline.groups:
                for member, column in zip(group.members, groups[group.name]):
                    is_new = member.name in pipeline.transforms or member.name in pipeline.tokenizers
                    if member.kind.sequence and (is_new or not (self._reader and self._reader.in_memory)):
                        column.values = list(map(memory.copy, column.values))
            self._long[index] = ReadSamples(groups)


class _Memory:
    """Copies that the data set cannot change. Past `MOST_BYTES` they lie in temporary files without a name."""

    def __init__(self) -> None:
        self.size, self._free = 0, np.zeros(0, np.uint8)  # the rest of the last file

    def copy(self, value: object) -> object:
        for place in getattr(value, "held", ()):  # a stack stays lazy, and reads from a copy of its arrays
            place[0] = self.copy(place[0])
        if type(value) is list and value:
            with contextlib.suppress(SampleError):  # fill names what is wrong with it
                value = as_array(value)
        if _is_mapped(value):
            return value
        if not isinstance(value, np.ndarray) or self.size <= MOST_BYTES:
            self.size += getattr(value, "nbytes", 0)
            return value.copy() if isinstance(value, np.ndarray) else value
        if value.nbytes > len(self._free):
            size = max(value.nbytes, _SEGMENT)
            if shutil.disk_usage(tempfile.gettempdir()).free < 8 * size:
                raise OSError("the temporary folder is nearly full")
            with tempfile.TemporaryFile() as file:
                if hasattr(os, "posix_fallocate"):  # writing through a map to a full disk would kill the process
                    os.posix_fallocate(file.fileno(), 0, size)
                self._free = np.memmap(file, shape=size)
        kept = np.ndarray(value.shape, value.dtype, self._free)
        kept[...], self._free = value, self._free[-(-value.nbytes // 64) * 64 :]
        return kept


def _select(samples: Sequence[object], places: Sequence[int]) -> Sequence[object]:
    if isinstance(samples, RowBatch):
        return samples.select(places)
    return [samples[at] for at in places]


def _compact_ids(ids: object) -> object:
    """A list with anything but small whole numbers stays as it is, for the collator to judge."""
    if type(ids) is list and len(ids) > _LONG_LIST:
        with contextlib.suppress(TypeError, OverflowError):
            return np.frombuffer(array("i", ids), dtype=np.int32)
    return ids


def _is_mapped(value: object) -> bool:
    """Whether an array is a view of a mapped file or of Arrow's memory, and so costs none of its own."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return isinstance(value, mmap.mmap) or type(value).__module__.startswith("pyarrow")
