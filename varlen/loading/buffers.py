"""Reading a stream one buffer at a time, from its start or from a buffer that a state names."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

from torch.utils.data._utils import worker as torch_worker

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import digests
from varlen.loading.lengths import Lengths, joined
from varlen.loading.workers import chunk_size
from varlen.sampling.progress import BufferMark


@dataclass(frozen=True)
class Buffer:
    """A stretch of a stream, measured.

    Attributes:
        mark: what finds it again: its `start` in the stream, the `size` asked for, a `check` of
            its lengths, and the `source`'s own state at its start, if it has one.
        samples: the kept ones, by their position in the buffer.
    """

    mark: BufferMark
    samples: dict[int, Any]
    lengths: Lengths
    last: bool


def read_buffers(pipeline: Pipeline, source: Any, size: int, mark: BufferMark | None) -> Iterator[Buffer]:
    """Buffers of `size` kept samples. The last takes in a tail of up to a quarter more.

    With a `mark`, the first is the buffer that it names. A source with a state of its own goes
    straight there. Any other, or one whose state turns out to lead elsewhere, is read from its start.
    """
    with closing(_Reader(source, mark)) as reader:
        buffer = reader.buffer(pipeline, size if mark is None else mark.size)
        if mark is None or mark.check == buffer.mark.check:
            yield buffer
            while not buffer.last:
                yield (buffer := reader.buffer(pipeline, size))
            return
    if mark.source is None:
        raise VarlenError(
            f"from sample {mark.start} on, the stream does not give what it gave when the state was "
            "saved. It is another data set, or its order is not repeatable: seed its shuffling"
        )
    yield from read_buffers(pipeline, source, size, mark._replace(source=None))


@contextmanager
def seen_as(info: Any) -> Iterator[None]:
    """Make `get_worker_info()` give `info`. With None, a source that splits itself among workers gives everything."""
    own, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = own


def is_hugging_face(source: Any) -> bool:
    return any(base.__module__ == "datasets.iterable_dataset" for base in type(source).__mro__)


class _Reader:
    """One pass over a source. It reads a little ahead, to know the last buffer before planning it."""

    def __init__(self, source: Any, mark: BufferMark | None) -> None:
        self._source, self._start = source, 0 if mark is None else mark.start
        self._stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        if is_hugging_face(source) and _shuffles(getattr(source, "_ex_iterable", None)):
            self._stateful = False
        self._state = mark.source if mark and self._stateful else None
        self._fresh = self._snapshot()
        self._ahead: list[Any] = []
        self._exhausted = False
        if self._state is not None:
            source.load_state_dict(copy.deepcopy(self._state))
        with seen_as(None):
            self._items = iter(source)
            if self._state is None:
                next(islice(self._items, self._start, self._start), None)

    def buffer(self, pipeline: Pipeline, size: int) -> Buffer:
        start, state = self._start, self._state
        samples: dict[int, Any] = {}
        parts = []

        def keep(read: list[Any]) -> None:
            part = pipeline.measure(read, list(range(self._start, self._start + len(read))))
            samples.update(compress(enumerate(read, self._start - start), part.reasons == 0))
            parts.append(part)
            self._start += len(read)

        while len(samples) < size and (self._ahead or not self._exhausted):
            keep(self._take(min(size - len(samples), chunk_size(pipeline))))
        # After a change of size, samples read ahead may be left, and the source's state is past them.
        self._state = None if self._ahead else self._snapshot()
        self._ahead = self._take(max(len(self._ahead), size // 4 + 1))
        last = self._exhausted
        if last:
            keep(self._take(len(self._ahead)))
        lengths = joined(pipeline, parts)
        check = digests.of_arrays([lengths.rejected, *(lengths[name] for name in lengths.fields)])
        return Buffer(BufferMark(start, size, check, state), samples, lengths, last)

    def close(self) -> None:
        """Leave the source ready for a whole pass, though this one was restored or given up."""
        if is_hugging_face(self._source):
            self._source.load_state_dict({})  # it would start from a loaded state in every later pass
        elif self._stateful and not self._exhausted:
            self._source.load_state_dict(self._fresh)

    def _take(self, count: int) -> list[Any]:
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        if not self._exhausted:
            with seen_as(None):
                taken.extend(islice(self._items, count - len(taken)))
            self._exhausted = len(taken) < count
        return taken

    def _snapshot(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._stateful else None


def _shuffles(stage: Any) -> bool:
    """Whether a Hugging Face stream has a shuffle buffer, whose samples its state would lose."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(_shuffles(e) for e in inner if e is not None)
