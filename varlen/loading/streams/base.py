"""What replicated and sharded streams have in common: their state, and the job that their readers run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.errors import RecipeError, VarlenError
from varlen.loading import digests
from varlen.loading.batch_source import Run
from varlen.loading.channel import Channel
from varlen.loading.ranks import Rank, Ranks, topic_of
from varlen.loading.streams import hugging_face
from varlen.loading.streams.buffers import Buffer
from varlen.loading.streams.cursor import StreamOwner
from varlen.loading.workers import Job, Result, Task, chunk_size
from varlen.sampling.progress import Position, Progress, WorldSizeHistory, whole_number
from varlen.sampling.rank_epoch import StepRecord
from varlen.sampling.state import LATEST_VERSION, Identity, read_state, write_state

Planned = TypeVar("Planned")


@dataclass(frozen=True)
class PassSpec:
    """All that a reader, persistent or new, must know to make a pass's plans.

    Attributes:
        number: tells the loader's passes apart.
        follows_budget: whether a buffer may grow past `buffer_size`.
        version: that of the states that the pass gives.
    """

    number: int
    start: Position
    rank: Rank
    buffer_size: int
    follows_budget: bool
    version: int


class BufferBatch(NamedTuple):
    """One batch of a buffer, not yet collated.

    Attributes:
        items: None where the last buffer has no batch to give, only a record.
        batches_left, items_left: what the buffer has for this rank after it.
    """

    buffer: Buffer
    items: list[int] | None
    record: StepRecord
    batches_left: int = 0
    items_left: int = 0


def planned_batches(
    buffers: Iterator[Buffer], epoch: int, rank: Rank, history: WorldSizeHistory
) -> Generator[BufferBatch, None, None]:
    """A rank's batches of each buffer. `history` says how many of the first buffer's were taken."""
    for buffer in buffers:
        plan = buffer.planner.plan(epoch, *rank, history)
        taken = plan.history[-1][1]
        batches_left, items_left = len(plan.batches) - taken, int(plan.batches.sizes[taken:].sum())
        for items, after in plan:
            batches_left, items_left = batches_left - 1, items_left - len(items)
            position = Position(epoch, after.history, after.ended and buffer.last, buffer.mark)
            yield BufferBatch(buffer, items, plan.record(position), batches_left, items_left)
        if buffer.last and not plan.batches:
            yield BufferBatch(buffer, None, plan.record(Position(epoch, plan.history, True, buffer.mark)))
        elif not (plan.batches or history):
            raise VarlenError(
                f"a buffer of {buffer.samples.kept_samples} samples does not make one round of batches, so "
                "batching.drop_last would drop the whole stream. Raise buffer_size"
            )
        history = ()


class StreamJob(Job[Task, Result], Generic[Task, Result, Planned]):
    """Keeps each pass's place in the stream from one task to the next."""

    def __init__(self, pipeline: Pipeline, dataset: IterableDataset[object]) -> None:
        super().__init__(pipeline, dataset)
        self._passes: dict[int, Generator[Planned, None, None]] = {}
        self._owner = StreamOwner()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_passes": {}, "_owner": StreamOwner()}

    def close(self, number: int) -> None:
        if number in self._passes:
            self._passes.pop(number).close()

    def _begin(self, number: int, batches: Generator[Planned, None, None]) -> None:
        # A worker serves one pass at a time, and is not told when one is given up.
        for earlier in list(self._passes) if get_worker_info() else [number]:
            self.close(earlier)
        self._passes[number] = batches

    def _table_rows(self) -> int | None:
        """The rows of each Arrow table, where the stream may be read as tables."""
        if hugging_face.is_hugging_face(self.dataset) and not hugging_face.format_shows(self.dataset, self.pipeline):
            return chunk_size(self.pipeline)
        return None

    def _shuffles(self) -> bool:
        return self.pipeline.train and self.pipeline.recipe.batching.shuffle


class StreamSource(ABC, Generic[Task, Result]):
    """A stream as a loader's source of batches."""

    kind: ClassVar[str]
    job: Job[Task, Result]

    def __init__(self, job: StreamJob[Task, Result, Planned], ranks: Ranks, buffer_size: int | None) -> None:
        if job.pipeline.train and job.pipeline.recipe.batching.mix:
            raise RecipeError(
                "batching.mix: a stream cannot be mixed, because its size is not known. Mix map-style data sets, "
                "or leave mix out and use datasets.interleave_datasets"
            )
        self.job, self._close_pass = job, job.close
        self.progress = Progress()
        self._pipeline, self._ranks = job.pipeline, ranks
        self._buffer_size = None if buffer_size is None else whole_number("buffer_size", buffer_size, 1)
        self._version = LATEST_VERSION
        self._begun = self._finished = 0  # passes

    @abstractmethod
    def batches(self, start: Position, run: Run[Task, Result]) -> Iterator[tuple[Batch | None, StepRecord]]: ...

    def state_dict(self) -> dict[str, object]:
        return write_state(self.progress.now, self._identity, self._version)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        position = read_state(digests.upgrade_state(state, self._pipeline), self._identity)
        self._check(position)
        self.progress.restore(position)
        # A run that began under version 1 goes on with that version's buffers.
        self._version = whole_number("version", state["version"])

    def _check(self, position: Position) -> None:
        """Refuse a position that this loader cannot go on from."""

    @cached_property
    def _identity(self) -> Identity:
        return Identity(digests.of_epoch(self._pipeline), self.kind)

    @contextmanager
    def _new_pass(self, start: Position) -> Iterator[tuple[PassSpec, Channel | None]]:
        self._begun += 1
        size = self._buffer_size or min(each.kind.stream_buffer for each in self._pipeline.fields.values())
        follows_budget = self._buffer_size is None and self._version > 1
        spec = PassSpec(self._begun, start, self._ranks.current(), size, follows_budget, self._version)
        try:
            with self._ranks.during_pass(topic_of(self._pipeline, self.kind)) as channel:
                yield spec, channel
        finally:
            self._close_pass(spec.number)
