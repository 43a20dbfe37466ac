"""One face for every form of DATA: a file, `module:attribute`, a map-style data set or a stream."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from varlen.errors import VarlenError, brief
from varlen.io.tables import DataError, DataFile
from varlen.io.tables.rows import BadRow
from varlen.recipe.schema import Recipe

Progress = Callable[[int, int | None], object]
"""Called now and then with the count of samples done, and of all where that is known."""


class Data:
    """Samples in order, each with its place. One that cannot be read is a `BadRow`."""

    def __init__(self, data: Any, recipe: Recipe | None = None, root: Any = None) -> None:
        self.name = os.fspath(data) if isinstance(data, str | os.PathLike) else type(data).__name__
        self.dataset = _open(imported(data), recipe)
        self.file = self.dataset if isinstance(self.dataset, DataFile) else None
        indexed = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        self.size = len(self.dataset) if indexed and not isinstance(self.dataset, IterableDataset) else None
        if isinstance(self.dataset, Mapping) or (self.size is None and not isinstance(self.dataset, Iterable)):
            raise VarlenError(f"{self.name} is {brief(self.dataset)}; expected a data set or a list of samples")
        root = getattr(self.dataset, "root", None) if root is None else root
        self.root = Path(root) if isinstance(root, str | os.PathLike) else None

    def samples(self, start: int = 0) -> Iterator[Any]:
        if self.size is None:
            return itertools.islice(self.dataset, start, None)
        return map(self.sample, range(start, self.size))

    def sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except DataError as error:
            return BadRow(error)
        except Exception as error:
            if self.file is not None:
                raise
            return BadRow(DataError(f"the data set raised {error!r}. Mend its __getitem__ or this sample"))

    def line(self, index: int) -> int | None:
        return None if self.file is None else self.file.line(index)

    def place(self, index: int) -> str:
        """`line 17`, with the row where rows share a line; else `row 17` of a file, or `sample 16`."""
        return f"sample {index}" if self.file is None else self.file._place(index)


def imported(data: Any) -> Any:
    """The data set, if `data` is `module:attribute`. Do this first: the module may register kinds and policies."""
    named = isinstance(data, str) and re.fullmatch(r"(.+\.py|\w[\w.]*):([\w.]+)", data)
    return _attribute(*named.groups()) if named and not os.path.exists(data) else data


def _open(data: Any, recipe: Recipe | None) -> Any:
    if isinstance(data, DataFile):
        return data if recipe is None else data._for_recipe(recipe)
    if not isinstance(data, str | os.PathLike):
        return data
    if os.path.isfile(os.path.expanduser(data)):
        return DataFile(data, recipe)
    found = "a folder" if os.path.isdir(data) else "not a file"
    raise VarlenError(
        f"{os.fspath(data)} is {found}. Give a JSON Lines, JSON, CSV, TSV or Parquet file (for media, a "
        "manifest of their paths), or module:attribute for a Python data set"
    )


def _attribute(module: str, attribute: str) -> Any:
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
