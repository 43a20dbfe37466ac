"""A user's text, made safe for a terminal, a YAML comment or a picture."""

from __future__ import annotations


def visible(text: object) -> str:
    """The text with every control character, line break and terminal escape spelt out."""
    return "".join(symbol if symbol.isprintable() else repr(symbol)[1:-1] for symbol in str(text))
