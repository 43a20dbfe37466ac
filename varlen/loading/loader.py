"""`build_loader`: measuring, planning and collating in one DataLoader that can be resumed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from varlen._util.draws import mix
from varlen._util.internals import PreparedForAccelerate
from varlen.batch import Batch
from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.collate.stats import Stats
from varlen.collator import Collator
from varlen.errors import VarlenError
from varlen.loading.batch_source import BatchSource, PlannedDataset
from varlen.loading.datasets import size_of
from varlen.loading.lengths import Lengths, as_lengths, count_reasons
from varlen.loading.measuring import as_read_by, measure_dataset
from varlen.loading.mixing import check_mixable, with_groups
from varlen.loading.options import check_options
from varlen.loading.ranks import Ranks
from varlen.loading.sampler import BatchSampler
from varlen.loading.streams import ReplicatedStream, ShardedStream
from varlen.loading.workers import Result, Task, Workers
from varlen.recipe.loading import Config, load_recipe
from varlen.sampling.budget import budget_of
from varlen.sampling.progress import Position

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MEASURING_OPTIONS = ("num_workers", "multiprocessing_context", "worker_init_fn")


def build_loader(
    cfg: Config,
    dataset: Any,
    *,
    lengths: Lengths | ArrayLike | None = None,
    cache: str | os.PathLike[str] | None = None,
    buffer_size: int | None = None,
    sharded: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    train: bool = True,
    augment: Augments | None = None,
    **dataloader_options: Any,
) -> Loader:
    """Build a DataLoader whose batches follow the recipe, `batching` included.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        dataset: anything with `len()` and indexing, or an `IterableDataset`. For `batching.mix`,
            a dict of data sets by name.
        lengths: as for `build_sampler`. Without them the data set is measured now.
        cache: as for `measure`.
        buffer_size: for a stream, how many samples are planned together. By default 8,192 of text,
            1,024 of audio or arrays and 128 of images, or more where the budget and the ranks need it.
        sharded: each worker of each rank reads only its own part of a stream. A `datasets` stream is
            split by its shards, and any other must split itself, as WebDataset does. By default all
            read the whole stream, which must give the same samples everywhere.
        rank, world_size: by default those of `torch.distributed`.
        tokenizer, processor, root, transforms, augment: as for `build_collator`.
        train: false gives the samples in data set order, each exactly once, with nothing drawn.
        dataloader_options: `num_workers`, `pin_memory` and the like. What makes up a batch is
            the recipe's to say.
    """
    recipe = load_recipe(cfg)
    dataset, root = as_read_by(recipe, dataset, root)
    pipeline = Pipeline(recipe, tokenizer, root, transforms, train, processor=processor, augment=augment)
    check_options(dataloader_options)
    budget_of(pipeline.recipe.batching)  # a recipe with no batch size fails before anything is read
    check_mixable(pipeline, dataset)
    ranks = Ranks(rank, world_size)
    if isinstance(dataset, IterableDataset):
        if lengths is not None or cache is not None:
            raise VarlenError("a stream is measured as it is read, so it takes neither lengths nor a cache")
        if sharded:
            source: BatchSource[Any, Any] = ShardedStream(
                pipeline, dataset, ranks, buffer_size, dataloader_options.get("num_workers", 0)
            )
        else:
            source = ReplicatedStream(pipeline, dataset, ranks, buffer_size)
        return Loader(source, ranks, None, dataloader_options)
    if sharded:
        raise VarlenError(
            "sharded=True is for an IterableDataset. Of this data set each rank reads only its own batches"
        )
    if buffer_size is not None:
        raise VarlenError("buffer_size is for an IterableDataset; this data set is planned as a whole")
    options = {name: dataloader_options[name] for name in _MEASURING_OPTIONS if name in dataloader_options}
    if lengths is None:
        lengths = measure_dataset(pipeline, dataset, cache, ranks, **options)
    elif cache is not None:
        raise VarlenError("with lengths given nothing is measured, so the cache would not be used. Pass one of them")
    lengths = as_lengths(pipeline, lengths)
    if len(lengths) != size_of(dataset):
        raise VarlenError(
            f"there are {len(lengths)} lengths for {len(dataset)} samples. Leave lengths out to measure the data set"
        )
    sampler = BatchSampler(pipeline, with_groups(pipeline, dataset, lengths, options), ranks)
    return Loader(PlannedDataset(pipeline, dataset, sampler), ranks, sampler, dataloader_options)


class Loader(DataLoader[Any], PreparedForAccelerate):
    """The DataLoader that `build_loader` gives. Its position counts batches delivered, not prefetched.

    Attributes:
        repeated, dropped: the samples that `uneven` and `drop_last` have added or taken out so
            far, over all ranks.
    """

    def __init__(
        self,
        source: BatchSource[Task, Result],
        ranks: Ranks,
        sampler: BatchSampler | None,
        options: Mapping[str, object],
    ) -> None:
        self._source: BatchSource[Any, Any] = source
        self._ranks, self._options = ranks, (*options, "num_workers", "worker_init_fn")
        self._pipeline = source.job.pipeline
        self._workers: Workers[Any, Any] | None = None
        self.repeated = self.dropped = 0
        batching: dict[str, Any] = {"batch_size": None} if sampler is None else {"batch_sampler": sampler}
        batching.update(options)
        super().__init__(source.job.dataset, collate_fn=Collator(self._pipeline), **batching)
        vars(self)["sampler"] = _AlreadySharded(source.progress.set_epoch)

    def __len__(self) -> int:
        """The batches of a whole epoch: the same in every epoch and on every rank."""
        if self.batch_sampler is None:
            raise TypeError("a stream's number of batches is not known ahead")
        return super().__len__()

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # A generator: Lightning calls iter() before set_epoch, so nothing may happen until next().
        progress = self._source.progress
        with progress.new_pass() as this:
            if this.start.ended:
                return
            if self._workers is None:
                self._workers = Workers(self._source.job, **{name: getattr(self, name) for name in self._options})
            seed = mix(mix(torch.initial_seed(), this.start.epoch), self._ranks.current().rank)
            for batch, record in self._source.batches(this.start, partial(self._workers.run, seed=seed)):
                if len(record.rejected):
                    self._pipeline.counters.add_rejected(count_reasons(record.rejected))
                if record.repeated or record.dropped:
                    self.repeated += record.repeated
                    self.dropped += record.dropped
                progress.advance(this, record.position)
                if batch is not None:
                    yield batch

    def __setattr__(self, name: str, value: object) -> None:
        if name == "collate_fn" and value is not vars(self).get(name, value):
            warnings.warn(
                "assigning loader.collate_fn has no effect: the recipe makes the batches. For a collator of your "
                "own, give build_sampler(cfg, lengths) to a plain DataLoader",
                stacklevel=2,
            )
        if name == "num_workers" and value != vars(self).get(name, value) and self.sharded:
            raise VarlenError(
                "a sharded stream is split among the workers that it was built with. Pass num_workers to build_loader"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_workers": None}

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self._source.progress.start.epoch

    @property
    def sharded(self) -> bool:
        """Whether it was built with `sharded=True`, so that each rank has a state of its own."""
        return isinstance(self._source, ShardedStream)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch. A position restored in it is kept."""
        self._source.progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small and JSON-safe. Unless `sharded`, all ranks agree."""
        return self._source.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass give what was still to come, unless `sharded` with any number of workers or ranks."""
        self._source.load_state_dict(state)

    def stats(self) -> Stats:
        """This rank's totals over its workers, with its part of the samples left out of the plan."""
        return self._pipeline.counters.snapshot()

    def reset_stats(self) -> None:
        self._pipeline.counters.reset()
        self.repeated = self.dropped = 0

    def _skip(self, epoch: int, steps: int) -> None:
        """Stand so many batches into an epoch, for a trainer that keeps the count itself."""
        self._source.progress.restore(Position(epoch, ((self._ranks.current().world_size, steps),)))


class _AlreadySharded(DistributedSampler[int]):
    """Stands where Lightning looks for a distributed sampler, so that it adds none and sets the epoch."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch
        self.shuffle = False

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        raise VarlenError("a varlen loader has no sampler of single samples; see its batch_sampler")

    def __len__(self) -> int:
        raise TypeError("a varlen loader has no sampler of single samples; see its batch_sampler")
