"""What the schema's classes are made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

_V = TypeVar("_V")


class FrozenMap(Mapping[str, _V]):
    """A read-only mapping that keeps its order, pickles and hashes."""

    def __init__(self, items: Any = ()) -> None:
        self._items: dict[str, _V] = dict(items)

    def __getitem__(self, key: str) -> _V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def option(doc: str, default: Any = dataclasses.MISSING, *, least: float = 0, most: float = 2**31 - 1) -> Any:
    """A key that a recipe may write. `least` and `most` bound every number in its value."""
    return dataclasses.field(default=default, metadata={"doc": doc, "least": least, "most": most})
