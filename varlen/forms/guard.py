"""Holding a recipe to the table of forms: a column that changes a sample's meaning may not go unused."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from varlen.collate.field import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.errors import RecipeError
from varlen.forms import roles
from varlen.forms.cells import Cell, Problem, Role, is_blank
from varlen.forms.table import FORMS, Form, is_named
from varlen.io.arrow import RowBatch
from varlen.io.tables.rows import BadRow, fold
from varlen.kinds.lookup import common_type, pick


class ColumnGuard:
    """Looks at the columns that a recipe does not read. Where no form gives them a role, it reads only their names."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        judged = [form for form in FORMS if any(role.judge for _, role in form.columns)]
        self._forms = [(form, member) for form in judged if (member := self._main_field(form))]
        self._watched: dict[frozenset[object], list[tuple[str, Role, CompiledField]]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnGuard, (self._pipeline,)

    def check(self, samples: Sequence[object], indices: Sequence[int], of: str = "") -> None:
        """Raise `RecipeError` for the first sample whose meaning the recipe would change. `of` names the data."""
        for cell, level, message in self.problems(samples):
            if level == "error":
                place = f"sample {indices[cell.at]} of {of}" if of else f"sample {indices[cell.at]}"
                raise RecipeError(f"fields.{cell.field.name}: in {place}, {message}")

    def problems(self, samples: Sequence[object]) -> Iterator[Problem]:
        if not self._forms or not len(samples):
            return
        form = common_type(samples)
        columns = column_names(samples, form)
        if columns not in self._watched:
            self._watched = {columns: self._watch(columns)}
        if not self._watched[columns]:
            return
        values_of = functools.cache(lambda key: pick(samples, form, key, None, False))
        for column, role, member in self._watched[columns]:
            values = values_of(column)
            for at in range(len(values)) if role.screen is None or role.screen(values) else ():
                cell = Cell(column, role, member, at, values_of, self._pipeline)
                if role.judge and not is_blank(values[at]) and (problem := role.judge(cell)):
                    yield problem

    def _main_field(self, form: Form) -> CompiledField | None:
        """The field that reads the form's first column, if the recipe is one for the form's job."""
        members = [member for member in self._pipeline.fields.values() if member.field.dtype]
        found: list[CompiledField | None] = []
        for names, role in form.needs.items():
            if role.reader:
                found.append(next(filter(role.reader, members), None))
            elif role is roles.ANSWER and found[0] and found[0].field.option("generate"):
                continue
            elif role.judge is None or not found:
                found.append(next((each for each in members if _reads_one_of(each, names)), None))
        return found[0] if all(found) else None

    def _watch(self, columns: frozenset[object]) -> list[tuple[str, Role, CompiledField]]:
        """Those of the columns that have a role, and that the recipe neither uses nor ignores."""
        present = sorted(name for name in columns if isinstance(name, str))
        watched: dict[str, tuple[str, Role, CompiledField]] = {}
        for form, member in self._forms:
            for names, role in form.columns:
                paths = [name for name in names.split() if "." in name and name.partition(".")[0] in present]
                own = [name for name in present if is_named(name, names)] + paths
                unused = [name for name in own if role.always or not readers(self._pipeline, name, role.by_meta)]
                is_filled = not role.many and any(name in present and name not in unused for name in own)
                for name in unused if role.judge and not is_filled else ():
                    if not is_within(name, self._pipeline.recipe.ignore_columns):
                        watched.setdefault(name, (name, role, member))
        return list(watched.values())


def readers(pipeline: Pipeline, column: object, meta: bool = False) -> list[CompiledField]:
    """The fields that read a column, something inside it, or the mapping around it. With `meta`, those count too."""
    return [
        member
        for member in pipeline.fields.values()
        if (member.field.dtype or meta)
        and any(is_within(key, [column]) or is_within(column, [key]) for key in member.field.input_keys)
    ]


def _reads_one_of(member: CompiledField, names: str) -> bool:
    return any(is_named(key, names) or is_named(str(key).partition(".")[0], names) for key in member.field.input_keys)


def is_within(key: object, columns: Iterable[object]) -> bool:
    """Whether `key` is one of the columns, or a path into one."""
    return any(f"{fold(str(key))}.".startswith(f"{fold(str(column))}.") for column in columns)


def column_names(samples: Sequence[Any], form: type | None) -> frozenset[object]:
    """The names that any of the samples has. `form` is their type, if they all have one."""
    if isinstance(samples, RowBatch):
        return frozenset(samples.table.names)
    if form is not None and issubclass(form, dict):
        return frozenset().union(*samples)
    if form is not None and not issubclass(form, Mapping):
        samples = samples[:1]
    return frozenset().union(*(_names_in(sample) for sample in samples if type(sample) is not BadRow))


def _names_in(sample: Any) -> Iterable[object]:
    if isinstance(sample, Mapping):
        return sample.keys()
    return getattr(sample, "_fields", None) or getattr(sample, "__dict__", ())
