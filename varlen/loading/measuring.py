"""`measure`: read and plan a whole data set, in parallel, behind a cache."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from varlen.collate.lanes import Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.io.tables import DataFile
from varlen.loading import cache as length_cache
from varlen.loading import digests
from varlen.loading.lengths import Lengths, agree, joined
from varlen.loading.workers import Job, Workers, chunk_size
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

# The most samples that are measured again to see whether a cache still fits the data.
PROBES = 64


def measure(
    cfg: Config,
    dataset: Any,
    *,
    cache: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    train: bool = True,
    num_workers: int = 0,
) -> Lengths:
    """Find each sample's lengths, and whether the recipe will reject it.

    Samples are read and planned exactly as the collator does it, but only a file's header is read
    where that tells its length. On a terminal there is a progress bar.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        dataset: anything with `len()` and indexing.
        cache: a file in which to keep the result, or an existing folder. A cache that is damaged
            or stale is measured again, with a warning. It is stale if the fields, tokenizers or
            transforms changed, or the data set's size or fingerprint, or any of up to 64 samples.
        tokenizer, root, transforms, train: as for `build_collator`.
        num_workers: how many processes measure; 0 for this one alone.
    """
    recipe = load_recipe(cfg)
    dataset, root = as_read_by(recipe, dataset, root)
    pipeline = Pipeline(recipe, tokenizer, root, transforms, train)
    return measure_dataset(pipeline, dataset, cache, num_workers=num_workers)


def as_read_by(recipe: Recipe, dataset: Any, root: Root | None) -> tuple[Any, Root | None]:
    """The data set and its root. A `DataFile` takes its columns' types from the recipe, and knows its folder."""
    if isinstance(dataset, DataFile):
        return dataset._for_recipe(recipe), dataset.root if root is None else root
    return dataset, root


def measure_dataset(pipeline: Pipeline, dataset: Any, cache: str | os.PathLike[str] | None, **options: Any) -> Lengths:
    """`measure`, with a DataLoader's options for the workers."""
    size, job = sized(dataset), _Measuring(pipeline, dataset)
    if cache is None:
        return job.measure(range(size), options)
    key = f"{digests.version1.of_lengths(pipeline)}-{_fingerprint(dataset)}"
    path = Path(cache).expanduser()
    if os.path.isdir(path) or os.fspath(cache).endswith(("/", os.sep)):
        path /= f"lengths-{size}-{digests.of_json(key)}.npz"
    if (lengths := length_cache.read(path, key, size)) is not None:
        probes = np.linspace(0, size - 1, min(size, PROBES, 2 + size // 16), dtype=np.int64).tolist()
        if agree(lengths, job.measure(probes, options if options.get("worker_init_fn") else {}), probes):
            return lengths
        length_cache.discard(path, "holds other lengths than the data set has now")
    lengths = job.measure(range(size), options)
    length_cache.write(path, key, lengths)
    return lengths


def sized(dataset: Any) -> int:
    """The size of a map-style data set, or an error for anything else."""
    if isinstance(dataset, IterableDataset):
        raise VarlenError("a stream cannot be measured ahead. Pass it to build_loader, which measures as it reads")
    if isinstance(dataset, str | bytes) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise VarlenError(
            f"the data set is a {type(dataset).__name__}; expected samples with len() and indexing, "
            "such as a list, or for a stream a torch IterableDataset"
        )
    return len(dataset)


def _fingerprint(dataset: Any) -> str:
    """What changes with the contents of a Hugging Face data set or a `DataFile`."""
    return str(getattr(dataset, "_fingerprint", ""))


class _Measuring(Job):
    def run(self, ticket: Sequence[int]) -> Any:
        return self.pipeline.measure(self.fetch(ticket), list(ticket))

    def measure(self, indices: Sequence[int], options: Mapping[str, Any]) -> Lengths:
        size = chunk_size(self.pipeline)
        chunks = [indices[start : start + size] for start in range(0, len(indices) or 1, size)]
        parts = Workers(self, **options).run(chunks)
        return joined(self.pipeline, list(_with_bar(parts, len(indices))))


def _with_bar(parts: Iterable[Any], total: int) -> Iterator[Any]:
    """Pass `parts` on, and on a terminal show how many of `total` samples they have brought."""
    if total <= PROBES or not (sys.stderr and sys.stderr.isatty()):
        yield from parts
        return
    done, shown = 0, 0.0
    try:
        for part in parts:
            done += len(part.reasons)
            if done == total or time.monotonic() - shown > 0.1:
                shown = time.monotonic()
                bar = "#" * (30 * done // total)
                print(f"\rMeasuring [{bar:<30}] {done:,}/{total:,}", end="", file=sys.stderr, flush=True)
            yield part
    finally:
        print(file=sys.stderr)
