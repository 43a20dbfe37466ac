"""The data for `batching.mix`: several data sets joined into one, and each sample's data set or label."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from varlen._util.arrays import as_array
from varlen.collate.compiling import Root
from varlen.collate.pipeline import Pipeline
from varlen.errors import RecipeError, SampleError, VarlenError, brief, nearest
from varlen.io.tables import DataFile
from varlen.kinds.lookup import common_type
from varlen.loading.datasets import NamedDatasets, SampleReader
from varlen.loading.lengths import Groups, Lengths
from varlen.loading.measurer import Measurer
from varlen.recipe.schema import Recipe


def as_read_by(recipe: Recipe, dataset: Any, root: Root | None) -> tuple[Any, Root | None]:
    """The data as one data set or stream, and the folder where its relative paths start.

    A `DataFile` takes its columns' types from the recipe, and knows its folder. In a mix of several folders, each
    resolves its own paths.
    """
    if isinstance(dataset, DataFile):
        return dataset._for_recipe(recipe), dataset.root if root is None else root
    mix = recipe.batching.mix
    if not (mix and isinstance(dataset, Mapping) and dataset and all(isinstance(name, str) for name in dataset)):
        return dataset, root
    for name in dataset if mix.by is None and not isinstance(mix.shares, str) else ():
        if name not in mix.shares:  # a misspelt name must not wait until everything has been measured
            raise VarlenError(
                f"batching.mix.shares: the data set {name!r} has no share; there are shares for {list(mix.shares)}."
                f"{nearest(name, mix.shares)} Give it one, or leave it out of the dict"
            )
    parts, roots = zip(*(as_read_by(recipe, each, root) for each in dataset.values()))
    shares_root = len(set(roots)) == 1
    named = {
        name: part._with_absolute_paths(recipe) if isinstance(part, DataFile) and not shares_root else part
        for name, part in zip(dataset, parts)
    }
    has_streams = any(isinstance(part, IterableDataset) for part in parts)
    return NamedStreams(named) if has_streams else NamedDatasets(named), roots[0] if shares_root else None


class NamedStreams(IterableDataset[object]):
    """Streams by name, perhaps beside data sets. Iterating it gives them one after another, unmixed."""

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[object]:
        for each in self.datasets.values():
            yield from each if isinstance(each, IterableDataset) else SampleReader(each).fetch(range(len(each)))


def in_dataset(error: SampleError, name: str) -> SampleError:
    """The error of a sample whose index counts within this data set."""
    cause = f"in the data set {name!r}, {error.cause}"
    return type(error)(cause, error.reason, error.field, error.position, error.index)


def check_mixable(pipeline: Pipeline, dataset: object) -> None:
    """Refuse what `batching.mix` cannot train on, before anything is read. Evaluation does not mix."""
    mix = pipeline.recipe.batching.mix
    if mix is None or not pipeline.train:
        return
    if mix.by is not None and isinstance(dataset, IterableDataset):
        raise RecipeError(
            "batching.mix.by needs every sample's label before the epoch, which a stream cannot give. Pass a data set "
            "with len(). Or remove by, and pass a dict with a stream for each label"
        )
    if mix.by is None and not isinstance(dataset, NamedDatasets | NamedStreams):
        names = "" if isinstance(mix.shares, str) else f", with the keys {list(mix.shares)}"
        raise VarlenError(
            f"the data set is a {type(dataset).__name__}, and batching.mix expects a dict of data sets or streams "
            f"by name{names}. To balance the values of a label in one data set, name that field in batching.mix.by"
        )


def groups_of(pipeline: Pipeline, dataset: Any, lengths: Lengths, options: Mapping[str, object]) -> Groups | None:
    """What `batching.mix` needs to know of each sample. `options` are a DataLoader's, for the workers."""
    mix, known = pipeline.recipe.batching.mix, lengths._groups
    if mix and mix.by is not None and pipeline.train and not (known and known.field == mix.by):
        kept, numbers = np.flatnonzero(~lengths.rejected).tolist(), np.zeros(len(lengths), np.int32)
        names: dict[str, int] = {}
        for index, label in zip(kept, chain.from_iterable(Measurer(pipeline, dataset, options).map(_labels, kept))):
            if isinstance(label, SampleError):
                raise SampleError(label.cause, label.reason, mix.by, index=index)
            numbers[index] = names.setdefault(label, len(names))
        return Groups(tuple(names), numbers, mix.by)
    if not (mix and mix.by is None and isinstance(dataset, NamedDatasets)):
        return known
    sizes = list(map(len, dataset.parts))
    groups = Groups(tuple(dataset.datasets), np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
    if known and known.field is None and not (known.names == groups.names and (known.numbers == groups.numbers).all()):
        raise VarlenError(
            f"these lengths were measured on the data sets {list(known.names)}, which differ from "
            f"{list(groups.names)} in their order or sizes. Call measure with the same dict"
        )
    return groups


def _labels(pipeline: Pipeline, samples: Sequence[object]) -> list[str | SampleError]:
    """Each sample's value of `batching.mix.by`, as `shares` would name it."""
    member = pipeline.fields[pipeline.recipe.batching.mix.by]  # type: ignore[index, union-attr]
    column, classes = member.reader.read(samples, common_type(samples)), member.field.option("classes") or ()

    def name(value: object) -> str | SampleError:
        if value is None or isinstance(value, str):
            return "null" if value is None else str(value)
        with suppress(ValueError, SampleError):
            if float(number := as_array(value).item()).is_integer():
                return str(classes[int(number)] if 0 <= number < len(classes) else int(number))
        cause = f"found {brief(value)}; batching.mix.by expects one class, whole number or text for each sample"
        return SampleError(cause, "wrong_type")

    return [
        column.faults.get(at) or name(None if at in column.absent else each) for at, each in enumerate(column.values)
    ]
