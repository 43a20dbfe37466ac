"""The kinds and policies that a recipe may name. `register_kind` and `register_policy` add to them."""

from __future__ import annotations

from typing import Any

from varlen.errors import VarlenError

KINDS: dict[str, Any] = {}
POLICIES: dict[str, Any] = {}


def register(table: dict[str, Any], name: str, entry: Any, origin: Any) -> None:
    """Add `entry`. A name is taken for good, except by the same definition run again, as in a notebook."""
    if not isinstance(name, str) or not name:
        raise VarlenError('a kind or policy needs a name: write @register_policy("name"), with the brackets')
    owner = f"{origin.__module__}.{getattr(origin, '__qualname__', name)}"
    taken = _OWNERS.setdefault((id(table), name), owner)
    if name in table and taken != owner:
        raise VarlenError(f"{name!r} is already registered, by {taken}; choose another name")
    table[name] = entry


_OWNERS: dict[tuple[int, str], str] = {}
