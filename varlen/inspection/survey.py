"""One pass over the data that notes what each column's values are like, and the known form that they fit."""

from __future__ import annotations

import dataclasses
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from varlen.forms import roles as r
from varlen.forms.cells import Role, is_contained, strings_in
from varlen.forms.table import FORMS, Form, is_named
from varlen.inspection.values import MediaProbe, Shape, ValueType, plain, shape_of
from varlen.io.tables.rows import fold
from varlen.recipe.keys import Key

MOST_CLASSES = 1000
EXAMPLES = 200  # values that are kept of each column, to compare it with others
MASK_NAMES = "mask seg segmentation label labelmap annotation gt truth roi target"
_LABEL_NAMES = (
    "label class classe category categorie target diagnosis sentiment rating star score tag ner pos upos topic genre "
    "intent emotion"
)
# Facts about a sample, and what a batch makes for itself. No model is meant to learn from them.
_IS_ABOUT = re.compile(
    r"(?!(label|class|category)_(id|idx|index|name)$)"
    r"(.*[_.])?(id|uid|uuid|key|idx|index|name|file|filename|path|url|date|time|timestamp|speaker|author|split|rate|sr"
    r"|duration|lengths?|len|size|samples|frames|slices|axis|shape|spacing|dtype|format|language|lang|locale|number"
    r"|meta|metadata|info|votes|channel|offset|count|licen[cs]e|version|fold|width|height)|(unnamed|num_|n_).*"
).fullmatch
_CONTEXTS = "input context ctx passage paragraph article story"  # what belongs to any prompt that it stands beside
_MOST_COLUMNS = 500  # past it, mappings are not opened: their keys are data, and not names
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{4}").search  # scripts that put no space between words
_BULKY = ("audio", "picture", "stack", "frames", "floats", "images")
# A column's commonest type gives way to these, where it has any: no cast loses a value, and no fault hides a file.
_WIDER: dict[str, tuple[ValueType, ...]] = {
    "int": ("float",),
    "ints": ("floats",),
    "message": ("chat",),
    "picture": ("stack",),
    "unreadable": ("audio", "stack", "picture", "video"),
}


class Column:
    """What one column holds. A value inside a mapping is a column too, under its path.

    Attributes:
        word: the last name in its key, in lower case and with `_` between its words: `answer_key` for `answerKey`.
        blank: how many values are empty strings or lists.
        distinct: its strings, whole numbers, or items of lists of them, up to just over `MOST_CLASSES`.
        examples, shapes: the first values that are not empty, and their shapes, by row.
        is_harmless: whether the data's form says that it changes nothing about a sample.
        classes: all that it may hold, where the form tells.
    """

    def __init__(self, key: Key | None, parent: Column | None, root: Path | None) -> None:
        self.key, self.parent = key, parent
        last = str(key).rpartition(".")[2] if parent else key if isinstance(key, str) else ""
        self.word: str = parent.word if parent and last.isdecimal() else fold(re.sub("(?<=[a-z])(?=[A-Z])", "_", last))
        self.types: Counter[ValueType] = Counter()
        self.blank = self.longest = 0
        self.distinct: set[Any] = set()
        self.symbols: set[str] = set()
        self.examples: dict[int, Any] = {}
        self.shapes: dict[int, Shape] = {}
        self.media = MediaProbe(root)
        self.classes: list[str] = []
        self.is_label, self.is_harmless = self.word == "y" or self.has_word(_LABEL_NAMES), False

    def add(self, row: int, value: Any) -> ValueType:
        shape = shape_of(value)
        # A class's name is often that of a folder, too.
        may_be_file = shape.type == "string" and (not self.is_label or re.search(r"[./\\]", value))
        if may_be_file or shape.type in ("strings", "record") or isinstance(value, bytes):
            shape = self.media.shape_of(value) or shape
        if shape.type == "empty":
            self.blank += 1
            return shape.type
        self.types[shape.type] += 1
        self.longest = max(self.longest, *shape.sizes[:1], 0)
        if shape.type == "string":
            self.symbols.update(value)
        if len(self.distinct) <= MOST_CLASSES:
            self.distinct.update(_items(value, shape))
        if len(self.shapes) < EXAMPLES:
            self.shapes[row] = shape
            # Arrays of sound or pixels are not kept, and of mappings only their texts are.
            if shape.type in ("record", "records"):
                self.examples[row] = list(strings_in(value))
            elif isinstance(value, str) or shape.type not in _BULKY:
                self.examples[row] = value[:100_000].tolist() if hasattr(value, "tolist") else value
        return shape.type

    @property
    def type(self) -> ValueType:
        commonest = self.types.most_common(1)[0][0] if self.types else "empty"
        return next((each for each in _WIDER.get(commonest, ()) if self.types[each]), commonest)

    @property
    def varies(self) -> bool:
        return len({shape.sizes[:1] for shape in self.shapes.values()}) > 1 or bool(self.blank)

    @property
    def characters(self) -> float:
        """The mean number of characters in a value, at any depth."""
        return statistics.fmean([sum(map(len, strings_in(value))) for value in self.examples.values()] or [0])

    @property
    def is_prose(self) -> bool:
        """Whether most of its strings have several words."""
        texts = [each for each in self.distinct if isinstance(each, str)]
        return sum(" " in text.strip() or bool(_UNSPACED(text)) for text in texts) > len(texts) / 2

    @property
    def is_category(self) -> bool:
        """Whether its strings are the names of classes."""
        repeats = len(self.distinct) <= min(self.types.total() / 2, 100)
        is_named = self.is_label and (repeats or not self.has_word("target"))
        is_short = self.type == "string" and self.longest <= 100 and len(self.distinct) <= MOST_CLASSES
        return is_short and (is_named or (repeats and not (self.is_prose and self.has_word("text sentence"))))

    @property
    def is_about(self) -> bool:
        """Whether its name, or that of a mapping around it, says that it only tells about the sample."""
        is_own = _IS_ABOUT(self.word) and not (self.type == "ints" and self.varies)
        return bool(is_own or self.is_harmless or (self.parent and self.parent.is_about))

    @property
    def is_partial(self) -> bool:
        """Whether it lies in a list of several mappings, of which its path reaches only the first."""
        outer = self.parent
        return outer is not None and ((outer.type == "records" and outer.longest > 1) or outer.is_partial)

    def has_name(self, names: str) -> bool:
        """Whether it has one of these names, also as `systemPrompt` has the name `system_prompt`."""
        return is_named(self.key, names) or (self.parent is None and is_named(self.word, names))

    def has_word(self, names: str) -> bool:
        """Whether one of these names stands in its own, as `query` does in `user_query`."""
        words = f"_{self.word.rpartition('.')[2]}_"
        return any(re.search(rf"_{re.escape(name)}s?\d*_", words) for name in names.split() if len(name) > 1)

    def fits(self, role: Role) -> bool:
        holds = role.holds.split()
        return self.type in holds or ("prose" in holds and self.type == "string" and not self.is_category)

    def runs_beside(self, other: Column) -> bool:
        """Whether, row by row, the two are equally long lists or clips, or scans on one grid."""
        both = self.shapes.keys() & other.shapes.keys()
        return mostly(self.shapes[row].extent == other.shapes[row].extent for row in both)

    def beside(self, other: Column) -> list[tuple[Any, Any]]:
        """The two columns' values in the rows of which both have an example."""
        return [(value, other.examples[row]) for row, value in self.examples.items() if row in other.examples]

    def is_in(self, other: Column) -> bool:
        """Whether, row by row, its longest text stands in the other column."""
        return self.characters > 0 and mostly(is_contained(ours, theirs) for ours, theirs in self.beside(other))


def mostly(outcomes: Iterable[bool]) -> bool:
    """Whether nine in ten are true. `check` names the other rows."""
    return statistics.fmean(list(outcomes) or [False]) >= 0.9


def _items(value: Any, shape: Shape) -> Iterable[object]:
    if shape.type in ("string", "int"):
        return [value[:200] if shape.type == "string" else int(value)]
    if shape.type == "spans":
        return [str(span["label"] if isinstance(span, Mapping) else span[-1]) for span in value]
    is_list = shape.type in ("strings", "ints") and not isinstance(value, str)
    return np.asarray(value[:100_000]).tolist() if is_list else ()


class Survey:
    """The columns of a data set, in the order in which they first appear."""

    def __init__(self, root: Path | None) -> None:
        self.rows, self._root = 0, root
        self.columns: dict[Key | None, Column] = {}

    def add(self, index: int, sample: object) -> None:
        for key, value in _named_values(sample):
            self._visit(index, key, value, None)
        self.rows += sample is not None

    def _visit(self, index: int, key: Key | None, value: Any, parent: Column | None) -> None:
        if key not in self.columns:
            if parent and (len(self.columns) >= _MOST_COLUMNS or str(key).count(".") > 5):
                return
            self.columns[key] = Column(key, parent, self._root)
        column, value = self.columns[key], os.fsdecode(value) if isinstance(value, os.PathLike) else plain(value)
        if value is None or column.parent is not parent:  # a key that is written with a dot wins over a path
            return
        found = column.add(index, value)
        inner = value.items() if found == "record" else [("0", value[0])] if found == "records" else []
        for name, item in inner if isinstance(key, str) else ():
            if isinstance(name, str) and "." not in name:
                self._visit(index, f"{key}.{name}", item, column)


def _named_values(sample: Any) -> Iterable[tuple[Key | None, object]]:
    """A sample's keys and values. A bare value has the key None."""
    if isinstance(sample, Mapping):
        return sample.items()
    if isinstance(sample, tuple):
        return zip(getattr(sample, "_fields", range(len(sample))), sample)
    if dataclasses.is_dataclass(sample):
        return [(field.name, getattr(sample, field.name)) for field in dataclasses.fields(sample)]
    if shape_of(sample).type == "other" and hasattr(sample, "__dict__"):
        return [(key, value) for key, value in vars(sample).items() if not key.startswith("_")]
    return [] if sample is None else [(None, sample)]


Found = defaultdict[Role, list[Column]]
"""The columns that fill each role of a form. A role that none fills gives an empty list."""


def recognise(columns: list[Column]) -> tuple[Form | None, Found]:
    """The first form that the columns fit, and for each role the columns that could fill it, best first.

    >>> survey = Survey(None)
    >>> survey.add(0, {"genre": "news", "sentence1": "A cat sits.", "sentence2": "It purrs.", "score": 2.5})
    >>> form, found = recognise(list(survey.columns.values()))
    >>> form.recipe, [column.key for column in found[r.LABEL]]
    ('text_pairs', ['score'])
    """
    for form in FORMS:
        free = [each for each in columns if isinstance(each.key, str) and not is_named(each.key, form.harmless)]
        found: Found = defaultdict(list)
        # A column with the very name of a role comes first. Only then may a role go to a like name.
        for names, role in form.columns:
            exact = [each for name in names.split() if name != "*" for each in free if each.has_name(name)]
            _fill(found, free, role, exact)
        for names, role in (each for each in form.columns if not found[each[1]]):
            alike = [each for each in free if each.has_word(names) and not (each.is_about or each.has_word("mask"))]
            if names in form.may_have:  # a number or a code, as in `num_channels` or `input_type`, is something else
                alike = [each for each in alike if each.is_prose or each.type not in ("string", "int", "float")]
            _fill(found, free, role, free if "*" in names.split() else alike)
        if all(_is_filled(role, found[role]) for role in form.needs.values()):
            if found[r.PROMPT] or found[r.CHOSEN]:
                _fill(found, free, r.CONTEXT, [each for each in free if each.has_name(_CONTEXTS)])
            return form, found
    return None, defaultdict(list)


def _fill(found: Found, free: list[Column], role: Role, candidates: list[Column]) -> None:
    fitting = [each for each in dict.fromkeys(candidates) if each.fits(role)]
    found[role] += fitting
    for column in fitting if role.many else fitting[:1]:
        free.remove(column)


def _is_filled(role: Role, columns: list[Column]) -> bool:
    """Choices and translations come in one list, or else in several columns."""
    if role in (r.CHOICES, r.LANGUAGES) and len(columns) == 1:
        return columns[0].type == "strings"
    return bool(columns)
