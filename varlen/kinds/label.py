"""One number, vector or class name for each sample."""

from __future__ import annotations

from typing import Any

from varlen._util.arrays import as_array
from varlen.errors import SampleError, brief, nearest
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column, Faults, each
from varlen.recipe.rules import fits
from varlen.recipe.schema import Field


class Classes:
    """Class names to ids. A whole number is an id already."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._ids = {name: at for at, name in enumerate(names)}

    def id(self, value: Any) -> Any:
        if isinstance(value, str):
            if value in self._ids:
                return self._ids[value]
            raise SampleError(
                f"{brief(value)} is not among the classes {brief(list(self._ids), 200)}."
                f"{nearest(value, self._ids)} Add it to them, or mend the data",
                "unknown_symbol",
            )
        if isinstance(value, list | tuple):
            return [self.id(item) for item in value]
        if hasattr(value, "tolist"):
            return self.id(value.tolist())
        if isinstance(value, int | float) and value != -100 and not 0 <= value < len(self._ids):
            raise SampleError(
                f"found the id {value}; expected 0 to {len(self._ids) - 1}, or a class's name as text",
                "out_of_range",
            )
        return value


@register_kind("label")
class Label(Kind):
    """A label is read as a sequence of one step, so that the one writer fills and checks it."""

    dtype = "int64"
    sequence = False
    accepts = frozenset({"kind", "key", "dtype", "finite", "optional", "shape", "classes"})

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._classes = Classes(field.classes) if field.classes else None
        # What stands for an absent label: the id that losses ignore, where the dtype is one of ids.
        self.pad = -100 if "int" in str(field.dtype) and fits(-100, str(field.dtype)) else 0

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        faults: Faults = {}
        if self._untouched and not self._classes and types <= {int, float, bool}:
            return Column([[value] for value in values], [1] * len(values))
        steps = each(self._step, values, faults, [])
        return Column(steps, list(map(len, steps)), None, faults)

    def _step(self, value: Any) -> Any:
        value = self._transformed(self._classes.id(value) if self._classes else value)
        return [value] if type(value) in (int, float, bool) else as_array(value)[None]
