"""The kinds and policies that a recipe may name, and what the recipe's rules ask of them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

from varlen.errors import VarlenError

if TYPE_CHECKING:
    from varlen.recipe.clock import Clock
    from varlen.recipe.keys import Input, Key
    from varlen.recipe.rules import Rules
    from varlen.recipe.schema import Field

_Entry = TypeVar("_Entry")


class KindClass(Protocol):
    """A subclass of `varlen.Kind`, which explains each member."""

    Options: type
    dtype: str | None
    pad: float
    sequence: bool
    ranks: tuple[int, ...]
    spatial_axes: int
    tokenized: bool
    audible: bool
    shaped_by_processor: bool
    holds_labels: bool
    samples_per_read: int
    stream_buffer: int
    common_keys: frozenset[str]

    def sample_inputs(self, field: Field) -> tuple[Input, ...]: ...

    def path_keys(self, field: Field) -> tuple[Key, ...]: ...

    def bind_processor(self, field: Field, given: object, rules: Rules) -> Field: ...

    def clock_of(self, field: Field) -> Clock | None: ...

    def settle(self, field: Field, rules: Rules) -> Field: ...

    def settle_among(self, field: Field, fields: Mapping[str, Field], rules: Rules) -> Field: ...

    def augment_stages(self, field: Field) -> tuple[str, ...]: ...

    def has_spans(self, field: Field) -> bool: ...

    def spanned_key(self, field: Field) -> Key | None: ...

    def unpackable_key(self, field: Field) -> str | None: ...

    def named_outputs(self, field: Field, named: Mapping[str, str | None]) -> dict[str, str | None]: ...

    def possible_outputs(self, field: Field, pack: int | str | None) -> set[str]: ...

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]: ...

    def check_outputs(self, field: Field, rules: Rules) -> None: ...


class PolicyTraits(Protocol):
    """Whether a policy draws random numbers, reads `length.anchor`, and may reject a sample."""

    @property
    def random(self) -> bool: ...

    @property
    def anchored(self) -> bool: ...

    @property
    def may_reject(self) -> bool: ...


KINDS: dict[str, KindClass] = {}
POLICIES: dict[str, PolicyTraits] = {}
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
        raise VarlenError('a kind or policy needs a name: write @register_policy("name"), with the brackets')
    owner = f"{definition.__module__}.{getattr(definition, '__qualname__', name)}"
    taken = _OWNERS.setdefault((id(table), name), owner)
    if name in table and taken != owner:
        raise VarlenError(f"{name!r} is already registered, by {taken}; choose another name")
    table[name] = entry
