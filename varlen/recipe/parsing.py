"""Plain data to the schema's classes, led by their annotations."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from varlen.errors import RecipeError, brief, nearest
from varlen.recipe.options import FrozenMap

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class Option(NamedTuple):
    """One key of a schema class. `default` is `dataclasses.MISSING` where the key is required."""

    hint: Any
    default: Any
    doc: str
    least: float
    most: float


@functools.cache
def options(cls: type) -> dict[str, Option]:
    """The keys that a recipe may write for this schema class."""
    hints = get_type_hints(cls)
    return {
        entry.name: Option(hints[entry.name], entry.default, **entry.metadata)
        for entry in dataclasses.fields(cls)
        if entry.metadata
    }


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def refuse(where: str, value: Any, allowed: Any) -> RecipeError:
    """The error for a name that is not among those allowed."""
    return RecipeError(f"{where}: found {brief(value)}; allowed: {', '.join(allowed)}.{nearest(value, allowed)}")


def parse(cls: Any, data: dict[str, Any], where: str = "") -> Any:
    """An instance of the schema class `cls`. A null stands for the default, unless null has its own meaning."""
    known = options(cls)
    prefix = f"{where}." if where else ""
    values = {}
    for key, value in data.items():
        if key not in known:
            raise RecipeError(
                f"{prefix}{key}: unknown key, with the value {brief(value)}.{nearest(key, known)} "
                f"Allowed here: {', '.join(known)}"
            )
        if value is not None or type(None) in alternatives(known[key].hint):
            values[key] = _value(known[key].hint, value, prefix + key, known[key])
    for key, option in known.items():
        if option.default is dataclasses.MISSING and key not in values:
            raise RecipeError(f"{prefix}{key}: is missing; add it. {option.doc}")
    return cls(**values)


def _value(hint: Any, value: Any, where: str, option: Option) -> Any:
    chosen = next((each for each in alternatives(hint) if _matches(each, value)), None)
    if chosen is None:
        raise _mismatch(hint, value, where)
    if isinstance(value, list):
        return tuple(_value(get_args(chosen)[0], item, f"{where}.{at}", option) for at, item in enumerate(value))
    if get_origin(chosen) is Mapping:
        return _mapping(chosen, value, where, option)
    if isinstance(value, dict):
        return parse(chosen, value, where)
    bounded = chosen in (int, float) and option.least > -float("inf")
    if bounded and not option.least <= value <= option.most:
        raise RecipeError(f"{where}: found {brief(value)}; allowed: {option.least:,} to {option.most:,}")
    return float(value) if chosen is float else value


def _mapping(hint: Any, data: dict[str, Any], where: str, option: Option) -> FrozenMap[Any]:
    keys, items = get_args(hint)
    for key in data:
        if not _matches(keys, key):
            raise refuse(f"{where}.{key}", key, get_args(keys))
    return FrozenMap(
        (key, _value(items, item, f"{where}.{key}", option))
        for key, item in data.items()
        if item is not None or type(None) in alternatives(items)
    )


def _matches(hint: Any, value: Any) -> bool:
    origin = get_origin(hint)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(hint))
    if origin is tuple:
        return isinstance(value, list)
    if origin is Mapping or dataclasses.is_dataclass(hint):
        return isinstance(value, dict)
    return type(value) is hint or (hint is float and type(value) is int)


def _mismatch(hint: Any, value: Any, where: str) -> RecipeError:
    allowed: list[str] = []
    spellings: list[str] = []
    for each in alternatives(hint):
        if get_origin(each) is Literal:
            spellings += [str(choice).lower() for choice in get_args(each)]
        elif each is not type(None):
            allowed.append(_WORDS.get(each) or ("a list" if get_origin(each) is tuple else "a mapping"))
    advice = nearest(value, spellings) if isinstance(value, str) else ""
    if "text" in allowed:
        advice += " If it is meant as text, quote it."
    return RecipeError(f"{where}: found {brief(value)}; allowed: {', '.join(spellings + allowed)}.{advice}")
