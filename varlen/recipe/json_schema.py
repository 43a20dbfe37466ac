"""The recipe's JSON Schema, for editors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from varlen.recipe.clock import SECONDS_PATTERN
from varlen.recipe.options import Option, alternatives, options
from varlen.recipe.parsing import CONTAINERS, field_options
from varlen.recipe.registry import KINDS, POLICIES, load_built_ins
from varlen.recipe.schema import Field, Length, Recipe

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_REGISTERED: dict[tuple[type, str], Mapping[str, object]] = {(Field, "kind"): KINDS, (Length, "policy"): POLICIES}
_REFERENCE: Schema = {"type": "string", "pattern": r"\$\{.+\}"}


def recipe_schema() -> dict[str, Any]:
    """A JSON Schema of recipes, with the kinds and policies that are registered by now.

    >>> recipe_schema()["required"]
    ['fields']
    """
    load_built_ins()
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "varlen recipe", **_object(Recipe)}


def _object(cls: type) -> Schema:
    """A field's schema has the keys of all kinds, so a key that two kinds define takes either form."""
    properties: dict[str, Any] = {}
    for known in map(field_options, KINDS.values()) if cls is Field else [options(cls)]:
        for key, option in known.items():
            names = _REGISTERED.get((cls, key))
            forms: list[Schema] = [{"enum": list(names)}] if names else _forms(option.hint, option)
            if option.seconds:
                forms.append({"type": "string", "pattern": SECONDS_PATTERN})
            if option.default is not dataclasses.MISSING:
                forms.append({"type": "null"})
            is_plain = isinstance(option.default, bool | int | float | str) and option.default != ""
            default = {"default": option.default} if is_plain else {}
            listed = properties.setdefault(key, {"description": option.doc, "anyOf": [], **default})["anyOf"]
            listed.extend(form for form in [*forms, _REFERENCE] if form not in listed)
    required = [key for key, option in options(cls).items() if option.default is dataclasses.MISSING]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _forms(hint: object, option: Option) -> list[Schema]:
    return [_form(each, option) for each in alternatives(hint)]


def _form(hint: Any, option: Option) -> Schema:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return {"enum": list(arguments)}
    if CONTAINERS.get(origin) is list:
        return {"type": "array", "items": {"anyOf": [*_forms(arguments[0], option), _REFERENCE]}}
    if origin in CONTAINERS:
        item = {"anyOf": [*_forms(arguments[1], option), _REFERENCE]}
        named = dict.fromkeys(get_args(arguments[0]), item)
        return {"type": "object", "properties": named, "additionalProperties": False if named else item}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _object(hint)
    if hint in (int, float) and math.isfinite(option.least):
        return {"type": _TYPES[hint], "minimum": option.least, "maximum": option.most}
    return {"type": _TYPES[hint]} if hint in _TYPES else {}
