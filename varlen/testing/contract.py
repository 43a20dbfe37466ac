"""A recipe with what was given beside it: all that is known before a sample is seen."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from varlen.errors import SampleError
from varlen.features.tokenizers import Tokenizer, open_tokenizer
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.registry import KINDS
from varlen.recipe.schema import Field, Key

IGNORED = -100
TOKEN_KINDS = ("text", "sequence_label")
BUILT_IN_KINDS = (*TOKEN_KINDS, "audio", "image", "array", "label", "meta")
MISSING: Any = object()

Root = str | os.PathLike[str] | None
Transforms = Mapping[str, Callable[[Any], Any]] | None


class Contract:
    """The arguments of `build_collator`, loaded."""

    def __init__(self, cfg: Config, tokenizer: Any, root: Root, transforms: Transforms, train: bool) -> None:
        self.recipe = load_recipe(cfg)
        self.fields = list(self.recipe.fields.values())
        self.leaders = [field for field in self.fields if is_sequence(field) and field.follows is None]
        self.root = None if root is None else Path(root).expanduser()
        self.transforms = transforms or {}
        self.train = train
        self.tokenizers = {field.name: _tokenizer(field, tokenizer) for field in self.fields}
        self.keys = [key for field in self.fields for key in keys_of(field)]

    def followers(self, leader: Field) -> list[Field]:
        return [field for field in self.fields if field.follows == leader.name]

    def own_kind(self, field: Field) -> Any:
        """An instance of a user's kind, whose `read` and `pad` are the only word on what it means."""
        return KINDS[field.kind](field, SimpleNamespace(tokenizer=None, root=self.root, transform=None))

    def pad_value(self, field: Field) -> float:
        """What fills a field's padding, or stands for its absent label."""
        if field.pad.value is not None:
            return field.pad.value
        if field.kind == "text" and (tokenizer := self.tokenizers[field.name]):
            return next((each for each in (tokenizer.pad, tokenizer.eos) if each is not None), 0)
        if field.kind == "label":
            return IGNORED if str(field.dtype).startswith("int") else 0
        if field.kind in BUILT_IN_KINDS:
            return IGNORED if field.kind == "sequence_label" else 0
        return self.own_kind(field).pad

    def find(self, sample: Any, key: Key) -> Any:
        """The value under `key` in a sample of any form, or `MISSING`."""
        if isinstance(sample, Mapping):
            try:
                return sample[key]
            except KeyError:
                return MISSING
        alone = len(self.keys) == 1
        if isinstance(sample, tuple) or (isinstance(sample, list) and not alone):
            if key in getattr(sample, "_fields", ()):
                return getattr(sample, str(key))
            place = key if isinstance(key, int) else self.keys.index(key)
            return sample[place] if place < len(sample) else MISSING
        if isinstance(sample, list | str | bytes | np.ndarray | np.generic | Tensor | os.PathLike):
            return sample if alone else MISSING
        return getattr(sample, str(key), sample if alone else MISSING)

    def need(self, sample: Any, key: Key) -> Any:
        value = self.find(sample, key)
        if value is MISSING or value is None:
            raise SampleError(f"it has no value for {key!r}")
        return value

    def lacks(self, sample: Any, field: Field) -> bool:
        """Whether the sample has none of the field's values."""
        values = (self.find(sample, key) for key in value_keys(field))
        return all(value is MISSING or value is None for value in values)


def is_sequence(field: Field) -> bool:
    return bool(KINDS[field.kind].sequence)


def value_keys(field: Field) -> list[Key]:
    return [part.key for part in field.parts] if field.parts else list(field.pair or [field.key])


def keys_of(field: Field) -> list[Key]:
    return value_keys(field) + ([] if field.length.protect is None else [field.length.protect])


def _tokenizer(field: Field, given: Any) -> Tokenizer | None:
    if field.kind not in TOKEN_KINDS or field.classes:
        return None
    ready = given.get(field.name) if isinstance(given, Mapping) else given
    chosen = field.tokenizer if ready is None else ready
    return None if chosen is None else open_tokenizer(chosen, f"fields.{field.name}.tokenizer")
