"""A data set with `len()`, or a mix of several. Each epoch is one block, which is planned in the loader's process."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from varlen.batch import Batch
from varlen.collate.items import items_of
from varlen.collate.pipeline import Pipeline
from varlen.loading import digests
from varlen.loading.block import Block, Request, SampleBlock
from varlen.loading.channel import Channel
from varlen.loading.lengths import Lengths
from varlen.loading.plan import BlockPlan, Delivery
from varlen.loading.position import Position
from varlen.loading.ranks import Rank, Ranks
from varlen.loading.sources.base import PassSpec, Source
from varlen.loading.state import Identity, settings_of
from varlen.loading.store import Store
from varlen.loading.weights import with_fillers
from varlen.loading.workers import Job, Run
from varlen.sampling.epochs import EpochPlanner
from varlen.sampling.mixing import MixedEpochs

_READ_AT_ONCE = 16  # batches


class DatasetSource(Source):
    """A worker is sent one micro-batch's `Request` at a time. A sampler has no `store`, and reads nothing."""

    kind = "data set"

    def __init__(self, pipeline: Pipeline, ranks: Ranks, dataset: object, store: Store | None) -> None:
        super().__init__(pipeline, ranks)
        self.job, self._store = _Collating(dataset, store), store
        self._latest: tuple[tuple[Position, Rank], BlockPlan] | None = None
        self.count()  # a recipe that does not suit the data or the ranks is refused now, not in the training loop

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None}

    @abstractmethod
    def _block(self, start: Position, world_size: int) -> Block:
        """The epoch that a position is in."""

    def plan(self, start: Position) -> BlockPlan:
        """The last plan is kept, so that `len()` or a look at the first batch does not plan the epoch again."""
        rank = self.ranks.current()
        if self._latest is None or self._latest[0] != (start, rank):
            self._latest = None
            self._latest = (start, rank), BlockPlan(self._block(start, rank.world_size), start, rank, self.pipeline)
        return self._latest[1]

    def count(self) -> int:
        """The global batches of the whole of the coming epoch."""
        return len(self.plan(Position(self.progress.start.epoch)).numbers)

    def count_batches(self) -> int:
        """This rank's micro-batches in them."""
        if self.pipeline.train and self.pipeline.recipe.batching.global_batch:
            return self.plan(Position(self.progress.start.epoch)).micro_batch_count
        return self.count()

    def agreed_plan(self, spec: PassSpec, channel: Channel | None) -> BlockPlan:
        """Each rank makes its own plan, so all must have the same recipe and lengths."""
        rest = self.plan(spec.start)
        if channel:
            channel.compare(
                spec.place,
                f"{self._agreement}/{rest.plan.digest()}",
                "the ranks would plan from different lengths or recipes, so some samples would be lost and others "
                "repeated. Give every rank the same recipe, seed, whole data set and versions of varlen and NumPy. If "
                "a read may fail on one rank, measure once and pass the result to all as lengths=. For a loader that "
                "one rank uses alone, pass world_size=1",
            )
        return rest

    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        return with_fillers(self.pipeline, _collated(self.agreed_plan(spec, channel), run))


def _collated(rest: BlockPlan, run: Run) -> Iterator[Delivery]:
    awaited: deque[Delivery] = deque()

    def requests() -> Iterator[Request]:
        for delivery in rest.deliveries():
            awaited.append(delivery)
            yield from delivery.batches

    for first in (batches := run(requests())):
        delivery = awaited.popleft()
        delivery.batches[0] = first
        if others := len(delivery.batches) - 1:
            delivery.batches[1:] = islice(batches, others)
        yield delivery
    yield from awaited  # one without a batch


class _Collating(Job):
    def __init__(self, dataset: object, store: Any) -> None:
        super().__init__(dataset)
        self._store = store

    def run(self, task: Request) -> Batch:
        return task.collate(self._store)

    def run_all(self, tasks: Iterator[Request]) -> Iterator[Batch]:
        """A table's rows are read for several batches at once, since a call to NumPy costs more than a row does."""
        store = self._store
        for first in tasks:
            if not (first.indices and store.can_read_ahead):
                yield first.collate(store)
                continue
            requests, indices = [first, *islice(tasks, _READ_AT_ONCE - 1)], list[int]()
            for request in requests:
                indices += request.indices
            groups, stop = store.read(indices, first.epoch).groups, 0
            for request in requests:
                own = range(stop, stop := stop + len(request.indices))
                yield request.collate(store, {name: rows.select(own) for name, rows in groups.items()} if own else None)


class SampleSource(DatasetSource):
    """A data set whose items are its samples, or their pieces."""

    def __init__(
        self, pipeline: Pipeline, lengths: Lengths, ranks: Ranks, dataset: object = None, store: Store | None = None
    ) -> None:
        recipe, groups = pipeline.recipe, lengths._groups
        self._lengths, self._items = lengths, items_of(pipeline, lengths._measured())
        self._groups, self._mix = None, None
        if pipeline.train and (mix := recipe.batching.mix):
            if groups and groups.field == mix.by:
                numbers = groups.numbers if self._items.samples is None else groups.numbers[self._items.samples]
                self._groups, self._items = groups, replace(self._items, groups=numbers, group_names=groups.names)
            self._mix = MixedEpochs(recipe.batching, self._items, [recipe.seed])
        self._planners: dict[int, EpochPlanner] = {}  # by world size
        super().__init__(pipeline, ranks, dataset, store)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_planners": {}}

    def _block(self, start: Position, world_size: int) -> SampleBlock:
        measured = self._lengths._measured()
        block = partial(
            SampleBlock,
            store=self._store,
            rejected=measured.reasons[measured.reasons > 0].tobytes(),
            key=[self.pipeline.recipe.seed],
            lengths=measured.lengths,
            first_pieces=None if measured.pieces is None else np.cumsum(np.append(np.int64(0), measured.pieces)),
        )
        if (mix := self._mix) is None:
            return block(items=self._items, planner=self._planner(world_size))
        # A state says how its epoch was drawn, since the budget that decided that may have changed.
        done = start.delivered
        same_size = done.same_size if done and not done.earlier else mix.same_size
        selected, copies = mix.mixer(same_size).select(start.epoch)
        items = self._items.take(selected)
        block = partial(block, mix=mix, same_size=same_size, selected=selected, copies=copies)
        return block(items=items, planner=mix.planner(items, start.epoch, world_size), count=mix.count(world_size))

    def count(self) -> int:
        """Only a mix must be planned for this: now and then its epoch cannot be held to the usual number."""
        return super().count() if self._mix else self._planner(self.ranks.current().world_size).count

    def _planner(self, world_size: int) -> EpochPlanner:
        if world_size not in self._planners:
            recipe, train = self.pipeline.recipe, self.pipeline.train
            self._planners = {
                world_size: EpochPlanner(recipe.batching, self._items, [recipe.seed], world_size, train=train)
            }
        return self._planners[world_size]

    @cached_property
    def identity(self) -> Identity:
        lengths = self._lengths
        by = [lengths[name] for name in self.pipeline.recipe.batching.by]
        digest = digests.of_arrays([lengths.rejected, *by, *lengths._details.values()])
        if groups := self._groups:
            digest = digests.of_json([digest, groups.names, digests.of_arrays([groups.numbers])])
        return Identity(settings_of(self.pipeline), self.kind, len(lengths), digest)
