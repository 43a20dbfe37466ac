"""What a kind is, and how one is added."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen._util.augment import Augment
from varlen._util.draws import RowKeys
from varlen.errors import RecipeError, SampleError, VarlenError, brief
from varlen.features.tokenizers import Tokenizer
from varlen.io.source import Source
from varlen.layout.columns import Column, Faults, plain_column, try_each
from varlen.layout.marks import UNMARKED
from varlen.layout.place import Placement
from varlen.layout.plan import Plan
from varlen.layout.planes import Planes
from varlen.recipe.clock import Clock
from varlen.recipe.keys import Input, Key
from varlen.recipe.options import FrozenMap, options
from varlen.recipe.parsing import can_parse
from varlen.recipe.registry import KINDS, register
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field
from varlen.recipe.text import Targets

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
    stage_augments: Mapping[str, Augment] = FrozenMap()  # those given as "field.stage", by stage


class CrossFieldRule(Protocol):
    """A condition that several fields of a sample must meet together, checked once they are all planned."""

    def faults(self, columns: Mapping[str, Column], plans: Mapping[str, Plan]) -> Faults:
        """The samples that do not meet it. `plans` has an entry for each sequence field, followers too."""


class Kind:
    """Turns the values of one field into arrays whose varying axis comes first.

    A kind of your own overrides `read`, may declare `Options`, and may set the traits below. In `read`,
    `self.options` are its options, `self.field` is the field's part of the recipe, and `self.root` is where
    relative paths start.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options:
        """The kind's own keys of the recipe. A subclass's `Options` add to its parent's."""

    # Traits: how a kind describes itself, so that no other code needs to know it by name.
    dtype: ClassVar[str | None] = "float32"  # the default; None gives the values as a list
    pad: float = 0  # the default pad value
    sequence: ClassVar[bool] = True  # a value has steps; otherwise it is one label
    ranks: ClassVar[tuple[int, ...]] = tuple(range(1, 9))  # how many axes a value may have
    spatial_axes: ClassVar[int] = 0  # the last axes, a height and a width, that may differ between samples too
    tokenized: ClassVar[bool] = False  # steps are ids, and strings are tokenized
    audible: ClassVar[bool] = False  # values are sound, whose steps have a loudness
    shaped_by_processor: ClassVar[bool] = False  # a processor decides some of its keys: see `bind_processor`
    holds_labels: ClassVar[bool] = False  # values are what a model predicts, and may be the -100 that losses ignore
    samples_per_read: ClassVar[int] = 64  # how many samples are read at a time while measuring
    stream_buffer: ClassVar[int] = 1024  # how many samples of a stream are held and planned together
    common_keys: ClassVar[frozenset[str]] = frozenset(options(Field))  # those of a field's shared keys that it takes

    # What the later stages need to know of one field. A built-in kind sets these from its options.
    step: tuple[int, ...] = ()  # the sizes of a step where no sample tells them, 0 for unknown
    planes = Planes()  # with spatial axes, how heights and widths are brought to one size
    draws = False  # `draw` has work to do
    special_tokens = UNMARKED  # those that a string gets
    tail_if_complete = False  # a sample that is truncated loses its closing special tokens
    varies = False  # in training, its values come with `Marks.vary`
    tokenizer: Tokenizer | None = None
    id_limit: int | None = None  # ids from here on are an error
    target_options: Targets | None = None
    model_keys: tuple[str, ...] = ()  # the keys that `model_inputs` may add to a batch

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
        """One value as a list, an array or a tensor, or in any form that the parent kind takes.

        Raise `SampleError` for one that cannot be read.
        """
        return value

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        """The column of what `read` gave, which has `types`. Plain containers stay as they are, for fill to check."""
        if self._takes_as_given and (column := plain_column(values, types)):
            return column
        return self._read_singly(values)

    def follow(self, column: Column, leader: Column) -> Column:
        """A follower's column, once its leader's is known and before their lengths are compared."""
        return column

    def draw(self, columns: Mapping[str, Column], plan: Plan, keys: RowKeys) -> Plan:
        """The plan of the group that this field leads, with the draws that change no length and may read values.

        It is asked only if the kind `draws`, just before a batch is written, and never while measuring.
        """
        return plan

    def in_batch(self, column: Column, leader: Column, plan: Plan, place: Placement) -> Column:
        """For a follower that is no sequence: a label for each row of its leader, given where that row lies."""
        return column

    def check_layout(self, pack: int | str | None) -> None:
        """Refuse a layout that does not suit what the field has loaded, such as its processor."""

    def model_inputs(
        self, column: Column, plan: Plan, place: Placement, grid: np.ndarray, faults: Faults
    ) -> Mapping[str, Tensor]:
        """With `model_keys`: further keys for a batch whose field is filled. A bad value goes into `faults`."""
        return {}

    def cross_field_rules(self) -> list[CrossFieldRule]:
        return []

    # The rest is asked while a recipe is loaded, before there is an instance.

    @classmethod
    def sample_inputs(cls, field: Field) -> tuple[Input, ...]:
        """What the field reads from a sample. With several inputs, each value that the kind gets is a tuple."""
        return (Input(field.sole_key),)

    @classmethod
    def path_keys(cls, field: Field) -> tuple[Key, ...]:
        """The sample's keys whose values may be the paths of files."""
        may_be_files = cls.sequence and not cls.tokenized
        return tuple(key for each in field.inputs if may_be_files and each.positional for key in each.keys)

    @classmethod
    def bind_processor(cls, field: Field, given: object, rules: Rules) -> Field:
        """The field with the keys that its processor decides: the one `given`, or else the one that it names."""
        return field

    @classmethod
    def clock_of(cls, field: Field) -> Clock | None:
        """How its steps relate to time, if lengths may be written in seconds."""
        return None

    @classmethod
    def settle(cls, field: Field, rules: Rules) -> Field:
        """Check what the field's options say together, and fill in defaults that depend on other options."""
        return field

    @classmethod
    def settle_among(cls, field: Field, fields: Mapping[str, Field], rules: Rules) -> Field:
        """The same for what its options say about the recipe's other `fields`."""
        return field

    @classmethod
    def augment_stages(cls, field: Field) -> tuple[str, ...]:
        """The earlier forms of a value that `augment` may name as "field.stage". The kind applies those itself."""
        return ()

    @classmethod
    def has_spans(cls, field: Field) -> bool:
        """Whether the field's values are spans of characters in the text that it follows."""
        return False

    @classmethod
    def spanned_key(cls, field: Field) -> Key | None:
        """The key of the text that a follower's spans may lie in; None where the field has no such text."""
        return None

    @classmethod
    def unpackable_key(cls, field: Field) -> str | None:
        """The option of the field, if there is one, that cannot go with `batching.pack`."""
        return None

    @classmethod
    def named_outputs(cls, field: Field, named: Mapping[str, str | None]) -> dict[str, str | None]:
        """The key of each extra, for a field without a preset: the defaults, and those that the recipe has `named`."""
        leads = field.follows is None
        return {**({"mask": f"{field.name}_mask", "lengths": f"{field.name}_lengths"} if leads else {}), **named}

    @classmethod
    def possible_outputs(cls, field: Field, pack: int | str | None) -> set[str]:
        """The extras that the field can give, among those that not every sequence field can."""
        return {"pixel_mask"} if cls.spatial_axes else set()

    @classmethod
    def huggingface_outputs(cls, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        """The extra under each key that a transformers model takes beside the data."""
        raise RecipeError(f"{rules.where}.outputs: the preset is for text and sequence_label fields; name the keys")

    @classmethod
    def check_outputs(cls, field: Field, rules: Rules) -> None:
        """Check the options that depend on the field's `extras`."""

    def _read_singly(self, values: Sequence[object]) -> Column:
        faults: Faults = {}
        arrays = try_each(
            lambda value: self._transformed(self._axis_first(self._open_value(value))), values, faults, []
        )
        return Column(arrays, list(map(len, arrays)), None, faults)

    def _open_value(self, value: Any) -> object:
        """The array or `Source` that a value stands for, such as a path."""
        return value

    def _axis_first(self, value: object) -> np.ndarray | Source:
        axis = self.field.axis
        if isinstance(value, Source):
            if axis:
                message = f"fields.{self.field.name}.axis: it has no effect on files, which know their varying axis"
                warnings.warn(f"{message}. Remove it, unless the field gets arrays too", stacklevel=2)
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
        kind.Options = _with_inherited_options(kind)  # type: ignore[misc]
        for key, option in options(kind.Options).items():
            if hasattr(Field, key) or key in options(Field):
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
    declared = [vars(parent)["Options"] for parent in kind.__mro__[:-2] if "Options" in vars(parent)]
    for each in declared:
        if "__dataclass_fields__" not in vars(each) or not each.__dataclass_params__.frozen:
            raise VarlenError(f"{each.__qualname__} must be a frozen dataclass: write @dataclass(frozen=True) above it")
    bases = [each for each in declared if not any(other is not each and issubclass(other, each) for other in declared)]
    if len(bases) < 2:
        return kind.Options
    names = {"__module__": kind.__module__, "__qualname__": f"{kind.__qualname__}.Options"}
    return dataclasses.dataclass(frozen=True)(type("Options", tuple(bases), names))
