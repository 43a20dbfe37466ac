"""The recipe's JSON Schema, for editors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from varlen.recipe.parsing import Option, alternatives, options
from varlen.recipe.registry import KINDS, POLICIES
from varlen.recipe.schema import Field, Length, Recipe

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_REGISTERED = {(Field, "kind"): KINDS, (Length, "policy"): POLICIES}
_REFERENCE = {"type": "string", "pattern": r"\$\{.+\}"}


def recipe_schema() -> dict[str, Any]:
    """A JSON Schema of recipes, with the kinds and policies that are registered by now."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "varlen recipe", **_object(Recipe)}


def _object(cls: Any) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for key, option in options(cls).items():
        names = _REGISTERED.get((cls, key))
        forms: list[Any] = [{"enum": list(names)}] if names else _forms(option.hint, option)
        if option.default is not dataclasses.MISSING and {"type": "null"} not in forms:
            forms.append({"type": "null"})
        properties[key] = {"description": option.doc, "anyOf": [*forms, _REFERENCE]}
        if isinstance(option.default, bool | int | float | str) and option.default != "":
            properties[key]["default"] = option.default
    required = [key for key, option in options(cls).items() if option.default is dataclasses.MISSING]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _forms(hint: Any, option: Option) -> list[dict[str, Any]]:
    return [_form(each, option) for each in alternatives(hint)]


def _form(hint: Any, option: Option) -> dict[str, Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": {"anyOf": [*_forms(arguments[0], option), _REFERENCE]}}
    if origin is Mapping:
        item = {"anyOf": [*_forms(arguments[1], option), _REFERENCE]}
        named = dict.fromkeys(get_args(arguments[0]), item)
        return {"type": "object", "properties": named, "additionalProperties": False if named else item}
    if dataclasses.is_dataclass(hint):
        return _object(hint)
    if hint in (int, float) and math.isfinite(option.least):
        return {"type": _TYPES[hint], "minimum": option.least, "maximum": option.most}
    return {"type": _TYPES[hint]}
