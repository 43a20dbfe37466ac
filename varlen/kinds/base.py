"""What a kind is, and how one is added."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen._util.internals import tensor_length
from varlen.errors import SampleError, VarlenError, brief
from varlen.features.tokenizers import Tokenizer
from varlen.io.source import Source
from varlen.layout.columns import UNMARKED, Column, Faults, each
from varlen.recipe.registry import KINDS, register
from varlen.recipe.schema import Field, Key

_Kind = TypeVar("_Kind", bound="type[Kind]")
CONTAINERS = frozenset({np.ndarray, Tensor, list})


def plain_column(values: list[Any], types: set[type]) -> Column | None:
    """A column of containers of one type, as they are; None if they are not, or if one has no axis."""
    if len(types) != 1 or not types <= CONTAINERS:
        return None
    try:
        lengths = list(map(tensor_length if Tensor in types else len, values))
    except (TypeError, RuntimeError):
        return None
    if Tensor in types and not all(lengths) and not all(value.ndim for value in values):
        return None
    return Column(values, lengths)


class Setup(NamedTuple):
    """What `build_collator` was given for one field, beside the recipe."""

    tokenizer: Any = None
    root: Path | None = None
    transform: Callable[[Any], Any] | None = None


class Kind:
    """Turns the values of one field into arrays whose varying axis comes first.

    A kind of your own overrides `read`, and may set `dtype` and `pad`, its defaults. In it,
    `self.field` is the field's part of the recipe and `self.root` is where relative paths start.
    """

    dtype: ClassVar[str | None] = "float32"
    pad: float = 0

    # The rest is how the built-in kinds describe themselves to the recipe's rules and the other stages.
    sequence: ClassVar[bool] = True
    accepts: ClassVar[frozenset[str]] = frozenset(
        "kind key dtype finite optional shape axis out_axis length pad follows outputs attention".split()  # noqa: SIM905
    )
    ranks: ClassVar[tuple[int, ...]] = tuple(range(1, 9))  # how many axes a value may have
    step: tuple[int, ...] = ()  # the sizes of a step where nothing tells them, 0 for unknown
    frame = UNMARKED  # the special tokens that a string gets
    tokenizer: Tokenizer | None = None

    def __init__(self, field: Field, setup: Setup) -> None:
        self.field = field
        self.root = setup.root
        self.keys: tuple[Key, ...] = (field.key,)
        self._transform = setup.transform
        self._untouched = field.axis == 0 and setup.transform is None and not self._reads_arrays()
        if field.pad.value is not None:
            self.pad = field.pad.value

    def read(self, value: Any) -> Any:
        """One value as a list, an array or a tensor. Raise `SampleError` for one that cannot be read."""
        return value

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        """Read all values, which have `types`. Plain containers stay as they are, for fill to check."""
        if self._untouched and (column := plain_column(values, types)):
            return column
        faults: Faults = {}
        arrays = each(self._load, values, faults, [])
        return Column(arrays, list(map(len, arrays)), None, faults)

    def _reads_arrays(self) -> bool:
        """Whether `read` must see a value that is a list, an array or a tensor already."""
        return type(self).read is not Kind.read

    def _load(self, value: Any) -> Any:
        return self._transformed(self._axis_first(self.read(value)))

    def _axis_first(self, value: Any) -> np.ndarray | Source:
        if isinstance(value, Source):  # a file knows its own axis
            return value
        array, axis = as_array(value), self.field.axis
        if array.shape == (0,):
            return array
        if not -array.ndim <= axis < array.ndim:
            found = f"the shape {array.shape}" if array.ndim else f"the single value {brief(value)}"
            raise SampleError(
                f"found {found}, which has no axis {axis}. Expected a sequence; a single value is a label",
                "wrong_shape",
            )
        return np.moveaxis(array, axis, 0) if axis else array

    def _transformed(self, value: Any) -> Any:
        if self._transform is None:
            return value
        # A copy, so that a transform may work in place.
        array = value.read() if isinstance(value, Source) else as_array(value)
        result = self._transform(array.astype(array.dtype.newbyteorder("="), order="C"))
        if result is None:
            raise VarlenError(f"the transform of {self.field.name!r} returned None; it must return the array")
        array = as_array(result)
        if self.sequence and array.ndim == 0:
            raise SampleError(f"the transform returned {brief(result)}; expected a sequence", "wrong_shape")
        return array


def register_kind(name: str) -> Callable[[_Kind], _Kind]:
    """Add a subclass of `Kind` that recipes may name as a field's `kind`."""

    def add(kind: _Kind) -> _Kind:
        if not (isinstance(kind, type) and issubclass(kind, Kind)):
            raise VarlenError(f"register_kind({name!r}) got {brief(kind)}; expected a subclass of varlen.Kind")
        register(KINDS, name, kind, kind)
        return kind

    return add
