"""Batching an `IterableDataset`, whose lengths are not known ahead.

The stream is cut into buffers, and each buffer is planned as a small data set of its own. Every
worker of every rank reads the whole stream and so makes the same plans; it collates only its own
steps. That costs reading, and buys what otherwise takes communication: ranks end together, no
sample is lost or repeated, and one small state serves any number of workers and ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import digests
from varlen.loading.buffers import Buffer, is_hugging_face, read_buffers, seen_as
from varlen.loading.feeds import Run, collate
from varlen.loading.lengths import planner_inputs, promised
from varlen.loading.ranks import Ranks
from varlen.loading.workers import Job, chunk_size
from varlen.sampling.planner import EpochPlanner
from varlen.sampling.progress import Position, Progress, whole_number
from varlen.sampling.rank_epoch import StepRecord
from varlen.sampling.state import Identity, read_state, write_state

CHUNKS_IN_A_BUFFER = 16


@dataclass(frozen=True)
class _Pass:
    """All that a worker, persistent or new, must know to repeat a pass's plans."""

    number: int
    start: Position
    rank: int
    world_size: int
    buffer_size: int


class StreamFeed:
    """Gives the workers a ticket for each step, until one answers that the stream has ended."""

    def __init__(self, pipeline: Pipeline, source: Any, ranks: Ranks, buffer_size: int | None) -> None:
        default = CHUNKS_IN_A_BUFFER * chunk_size(pipeline)
        self._buffer_size = whole_number("buffer_size", default if buffer_size is None else buffer_size, 1)
        self._job = _Streaming(pipeline, source)
        self.job: Job = self._job
        self.progress, self._ranks, self._passes = Progress(), ranks, 0

        self._identity = Identity(digests.of_epoch(pipeline), "stream")

    def state_dict(self) -> dict[str, Any]:
        return write_state(self.progress.now, self._identity)

    def load_state_dict(self, state: Any) -> None:
        self.progress.restore(read_state(digests.upgrade_state(state, self.job.pipeline), self._identity))

    def batches(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, StepRecord]]:
        rank, world_size = self._ranks.current()
        # Whole rounds of full batches, so that a buffer's end leaves nothing over.
        full_round = (self.job.pipeline.recipe.batching.batch_size or 1) * world_size
        self._passes += 1
        this = _Pass(self._passes, start, rank, world_size, max(self._buffer_size // full_round, 1) * full_round)
        before = None
        with closing(self._job):
            for result in run((this, step) for step in itertools.count()):
                if result is None or not _follows(before, result[1].position):
                    raise VarlenError(
                        "the stream gave two workers different samples, so some would be lost and others "
                        "repeated. It must give the same samples wherever it is read: seed its shuffling"
                    )
                if before is None:
                    self._compare_ranks(result[1].position)
                yield result
                if (before := result[1].position).ended:
                    return

    def _compare_ranks(self, position: Any) -> None:
        mark = position.buffer
        if channel := self._ranks.channel("stream"):
            channel.compare(
                f"{position.epoch}/{mark.start}",
                mark.check,
                "the stream gives this rank other samples than another. build_loader shards it, so it must not "
                "split itself by rank, and its shuffling must have the same seed on every rank",
            )


def _follows(before: Any, after: Any) -> bool:
    """Whether two successive steps come from one reading of the stream: in one buffer, or opening a later one."""
    if before is None:
        return True
    if before.buffer.start == after.buffer.start:
        return before.buffer.check == after.buffer.check
    return before.buffer.start < after.buffer.start


class _Streaming(Job):
    """Goes through a pass's steps, and collates those for which it gets a ticket."""

    def __init__(self, pipeline: Pipeline, dataset: Any) -> None:
        super().__init__(pipeline, dataset)
        self._steps: Generator[Any, None, None] | None = None
        self._pass = self._next = 0

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        """A `worker_init_fn` that narrows the source to its worker's part is told that there is one part."""
        info: Any = get_worker_info()
        with seen_as(SimpleNamespace(id=0, num_workers=1, seed=info.seed, dataset=self.dataset)):
            init(0)

    def run(self, ticket: tuple[_Pass, int]) -> tuple[Batch | None, StepRecord] | None:
        this, step = ticket
        if self._steps is None or this.number != self._pass:
            self.close()
            self._pass, self._steps, self._next = this.number, self._plan(this), 0
        found = next(itertools.islice(self._steps, step - self._next, None), None)
        self._next = step + 1
        if found is None:
            return None  # a ticket that was sent ahead, past the end
        buffer, places, note = found
        if places is None:
            return None, note
        samples = [buffer.samples[place] for place in places]
        indices = [buffer.mark.start + place for place in places]
        return collate(self.pipeline, samples, indices, this.start.epoch, promised(buffer.lengths, places)), note

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None

    def _plan(self, this: _Pass) -> Generator[tuple[Buffer, Any, StepRecord], None, None]:
        pipeline, (epoch, history, _, mark, _) = self.pipeline, this.start
        recipe, source = pipeline.recipe, _whole(self.dataset, this.world_size)
        if pipeline.train and recipe.batching.shuffle and hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        for buffer in read_buffers(pipeline, source, this.buffer_size, mark):
            start = buffer.mark.start
            inputs = planner_inputs(pipeline, buffer.lengths)
            key = [recipe.seed, start]
            planner = EpochPlanner(
                recipe.batching, inputs, key, train=pipeline.train, trials=[epoch], offset=start, version=1
            )
            share = planner.plan(epoch, this.rank, this.world_size, history)
            for places, after in share:
                yield (
                    buffer,
                    places,
                    share.record(Position(epoch, after.history, after.ended and buffer.last, buffer.mark)),
                )
            if buffer.last and not share.batches:
                yield buffer, None, share.record(Position(epoch, share.history, True, buffer.mark))
            elif not (share.batches or history):
                raise VarlenError(
                    f"a buffer of {len(buffer.samples)} samples does not make one round of batches, so "
                    "batching.drop_last would drop the whole stream. Raise buffer_size"
                )
            history = ()


def _whole(source: Any, world_size: int) -> Any:
    """The source without a Hugging Face split among these ranks, which would be a second sharding."""
    split = getattr(source, "_distributed", None) if is_hugging_face(source) else None
    if split is None or world_size == 1:
        return source
    if split.world_size != world_size:
        raise VarlenError(
            f"the stream is already split among {split.world_size} nodes, and build_loader splits it among "
            f"{world_size} ranks. Pass the stream as it was before split_dataset_by_node"
        )
    whole = object.__new__(type(source))
    vars(whole).update(vars(source), _distributed=None)
    return whole
