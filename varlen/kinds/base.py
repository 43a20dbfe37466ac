"""What a kind is, and how one is added."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from varlen._util.arrays import as_array, working_dtype
from varlen._util.augment import Augment
from varlen.errors import SampleError, VarlenError, brief
from varlen.io.source import Source
from varlen.layout.columns import Column, Faults, plain_column, try_each
from varlen.layout.planes import Planes
from varlen.recipe.options import options
from varlen.recipe.parsing import can_parse
from varlen.recipe.registry import KINDS, register
from varlen.recipe.schema import Field, KindOptions

_Kind = TypeVar("_Kind", bound="type[Kind]")

Transform = Callable[[Any], Any]


class Setup(NamedTuple):
    """What `build_collator` was given for one field, beside the recipe."""

    tokenizer: object = None
    root: Path | None = None
    transform: Transform | None = None
    processor: object = None
    augment: Augment | None = None
    train: bool = True
    augment_waveform: Augment | None = None  # the one given as "FIELD.waveform"
    pack: int | str | None = None  # `batching.pack`


class Kind:
    """Turns the values of one field into arrays whose varying axis comes first.

    A kind of your own overrides `read`, may declare `Options`, and may set the traits below. In `read`,
    `self.options` are its options, `self.field` is the field's part of the recipe, and `self.root` is where
    relative paths start.
    """

    Options: ClassVar[type] = KindOptions  # its own keys of the recipe. A subclass's add to its parent's

    dtype: ClassVar[str | None] = "float32"  # the default; None gives the values as a list
    pad: float = 0  # the default pad value
    ranks: ClassVar[tuple[int, ...]] = tuple(range(1, 9))  # how many axes a value may have
    spatial_axes: ClassVar[int] = 0  # the last axes, a height and a width, that may differ between samples too
    one_step: ClassVar[bool] = False  # a value is one picture: a single step, whose axis the batch leaves out
    samples_per_read: ClassVar[int] = 64  # how many samples are read at a time while measuring
    stream_buffer: ClassVar[int] = 1024  # how many samples of a stream are held and planned together

    # The traits by which other code tells the built-in kinds apart, so that it needs to know none by name.
    sequence: ClassVar[bool] = True  # a value has steps; otherwise it is one label
    tokenized: ClassVar[bool] = False  # steps are ids, and strings are tokenized: it extends `Tokens`
    audible: ClassVar[bool] = False  # values are sound: they have a loudness, and a waveform to augment
    holds_labels: ClassVar[bool] = False  # values are what a model predicts, and may be the -100 that losses ignore
    common_keys: ClassVar[frozenset[str]] = frozenset(options(Field))  # those of a field's shared keys that it takes

    step: tuple[int, ...] = ()  # the sizes of one step where no sample tells them, 0 for unknown
    planes = Planes()  # with `spatial_axes`, how heights and widths are brought to one size
    varies = False  # in training, its values come with `SoundMarks.vary`

    def __init__(self, field: Field, setup: Setup) -> None:
        self.field = field
        self.options = field.options
        self.root = setup.root
        self.augment = setup.augment
        self._transform = setup.transform
        self._takes_as_given = field.axis == 0 and setup.transform is None
        if field.pad.value is not None:
            self.pad = field.pad.value

    def read(self, value: Any) -> Any:
        """One value as a list, an array, a tensor or a lazy `Source`, or in any form that the parent kind takes.

        Raise `SampleError` for one that cannot be read.
        """
        return value

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        """The column of what `read` gave, which has `types`. Plain containers stay as they are, for fill to check."""
        if self._takes_as_given and (column := plain_column(values, types)):
            return column
        faults: Faults = {}
        arrays = try_each(self._column_value, values, faults, [])
        return Column(arrays, list(map(len, arrays)), None, faults)

    def follow(self, column: Column, leader: Column) -> Column:
        """A follower's column, once its leader's is known and before their lengths are compared."""
        return column

    def augmented(self, value: np.ndarray | Source, augment: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """What the user's `augment` makes of a value's kept steps."""
        return augment(value.read() if isinstance(value, Source) else value)

    @classmethod
    def for_options(cls, options: Any) -> type[Kind]:
        """The class that reads a field with these options, where they change the kind's traits."""
        return cls

    def _column_value(self, value: Any) -> Any:
        """One value that is no plain container, or that has to be changed, as a value of a column."""
        return self._transformed(self._axis_first(value))

    def _axis_first(self, value: object) -> np.ndarray | Source:
        axis = self.field.axis
        if isinstance(value, Source):
            if axis:
                raise SampleError(
                    f"axis: {axis} is for arrays, and this file is read with its varying axis first. Remove axis",
                    "wrong_shape",
                )
            return value
        array = as_array(value)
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
        array = value.read() if isinstance(value, Source) else as_array(value)
        # A copy, so that a transform may work in place.
        result = self._transform(array.astype(working_dtype(array.dtype, self.field.dtype), order="C"))
        if result is None:
            raise VarlenError(f"the transform of {self.field.name!r} returned None; it must return the array")
        array = as_array(result)
        if self.sequence and array.ndim == 0:
            raise SampleError(f"the transform returned {brief(result)}; expected a sequence", "wrong_shape")
        return array


def register_kind(name: str) -> Callable[[_Kind], _Kind]:
    """Add a subclass of `Kind` that recipes may name as a field's `kind`.

    >>> import varlen
    >>> @varlen.register_kind("digits_of")
    ... class DigitsOf(varlen.Kind):
    ...     dtype = "int64"
    ...     def read(self, value):
    ...         return [int(digit) for digit in str(value)]
    >>> varlen.build_collator({"fields": {"x": {"kind": "digits_of"}}})([314, 27])["x"].tolist()
    [[3, 1, 4], [2, 7, 0]]
    """

    def add(kind: _Kind) -> _Kind:
        if not (isinstance(kind, type) and issubclass(kind, Kind)):
            raise VarlenError(f"register_kind({name!r}) got {brief(kind)}; expected a subclass of varlen.Kind")
        kind.Options = _with_inherited_options(kind)  # type: ignore[misc]
        for key, option in options(kind.Options).items():
            if hasattr(Field, key) or hasattr(KindOptions, key) or key in options(Field):
                raise VarlenError(f"{kind.__name__}.Options.{key}: every field has a {key} already. Rename it")
            if not can_parse(option.hint):
                raise VarlenError(
                    f"{kind.__name__}.Options.{key}: a recipe cannot write a {option.hint}. Use bool, int, float, "
                    "str, None, Literal, tuple[...], Mapping[str, ...] or a frozen dataclass of these"
                )
        register(KINDS, name, kind, kind)  # type: ignore[misc]
        return kind

    return add


def _with_inherited_options(kind: type[Kind]) -> Any:
    """The kind's `Options`, joined with those of its parents where it does not extend them itself."""
    declared = dict.fromkeys(vars(parent)["Options"] for parent in kind.__mro__ if "Options" in vars(parent))
    for each in declared:
        if "__dataclass_fields__" not in vars(each) or not each.__dataclass_params__.frozen:
            raise VarlenError(f"{each.__qualname__} must be a frozen dataclass: write @dataclass(frozen=True) above it")
    bases = [each for each in declared if not any(other is not each and issubclass(other, each) for other in declared)]
    if len(bases) < 2:
        return kind.Options
    names = {"__module__": kind.__module__, "__qualname__": f"{kind.__qualname__}.Options"}
    return dataclasses.dataclass(frozen=True)(type("Options", tuple(bases), names))
