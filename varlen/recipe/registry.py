"""The kinds and policies that a recipe may name, and what the recipe's rules ask of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from varlen.errors import VarlenError

_Entry = TypeVar("_Entry")


class KindClass(Protocol):
    """The traits of a subclass of `varlen.Kind`, which explains each."""

    Options: type
    dtype: str | None
    pad: float
    sequence: bool
    ranks: tuple[int, ...]
    spatial_axes: int
    one_step: bool
    tokenized: bool
    audible: bool
    holds_labels: bool
    samples_per_read: int
    stream_buffer: int
    common_keys: frozenset[str]

    def for_options(self, options: object) -> KindClass: ...


class Policy(NamedTuple):
    """A registered policy. `split` alone chooses no steps, since it keeps them all.

    Attributes:
        choose: takes a `varlen.Cut`, and gives the steps that stay.
        random, anchored, may_reject: whether it calls `Cut.draw`, reads `Cut.anchor`, and may return None.
    """

    name: str
    choose: Callable[[Any], Any] | None
    random: bool = False
    anchored: bool = False
    may_reject: bool = False


KINDS: dict[str, KindClass] = {}
POLICIES: dict[str, Policy] = {}
_OWNERS: dict[tuple[int, str], str] = {}


def load_built_ins() -> None:
    """Register the built-in kinds and policies. They stand on this package, so it cannot import them at its top."""
    for package in "varlen.kinds", "varlen.policies":
        importlib.import_module(package)


def only_built_ins() -> bool:
    """Whether every kind and policy that is registered is varlen's own."""
    return all(owner.startswith("varlen.") for owner in _OWNERS.values())


def register(table: dict[str, _Entry], name: str, entry: _Entry, definition: object) -> None:
    """Add `entry`. A name is taken for good, except by the same definition run again, as in a notebook."""
    if not isinstance(name, str) or not name:
        raise VarlenError('a kind or policy needs a name, as in @register_kind("name") or @register_policy("name")')
    owner = f"{definition.__module__}.{getattr(definition, '__qualname__', name)}"
    taken = _OWNERS.setdefault((id(table), name), owner)
    if name in table and taken != owner:
        raise VarlenError(f"{name!r} is already registered, by {taken}; choose another name")
    table[name] = entry
