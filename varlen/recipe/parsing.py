"""Plain data to the schema's classes, led by their annotations."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from varlen.errors import RecipeError, brief, nearest
from varlen.recipe.clock import SECONDS_PATTERN, Seconds
from varlen.recipe.options import FrozenMap, Option, alternatives, options
from varlen.recipe.registry import KINDS, KindClass
from varlen.recipe.schema import Field

_Section = TypeVar("_Section")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# The annotations that a recipe's lists and mappings may have. Whichever it is, the value is frozen.
CONTAINERS: dict[object, type] = {tuple: list, list: list, Sequence: list, Mapping: dict, dict: dict}


def refuse(where: str, value: object, allowed: Collection[str]) -> RecipeError:
    """The error for a name that is not among those allowed."""
    return RecipeError(f"{where}: found {brief(value)}; allowed: {', '.join(allowed)}.{nearest(value, allowed)}")


def field_options(kind: KindClass) -> dict[str, Option]:
    """Every key that a field of this kind may have."""
    return {key: option for key, option in options(Field).items() if key in kind.common_keys} | options(kind.Options)


def can_parse(hint: object) -> bool:
    """Whether a recipe can write a value of this annotation."""
    return all(
        each in (*_WORDS, NoneType, object, Any)
        or get_origin(each) is Literal
        or (dataclasses.is_dataclass(each) and all(can_parse(inner.hint) for inner in options(each).values()))
        or (get_origin(each) in CONTAINERS and all(can_parse(arg) for arg in get_args(each) if arg is not ...))
        for each in alternatives(hint)
    )


def parse(cls: type[_Section], data: dict[str, Any], where: str = "") -> _Section:
    """An instance of the dataclass `cls`."""
    known, prefix = options(cls), f"{where}." if where else ""
    _refuse_unknown(data, known, prefix)
    values = _values(data, known, prefix)
    for key, option in known.items():
        if option.default is dataclasses.MISSING and key not in values:
            raise RecipeError(f"{prefix}{key}: is missing; add it. {option.doc}".rstrip())
    try:
        return cls(**values)
    except ValueError as error:  # from the `__post_init__` of a user's options
        raise RecipeError(f"{where}: {error}") from error


def _refuse_unknown(data: dict[str, Any], known: Collection[str], prefix: str) -> None:
    for key in data:
        if key not in known:
            cause = f"unknown key, with the value {brief(data[key])}.{nearest(key, known)}"
            raise RecipeError(f"{prefix}{key}: {cause} Allowed here: {', '.join(known)}")


def _values(data: dict[str, Any], known: Mapping[str, Option], prefix: str) -> dict[str, object]:
    """A null stands for the default, and so is left out, unless it has a meaning of its own."""
    return {
        key: _value(value, known[key], prefix + key)
        for key, value in data.items()
        if value is not None or NoneType in alternatives(known[key].hint)
    }


def _field(data: dict[str, Any], where: str) -> Field:
    """A field, with the keys of its own kind in `options`."""
    of_kinds = {name: field_options(kind) for name, kind in KINDS.items()}
    if "kind" not in data:  # a key that no kind takes may be a misspelt `kind`, so it is reported first
        _refuse_unknown(data, {key: None for known in of_kinds.values() for key in known}, f"{where}.")
    name = parse(Field, {"kind": data.get("kind")}, where).kind
    if name not in KINDS:
        raise refuse(f"{where}.kind", name, KINDS)
    for key in [key for key in data if key not in of_kinds[name]]:
        if not (takers := [other for other, known in of_kinds.items() if key in known]):
            _refuse_unknown({key: data[key]}, of_kinds[name], f"{where}.")
        if data[key] is not None:
            cause = f"a {name} field has no {key}. It is for: {', '.join(takers)}"
            raise RecipeError(f"{where}.{key}: found {brief(data[key])}; {cause}")
    own = options(KINDS[name].Options)
    field = parse(Field, {key: value for key, value in data.items() if key in options(Field)}, where)
    own_values = {key: value for key, value in data.items() if key in own}
    return dataclasses.replace(field, options=parse(KINDS[name].Options, own_values, where))


def _value(value: Any, option: Option, where: str) -> object:
    if option.seconds and isinstance(value, str) and (duration := re.match(SECONDS_PATTERN, value)):
        return Seconds(float(duration[1]))
    hint = next((each for each in alternatives(option.hint) if _matches(each, value)), None)
    if hint is None:
        raise _mismatch(value, option, where)
    if hint in (object, Any):
        return value
    inner = [option._replace(hint=argument) for argument in get_args(hint)]
    if isinstance(value, list):
        if get_origin(hint) is not tuple or inner[-1].hint is ...:
            inner = inner[:1] * len(value)
        elif len(inner) != len(value):
            raise RecipeError(f"{where}: found {brief(value)}; expected a list of {len(inner)} values")
        return tuple(_value(item, inner[at], f"{where}.{at}") for at, item in enumerate(value))
    if get_origin(hint) in CONTAINERS:
        for key in value:
            _value(key, inner[0], f"{where}.{key}")
        return FrozenMap(_values(value, dict.fromkeys(value, inner[1]), f"{where}."))
    if isinstance(value, dict):
        return _field(value, where) if hint is Field else parse(hint, value, where)
    if hint in (int, float) and option.least > -float("inf") and not option.least <= value <= option.most:
        raise RecipeError(f"{where}: found {brief(value)}; allowed: {option.least:,} to {option.most:,}")
    return float(value) if hint is float else value


def _matches(hint: object, value: object) -> bool:
    if get_origin(hint) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(hint))
    written = dict if dataclasses.is_dataclass(hint) else CONTAINERS.get(get_origin(hint), hint)
    return written in (type(value), object, Any) or (hint is float and type(value) is int)


def _mismatch(value: object, option: Option, where: str) -> RecipeError:
    hints = [each for each in alternatives(option.hint) if each is not NoneType]
    spellings = [str(choice).lower() for each in hints if get_origin(each) is Literal for choice in get_args(each)]
    others = [each for each in hints if get_origin(each) is not Literal]
    allowed = [_WORDS.get(each, "a list" if _matches(each, []) else "a mapping") for each in others]
    if option.seconds:
        allowed.append("for audio a duration such as 30s")
    advice = nearest(value, spellings) if isinstance(value, str) else ""
    if str in hints:
        advice += " If it is meant as text, quote it."
    return RecipeError(f"{where}: found {brief(value)}; allowed: {', '.join(spellings + allowed)}.{advice}")
