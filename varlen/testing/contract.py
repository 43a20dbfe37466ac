"""A recipe with what was given beside it: all that is known before a sample is seen."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from varlen._util.augment import Augment
from varlen.errors import SampleError
from varlen.features.chat import ChatFormat, PictureProcessor, open_chat
from varlen.features.processors import load_processor
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.recipe.keys import Each, Key
from varlen.recipe.loading import Config, load_recipe, with_processors
from varlen.recipe.registry import KINDS
from varlen.recipe.schema import Field

IGNORED = -100
MISSING: Any = object()

Root = str | os.PathLike[str] | None
Transforms = Mapping[str, Callable[[Any], Any]] | None
Augments = Mapping[str, Augment] | None


@dataclass(frozen=True)
class Alternative:
    """A sample in which `{each: ...}` stands for one of its alternatives."""

    sample: object
    number: int


class Variant(NamedTuple):
    """How a field group's clips were played: their speed, and the seed with which their waveforms were augmented."""

    speed: float
    key: int | None


class Contract:
    """The arguments of `build_collator`, loaded."""

    def __init__(
        self,
        cfg: Config,
        tokenizer: object,
        root: Root,
        transforms: Transforms,
        train: bool,
        processor: object = None,
        augment: Augments = None,
    ) -> None:
        recipe = load_recipe(cfg)
        given = (
            processor
            if isinstance(processor, Mapping)
            else dict.fromkeys(recipe.fields if processor else (), processor)
        )
        self.recipe = with_processors(recipe, given)
        self.variants: Mapping[str, Variant] = {}  # by leader
        self.fields = list(self.recipe.fields.values())
        self.leaders = [field for field in self.fields if is_sequence(field) and field.follows is None]
        self.root = None if root is None else Path(root).expanduser()
        self.transforms = transforms or {}
        self.train = train
        self.augment = (augment or {}) if train else {}
        self.processors = {field.name: _processor(field, processor) for field in self.fields}
        self.tokenizers = {
            field.name: _tokenizer(field, tokenizer, self.processors[field.name]) for field in self.fields
        }
        self.pictures = {
            field.name: PictureProcessor(self.processors[field.name], f"fields.{field.name}.processor")
            for field in self.fields
            if _has_pictures(field, self.processors[field.name])
        }
        self._chat_formats: dict[str, ChatFormat] = {}
        self._kinds: dict[str, Any] = {}
        self.keys = [key for field in self.fields for key in keys_of(field)]

    def with_variants(self, variants: Mapping[str, Variant]) -> Contract:
        played = copy.copy(self)
        played.variants = variants
        return played

    def followers(self, leader: Field) -> list[Field]:
        return [field for field in self.fields if field.follows == leader.name and is_sequence(field)]

    def own_kind(self, field: Field) -> Any:
        """An instance of a user's kind, whose `read` and `pad` are the only word on what it means."""
        tokenizer = self.tokenizers[field.name]
        setup = SimpleNamespace(
            tokenizer=tokenizer,
            root=self.root,
            transform=None,
            processor=None,
            augment=None,
            train=self.train,
            stage_augments={},
        )
        if field.name not in self._kinds:
            self._kinds[field.name] = field.traits(field, setup)  # type: ignore[operator]
        return self._kinds[field.name]

    def chat_format(self, field: Field) -> ChatFormat:
        if (tokenizer := self.tokenizers[field.name]) is None:
            raise SampleError("it is a chat, and the field has no tokenizer")
        if field.name not in self._chat_formats:
            where = f"fields.{field.name}.chat"
            self._chat_formats[field.name] = open_chat(tokenizer, field.generate, where, self.pictures.get(field.name))
        return self._chat_formats[field.name]

    def pad_value(self, field: Field) -> float:
        """What fills a field's padding, or stands for its absent label."""
        if field.pad.value is not None:
            return field.pad.value
        if is_text(field) and (tokenizer := self.tokenizers[field.name]):
            return next((each for each in (tokenizer.pad, tokenizer.eos) if each is not None), 0)
        if is_label(field):
            return IGNORED if str(field.dtype).startswith("int") else 0
        return self.own_kind(field).pad if has_own_read(field) else field.traits.pad

    def find(self, sample: object, key: Any) -> Any:
        """The value under `key` in a sample of any form, or `MISSING`."""
        if isinstance(sample, Alternative):
            if isinstance(key, Each):
                return (self.alternatives(sample.sample, key)[sample.number :] or [MISSING])[0]
            sample = sample.sample
        if isinstance(sample, Mapping):
            return _at_path(sample, key)
        alone = len(self.keys) == 1
        if isinstance(sample, tuple) or (isinstance(sample, list) and not alone):
            if hasattr(sample, "_fields") and not isinstance(key, int):
                return getattr(sample, key) if key in sample._fields else MISSING
            place = key if isinstance(key, int) else self.keys.index(key)
            return sample[place] if place < len(sample) else MISSING
        if isinstance(sample, list | str | bytes | np.ndarray | np.generic | Tensor | os.PathLike):
            return sample if alone else MISSING
        return getattr(sample, str(key), sample if alone else MISSING)

    def named(self, sample: object, key: Key) -> object:
        """A value that a sample may lack, and that has no place in a tuple; None where it is absent."""
        sample = sample.sample if isinstance(sample, Alternative) else sample
        if isinstance(sample, Mapping) or isinstance(key, int):
            value = self.find(sample, key)
        else:
            value = getattr(sample, key, None)
        return None if value is MISSING or (isinstance(value, float) and np.isnan(value)) else value

    def alternatives(self, sample: object, key: Each) -> list[object]:
        if isinstance(key.each, tuple):
            return [self.find(sample, each) for each in key.each]
        listed = self.find(sample, key.each)
        if isinstance(listed, str | Mapping):
            raise SampleError(f"its {key.each!r} is no list")
        return [] if listed is MISSING or listed is None else list(listed)

    def need(self, sample: object, key: Any) -> Any:
        value = self.find(sample, key)
        if value is MISSING or value is None:
            raise SampleError(f"it has no value for {key!r}")
        return value

    def value(self, sample: object, field: Field) -> Any:
        """The field's value, in a form that the built-in kinds take."""
        value = self.need(sample, field.key)
        return self.own_kind(field).read(value) if has_own_read(field) else value

    def lacks(self, sample: object, field: Field) -> bool:
        """Whether the sample has none of the values that the field needs."""
        inputs = [each for each in field.inputs if not each.optional] or field.inputs
        values = (self.find(sample, key) for each in inputs for key in each.keys)
        return all(value is MISSING or value is None for value in values)


def is_sequence(field: Field) -> bool:
    return field.traits.sequence


def is_text(field: Field) -> bool:
    return field.traits.tokenized and not field.traits.holds_labels


def is_label(field: Field) -> bool:
    return not field.traits.sequence and field.dtype is not None


def is_line(field: Field) -> bool:
    """Whether the field's values are single pictures, whose columns are the steps."""
    return hasattr(field.options, "height") and hasattr(field.options, "intensity")


def has_features(field: Field) -> bool:
    """Whether the field turns clips into frames, or gives them to a model's extractor."""
    return bool(field.traits.audible and getattr(field.options, "features", None))


def has_own_read(field: Field) -> bool:
    """Whether the kind overrides `read`, which no built-in one does."""
    return field.traits.read is not KINDS["array"].read  # type: ignore[attr-defined]


def value_keys(field: Field) -> list[Key]:
    source = field.targets and field.targets.source
    return [key for each in field.inputs if each.positional and each.key != source for key in each.keys]


def keys_of(field: Field) -> list[Key]:
    others = (field.targets.source if field.targets else None, field.length.protect)
    return value_keys(field) + [key for key in others if key is not None]


def _at_path(value: Any, key: Key) -> object:
    try:
        return value[key if isinstance(value, Mapping) else int(key)]
    except (LookupError, TypeError, ValueError):
        first, dot, rest = str(key).partition(".")
    return _at_path(inner, rest) if dot and (inner := _at_path(value, first)) is not MISSING else MISSING


def _processor(field: Field, given: object) -> object:
    if not hasattr(field.options, "processor"):
        return None
    ready = given.get(field.name) if isinstance(given, Mapping) else given
    if ready is None and field.options.processor and field.traits.tokenized:
        return load_processor(field.options.processor, f"fields.{field.name}.processor")
    return ready


def _has_pictures(field: Field, processor: object) -> bool:
    return bool(field.chat) and hasattr(processor, "image_processor")


def _tokenizer(field: Field, given: object, processor: object) -> Tokenizer | None:
    if not field.traits.tokenized or field.classes:
        return None
    choices = [field.tokenizer]
    if field.follows is None or field.options.processor:
        choices.insert(not _has_pictures(field, processor), getattr(processor, "tokenizer", None))
    ready = given.get(field.name) if isinstance(given, Mapping) else given
    chosen = next((each for each in (ready, *choices) if each is not None), None)
    if chosen is None:
        return None
    tokenizer = open_tokenizer(chosen, where := f"fields.{field.name}.tokenizer")
    return tokenizer.as_target(where) if field.traits.holds_labels and field.follows is None else tokenizer
