"""The `Loader`: a DataLoader that hands over a source's batches with their weights, and can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DistributedSampler, SequentialSampler

from varlen._util.draws import mix
from varlen._util.internals import PreparedForAccelerate, calling_lightning_trainer
from varlen.batch import Batch
from varlen.collate.stats import Stats
from varlen.collator import Collator
from varlen.errors import VarlenError
from varlen.loading.lengths import count_reasons
from varlen.loading.migrations.recipes import had_no_overlap, without_overlap
from varlen.loading.migrations.states import position_after
from varlen.loading.migrations.streams import position_in_stream
from varlen.loading.plan import Delivery
from varlen.loading.position import Pass, Place
from varlen.loading.sampler import BatchSampler
from varlen.loading.sources.base import Source
from varlen.loading.sources.dataset import DatasetSource
from varlen.loading.sources.sharded import ShardedStream
from varlen.loading.sources.stream import StreamSource
from varlen.loading.weights import Weigher
from varlen.loading.workers import Workers
from varlen.recipe.schema import Recipe


class Loader(Workers, PreparedForAccelerate):
    """The DataLoader that `build_loader` gives. Its position counts batches delivered, not prefetched.

    Attributes:
        repeated, dropped: the samples that `uneven`, `drop_last` and a mix of streams have added or taken out so
            far, over all ranks.
    """

    def __init__(
        self, source: Source, options: Mapping[str, object], reopen: Callable[[Recipe], Source] | None = None
    ) -> None:
        self.repeated = self.dropped = 0
        self._reopen = reopen
        super().__init__(source.job, **options)
        self._read_from(source)

    def _read_from(self, source: Source) -> None:
        self._source, self._pipeline, self._progress = source, source.pipeline, source.progress
        self._ranks, self._job, self._idle = source.ranks, source.job, None
        vars(self).update(
            dataset=source.job.dataset,
            collate_fn=Collator(self._pipeline),
            batch_sampler=BatchSampler(source) if isinstance(source, DatasetSource) else None,
            sampler=_AlreadySharded(self._progress.set_epoch, self.recipe),
        )

    def _source_for(self, state: Mapping[str, object]) -> Source:
        """A run that split texts without an overlap, as varlen 0.2 did by default, goes on with the same pieces."""
        recipe = without_overlap(self.recipe)
        return self._reopen(recipe) if self._reopen and recipe and had_no_overlap(state) else self._source

    def __len__(self) -> int:
        """The batches of a whole epoch, which are the same on every rank. Under `global_batch` this plans them all."""
        return self._dataset_source().count_batches()

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # A generator: Lightning calls iter() before set_epoch, so nothing may happen until next().
        for this, delivery in self._deliveries():
            for batch, position in zip(delivery.batches, delivery.positions):
                if position:
                    self._progress.advance(this, position)
                yield batch

    def global_batches(self) -> GlobalBatches:
        """This rank's micro-batches, in a list for each optimizer step. Without `global_batch` each list has one.

        >>> from varlen import build_loader
        >>> batching = {"global_batch": {"samples": 4}, "max_tokens": 8}
        >>> recipe = {"fields": {"ids": {"kind": "text"}}, "batching": batching}
        >>> loader = build_loader(recipe, [{"ids": [1] * 4}] * 8)
        >>> [[(batch.size, batch.weight) for batch in micro_batches] for micro_batches in loader.global_batches()]
        [[(2, 0.5), (2, 0.5)], [(2, 0.5), (2, 0.5)]]
        """
        return GlobalBatches(self)

    def _deliveries(self) -> Iterator[tuple[Pass, Delivery]]:
        """One pass's global batches, with their weights. The caller advances the position as it hands them over."""
        source, pipeline = self._source, self._pipeline
        with self._progress.new_pass() as this:
            if this.start.ended:
                return
            with source.new_pass(this.start) as (spec, channel):
                run = partial(self._run, seed=mix(mix(torch.initial_seed(), this.start.epoch), spec.rank.rank))
                weigher = Weigher(pipeline, spec.rank.world_size, channel, channel and spec.place, self.sharded)
                with closing(source.deliveries(spec, run, channel)) as deliveries:
                    for delivery in deliveries:
                        if delivery.rejected:
                            pipeline.counters.add_rejected(count_reasons(delivery.rejected))
                        if delivery.repeated or delivery.dropped:
                            self.repeated += delivery.repeated
                            self.dropped += delivery.dropped
                        if delivery.batches:
                            weigher.weigh(delivery)
                            yield this, delivery
                        else:
                            self._progress.advance(this, delivery.end)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "collate_fn" and value is not vars(self).get(name, value):
            raise VarlenError(
                "loader.collate_fn cannot be replaced: the recipe makes the batches. For a collator of your own, "
                "give build_sampler(cfg, lengths) to a plain DataLoader"
            )
        if name == "num_workers" and value != vars(self).get(name, value) and self.sharded:
            raise VarlenError(
                "a sharded stream is split among the workers that it was built with. Pass num_workers to build_loader"
            )
        super().__setattr__(name, value)

    @property
    def recipe(self) -> Recipe:
        return self._pipeline.recipe

    @property
    def train(self) -> bool:
        return self._pipeline.train

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self._progress.start.epoch

    @property
    def is_stream(self) -> bool:
        """Whether it reads a stream, and so has no `len()`."""
        return not isinstance(self._source, DatasetSource)

    @property
    def sharded(self) -> bool:
        """Whether it was built with `sharded=True`, so that each rank has a state of its own."""
        return isinstance(self._source, ShardedStream)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch. A position restored in it is kept."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Which samples of the epoch have been delivered, as JSON values. Unless `sharded`, all ranks agree."""
        return self._state_at(self._progress.now)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass give what was still to come, also with another budget, or other workers or ranks.

        In the middle of an epoch, a `sharded` stream needs the same numbers of workers and ranks.
        """
        source = self._source_for(state)
        source.load_state(state)
        if source is not self._source:
            self._read_from(source)

    def stats(self) -> Stats:
        """This rank's totals over its workers, with its part of the samples left out of the plan."""
        return self._pipeline.counters.snapshot()

    def reset_stats(self) -> None:
        self._pipeline.counters.reset()
        self.repeated = self.dropped = 0

    def _state_at(self, position: Place) -> dict[str, Any]:
        return self._source.state_at(position)

    def _skip(self, epoch: int, batches: int, of: int, version: int = 2) -> None:
        """Stand so many batches into an epoch `of` varlen 0.1 or 0.2, for a checkpoint that has only these counts."""
        self._read_from(self._source_for({"version": version}))
        self._progress.restore(position_after(epoch, batches, of, version, self._ranks.current().world_size))
        self._steps_left()  # raises if the counts do not fit

    def _skip_in_stream(self, optimizer_steps: int, accumulation: int) -> None:
        """The same for a stream, of which varlen 0.1 saved nothing."""
        self._progress.restore(position_in_stream(cast(StreamSource, self._source), optimizer_steps, accumulation))

    def _steps_left(self) -> int:
        source, start = self._dataset_source(), self._progress.start
        if start.ended:
            return 0
        return len(source.plan(start).numbers) if start.delivered else source.count()

    def _dataset_source(self) -> DatasetSource:
        if not isinstance(self._source, DatasetSource):
            raise TypeError("a stream's number of batches is not known ahead")
        return self._source


class GlobalBatches:
    """What `Loader.global_batches` gives. Each loop over it is one pass of the loader."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[list[Batch]]:
        for this, delivery in self._loader._deliveries():
            self._loader._progress.advance(this, delivery.end)
            yield delivery.batches

    def __len__(self) -> int:
        """The optimizer steps of a whole epoch: the same in every epoch and on every rank."""
        return self._loader._dataset_source().count()

    @property
    def remaining(self) -> int:
        """The optimizer steps of the next pass, which after `load_state_dict` are the rest of an epoch."""
        return self._loader._steps_left()


class _AlreadySharded(DistributedSampler[int], SequentialSampler):
    """Stands where Lightning looks for a sampler, so that it sets the epoch and puts none of its own in its place."""

    def __init__(self, set_epoch: Callable[[int], None], recipe: Recipe) -> None:
        self._set_epoch, self._recipe = set_epoch, recipe
        self.shuffle = False

    def set_epoch(self, epoch: int) -> None:
        trainer = calling_lightning_trainer()
        if trainer and self._recipe.batching.global_batch:
            raise VarlenError(
                "batching.global_batch: Lightning would step the optimizer after each of this loader's micro-batches. "
                "Pass varlen.integrations.lightning.DataModule(recipe, train=dataset) to fit instead"
            )
        self._set_epoch(0 if trainer and trainer.overfit_batches else epoch)

    def __iter__(self) -> Iterator[int]:
        raise VarlenError("a varlen loader has no sampler of single samples; see its batch_sampler")

    def __len__(self) -> int:
        raise TypeError("a varlen loader has no sampler of single samples; see its batch_sampler")
