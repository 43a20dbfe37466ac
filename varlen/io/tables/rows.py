"""The rows that every format gives, and what a caller may say about where they are."""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from varlen.errors import DataError, SampleError, VarlenError, brief
from varlen.recipe.schema import Recipe


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A column's name without the differences that people do not mean: `Sample Rate ` is `sample_rate`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Row(dict[str, object]):
    """A dict in which a key that is absent finds the one column that differs only in case or spaces."""

    __slots__ = ()

    def _matches(self, key: object) -> list[str]:
        return [name for name in self if fold(name) == fold(key)] if isinstance(key, str) else []

    def __missing__(self, key: str) -> object:
        if len(names := self._matches(key)) != 1:
            raise KeyError(key)
        return self[names[0]]

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or len(self._matches(key)) == 1

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401


class BadRow(Mapping[str, object]):
    """Stands in a batch for a row that cannot be parsed, so that the recipe's `on_error` decides its fate."""

    def __init__(self, error: DataError) -> None:
        self.error = error

    def _fail(self, *key: object) -> NoReturn:
        raise SampleError(str(self.error), "corrupt_file")

    __getitem__ = __iter__ = __len__ = _fail


def required_columns(recipe: Recipe | None) -> frozenset[str]:
    """The folded names that every row must have, by which the header or the rows of a file are recognised."""
    fields = [field for field in recipe.fields.values() if field.traits.dtype and not field.optional] if recipe else []
    keys = [key for field in fields for each in field.inputs if not each.optional for key in each.keys]
    return frozenset(fold(str(key)).partition(".")[0] for key in keys)


_PURPOSES = {
    "columns": "a table without a header",
    "quoted": "a table",
    "rows": "a JSON file",
    "dtype": "a token file",
    "separator": "a token file",
}


@dataclass
class ReadOptions:
    """`DataFile`'s arguments, checked."""

    keys: frozenset[str]  # the recipe's `required_columns`
    columns: Any
    quoted: bool | None
    rows: str | None
    dtype: Any
    separator: int | None

    def __post_init__(self) -> None:
        if (columns := self.columns) is not None:
            self.columns = tuple(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else ()
            if not 0 < len(self.columns) == len({name for name in self.columns if isinstance(name, str) and name}):
                raise VarlenError(f"columns is {brief(columns)}. Give a list with a different name for each column")
        if self.rows is not None and not (isinstance(self.rows, str) and self.rows):
            raise VarlenError(f"rows is {brief(self.rows)}. Give the key of a JSON file's list, such as 'training'")
        if not isinstance(self.quoted, bool | None):
            raise VarlenError(f"quoted is {brief(self.quoted)}. Give True or False")
        if self.separator is not None and (not np.issubdtype(type(self.separator), np.integer) or self.separator < 0):
            raise VarlenError(f"separator is {brief(self.separator)}. Give the id of the token that ends a document")
        if (dtype := self.dtype) is not None:
            with contextlib.suppress(TypeError, ValueError, SyntaxError):
                self.dtype = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
            if not isinstance(self.dtype, np.dtype) or self.dtype.kind not in "iu":
                raise VarlenError(f"dtype is {brief(dtype)}. Give the tokens' integer type, such as 'uint16'")

    def allow_only(self, form: str, *names: str) -> None:
        """Refuse the arguments that a file of this `form` would ignore."""
        for name, purpose in _PURPOSES.items():
            if getattr(self, name) is not None and name not in names:
                raise DataError(f"{name}= (--{name}) is for {purpose}, and this is {form}. Leave it out")
