"""A table's cells are all text. This finds the numbers and lists among them, a column at a time."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from varlen.errors import brief
from varlen.io.tables.rows import DataError, fold
from varlen.recipe.schema import Field, Recipe

_MOST = 0.9  # of a column's cells; the others stay text, so that the error names their lines
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
_WORDS = {"true": True, "false": False, **{w: float(w) for w in ("nan", "inf", "-inf", "infinity", "-infinity")}}
_TYPESET = str.maketrans("０１２３４５６７８９．，＋－−", "0123456789.,+--")
_INTEGER = re.compile(r"[+-]?[0-9]{1,300}")
_CODE = re.compile(r"0[0-9]+")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_DECIMAL = {
    point: re.compile(
        rf"[+-]?(?=[{point}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{group}'’\xa0\u202f][0-9]{{3}})+)"
        rf"([{point}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for point, group in (".,", ",.")
}


def number(cell: str, point: str = ".") -> float | None:
    """The cell's number, or None. `point` settles `1,234` and `1.234`; the other forms settle themselves."""
    if _INTEGER.fullmatch(cell):
        return int(cell)
    cell = cell.strip().translate(_TYPESET)
    for mark in (point, "," if point == "." else "."):
        if _DECIMAL[mark].fullmatch(cell):
            plain = re.sub(rf"[^0-9eE+\-{mark}]", "", cell).replace(mark, ".")
            return int(plain) if _INTEGER.fullmatch(plain) else float(plain)
    return _WORDS.get(cell.lower())


def structure(cell: str) -> Any:
    """The list or dict that a cell spells as JSON, Python or NumPy print it, or None."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    if (values := _numbers(cell[1:-1])) is not None:
        return values
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about backslashes in the user's text
            # Python would join NumPy's ['a' 'b'] into one word.
            return None if re.search(r"""^\[('[^']*'|"[^"]*")\s+['"]""", cell) else ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None


def _numbers(text: str) -> list[float | None] | None:
    values = [number(word) for word in re.split(r"\s*[,;]\s*|\s+", text.strip())]
    return None if None in values else values


@dataclass(frozen=True)
class Column:
    """How one column's cells are read. A cell that does not fit stays text."""

    holds: Literal["text", "name", "number", "structure", "numbers"]
    point: str | None = "."  # None where nothing in the file tells it
    optional: bool = False
    classes: frozenset[str] = frozenset()

    def read(self, cell: str) -> Any:
        if self.holds == "text":
            return None if self.optional and not cell else cell
        bare = cell.strip()
        if self.holds == "name" or bare in self.classes:
            return bare or None
        if self.holds == "number":
            if self.point is None and "," in bare and _EITHER.fullmatch(bare):
                raise DataError(f"the comma in {brief(bare)} may mark decimals or thousands. Use a point, or none")
            value: Any = number(bare, self.point or ".")
            value = structure(bare) if value is None else value
        else:
            value = structure(bare)
            value = _numbers(bare) if value is None and self.holds == "numbers" else value
        if value is None:
            return None if bare.lower() in _MISSING else cell
        return value


def infer(cells: Sequence[str], delimiter: str) -> Column:
    """A column's type from a sample of its cells. One `007` makes a column of digits text."""
    given = [cell.strip() for cell in cells if cell.strip().lower() not in _MISSING]
    numbers = [cell for cell in given if number(cell) is not None]
    sure = [cell for cell in numbers if not _EITHER.fullmatch(cell)]
    points = {mark for cell in sure for mark in re.findall(r"([.,])[^.,]*$", cell) if cell.count(mark) == 1}
    point = points.pop() if len(points) == 1 else None
    if point is None and delimiter == ";" and any("," in cell for cell in numbers):
        point = ","
    if given and len(numbers) >= _MOST * len(given) and not any(map(_CODE.fullmatch, numbers)):
        return Column("number", point)
    if given and sum(structure(cell) is not None for cell in given) >= _MOST * len(given):
        return Column("structure", point)
    return Column("text", point, optional=not given)


def keys_of(field: Field) -> list[Any]:
    """The keys under which a field's values are."""
    return [part.key for part in field.parts] if field.parts else list(field.pair or [field.key])


def typed_by(recipe: Recipe, name: str, column: Column) -> Column:
    """The column as the recipe's fields need it, which outranks what its cells look like."""
    for field in recipe.fields.values():
        if fold(str(field.length.protect)) == fold(name):
            return Column("numbers")
        if field.kind == "meta" or fold(name) not in [fold(str(key)) for key in keys_of(field)]:
            continue
        if field.kind == "label":
            return dataclasses.replace(column, holds="number", classes=frozenset(field.classes or ()))
        if column.holds == "structure" or field.chat:
            return Column("structure")
        if field.kind in ("audio", "image"):
            return Column("name")
        if field.tokenizer is not None:
            return Column("text", optional=field.optional)
        if field.kind in ("text", "array", "sequence_label"):
            return Column("numbers")
    return column
