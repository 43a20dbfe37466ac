"""What every format gives: rows, and errors that name a line."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, Protocol

from varlen.errors import DataError, SampleError

if TYPE_CHECKING:
    from varlen.io.tables.storage import StampedFile


@dataclass(frozen=True)
class ReadOptions:
    """What the caller says about a file's layout."""

    columns: tuple[str, ...] | None = None  # the names for a table without a header
    rows: str | None = None  # the path to a JSON file's rows
    keys: frozenset[str] = frozenset()  # the folded names of the columns that the recipe reads


class Rows(Protocol):
    """One format's view of one file."""

    file: StampedFile

    def __len__(self) -> int: ...

    def rows(self, indices: Sequence[int]) -> list[object]:
        """The rows, with a `DataError` in the place of each that cannot be parsed."""

    def line(self, index: int) -> int | None:
        """The line on which a row starts, where the format has lines."""


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A column's name without the differences that people do not mean: `Sample Rate ` is `sample_rate`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Row(dict[str, object]):
    """A dict in which a key that is absent finds the one column that differs only in case or spaces."""

    __slots__ = ()

    def _match(self, key: object) -> str | None:
        matches = [name for name in self if fold(name) == fold(key)] if isinstance(key, str) else []
        return matches[0] if len(matches) == 1 else None

    def __missing__(self, key: str) -> object:
        name = self._match(key)
        if name is None:
            raise KeyError(key)
        return self[name]

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or self._match(key) is not None

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401


class BadRow(Mapping[str, object]):
    """Stands in a batch for a row that cannot be parsed, so that the recipe's `on_error` decides its fate."""

    def __init__(self, error: DataError) -> None:
        self.error = error

    def _fail(self) -> NoReturn:
        raise SampleError(str(self.error), "corrupt_file")

    def __getitem__(self, key: str) -> object:
        self._fail()

    def __iter__(self) -> Iterator[str]:
        self._fail()

    def __len__(self) -> int:
        self._fail()
