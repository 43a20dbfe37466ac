"""One pass over a reader's part of a stream, a chunk at a time, from its start or from a place that a state names."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from varlen._util import internals
from varlen._util.draws import mix
from varlen.collate.pipeline import Pipeline
from varlen.io.in_memory import all_rows
from varlen.loading.copies import own_copy
from varlen.loading.datasets import SampleReader, size_of
from varlen.loading.failures import add_note
from varlen.loading.position import StreamMark
from varlen.loading.ranks import Reader
from varlen.loading.sources import hugging_face
from varlen.loading.workers import chunk_size
from varlen.sampling.order import hash_order


@dataclass
class Stream:
    """A stream, or in a mix also a data set. One that is read alone has no name, and one not mixed no share.

    A stream with a state of its own has one position, which overlapping passes hand to each other.

    Attributes:
        number: its place among the loader's streams.
        owner: the pass that read it last, and `fresh` its state before any did.
    """

    pipeline: Pipeline
    number: int
    name: str
    data: Any
    share: float | None
    owner: Cursor | None = None
    fresh: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return Stream, (self.pipeline, self.number, self.name, self.data, self.share)

    @property
    def splits_itself(self) -> bool:
        return isinstance(self.data, IterableDataset) and not hugging_face.is_hugging_face(self.data)

    def part(self, reader: Reader, epoch: int, mark: StreamMark) -> Iterable[object]:
        """The reader's samples, in the order of this epoch and lap. Those of a data set begin at the mark."""
        pipeline, data, seed = self.pipeline, self.data, self.pipeline.recipe.seed
        shuffles = pipeline.train and pipeline.recipe.batching.shuffle
        turn = mix(epoch, mark.lap) >> 34 if mark.lap else epoch  # the epoch to shuffle it for
        if self.splits_itself:
            if shuffles and hasattr(data, "set_epoch"):
                data.set_epoch(turn)
            # WebDataset's detshuffle counts the passes in its own process, so a new worker would count from 0 again.
            for stage in data.pipeline if type(data).__module__.startswith("webdataset.") else ():
                if type(stage).__name__ == "detshuffle":
                    stage.epoch = turn - 1 if shuffles else -1
            return data
        if isinstance(data, IterableDataset):
            shuffles = shuffles and hugging_face.is_rowwise(data, interleaved=True)
            own = hugging_face.part(data, reader, [seed, epoch] if epoch and shuffles else None, self.share is not None)
            if own is None:
                return ()
            own.set_epoch(turn if shuffles else self.data.epoch)
            return own
        size, chunk = size_of(data), chunk_size(pipeline)
        order = hash_order(size, seed, turn, self.number) if shuffles else np.arange(size)
        # In training, a data set that is too small for all readers is repeated.
        order = order[reader.part % (size or 1) if pipeline.train else reader.part :: reader.parts]
        chunks = (order[at : at + chunk].tolist() for at in range(mark.start - mark.lap_start, len(order), chunk))
        return chain.from_iterable(map(SampleReader(data).fetch, chunks))


class Cursor:
    """Reads from `mark` on. A stream with a state of its own goes straight there, and any other is read up to there."""

    def __init__(self, stream: Stream, reader: Reader, epoch: int, mark: StreamMark) -> None:
        self._stream, self._reader = stream, reader
        self._part: Any = stream.part(reader, epoch, mark)
        self._is_stateful = hasattr(self._part, "state_dict") and hasattr(self._part, "load_state_dict")
        self._is_shared, self._tables = self._is_stateful and stream.splits_itself, None
        if hugging_face.is_hugging_face(self._part):
            self._is_stateful = hugging_face.can_resume(self._part)
            with self._reading():
                self._tables = hugging_face.tables(self._part, stream.pipeline)
        self.exhausted, self._place = False, mark.start - mark.lap_start
        if mark.source is not None and self._is_stateful:
            self._open(mark.source, mark.skip)
        else:
            self._open(None, self._place if isinstance(stream.data, IterableDataset) else 0)

    def read(self, count: int) -> tuple[Sequence[object], object, int]:
        """The next `count` samples or the next table; and the stream's own state, from so many samples before them."""
        if self._is_shared and self._stream.owner is not self:
            self._open(None, self._place)
        state, skip = self._state, 0 if self._state is None else self._to_skip
        with self._reading():
            samples = self._next_table() if self._tables else self._next_rows(count)
        self._place += len(samples)
        self._state: object = copy.deepcopy(self._part.state_dict()) if self._is_stateful else None
        return samples, state, skip

    def close(self) -> None:
        """Leave the stream ready for a whole pass, though this one was restored or given up."""
        if self._stream.owner is self:
            self._stream.owner = None
            if not self.exhausted:
                self._part.load_state_dict(self._stream.fresh)

    def _open(self, state: object, skip: int) -> None:
        stream, part = self._stream, self._part
        if self._is_shared:
            if stream.owner is None:
                stream.fresh = copy.deepcopy(part.state_dict())
            else:
                part.load_state_dict(copy.deepcopy(stream.fresh))
            stream.owner = self
        self._state, self._to_skip = state, skip
        with self._reading():
            if state is not None:
                part.load_state_dict(copy.deepcopy(state))
            self._rows: Iterator[object] = iter(() if self._tables else part)

    def _reading(self) -> AbstractContextManager[None]:
        """Hide the worker from the stream, unless it is to split itself."""
        return nullcontext() if self._reader.sharded and self._stream.splits_itself else internals.worker_info_as(None)

    def _next_rows(self, count: int) -> list[object]:
        skip, self._to_skip = self._to_skip, 0
        samples: list[object] = []
        try:
            samples.extend(map(own_copy, islice(self._rows, skip, skip + count)))
        except Exception as error:
            # WebDataset says this in a reader for which no shard is left.
            if not (self._reader.parts > 1 and self._place == 0 and str(error).startswith("No samples found")):
                add_note(error, f"varlen: while reading sample {self._place + len(samples)} of the stream")
                raise
        self.exhausted = len(samples) < count
        return samples

    def _next_table(self) -> Sequence[object]:
        for table in self._tables or ():
            skip = min(self._to_skip, len(table))
            self._to_skip -= skip
            if skip < len(table):
                return all_rows(table.slice(skip))
        self.exhausted = True
        return []
