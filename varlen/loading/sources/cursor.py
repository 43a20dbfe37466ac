"""One pass over a stream, a chunk of samples at a time, from its start or from a place that a state names."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from varlen._util import internals
from varlen.io.in_memory import all_rows
from varlen.loading.copies import own_copy
from varlen.loading.failures import add_note
from varlen.loading.position import StreamMark
from varlen.loading.sources import hugging_face
from varlen.loading.sources.hugging_face import Reader


@dataclass
class NamedStream:
    """A stream, or in a mix also a data set. One that is read alone has no name, and one not mixed no share.

    A stream with a state of its own has one position, which overlapping passes hand to each other.

    Attributes:
        owner: the pass that read it last, and `fresh` its state before any did.
    """

    name: str
    data: Any
    share: float | None
    owner: Cursor | None = None
    fresh: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return NamedStream, (self.name, self.data, self.share)

    @property
    def splits_itself(self) -> bool:
        return isinstance(self.data, IterableDataset) and not hugging_face.is_hugging_face(self.data)


class Cursor:
    """Reads a stream from `mark` to its end.

    A stream with a state of its own goes straight there. Any other is read again up to there.

    Args:
        part: what this pass reads of the stream. That of a `datasets` stream is a copy that no other pass uses.
        reader: None unless the stream is sharded.
        table_rows: read Arrow tables of so many rows, if the part has them.
    """

    def __init__(
        self, stream: NamedStream, part: Any, mark: StreamMark, reader: Reader | None, table_rows: int | None = None
    ) -> None:
        self._stream, self._part, self._reader, self._table_rows = stream, part, reader, table_rows
        if hugging_face.is_hugging_face(part):
            self._is_stateful = hugging_face.can_resume(part)
        else:
            self._is_stateful = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        self.exhausted, self._place = False, mark.start - mark.lap_start
        if mark.source is not None and self._is_stateful:
            self._open(mark.source, mark.skip)
        else:  # a data set's part begins at the mark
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

    @property
    def _is_shared(self) -> bool:
        return self._is_stateful and self._stream.splits_itself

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
            self._tables = hugging_face.tables(part, self._table_rows) if self._table_rows else None
            if state is not None:
                part.load_state_dict(copy.deepcopy(state))
            self._rows: Iterator[object] = iter(() if self._tables else part)

    def _reading(self) -> AbstractContextManager[None]:
        """Hide the worker from the stream, unless it is to split itself."""
        return nullcontext() if self._reader and self._stream.splits_itself else internals.worker_info_as(None)

    def _next_rows(self, count: int) -> list[object]:
        skip, self._to_skip = self._to_skip, 0
        samples: list[object] = []
        try:
            samples.extend(map(own_copy, islice(self._rows, skip, skip + count)))
        except Exception as error:
            # WebDataset says this in a reader for which no shard is left.
            may_be_empty = self._reader and self._reader.total > 1 and self._place == 0
            if not (may_be_empty and str(error).startswith("No samples found")):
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
