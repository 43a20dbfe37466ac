"""What `check` finds, and how a check reports it in bounded memory."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from varlen.forms.cells import Level
from varlen.forms.guard import is_within
from varlen.inspection.chunks import Chunk, FieldRows
from varlen.inspection.data import Data

_EXAMPLES = {"error": 10, "warning": 5}


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        level: an error would stop or spoil training; a warning loses data, or may not be meant.
        kind: a short, stable name, such as `follower_length`.
        place: `line 17`; `row 17` in Parquet, `sample 16` in a Python data set; None for the whole data set.
        line, index: the same as numbers, where they apply.
        message: the cause and the remedy.
        more: on the last that is listed of its kind and field, how many more there are.
    """

    level: Level
    kind: str
    field: str | None
    place: str | None
    line: int | None
    index: int | None
    message: str
    more: int = 0

    def __str__(self) -> str:
        where = ", ".join(part for part in (self.place, self.field and f"field {self.field!r}") if part)
        return f"{self.level} [{self.kind}] {where}{': ' if where else ''}{self.message}"


@dataclass(frozen=True)
class Report:
    """The result of `check`. `to_dict()` is what `varlen check --json` prints.

    Attributes:
        samples, rejected: all samples, and those that no batch would hold.
        reasons: how many were rejected, for each reason.
        fields: each field's statistics.
        batches: of one epoch, the `count`, the distinct `shapes`, the `largest_bytes`, and what was `assumed`.
        findings: errors first, each group in the order of the data.
    """

    samples: int
    rejected: int
    reasons: dict[str, int]
    fields: dict[str, dict[str, Any]]
    batches: dict[str, Any]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.level != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}


class Findings:
    """Keeps the first few findings of each kind and field, and counts the rest.

    Attributes:
        tallies: for a fault that only all the data shows, what each field has counted so far, under the function
            that will judge it.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        self._examples: dict[tuple[Level, str, str | None], list[Finding]] = defaultdict(list)
        self._counts: Counter[tuple[Level, str, str | None]] = Counter()
        self.tallies: dict[tuple[Verdict, str], Tally] = defaultdict(Tally)

    def add(
        self, level: Level, kind: str, field: str | None, index: int | None, message: str, count: int = 1, line: int = 0
    ) -> None:
        """`count` samples have this fault, and `index` is the first. `line` is for a row that spans lines."""
        examples, file = self._examples[level, kind, field], self._data.file
        if index is None and any(each.message == message for each in examples):
            return  # it is about the recipe, and the same for every sample
        self._counts[level, kind, field] += count
        if len(examples) < _EXAMPLES[level]:
            place = None if index is None else self._data.place(index)
            start = None if index is None or file is None else file.line(index)
            if line and line != start:
                place, start = f"line {line}", line
            examples.append(Finding(level, kind, field, place, start, index, message))

    def listed(self) -> list[Finding]:
        for (verdict, field), tally in self.tallies.items():
            for level, kind, variant, message in verdict(tally) if tally else ():
                self.add(level, kind, field, tally.first[variant], message, tally[variant])
        findings = []
        for key in sorted(self._examples, key=lambda key: key[0]):
            *examples, last = self._examples[key]
            findings += [*examples, dataclasses.replace(last, more=self._counts[key] - len(examples) - 1)]
        return findings


class Tally(Counter[Any]):
    """How often each variant of something occurs, and in which sample first."""

    def __init__(self) -> None:
        self.first: dict[Any, int] = {}

    def add(self, variant: Hashable, index: int, count: int = 1) -> None:
        self[variant] += count
        self.first.setdefault(variant, index)


Judged = tuple[Level, str, Hashable, str]
"""A finding in a tally: its level, its kind, the variant at fault, and the message."""

Verdict = Callable[[Tally], Iterator[Judged]]


class CheckedRows(FieldRows):
    """What a check looks at, and reports through."""

    def __init__(self, chunk: Chunk, name: str, findings: Findings) -> None:
        super().__init__(chunk, name)
        self.findings = findings

    def report(self, level: Level, kind: str, index: int | None, message: str) -> None:
        self.findings.add(level, kind, self.name, None if index is None else int(index), message)

    def flag(self, level: Level, kind: str, hits: ArrayLike, message: str) -> None:
        """Report each sample that has a row for which `hits` is true."""
        for index in np.unique(self.indices[np.flatnonzero(hits)]):
            self.report(level, kind, index, message)

    def tally(self, verdict: Verdict) -> Tally:
        return self.findings.tallies[verdict, self.name]

    def distinct(self, rows: Iterable[int]) -> list[int]:
        """Of these rows, one for each value that was read: a sample's pieces share theirs."""
        return sorted(rows if self.field.alternatives else {self.indices[at]: at for at in rows}.values())

    def beside(self, index: int, key: object) -> Any:
        """A sample's value in another column; None if it has none."""
        sample = self.chunk.offered[index]
        return sample.get(key) if isinstance(sample, Mapping) and key is not None else None

    def ignores(self, column: object) -> bool:
        return is_within(column, self.chunk.pipeline.recipe.ignore_columns)
