"""A stream as a source, and the job of its readers: each collates its own part of the batches that it plans."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.loading.channel import Channel
from varlen.loading.failures import add_note
from varlen.loading.mixing import NamedStreams
from varlen.loading.plan import BlockPlan, Delivery, ReaderStatus
from varlen.loading.position import Position, whole_number
from varlen.loading.ranks import Ranks
from varlen.loading.sources.base import PassSpec, Source
from varlen.loading.sources.cursor import NamedStream
from varlen.loading.sources.hugging_face import Reader
from varlen.loading.sources.reading import Reading
from varlen.loading.weights import with_fillers
from varlen.loading.workers import Job
from varlen.sampling.mixing import shares_of


class ReaderTask(NamedTuple):
    """Asks a reader for its next global batch in a lap. Without a lap it lets its turn pass."""

    spec: PassSpec
    lap: int | None = 0


class StreamJob(Job):
    """Keeps each pass's place in the stream from one task to the next."""

    def __init__(self, pipeline: Pipeline, dataset: Any, buffer_size: int | None, sharded: bool) -> None:
        super().__init__(dataset)
        self._pipeline, self._sharded = pipeline, sharded
        self._buffer_size = None if buffer_size is None else whole_number("buffer_size", buffer_size, 1)
        named = dataset.datasets if isinstance(dataset, NamedStreams) else {"": dataset}
        mixing = pipeline.recipe.batching.mix if pipeline.train else None
        shares = shares_of(mixing, list(named), np.ones(len(named))).tolist() if mixing else [None] * len(named)
        self.streams = [NamedStream(*each, share) for each, share in zip(named.items(), shares) if share != 0]
        self._passes: dict[int, tuple[int, Generator[Delivery, None, None]]] = {}  # each one's lap and answers

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_passes": {}}

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        """Unless sharded, a `worker_init_fn` that narrows the stream to its worker's part is told of one part."""
        if self._sharded:
            return init(worker)
        seed = getattr(get_worker_info(), "seed", 0)
        with internals.worker_info_as(SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=self.dataset)):
            return init(0)

    def run(self, task: ReaderTask) -> Delivery | None:
        """None is the answer past the reader's end."""
        spec, lap = task
        if lap is None:
            return None
        if spec.number not in self._passes or self._passes[spec.number][0] != lap:
            # A worker serves one pass at a time, and is not told when one is given up.
            for earlier in list(self._passes) if get_worker_info() else [spec.number]:
                self.close(earlier)
            self._passes[spec.number] = lap, self._answers(spec, lap)
        return next(self._passes[spec.number][1], None)

    def close(self, number: int) -> None:
        if number in self._passes:
            self._passes.pop(number)[1].close()

    def _answers(self, spec: PassSpec, lap: int) -> Generator[Delivery, None, None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        start, reader = spec.start, None
        if self._sharded:
            reader, shard = Reader(*spec.rank, worker, workers), start.shard
            start = shard.readers[worker] if shard and shard.lap == lap else Position(start.epoch)
        if start.ended:
            return
        reading = Reading(self._pipeline, self.streams, self._buffer_size, start, spec.rank, reader)
        try:
            with closing(reading.plans()) as plans:
                yield from with_fillers(self._pipeline, self._collated(plans, worker, workers))
        except Exception as error:
            if reader:
                add_note(error, f"varlen: in the part of the stream of rank {reader.rank}, worker {worker}")
            if isinstance(error, SampleError) and error.index is not None and (reader or self.streams[0].name):
                named = reading.in_its_stream(error)
                vars(named)["__notes__"] = getattr(error, "__notes__", [])
                raise named from error.__cause__
            raise

    def _collated(self, plans: Iterator[BlockPlan], worker: int, workers: int) -> Iterator[Delivery]:
        """Unless the stream is sharded, the workers take turns at the global batches."""
        first, step = (0, 1) if self._sharded else (worker, workers)
        for rest in plans:
            sizes = deque(len(rest.plan.items(number)) for number in rest.numbers if self._sharded)
            items_left, block = sum(sizes), rest.block
            for delivery in rest.deliveries(first, step):
                items_left -= sizes.popleft() if sizes else 0
                delivery.reader = ReaderStatus(worker, workers, len(sizes), items_left, block.fingerprint)
                delivery.terms = partial(float, delivery.terms())  # the plan stays in the worker
                delivery.batches = [request.collate(block.store) for request in delivery.batches]
                block.fingerprint = None
                yield delivery
            first = (first - rest.turns) % step


class StreamSource(Source):
    """A stream as a loader's source. Its readers plan, and the loader's process keeps them and the ranks in step."""

    job: StreamJob

    def __init__(
        self, pipeline: Pipeline, stream: object, ranks: Ranks, buffer_size: int | None, sharded: bool
    ) -> None:
        super().__init__(pipeline, ranks)
        self.job = StreamJob(pipeline, stream, buffer_size, sharded)
        self._finished = 0  # passes
        self._gave_batches = False

    @contextmanager
    def new_pass(self, start: Position) -> Iterator[tuple[PassSpec, Channel | None]]:
        with super().new_pass(start) as (spec, channel):
            try:
                yield spec, channel
            finally:
                self.job.close(spec.number)

    def _refuse_used_up(self, spec: PassSpec, has_samples: bool) -> None:
        """Called with what a pass's first answers say."""
        if self._gave_batches and not has_samples and not (spec.start.buffer or spec.start.shard):
            raise VarlenError(
                f"the stream gives no samples in epoch {spec.start.epoch}, though it did before, so it seems that it "
                "can be read only once. Let its __iter__ make a new iterator each time"
            )
        self._gave_batches |= has_samples
