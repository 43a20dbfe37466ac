"""What the schema's classes are made of, and how their keys are listed."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

_V = TypeVar("_V")


class FrozenMap(Mapping[str, _V]):
    """A read-only mapping that keeps its order, pickles and hashes."""

    def __init__(self, items: Mapping[str, _V] | Iterable[tuple[str, _V]] = ()) -> None:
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


def option(
    doc: str, default: object = dataclasses.MISSING, *, least: float = 0, most: float = 2**31 - 1, seconds: bool = False
) -> Any:
    """A key that a recipe may write. `least` and `most` bound every number in its value.

    With `seconds`, a number of steps may also be written as a duration, such as `30s`.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "least": least, "most": most, "seconds": seconds})


def derived(default: _V, *, compare: bool = True) -> _V:
    """An attribute that loading fills in, and that a recipe may not write."""
    return dataclasses.field(default=default, compare=compare, repr=compare, metadata={"derived": True})


class Option(NamedTuple):
    """One key of a schema class. `default` is `dataclasses.MISSING` where the key is required."""

    hint: object
    default: object
    doc: str = ""
    least: float = -math.inf
    most: float = math.inf
    seconds: bool = False


def options(cls: Any) -> dict[str, Option]:
    """The keys that a recipe may write for a dataclass. A plain attribute is a key without bounds."""
    return _options(cls)


@functools.cache
def _options(cls: type) -> dict[str, Option]:
    hints = get_type_hints(cls)
    return {
        entry.name: Option(
            hints[entry.name],
            entry.default_factory() if callable(entry.default_factory) else entry.default,
            **{name: value for name, value in entry.metadata.items() if name in Option._field_defaults},
        )
        for entry in dataclasses.fields(cls)
        if entry.init and "derived" not in entry.metadata
    }


def alternatives(hint: object) -> tuple[Any, ...]:
    """The members of a union, or the hint alone."""
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
