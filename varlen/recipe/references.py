"""Overrides and `${...}` references, both by OmegaConf, which is kept away from resolvers and literal text."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from varlen._util import limits
from varlen.errors import RecipeError, brief
from varlen.recipe.yaml_text import Unquoted, read_text

KeyPath = tuple[str | int, ...]

# An opening that is not escaped, and the rest of the reference if it is only a key.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{(\s*[^${}:'\"\\\s]+\s*\})?")
# OmegaConf acts on `${` and `???`. In literal text, code points that no text holds stand in for them meanwhile.
_HIDE, _SHOW = str.maketrans("$?", "\udbfe\udbff"), str.maketrans("\udbfe\udbff", "$?")


def is_literal(path: KeyPath) -> bool:
    """Whether the value here is a template, an alphabet or a class name: text that nothing interprets."""
    return len(path) > 3 and path[0] == "fields" and (path[-1] in ("template", "alphabet") or path[-2] == "classes")


def resolve(data: Any, overrides: Iterable[str], *, resolved: bool = False) -> dict[str, Any]:
    """Plain data, with the overrides applied and then the references filled in.

    With `resolved`, the strings of `data` are final, and only those of the overrides may refer.
    """
    resolver = _Resolver()
    try:
        plain = _copied(data, _as_literal if resolved else resolver.prepare)
        if not isinstance(plain, dict):
            found = "is empty" if plain is None else f"is {brief(data)}"
            raise RecipeError(f"the recipe {found}; expected a mapping with the key 'fields'")
        config = OmegaConf.create(plain) if overrides or resolver.is_needed else plain
        for item in overrides:
            resolver.override(config, item)
        return _copied(config, resolver.finish)
    except (OmegaConfBaseException, RecursionError) as error:
        where, cause = getattr(error, "full_key", None) or "the recipe", str(error).partition("\n")[0]
        raise RecipeError(
            f"{where}: {cause}. Give the value, or refer to a key that exists and does not lead back here; "
            "\\${ is plain text"
        ) from None


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path)) or "the recipe"


def _copied(data: object, convert: Callable[[Any, KeyPath], object], start: KeyPath = ()) -> Any:
    """A copy of any nest of mappings and lists within the limits. Each value passes through `convert` first."""
    counter, most, deepest = itertools.count(), limits.RECIPE_NODES.value, limits.RECIPE_DEPTH.value

    def copy(given: object, path: KeyPath) -> object:
        if next(counter) >= most:
            raise RecipeError(limits.RECIPE_NODES.refusal("the recipe, with its aliases and references expanded,"))
        if len(path) > deepest:
            raise RecipeError(limits.RECIPE_DEPTH.refusal(f"{_dotted(path[:3])}: the nesting"))
        value = convert(given, path)
        if isinstance(value, Mapping):
            if others := [key for key in value if not isinstance(key, str)]:
                raise RecipeError(f"{_dotted(path)}: the key {brief(others[0])} is not text; quote it")
            return {str(key): copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, at)) for at, item in enumerate(value)]
        if isinstance(value, str | int | float | None):
            return value
        raise RecipeError(
            f"{_dotted(path)}: found {brief(value)}, but a recipe holds only text, numbers, lists and mappings. "
            "Name a dtype as text, and give a tokenizer or a transform to build_collator"
        )

    return copy(data, start)


def _as_literal(value: Any, path: KeyPath) -> object:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return str(os.fspath(value)).translate(_HIDE) if isinstance(value, str | os.PathLike) else value


class _Resolver:
    """Converts the values of one recipe on their way into OmegaConf, and out of it."""

    def __init__(self) -> None:
        self.is_needed = False
        self._lookups = 1  # the most that one text can cause, if each reference leads to a text with more of them
        self._sections: dict[int, tuple[object, KeyPath]] = {}  # each one's children, and where it last stood

    def prepare(self, value: Any, path: KeyPath) -> object:
        if OmegaConf.is_config(value):  # the user's own, with any resolvers
            return _copied(OmegaConf.to_container(value, resolve=True, throw_on_missing=True), _as_literal, path)
        if isinstance(value, Unquoted):
            if value.is_null and path[-2:-1] != ("classes",):
                return None
            value = value if is_literal(path) or path[-1:] == ("language",) else value.meaning  # Norwegian is "no"
        if not isinstance(value, str) or is_literal(path) or (value == "???" and not isinstance(value, Unquoted)):
            return _as_literal(value, path)
        references = _REFERENCE.findall(value)
        if not all(references):
            raise RecipeError(
                f"{_dotted(path)}: {brief(value)} is refused. A recipe may refer to its own keys, as in "
                "${fields.a.length.max}, but runs no resolver such as oc.env. Pass the value as an override"
            )
        self._lookups *= len(references) or 1
        if self._lookups > limits.RECIPE_NODES.value:
            raise RecipeError(limits.RECIPE_NODES.refusal(f"{_dotted(path)}: the text, with its references expanded,"))
        self.is_needed |= "${" in value or value == "???"
        return str(value)

    def override(self, config: Any, item: object) -> None:
        key, equals, text = str(item).partition("=")
        key, path = key.strip(), tuple(re.findall(r"[^.\[\]]+", key.strip()))
        if not (isinstance(item, str) and equals and path):
            raise RecipeError(f"override {brief(item)}: expected KEY=VALUE, as in fields.text.length.max=128")
        value = _copied(read_text(text, f"override {key}"), self.prepare, path)
        try:
            OmegaConf.update(config, key, value)
        except Exception as error:  # OmegaConf raises built-in errors of many types for a key that leads nowhere
            cause = str(error).partition("\n")[0]
            raise RecipeError(f"override {key}: cannot be applied ({cause}); check the key") from None

    def finish(self, value: Any, path: KeyPath) -> object:
        """A section is resolved one level at a time, and once however many refer to it. So the limits come first."""
        if not OmegaConf.is_config(value):
            return value.translate(_SHOW) if isinstance(value, str) else value
        children, last = self._sections.get(id(value), (None, None))
        if last is not None and path[: len(last)] == last:
            raise RecipeError(f"{_dotted(path)}: its references lead back to itself. Replace one with a value")
        children = children or (dict(value) if isinstance(value, DictConfig) else list(value))
        self._sections[id(value)] = children, path
        return children
