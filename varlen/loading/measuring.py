"""`measure`: read and plan a whole data set, in parallel, behind a cache."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.items import items_of
from varlen.collate.measuring import extra_keys
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.loading.cache.lengths_file import measure_with_cache
from varlen.loading.datasets import MapDataset, NamedDatasets, size_of
from varlen.loading.lengths import EXTRA, Lengths, as_lengths, signature_of
from varlen.loading.measurer import Measurer
from varlen.loading.mixing import as_read_by, groups_of, in_dataset
from varlen.loading.ranks import Ranks
from varlen.recipe.loading import Config, load_recipe

Cache = str | os.PathLike[str] | None


def measure(
    cfg: Config,
    dataset: MapDataset,
    *,
    cache: str | os.PathLike[str] | None = None,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    augment: Augments | None = None,
    train: bool = True,
    num_workers: int = 0,
) -> Lengths:
    """Find each sample's lengths, and whether the recipe will reject it.

    Samples are read and planned exactly as the collator does it, but only a file's header is read
    where that tells its length. Ranks of `torch.distributed` that measure the same data set share
    the work. On a terminal there is a progress bar.

    >>> lengths = measure({"fields": {"text": {"kind": "text", "tokenizer": "bytes"}}}, ["short", "a bit longer"])
    >>> lengths["text"].tolist()
    [5, 12]

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        dataset: anything with `len()` and indexing, a `pyarrow` table or a `pandas` data frame.
            For `batching.mix`, a dict of them by name.
        cache: an existing folder, which keeps the lengths and the tokens of every text; or a file,
            which keeps the lengths. A cache that is damaged or stale is measured again.
        tokenizer, processor, root, transforms, train: as for `build_collator`.
        augment: is checked and never called, since it changes no length.
        num_workers: how many processes measure; 0 for this one alone.
    """
    recipe = load_recipe(cfg)
    dataset, root = as_read_by(recipe, dataset, root)
    pipeline = Pipeline(recipe, tokenizer, root, transforms, train, processor=processor, augment=augment)
    lengths = lengths_for(pipeline, dataset, None, cache, Ranks(None, None), {"num_workers": num_workers})
    return replace(lengths, _signature=signature_of(pipeline, passed=tokenizer is not None or processor is not None))


def lengths_for(
    pipeline: Pipeline, dataset: MapDataset, given: Any, cache: Cache, ranks: Ranks, options: Mapping[str, object]
) -> Lengths:
    """The `given` lengths or else measured ones, with all that planning needs. `options` are a DataLoader's."""
    if given is not None and cache is not None:
        raise VarlenError("with lengths given nothing is measured, so the cache would not be used. Pass one of them")
    lengths = _measure(pipeline, dataset, cache, ranks, options) if given is None else as_lengths(pipeline, given)
    if len(lengths) != size_of(dataset):
        raise VarlenError(
            f"there are {len(lengths)} lengths for {len(dataset)} samples. Leave lengths out to measure the data set"
        )
    lengths = _with_extra(pipeline, dataset, lengths, ranks, options)
    return replace(lengths, _groups=groups_of(pipeline, dataset, lengths, options))


def _measure(
    pipeline: Pipeline, dataset: MapDataset, cache: Cache, ranks: Ranks, options: Mapping[str, object]
) -> Lengths:
    """Each data set of a mix is measured and cached by itself."""
    parts = []
    for name, each in dataset.datasets.items() if isinstance(dataset, NamedDatasets) else [("", dataset)]:
        try:
            measurer = Measurer(pipeline, each, options, name)
            parts.append(
                measurer.measure_all(ranks)[0] if cache is None else measure_with_cache(measurer, ranks, cache)
            )
        except SampleError as error:
            raise in_dataset(error, name) if name else error from error.__cause__
    return Lengths._concatenate(parts)


def _with_extra(
    pipeline: Pipeline, dataset: MapDataset, lengths: Lengths, ranks: Ranks, options: Mapping[str, object]
) -> Lengths:
    """Lengths that were given or cached, with what the planner needs besides, if they lack it.

    Loss terms are not worth measuring for, as they only scale the weights: some samples tell their share of the tokens.
    """
    keys, measured = extra_keys(pipeline.recipe), lengths._measured()
    missing = {attribute for attribute, name in keys.items() if name not in measured.extra}
    if missing - {"terms"}:
        extra = _measure(pipeline, dataset, None, ranks, options)._measured().extra
    elif missing and (guessed := items_of(pipeline, measured).terms) is not None and len(guessed):
        chunks = Measurer(pipeline, dataset, options).measure_some(256)
        probes = Lengths._concatenate([chunk.lengths for chunk in chunks])._measured()
        counted = probes.extra.pop(keys["terms"]).sum(dtype=np.float64)
        unmasked = np.sum(items_of(pipeline, probes).terms, dtype=np.float64)  # type: ignore[arg-type]
        extra = {keys["terms"]: (guessed * (counted / unmasked if unmasked else 1)).astype(np.float32)}
    else:
        return lengths
    return replace(lengths, _arrays={**lengths._arrays, **{EXTRA + name: each for name, each in extra.items()}})
