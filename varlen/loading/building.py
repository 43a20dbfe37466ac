"""`build_loader`: checks its arguments, measures a data set, and chooses the loader's source."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError, nearest
from varlen.forms import ColumnGuard
from varlen.loading.datasets import SampleReader
from varlen.loading.lengths import Lengths
from varlen.loading.loader import Loader
from varlen.loading.measuring import lengths_for
from varlen.loading.migrations.recipes import without_overlap
from varlen.loading.mixing import as_read_by, check_mixable
from varlen.loading.ranks import Ranks
from varlen.loading.rows import TokenFileStore
from varlen.loading.sources.base import Source
from varlen.loading.sources.concat import ConcatSource, token_table
from varlen.loading.sources.dataset import SampleSource
from varlen.loading.sources.sharded import ShardedStream
from varlen.loading.sources.stream import ReplicatedStream
from varlen.loading.store import Store
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe
from varlen.sampling.budget import budget_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MEASURING_OPTIONS = ("num_workers", "multiprocessing_context", "worker_init_fn")
_REFUSED_OPTIONS = {
    "batch_size": "Set batching.batch_size in the recipe",
    "shuffle": "Set batching.shuffle in the recipe, or pass train=False to evaluate",
    "drop_last": "Set batching.drop_last in the recipe",
    "sampler": "For an order of your own, give build_collator(cfg) to a plain DataLoader",
    "batch_sampler": "For an order of your own, give build_collator(cfg) to a plain DataLoader",
    "collate_fn": "For a collator of your own, give build_sampler(cfg, lengths) to a plain DataLoader",
}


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
            a dict of data sets or streams by name.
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

    >>> recipe = {"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 2}}
    >>> samples = [{"ids": [5, 6, 7]}, {"ids": [8]}, {"ids": [9, 9]}]
    >>> [batch["ids"].tolist() for batch in build_loader(recipe, samples, train=False)]
    [[[5, 6, 7], [8, 0, 0]], [[9, 9]]]
    """
    recipe = load_recipe(cfg)
    _check_options(dataloader_options)
    dataset, root = as_read_by(recipe, dataset, root)
    compiled = partial(
        Pipeline,
        tokenizer=tokenizer,
        root=root,
        transforms=transforms,
        train=train,
        processor=processor,
        augment=augment,
    )
    opened = partial(_open_source, compiled, dataset, Ranks(rank, world_size), buffer_size, sharded, dataloader_options)
    return Loader(opened(recipe, lengths, cache), dataloader_options, opened if without_overlap(recipe) else None)


def _open_source(
    compiled: Callable[[Recipe], Pipeline],
    dataset: Any,
    ranks: Ranks,
    buffer_size: int | None,
    sharded: bool,
    dataloader_options: Mapping[str, Any],
    recipe: Recipe,
    lengths: Lengths | ArrayLike | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Source:
    pipeline = compiled(recipe)
    budget_of(pipeline.recipe.batching)  # a recipe with no batch size fails before anything is read
    check_mixable(pipeline, dataset)
    if isinstance(dataset, IterableDataset):
        if lengths is not None or cache is not None:
            raise VarlenError("a stream is measured as it is read, so it takes neither lengths nor a cache")
        if sharded:
            workers = dataloader_options.get("num_workers", 0)
            return ShardedStream(pipeline, dataset, ranks, buffer_size, workers)
        return ReplicatedStream(pipeline, dataset, ranks, buffer_size)
    if sharded:
        raise VarlenError(
            "sharded=True is for an IterableDataset. Leave it out: each rank reads only its own batches anyway"
        )
    if buffer_size is not None:
        raise VarlenError("buffer_size is for an IterableDataset. Leave it out: this data set is planned as a whole")
    options = {name: dataloader_options[name] for name in _MEASURING_OPTIONS if name in dataloader_options}
    if lengths is None and (table := token_table(pipeline, dataset)):
        return ConcatSource(pipeline, table, ranks, dataset, TokenFileStore(pipeline, table))
    is_fresh = lengths is None and cache is None
    lengths = lengths_for(pipeline, dataset, lengths, cache, ranks, options)
    store = Store(pipeline, SampleReader(dataset), lengths._tokens, None if is_fresh else ColumnGuard(pipeline))
    return (ConcatSource if pipeline.concat else SampleSource)(pipeline, lengths, ranks, dataset, store)


def _check_options(options: Mapping[str, object]) -> None:
    """Refuse a DataLoader option that is unknown, or would contradict the recipe or the state."""
    known = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "dataset"}
    for name in options:
        if name in _REFUSED_OPTIONS:
            raise VarlenError(f"build_loader takes no {name}: the recipe forms the batches. {_REFUSED_OPTIONS[name]}")
        if name not in known:
            raise VarlenError(f"build_loader and DataLoader have no option {name!r}.{nearest(name, known)}")
    if not options.get("in_order", True):
        raise VarlenError("in_order=False would put ranks out of step and make the state wrong. Leave it out")
