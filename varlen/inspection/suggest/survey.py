"""One pass over the data that notes, for each column, what its values are like."""

from __future__ import annotations

import os
import re
import statistics
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from varlen.inspection.suggest import names
from varlen.inspection.suggest.media import MediaProbe
from varlen.inspection.suggest.values import Form, Shape, named_values, plain, shape_of, strings_in, without_arrays
from varlen.recipe.keys import Key

MOST_NAMES = 1000
_EXAMPLES = 200  # values that are kept of each column, to compare it with others
_EXAMPLE_STEPS = 100_000
_MOST_COLUMNS = 500  # past it, mappings are not opened: their keys are data, and not names
_MOST_DEPTH = 5
_AGREE = 0.9  # of rows, in which two columns must be alike; `check` names the others
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{4}").search  # scripts that put no space between words


class ColumnSurvey:
    """What one column holds. A value inside a mapping is a column too, under its path.

    Attributes:
        word: the last name in its key, folded.
        blank: how many values are empty strings or lists.
        first_row: the first row with a value that is not empty.
        names: its distinct strings, whole numbers, or items of lists of them, up to just over `MOST_NAMES`.
        examples: the first values, by row.
        shapes: their shapes, by row.
        media: what is known of the files that it names.
    """

    def __init__(self, key: Key | None, parent: ColumnSurvey | None, root: Path | None) -> None:
        self.key, self.parent = key, parent
        last = key if parent is None else str(key)[len(str(parent.key)) + 1 :]
        self.word: str = parent.word if parent and str(last).isdecimal() else names.word_of(last)
        self.forms: Counter[Form] = Counter()
        self.blank = 0
        self.first_row: int | None = None
        self.names: set[str | int] = set()
        self.symbols: set[str] = set()
        self.examples: dict[int, object] = {}
        self.shapes: dict[int, Shape] = {}
        self.media = MediaProbe(root)
        self._lengths = array("i")  # -1 where a row has no length

    def add(self, row: int, value: object) -> Shape:
        shape = shape_of(value)
        # A class's name is often that of a folder, too.
        names_file = shape.form == "string" and (not names.LABEL(self.word) or re.search(r"[./\\]", str(value)))
        if names_file or shape.form in ("strings", "record") or isinstance(value, bytes):
            shape = self.media.shape_of(value) or shape
        if shape.form == "empty":
            self.blank += 1
        else:
            self.forms[shape.form] += 1
            self.first_row = row if self.first_row is None else self.first_row
        self._note(value, shape)
        if len(self.shapes) < _EXAMPLES:
            self.shapes[row] = shape
            if isinstance(value, str | int | float | Mapping) or 0 < np.prod(shape.sizes) <= _EXAMPLE_STEPS:
                if isinstance(value, Mapping | list | tuple):
                    self.examples[row] = without_arrays(value)
                else:
                    self.examples[row] = value.tolist() if shape.form == "ints" and hasattr(value, "tolist") else value
        self._lengths.extend([-1] * (row - len(self._lengths)))
        self._lengths.append(shape.sizes[0] if shape.sizes else -1)
        return shape

    def _note(self, value: object, shape: Shape) -> None:
        if shape.form == "string":
            self.symbols.update(str(value))
        if len(self.names) > MOST_NAMES:
            return
        if shape.form == "string":
            self.names.add(str(value)[:200])
        elif shape.form == "int":
            self.names.add(int(value))  # type: ignore[call-overload]
        elif shape.form in ("strings", "ints") and not isinstance(value, str):
            self.names.update(value.tolist() if hasattr(value, "tolist") else value)  # type: ignore[arg-type]
        elif shape.form == "spans":
            spans = value if isinstance(value, list | tuple) else ()
            self.names.update(str(span.get("label") if isinstance(span, Mapping) else span[-1]) for span in spans)

    @property
    def form(self) -> Form:
        """The commonest form. Whole numbers give way to any floats beside them, so that no cast loses a value."""
        form = self.forms.most_common(1)[0][0] if self.forms else "empty"
        wider: dict[Form, tuple[Form, ...]] = {
            "int": ("float",),
            "ints": ("floats",),
            "message": ("chat",),
            "unreadable": ("audio", "image"),
        }
        return next((each for each in wider.get(form, ()) if self.forms[each]), form)

    @property
    def typical(self) -> dict[int, object]:
        """The examples that have the column's form."""
        form = self.form
        return {row: value for row, value in self.examples.items() if self.shapes[row].form == form}

    @property
    def lengths(self) -> np.ndarray:
        """The lengths of the values that have one."""
        lengths = np.frombuffer(self._lengths, np.intc)
        return lengths[lengths >= 0]

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def varies(self) -> bool:
        return len(np.unique(self.lengths)) > 1

    @property
    def planes(self) -> set[tuple[int, ...]]:
        return {shape.sizes[-2:] for shape in self.shapes.values() if shape.form == "image" and shape.sizes}

    @property
    def step_size(self) -> int:
        """The most numbers in one step, once each axis is padded to its largest."""
        steps = [shape.sizes[:0:-1] for shape in self.shapes.values()]
        axes = range(max(map(len, steps), default=0))
        return int(np.prod([max(step[axis] for step in steps if len(step) > axis) for axis in axes]))

    @property
    def characters(self) -> float:
        """The mean number of characters in a value, at any depth."""
        return statistics.fmean([sum(map(len, strings_in(value))) for value in self.examples.values()] or [0])

    @property
    def is_prose(self) -> bool:
        """Whether most of its strings have several words."""
        texts = [name for name in self.names if isinstance(name, str)]
        return sum(" " in text.strip() or bool(_UNSPACED(text)) for text in texts) > len(texts) / 2

    @property
    def ancestors(self) -> Iterator[ColumnSurvey]:
        column = self.parent
        while column:
            yield column
            column = column.parent

    @property
    def is_partial(self) -> bool:
        """Whether it lies in a list of several mappings, of which its path reaches only the first."""
        return any(each.form == "records" and each.longest > 1 for each in self.ancestors)

    @property
    def is_about(self) -> bool:
        """Whether its name, or that of a mapping around it, says that it only tells about the sample."""
        is_label = names.LABEL(names.LABEL_SUFFIX.sub("", self.word).rpartition("_")[2])
        own = names.ABOUT(self.word) and not is_label and not (self.form == "ints" and self.varies)
        return bool(own) or any(names.ABOUT(each.word) for each in self.ancestors)

    def has_lengths_of(self, other: ColumnSurvey) -> bool:
        size = min(len(self._lengths), len(other._lengths))
        ours, theirs = np.array(self._lengths[:size]), np.array(other._lengths[:size])
        both = (ours >= 0) & (theirs >= 0)
        return bool(both.any() and (ours == theirs)[both].mean() >= _AGREE)

    def beside(self, other: ColumnSurvey) -> list[tuple[object, object]]:
        """The two columns' values in the rows of which both have an example."""
        return [(value, other.examples[row]) for row, value in self.examples.items() if row in other.examples]

    def repeats(self, other: ColumnSurvey) -> bool:
        """Whether, row by row, the longest text of one column is in the other."""

        def within(one: object, whole: object) -> bool:
            text = max(strings_in(one), key=len, default="").strip()
            return len(text) > 3 and any(text in each for each in strings_in(whole))

        return mostly([within(ours, theirs) or within(theirs, ours) for ours, theirs in self.beside(other)])


def mostly(outcomes: list[bool]) -> bool:
    return bool(outcomes) and sum(outcomes) >= _AGREE * len(outcomes)


class Survey:
    """The columns of a data set, in the order in which they first appear."""

    def __init__(self, root: Path | None) -> None:
        self.rows = 0
        self.columns: dict[Key | None, ColumnSurvey] = {}
        self._root = root

    def add(self, sample: object) -> None:
        for key, value in named_values(sample):
            self._visit(key, value, None, 0)
        self.rows += sample is not None

    def _visit(self, key: Key | None, value: object, parent: ColumnSurvey | None, depth: int) -> None:
        if key not in self.columns:
            if parent and len(self.columns) >= _MOST_COLUMNS:
                return
            self.columns[key] = ColumnSurvey(key, parent, self._root)
        column, value = self.columns[key], os.fsdecode(value) if isinstance(value, os.PathLike) else plain(value)
        if value is None or column.parent is not parent:  # a key that is written with a dot wins over a path
            return
        form = column.add(self.rows, value).form
        if not isinstance(key, str) or depth >= _MOST_DEPTH:
            return
        if form == "record" and isinstance(value, Mapping):
            for name, item in value.items():
                if isinstance(name, str) and "." not in name:
                    self._visit(f"{key}.{name}", item, column, depth + 1)
        elif form == "records" and isinstance(value, list | tuple):
            self._visit(f"{key}.0", value[0], column, depth + 1)
