"""One interface for every form of DATA: a file, `module:attribute`, a map-style data set or a stream."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from varlen.errors import DataError, VarlenError, brief
from varlen.io.tables import DataFile
from varlen.io.tables.formats import is_glob, list_files
from varlen.io.tables.rows import BadRow
from varlen.loading.datasets import SampleReader
from varlen.recipe.schema import Recipe

Numbered = list[tuple[int, Any]]
"""Samples with their indices."""

Progress = Callable[[int, int | None], object]
"""Called now and then with the count of samples done, and of all where that is known."""


class FileSpec(NamedTuple):
    """Data files with the arguments of `DataFile` that flags gave. They are opened once the recipe is known."""

    path: str | os.PathLike[str]
    options: Mapping[str, Any]


class Data:
    """Samples in order, each with its place. One that cannot be read is a `BadRow`.

    Attributes:
        file, tokens: the data set if it is a `DataFile`, and its table if that is one of token files.
        size: None for a stream.
    """

    def __init__(self, data: object, recipe: Recipe | None = None, root: str | os.PathLike[str] | None = None) -> None:
        given = data.path if isinstance(data, FileSpec | DataFile) else data
        self.name = os.fspath(given) if isinstance(given, str | os.PathLike) else type(given).__name__
        self.dataset = _open(imported(data), recipe)
        self.file = self.dataset if isinstance(self.dataset, DataFile) else None
        self.tokens = None if self.file is None else self.file._tokens
        indexed = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        self.size = len(self.dataset) if indexed and not isinstance(self.dataset, IterableDataset) else None
        if isinstance(self.dataset, Mapping) or (self.size is None and not isinstance(self.dataset, Iterable)):
            raise VarlenError(f"{self.name} is {brief(self.dataset)}; expected a data set or a list of samples")
        root = getattr(self.dataset, "root", None) if root is None else root
        self.root = Path(root) if isinstance(root, str | os.PathLike) else None
        self._fetch = SampleReader(self.dataset).fetch if self.file is None else self.file.__getitems__

    def read(self, indices: Sequence[int]) -> Numbered:
        """Samples of a data set, as a loader fetches them."""
        try:
            return list(zip(indices, self._fetch(indices)))
        except Exception as error:
            if self.file is not None:
                raise
            if len(indices) > 1:
                return [each for index in indices for each in self.read([index])]
            cause = DataError(f"the data set raised {error!r}. Fix its __getitem__ or this sample")
            return [(indices[0], BadRow(error if isinstance(error, DataError) else cause))]

    def chunks(self, count: int, start: int = 0, most_tokens: int = sys.maxsize) -> Iterator[Numbered]:
        """`count` samples at a time. A token file's document may be a whole corpus, and so comes in parts."""
        samples: Iterator[tuple[int, Any]]
        if self.size is None:
            samples = itertools.islice(enumerate(self.dataset), start, None)
        else:
            runs = (range(at, min(at + count, self.size)) for at in range(start, self.size, count))
            samples = itertools.chain.from_iterable(map(self.read, runs))
        if self.tokens is not None:
            samples = (
                (index, {"input_ids": sample["input_ids"][at : at + most_tokens]})
                for index, sample in samples
                for at in range(0, len(sample["input_ids"]) or 1, most_tokens)
            )
        return iter(lambda: list(itertools.islice(samples, count)), [])

    def place(self, index: int) -> str:
        """`line 17`, with the row where rows share a line; else `row 17` of a file, or `sample 16`."""
        return f"sample {index}" if self.file is None else self.file._place(index)


def imported(data: object) -> object:
    """The data set, if `data` is `module:attribute`. Do this first: the module may register kinds and policies."""
    named = isinstance(data, str) and re.fullmatch(r"(.+\.py|\w[\w.]*):([\w.]+)", data)
    return _attribute(*named.groups()) if named and not os.path.exists(str(data)) else data


def _open(data: object, recipe: Recipe | None) -> Any:
    if isinstance(data, DataFile):
        return data if recipe is None else data._for_recipe(recipe)
    spec = FileSpec(data, {}) if isinstance(data, str | os.PathLike) else data
    if not isinstance(spec, FileSpec):
        return data
    name = os.fspath(spec.path)
    if not os.path.exists(os.path.expanduser(name)) and not is_glob(name):
        raise VarlenError(
            f"{name} is not a file. Give a data file (for media, a manifest of their paths), a folder or a glob "
            "of them, or module:attribute for a Python data set"
        )
    try:
        list_files(name)
    except DataError as error:  # wrong use, and no fault in the data
        raise VarlenError(str(error)) from None
    return DataFile(name, recipe, **spec.options)


def _attribute(module: str, attribute: str) -> object:
    """The module's attribute, called if it is a function or a class. The module is sought as `python -m` would."""
    folder, name = os.path.split(module[:-3]) if module.endswith(".py") else ("", module)
    if (folder := os.path.abspath(folder)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(name))
        return found() if inspect.isroutine(found) or inspect.isclass(found) else found
    except VarlenError:
        raise
    except Exception as error:
        raise VarlenError(
            f"{module}:{attribute} cannot be loaded ({type(error).__name__}: {error}). Name a module that "
            "imports from here, and in it a data set, or a function or class that needs no arguments"
        ) from error
