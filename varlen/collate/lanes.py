"""A recipe compiled: for each field, the objects that take it through the stages."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from varlen.batch import Keys
from varlen.collate.derive import STEPWISE
from varlen.collate.field import FieldLayout
from varlen.errors import RecipeError, brief
from varlen.kinds import Reader, Setup
from varlen.layout.place import Placer
from varlen.policies import Planner
from varlen.recipe.parsing import refuse
from varlen.recipe.registry import KINDS
from varlen.recipe.schema import Field, Recipe

Transforms = Mapping[str, Callable[[Any], Any]]
Root = str | os.PathLike[str]


class Lane:
    """One field. A leader has a planner and a placer, a follower uses its leader's, and a label has neither."""

    def __init__(self, recipe: Recipe, field: Field, reader: Reader, train: bool) -> None:
        self.name = field.name
        self.field = field
        self.reader = reader
        self.kind = kind = reader.kind
        self.planner: Planner | None = None
        self.placer: Placer | None = None
        if kind.sequence and field.follows is None:
            pack = recipe.batching.pack
            self.planner = Planner(field, kind.frame, pack if isinstance(pack, int) else None, train)
            self.placer = Placer(field, pack)
        targets = recipe.fields[field.follows or field.name].targets
        self.layout = FieldLayout(kind, bool(targets and targets.shift), train)


def compile_lanes(
    recipe: Recipe, tokenizer: Any, root: Root | None, transforms: Transforms | None, train: bool
) -> list[Lane]:
    """The lanes in the recipe's order."""
    tokenizers = _tokenizers_by_field(recipe, tokenizer)
    transforms = _checked_transforms(recipe, transforms)
    folder = None if root is None else Path(root).expanduser().absolute()
    kinds = [
        KINDS[field.kind](field, Setup(tokenizers.get(name), folder, transforms.get(name)))
        for name, field in recipe.fields.items()
    ]
    lanes, slot = [], 0
    for kind in kinds:
        reader = Reader(kind, slot, bare=len(kinds) == 1 and len(kind.keys) == 1)
        lanes.append(Lane(recipe, kind.field, reader, train))
        slot += len(kind.keys) + (kind.field.length.protect is not None)
    return lanes


def stepwise_keys(lanes: list[Lane]) -> Keys:
    keys: Keys = {}
    for lane in lanes:
        if lane.kind.sequence:
            keys[lane.name] = (lane.name, lane.field.out_axis, True)
        for key, extra in lane.field.extras.items():
            if extra in ("targets", "decoder_inputs"):
                keys[key] = (lane.name, lane.field.out_axis, False)
            elif extra in STEPWISE or extra == "pixel_mask":
                keys[key] = (lane.name, 1, extra == "pixel_mask")
    return keys


def _tokenizers_by_field(recipe: Recipe, given: Any) -> Mapping[str, Any]:
    """One tokenizer for all serves the text fields and the labels that are text, but not an alphabet's."""
    takers = [name for name, field in recipe.fields.items() if "tokenizer" in KINDS[field.kind].accepts]
    if isinstance(given, Mapping):
        for name in given:
            if name not in takers:
                raise refuse("tokenizer", name, takers or ["a text field, of which the recipe has none"])
        return given
    if given is None:
        return {}
    fields = [recipe.fields[name] for name in takers]
    fields = [each for each in fields if not each.classes and not (each.follows and each.tokenizer is None)]
    names = [each.name for each in fields if not getattr(each.tokenizer, "alphabet", None)]
    if not fields:
        raise RecipeError("tokenizer: one was given, but the recipe has no field that would use it. Leave it out")
    return dict.fromkeys(names or [each.name for each in fields], given)


def _checked_transforms(recipe: Recipe, transforms: Transforms | None) -> Transforms:
    if transforms is not None and not isinstance(transforms, Mapping):
        raise RecipeError(f"transforms: found {brief(transforms)}; expected a dict of callables by field")
    for name, transform in (transforms or {}).items():
        if name not in recipe.fields:
            raise refuse("transforms", name, recipe.fields)
        if not callable(transform):
            raise RecipeError(f"transforms.{name}: found {brief(transform)}; expected a callable")
    return transforms or {}
