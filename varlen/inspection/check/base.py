"""What every check is: it looks at each chunk of the data, and adds findings."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike

from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.inspection.check.report import Findings, Level
from varlen.inspection.chunks import CollatedChunk
from varlen.io.tables.rows import fold


class Check:
    """A check of the recipe as a whole. `ignored` has the columns that the user leaves unused on purpose."""

    def __init__(self, pipeline: Pipeline, findings: Findings, ignored: Collection[str]) -> None:
        self.pipeline, self.findings, self._ignored = pipeline, findings, ignored

    @classmethod
    def create(cls, pipeline: Pipeline, findings: Findings, ignored: Collection[str]) -> Sequence[Check]:
        """As many checks of this class as the recipe needs."""
        return [cls(pipeline, findings, ignored)]

    def look(self, chunk: CollatedChunk) -> None:
        """Called for each chunk that holds a sample."""

    def finish(self) -> None:
        """Called after the last chunk."""

    def is_ignored(self, key: object) -> bool:
        return any(is_within(key, column) for column in self._ignored)


class FieldCheck(Check):
    """A check that is made once for each field to which it applies."""

    def __init__(self, pipeline: Pipeline, findings: Findings, ignored: Collection[str], member: CompiledField) -> None:
        super().__init__(pipeline, findings, ignored)
        self.member = member
        self.start()

    @classmethod
    def create(cls, pipeline: Pipeline, findings: Findings, ignored: Collection[str]) -> Sequence[Check]:
        members = [member for member in pipeline.fields.values() if cls.applies(member, pipeline)]
        return [cls(pipeline, findings, ignored, member) for member in members]

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        return True

    def start(self) -> None:
        """Set up what the check keeps between chunks."""

    def report(self, level: Level, kind: str, index: int | None, message: str, count: int = 1) -> None:
        self.findings.add(level, kind, self.member.name, index, message, count)

    def flag(self, chunk: CollatedChunk, level: Level, kind: str, hits: ArrayLike, message: str) -> None:
        """Report each sample that has a row for which `hits` is true."""
        for index in np.unique(chunk.indices_of(self.member.name)[np.flatnonzero(hits)]).tolist():
            self.report(level, kind, index, message)


def is_text(member: CompiledField) -> bool:
    """Whether it is a text that the model reads, and not labels or a follower."""
    return member.leads and member.kind.tokenized and not member.kind.holds_labels


def is_within(key: object, outer: object) -> bool:
    """Whether `key` is the column `outer`, or a path into it."""
    return f"{fold(str(key))}.".startswith(f"{fold(str(outer))}.")


def unless_meant(column: object) -> str:
    """The end of every message about a column that is not used."""
    return f"If it is left unused on purpose, say --ignore {column} (in Python, ignore=[{column!r}])"
