"""The typed, frozen form of a recipe. Parsing, the JSON Schema and the reference all follow it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Literal, cast

from varlen._util.pickles import open_earlier_pickles
from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.recipe.clock import Clock
from varlen.recipe.keys import Each, Input, Key
from varlen.recipe.options import FrozenMap, derived, option, options
from varlen.recipe.registry import KINDS, KindClass
from varlen.recipe.rules import Rules

VERSION = 1

Dtype = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
Extra = Literal[
    "mask",
    "lengths",
    "targets",
    "padding_mask",
    "positions",
    "segments",
    "token_types",
    "attention",
    "cu_seqlens",
    "max_seqlen",
    "pixel_mask",
    "sizes",
    "original_sizes",
    "grid",
    "decoder_inputs",
    "learned",
    "shift_labels",
    "seq_idx",
    "offsets",
    "word_ids",
    "copy",
]


@dataclass(frozen=True)
class Length:
    source: Literal["noise", "task", "outlier"] = option("Why lengths differ; it picks the policy.", "task")
    policy: str | None = option("What happens to a sample over max, instead of the source's default.", None)
    max: int | None = option("The widest output, special tokens and rounding included.", None, least=1, seconds=True)
    min: int = option("Samples with fewer steps, special tokens aside, are rejected.", 0, seconds=True)
    anchor: Literal["center", "head", "tail", "energy"] = option("The stretch that a crop keeps.", "center")
    keep_first: int = option("Steps at the start that always survive a cut.", 0)
    keep_last: int = option("Steps at the end that always survive a cut.", 0)
    protect: Key | None = option("The sample's key of one boolean a step: true steps survive a cut.", None)
    cut_first: Key | None = option("The part that loses tokens first, from the start of its value.", None)
    overlap: int = option("With split, the steps that a piece shares with the one before.", 0, seconds=True)

    @property
    def chosen(self) -> str:
        """The policy in force: the one written, or the source's default."""
        return self.policy or {"noise": "crop", "task": "pad", "outlier": "reject"}[self.source]

    @property
    def cuts(self) -> bool:
        """Whether the policy can shorten a sample."""
        return self.chosen not in ("pad", "reject")

    @property
    def splits(self) -> bool:
        """Whether a long sample becomes several pieces."""
        return self.policy == "split"


@dataclass(frozen=True)
class Pad:
    side: Literal["right", "left"] = option("The side on which padding goes.", "right")
    value: bool | int | float | None = option("What fills the padding.", None, least=-float("inf"), most=float("inf"))
    to: Literal["longest", "max"] | tuple[int, ...] = option(
        "The width: the batch's longest, length.max, or the smallest of a list that fits.", "longest", least=1
    )
    multiple_of: int = option("Round the width up to a multiple of this, never past length.max.", 1, least=1)
    mode: Literal["constant", "repeat"] = option("Fill with pad.value, or with the sample's own steps.", "constant")


@dataclass(frozen=True)
class Attention:
    causal: bool = option("A query sees no later key.", False)
    form: Literal["bool", "additive"] = option("True or 0 where a query may attend.", "bool")


@dataclass(frozen=True, kw_only=True)
class KindOptions:
    """The base of every kind's `Options`: its own keys of the recipe, and what they mean while the recipe is loaded.

    In each method, `self` is `field.options`.
    """

    shaped_by_processor: ClassVar[bool] = False  # `bind_processor` has work to do

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        """What the field reads from a sample. With several inputs, each value that the kind gets is a tuple."""
        return (Input(field.sole_key),)

    def bind_processor(self, field: Field, given: object, rules: Rules) -> Field:
        """The field with the keys that its processor decides: the one `given`, or else the one that it names."""
        return field

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        """Check what the field's keys say together, and fill in defaults that depend on other keys."""
        return field

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        """The same for what they say about `batching.pack` and the other fields, which are each resolved alone."""
        return field

    def own_outputs(self, field: Field, pack: int | str | None) -> dict[str, str | None]:
        """The extras that this field can give and others cannot, each with its default key; None where it is off."""
        return {"pixel_mask": None} if field.traits.spatial_axes else {}

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        """The extra under each key that a transformers model takes beside the data."""
        raise RecipeError(
            f"{rules.where}.outputs: a {field.kind} field has no huggingface preset. "
            "Name each key instead, as in outputs: {mask: attention_mask}"
        )


@dataclass(frozen=True)
class Field:
    """One field: the keys that all kinds share, and in `options` those of its own kind, which are attributes too.

    Loading fills in `name`, `key`, `dtype` and `extras`, and a follower's `pad.side`.
    """

    kind: str = option(
        "text, audio, image, picture, line_image, array, sequence_label, label, span, meta, or your own."
    )
    key: Key | Each | tuple[Key, ...] = option("Where the value is in the sample; the field's name by default.", "")
    dtype: Dtype | None = option("The output's dtype. A cast that changes a value is an error.", None)
    finite: bool = option("Make NaN and infinity an error.", False)
    optional: bool = option("An absent or None value is allowed, and FIELD_present says where.", False)
    shape: tuple[int, ...] | None = option("The sizes of one step, where no sample tells them.", None)
    axis: int = option("The varying axis of an array given.", 0, least=-8, most=8)
    out_axis: int = option("The varying axis's place in the output.", 1, least=-8, most=8)
    length: Length = option("Why lengths differ, and what happens to long and short samples.", Length())
    pad: Pad = option("How rows are brought to one width.", Pad())
    follows: str | None = option("The field whose kept steps, side and width this one takes.", None)
    follow_rate: float = option("A follower's steps for each of its leader's: a whole number, or one over one.", 1.0)
    follow_tolerance: int | None = option("By how many of the slower field's steps the two may differ.", None)
    follow_only: Literal["learned"] | None = option("A follower has values for its leader's learned tokens only.", None)
    outputs: Literal["huggingface"] | Mapping[Literal[Extra, "preset"], str | Literal[False] | None] | None = option(
        "The key for each extra output, or huggingface for what transformers models take.", None
    )
    attention: Attention = option("The form of the attention output.", Attention())

    options: KindOptions = derived(KindOptions())  # an instance of the kind's `Options`
    name: str = derived("")
    # Each output key beside the data, and the extra that it holds. Besides those of `Extra` there are
    # "present" and "counts", and those that a kind's huggingface preset names.
    extras: Mapping[str, str] = derived(FrozenMap())
    clock: Clock | None = derived(None)  # where steps have a duration
    timed: bool = derived(False)  # whether a limit on its steps was written in seconds
    fixed_width: int | None = derived(None)  # the width that its model takes, whatever length.max is

    @property
    def sole_key(self) -> Key | Each:
        """`key`, in a field that does not stack a list of keys as channels."""
        return cast("Key | Each", self.key)

    def __post_init__(self) -> None:
        """For users, every key is an attribute. Code that is type-checked reads a kind's own keys from `options`."""
        vars(self).update({key: getattr(self.options, key) for key in options(type(self.options))})

    def option(self, key: str) -> Any:
        """The value of a key that only some kinds have; None in a field of another kind."""
        return getattr(self.options, key, None)

    @property
    def traits(self) -> KindClass:
        """The class of the field's kind."""
        return KINDS[self.kind].for_options(self.options)

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The values that the kind reads from each sample."""
        return self.options.sample_inputs(self)

    @property
    def input_keys(self) -> tuple[Key, ...]:
        """Every key that it looks up in a sample, that of `length.protect` last."""
        protect = () if self.length.protect is None else (self.length.protect,)
        return (*(key for each in self.inputs for key in each.keys), *protect)

    @property
    def path_keys(self) -> tuple[Key, ...]:
        """The sample's keys whose values may be the paths of files."""
        reads_files = self.traits.sequence and not self.traits.tokenized
        return tuple(
            key for each in self.inputs if each.paths or (reads_files and each.positional) for key in each.keys
        )

    @property
    def named_outputs(self) -> dict[str, str | None]:
        """The key that `outputs` gives to each extra that it names; None where it turns one off."""
        written = self.outputs if isinstance(self.outputs, Mapping) else {}
        return {extra: None if key is False else key for extra, key in written.items() if extra != "preset"}

    def output_key(self, extra: str) -> str | None:
        """The key of the batch that holds this extra, if it has one."""
        return next((key for key, each in self.extras.items() if each == extra), None)

    @property
    def alternatives(self) -> Each | None:
        """The `{each: ...}` among its keys."""
        return next((each.key for each in self.inputs if isinstance(each.key, Each)), None)

    @property
    def sampled(self) -> int | None:
        """How many of a sample's alternatives it gives, where `each` has `sample`."""
        return next((each.key.sample for each in self.inputs if isinstance(each.key, Each) and each.key.sample), None)

    @property
    def ratio(self) -> Fraction:
        """`follow_rate`, exactly: 0.333 is a third."""
        rate = self.follow_rate
        return Fraction(1, round(1 / rate)) if 1e-9 < rate < 1 else Fraction(round(rate))

    @property
    def follows_by_rate(self) -> bool:
        """Whether it is a follower whose length may differ from its leader's."""
        return self.follow_rate != 1 or bool(self.follow_tolerance)

    @property
    def has_preset(self) -> bool:
        """Whether it gives the outputs that transformers models take."""
        return (self.outputs.get("preset") if isinstance(self.outputs, Mapping) else self.outputs) == "huggingface"


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, as `load_recipe` gives it. Its attributes mirror the recipe's keys."""

    fields: Mapping[str, Field] = option("The fields of a batch, by name.")
    version: int = option("The version of the recipe format.", VERSION, least=1)
    seed: int = option("The seed of every draw: order, windows and token masking.", 0, most=2**64 - 1)
    on_error: Literal["raise", "reject"] = option("What a sample that cannot be read does.", "raise")
    on_empty: Literal["empty", "raise"] = option("What a batch with no sample left does.", "empty")
    warn_drop_rate: float | None = option(
        "Warn once when more than this share is rejected; null for never.", 0.05, most=1
    )
    ignore_columns: tuple[str, ...] = option("Columns that the recipe leaves unused on purpose.", ())
    default_names: tuple[str, ...] = option(
        "Names of tokenizers and processors, and values of their options, that an object you pass may replace.", ()
    )
    batching: Batching = option("How build_loader and build_sampler form batches.", Batching())

    _written: str = derived("{}", compare=False)

    def __new__(cls, *arguments: object, **keys: object) -> Recipe:
        if not arguments and not keys:  # only a pickle of an earlier release makes one so
            open_earlier_pickles()
        return super().__new__(cls)

    def _with_field(self, field: Field) -> Recipe:
        """While the recipe is loaded: a copy in which this field takes the place of the one of its name."""
        return replace(self, fields=FrozenMap({**self.fields, field.name: field}))

    def to_dict(self) -> dict[str, Any]:
        """The recipe as it was written, with overrides applied and references resolved."""
        return json.loads(self._written)
