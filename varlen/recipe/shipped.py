"""The recipes that come with varlen."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, cast

from varlen.errors import RecipeError, nearest
from varlen.recipe.yaml_text import read_text

_PACKAGE = Path(__file__).resolve().parents[1]


def _folder() -> Path:
    """A wheel holds the recipes inside the package, a checkout beside it."""
    return _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.yaml"))


@cache
def shipped_text(name: str) -> str:
    """The recipe's YAML. The user wrote none of its tokenizers and processors, so it lists them as defaults."""
    names = shipped_names()
    if name not in names:
        raise RecipeError(
            f"{name!r} is neither a recipe file nor a shipped recipe.{nearest(name, names)} "
            f"Give a YAML file's path, or one of: {', '.join(names)}"
        )
    text = (_folder() / f"{name}.yaml").read_text(encoding="utf-8")
    fields = cast("dict[str, Any]", read_text(text, name))["fields"]
    named = [field.get(key) for field in fields.values() for key in ("tokenizer", "processor")]
    for each in named:
        named += each.values() if isinstance(each, dict) and "key" not in each else ()
    if defaults := list(dict.fromkeys(each for each in named if isinstance(each, str) and "${" not in each)):
        text += f"default_names: {json.dumps(defaults)}  # a tokenizer= or processor= that you pass replaces these\n"
    return text


@cache
def shipped_data(name: str) -> object:
    """What `shipped_text` says. All callers get the same object, and must not change it."""
    return read_text(shipped_text(name), name)
