"""A stream as a source, and the job of its readers: each collates its own part of the batches that it plans."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.loading.channel import Channel
from varlen.loading.failures import add_note
from varlen.loading.mixing import NamedStreams, in_dataset
from varlen.loading.plan import BlockPlan, Delivery, ReaderStatus
from varlen.loading.position import BufferMark, Position, whole_number
from varlen.loading.ranks import Ranks, Reader
from varlen.loading.sources.base import PassSpec, Source
from varlen.loading.sources.buffers import buffer_plans
from varlen.loading.sources.cursor import Stream
from varlen.loading.weights import with_fillers
from varlen.loading.workers import Job, Run
from varlen.sampling.mixing import shares_of

_MANY_READERS = 8


class ReaderTask(NamedTuple):
    """Asks a reader for its next global batch in a lap. Without a lap it lets its turn pass."""

    spec: PassSpec
    lap: int | None = 0


class StreamJob(Job):
    """Keeps each pass's place in the stream from one task to the next."""

    def __init__(self, pipeline: Pipeline, dataset: Any, buffer_size: int | None, sharded: bool) -> None:
        super().__init__(dataset)
        self._pipeline, self._sharded = pipeline, sharded
        self.buffer_size = None if buffer_size is None else whole_number("buffer_size", buffer_size, 1)
        named = dataset.datasets if isinstance(dataset, NamedStreams) else {"": dataset}
        mixing = pipeline.recipe.batching.mix if pipeline.train else None
        shares = shares_of(mixing, list(named), np.ones(len(named))).tolist() if mixing else [None] * len(named)
        used = [(name, data, share) for (name, data), share in zip(named.items(), shares) if share != 0]
        self.streams = [Stream(pipeline, number, *each) for number, each in enumerate(used)]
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
        reader, start = Reader(*spec.rank, worker, workers, self._sharded), spec.start
        if shard := start.shard:
            start = shard.readers[worker].resolve() if shard.lap == lap else Position(start.epoch)
        if start.ended:
            return
        try:
            with closing(buffer_plans(self.streams, reader, self.buffer_size, start)) as plans:
                yield from with_fillers(self._pipeline, _collated(plans, reader))
        except Exception as error:
            if self._sharded:
                add_note(error, f"varlen: in the part of the stream of rank {reader.rank}, worker {worker}")
            if isinstance(error, SampleError) and error.index is not None:
                raise self._in_its_stream(error, error.index // reader.parts) from error.__cause__
            raise

    def _in_its_stream(self, error: SampleError, index: int) -> SampleError:
        """The error with the sample's place in this reader's part of its stream, instead of its index in the job."""
        place, number = divmod(index, len(self.streams))
        own = type(error)(error.cause, error.reason, error.field, error.position, place)
        own = in_dataset(own, name) if (name := self.streams[number].name) else own
        vars(own)["__notes__"] = getattr(error, "__notes__", [])
        return own


def _collated(plans: Iterator[BlockPlan], reader: Reader) -> Iterator[Delivery]:
    """Unless the stream is sharded, the workers take turns at the global batches."""
    first, step = (0, 1) if reader.sharded else (reader.worker, reader.workers)
    for rest in plans:
        sizes = deque(len(rest.plan.items(number)) for number in rest.numbers if reader.sharded)
        items_left, block = sum(sizes), rest.block
        for delivery in rest.deliveries(first, step):
            items_left -= sizes.popleft() if sizes else 0
            delivery.reader = ReaderStatus(
                reader.worker, reader.workers, len(sizes), items_left, block.mark, block.fingerprint
            )
            delivery.terms = partial(float, delivery.terms())  # the plan stays in the worker
            delivery.batches = [request.collate(block.store) for request in delivery.batches]
            block.fingerprint = None
            yield delivery
        first = (first - rest.turns) % step


class StreamSource(Source):
    """A stream as a loader's source. Its readers plan, and the loader's process keeps them and the ranks in step."""

    job: StreamJob
    sharded = False

    def __init__(self, pipeline: Pipeline, stream: object, ranks: Ranks, buffer_size: int | None) -> None:
        super().__init__(pipeline, ranks)
        self.job = StreamJob(pipeline, stream, buffer_size, self.sharded)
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


class ReplicatedStream(StreamSource):
    """A stream that every reader reads whole. It takes a global batch from each worker in turn.

    All readers make the same plans, and each collates only its own batches. That costs reading, and in return ranks end
    together, no sample is lost or repeated, and one state serves any number of workers and ranks.
    """

    kind = "stream"
    _advised = False

    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        with closing(run(repeat(ReaderTask(spec)))) as deliveries:
            before: BufferMark | None = None
            for delivery in deliveries:
                mark = delivery.reader.buffer if delivery else None
                if mark is None or (before and not _follows(before, mark)):
                    raise VarlenError(
                        "the stream gave two workers different samples, so some would be lost and others repeated. "
                        "It must give the same samples wherever it is read: give its shuffling a seed"
                    )
                if before is None:
                    self._advise(spec.rank.world_size * delivery.reader.workers)
                    self._refuse_used_up(spec, bool(delivery.batches))
                if channel and (before is None or before.start != mark.start):
                    channel.compare(
                        f"{self._finished}/{f'{spec.start.epoch}/from {mark.start}' if before else spec.place}",
                        f"{self._agreement}/{mark.check}",
                        f"from sample {mark.start} on, the stream gives the ranks different samples, or their recipes "
                        "differ, so some samples would be lost and others repeated. build_loader shards the stream, "
                        "so it must not split itself by rank or skip a sample on one, and its shuffling must have "
                        "the same seed on all. For a stream that gives each rank its own part, pass sharded=True",
                    )
                before, ended = mark, delivery.end.ended
                self._finished += ended
                yield delivery
                if ended:
                    return

    def _advise(self, readers: int) -> None:
        if readers >= _MANY_READERS and not self._advised:
            self._advised = True
            warnings.warn(
                f"varlen: this stream is read and measured {readers} times in each epoch, once by each worker of "
                "each rank. With build_loader(..., sharded=True) each sample is read once",
                stacklevel=2,
            )


def _follows(before: BufferMark, after: BufferMark) -> bool:
    """Whether two successive batches come from one reading of the stream: in one buffer, or opening a later one."""
    return before.check == after.check if before.start == after.start else before.start < after.start
