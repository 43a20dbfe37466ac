"""A table's cells are all text. The recipe, or else a column's look, says which are numbers and lists."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from varlen.errors import DataError, brief
from varlen.io.tables.rows import fold
from varlen.recipe.keys import Each, Input
from varlen.recipe.schema import Field, Recipe

Comma = Literal["separates", "decimal", "unknown"]
"""What a comma between two digits does in a list of numbers."""

_MOST = 0.9  # of a column's cells; the others stay text, so that the error names their lines
MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
_WORDS = {"true": True, "false": False, **{w: float(w) for w in ("nan", "inf", "-inf", "infinity", "-infinity")}}
_TYPESET = str.maketrans("０１２３４５６７８９．，＋－−", "0123456789.,+--")
_INTEGER = re.compile(r"[+-]?[0-9]{1,300}")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")  # it is a number in JSON, so it is one here too
_CODE = re.compile(r"0[0-9]+")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GAP = re.compile(r"\s*;\s*|\s*,\s+|\s+,?")  # between the numbers of a list, but for a bare comma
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


def structure(cell: str, comma: Comma = "separates") -> object:
    """The list or dict that a cell spells as JSON, Python or NumPy print it, or None."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    if (values := _numbers(cell[1:-1], comma)) is not None:
        return values
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about backslashes in the user's text
            # Python would join NumPy's ['a' 'b'] into one word.
            return None if re.search(r"""^\[('[^']*'|"[^"]*")\s+['"]""", cell) else ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None


def _numbers(text: str, comma: Comma) -> list[float | None] | None:
    """The numbers of `1 2`, `1, 2`, `1;2`, `1,2` or, with decimal commas, `1,5 2,5`."""
    words = _GAP.split(text.strip())
    if comma == "decimal":
        values = [number(word, ",") for word in words]
    else:
        values = [number(item) for word in words for item in word.split(",")]
        mixed = len(values) > len(words) > 1
        if None not in values and (mixed or (comma == "unknown" and len(values) > len(words))):
            raise DataError(
                f"the commas in {brief(text)} may mark decimals or separate numbers. "
                "Write the list as JSON, such as [1.5, 2.5]"
            )
    return None if None in values else values


@dataclass(frozen=True)
class CellReader:
    """How one column's cells are read. A cell that does not fit stays text."""

    holds: Literal["text", "name", "number", "structure", "numbers"]
    point: str | None = "."  # the decimal mark; None where nothing in the file tells it
    comma: Comma = "separates"
    has_text: bool = False  # whether its lists hold more than numbers
    optional: bool = False
    classes: frozenset[str] = frozenset()

    def read(self, cell: str) -> object:
        if self.holds == "text":
            return None if self.optional and not cell else cell
        bare = cell.strip()
        if self.holds == "name" or (bare in self.classes and not _PLAIN_NUMBER.fullmatch(bare)):
            return bare or None
        value: object
        if self.holds == "number":
            if self.point is None and "," in bare and _EITHER.fullmatch(bare):
                raise DataError(f"the comma in {brief(bare)} may mark decimals or thousands. Use a point, or none")
            value = number(bare, self.point or ".")
            value = structure(bare, self.comma) if value is None else value
        else:
            value = structure(bare, self.comma)
            value = _numbers(bare, self.comma) if value is None and self.holds == "numbers" else value
        if value is None:
            return None if bare.lower() in MISSING else cell
        return value


def infer_reader(cells: Sequence[str], delimiter: str) -> CellReader:
    """A column's type from a sample of its cells. One `007` makes a column of digits text."""
    given = [cell.strip() for cell in cells if cell.strip().lower() not in MISSING]
    numbers = [cell for cell in given if number(cell) is not None]
    sure = [cell for cell in numbers if not _EITHER.fullmatch(cell)]
    points = {mark for cell in sure for mark in re.findall(r"([.,])[^.,]*$", cell) if cell.count(mark) == 1}
    point = points.pop() if len(points) == 1 else None
    if point is None and delimiter == ";" and any("," in cell for cell in numbers):
        point = ","
    comma = _comma_in_lists(given, delimiter)
    if given and len(numbers) >= _MOST * len(given) and not any(map(_CODE.fullmatch, numbers)):
        return CellReader("number", point, comma)
    structures = [value for cell in given if (value := _structure_or_none(cell, comma)) is not None]
    if given and len(structures) >= _MOST * len(given):
        has_text = not any(structures) or any(type(each) is not list or str in map(type, each) for each in structures)
        return CellReader("structure", point, comma, has_text)
    return CellReader("text", point, comma, optional=not given)


def _structure_or_none(cell: str, comma: Comma) -> object:
    try:
        return structure(cell, comma)
    except DataError:
        return []  # it is a list, and its fault is reported when the row is read


def _comma_in_lists(cells: Sequence[str], delimiter: str) -> Comma:
    """Only a file with semicolons comes from a place where commas mark decimals."""
    if delimiter != ";":
        return "separates"
    lists = [_GAP.split(cell.strip("[]")) for cell in cells]
    if any(word.count(",") > 1 or "." in word for words in lists for word in words):
        return "separates"
    return "decimal" if any(len(words) > 1 and "," in "".join(words) for words in lists) else "unknown"


def readers_for(recipe: Recipe, inferred: Mapping[str, CellReader]) -> dict[str, CellReader]:
    """Each column's reader. The first field that needs a type of it decides, and a key path needs a structure."""
    columns, needed = {fold(name): name for name in inferred}, dict[str, CellReader]()
    followed = {field.follows for field in recipe.fields.values()}
    for field in recipe.fields.values():
        protect = [] if field.length.protect is None else [Input(field.length.protect, positional=False)]
        for source in (*field.inputs, *protect):
            for key in map(fold, map(str, source.keys)):
                if name := columns.get(key):
                    found = inferred[name]
                    reader = _for_numbers(found, True) if source in protect else _needed(field, source, followed, found)
                elif name := columns.get(key.partition(".")[0]):
                    reader = CellReader("structure", comma=inferred[name].comma)
                if name and reader:
                    needed.setdefault(name, reader)
    return {**inferred, **needed}


def _for_numbers(found: CellReader, whole: bool) -> CellReader:
    """For lists of numbers, with or without brackets. Whole numbers have no decimal comma."""
    comma = "separates" if whole and found.comma == "unknown" else found.comma
    return CellReader("structure" if found.holds == "structure" else "numbers", comma=comma)


def _needed(field: Field, source: Input, followed: set[str | None], found: CellReader) -> CellReader | None:
    """None where the field takes whatever the cells look like."""
    traits, options = field.traits, vars(field.options)
    chat, lists = options.get("chat"), CellReader("structure", comma=found.comma)
    if traits.dtype is None or field.follow_only:  # a follower of learned tokens takes a list, or one number
        return None
    if not source.positional:  # a value beside the main one, such as a loss mask, a duration or a chat's tools
        return _for_numbers(found, True) if traits.tokenized and not chat else None
    if not traits.sequence:
        return replace(found, holds="number", classes=frozenset(options.get("classes") or ()))
    if chat and any(part.role and part.key == source.key for part in options.get("parts") or ()):
        return None  # messages, or one plain text
    if chat or (isinstance(source.key, Each) and source.key.counted):
        return lists
    if traits.audible or traits.spatial_axes:
        return lists if found.holds == "structure" else CellReader("name")
    if options.get("tokenizer") or options.get("processor"):
        # A column of lists is ids, or words that other values line up with. Any other text stays as it was typed.
        by_word = field.name in followed or field.follows or field.length.protect is not None
        is_lists = found.holds == "structure" and (by_word or not found.has_text)
        return lists if is_lists else CellReader("text", optional=field.optional or source.optional)
    # A kind of the user's with a `read` of its own may take any value.
    if not traits.tokenized and any("read" in vars(kind) for kind in cast(type, traits).__mro__[:-2]):
        return None
    return _for_numbers(found, "float" not in str(field.dtype))
