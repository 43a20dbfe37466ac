"""What a recipe needs of each column of a table. It outranks what the cells look like."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from varlen.io.tables.rows import fold
from varlen.recipe.keys import Key
from varlen.recipe.schema import Field, Recipe


@dataclass(frozen=True)
class Need:
    """How a field reads a column.

    `wants` is one of:
        anything   the value is passed through
        scalar     one number or class name, or a list of them
        text       a string, as it was typed; or ids, where the whole column is lists of numbers
        words      a string, or a list where the whole column is lists
        path       a file's path, or a list where the whole column is lists
        structure  a list or a mapping
        numbers    a list of numbers, with or without brackets
    """

    wants: Literal["anything", "scalar", "text", "words", "path", "structure", "numbers"]
    optional: bool = False
    whole_numbers: bool = False
    classes: frozenset[str] = frozenset()


def keys_of(field: Field) -> list[Key | None]:
    """The keys under which a field's values are."""
    return [part.key for part in field.parts] if field.parts else list(field.pair or [field.key])


def column_needs(recipe: Recipe) -> dict[str, Need]:
    """The needs, by each column's folded name."""
    needs: dict[str, Need] = {}
    followed = {field.follows for field in recipe.fields.values()}
    for name, field in recipe.fields.items():
        if field.length.protect is not None:
            needs[fold(str(field.length.protect))] = Need("numbers", whole_numbers=True)
        for key in keys_of(field):
            if needs.get(fold(str(key)), Need("anything")).wants == "anything":
                needs[fold(str(key))] = _need(field, name in followed)
    return needs


def _need(field: Field, followed: bool) -> Need:
    if field.kind == "label":
        return Need("scalar", classes=frozenset(field.classes or ()))
    if field.chat:
        return Need("structure")
    if field.kind in ("audio", "image"):
        return Need("path")
    if field.tokenizer is not None:
        by_word = followed or field.follows or field.length.protect is not None
        return Need("words" if by_word else "text", field.optional)
    if field.kind in ("text", "array", "sequence_label"):
        return Need("numbers", whole_numbers="float" not in str(field.dtype))
    return Need("anything")
