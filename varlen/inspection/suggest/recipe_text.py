"""Writes a recipe as commented YAML, in which a user's text can only be text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from typing import Any

from varlen.inspection.visible import visible
from varlen.recipe.yaml_text import KeyPath, is_literal

_PLAIN = re.compile(r"(?!(?i:true|false|yes|no|on|off|null)$)[^\W\d]\w*")


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _flow(value: Any, path: KeyPath) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item, (*path, key))}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_flow(item, (*path, at)) for at, item in enumerate(value)) + "]"
    if isinstance(value, str):
        return _quoted(value if is_literal(path) else re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
    return str(value).lower()


def comment(notes: Iterable[str], indent: str = "") -> list[str]:
    start = f"{indent}# "
    return [start + line for note in notes for line in textwrap.wrap(visible(note), 100 - len(start))]


def entry(key: str, value: Any) -> str:
    """A key at the top of the recipe."""
    return f"{key}: {_flow(value, (key,))}"


def field_lines(name: str, options: dict[str, Any], notes: Iterable[str]) -> list[str]:
    lines = comment(notes, "  ")
    if options["kind"] in ("label", "meta"):
        return [*lines, f"  {_quoted(name)}: {_flow(options, ('fields', name))}"]
    lines.append(f"  {_quoted(name)}:")
    for key, value in options.items():
        path = ("fields", name, key)
        if key == "parts":
            lines += ["    parts:", *(f"      - {_flow(part, (*path, at))}" for at, part in enumerate(value))]
        else:
            lines.append(f"    {key}: {_flow(value, path)}")
    return lines
