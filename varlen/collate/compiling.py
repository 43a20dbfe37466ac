"""A recipe and what was given beside it, compiled into field groups."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from varlen._util.augment import Augment
from varlen.collate.derive import STEPWISE
from varlen.collate.field import CompiledField
from varlen.collate.given import given_tokenizers, processors_by_field, tokenizers_by_field
from varlen.collate.groups import FieldGroup
from varlen.errors import RecipeError, brief
from varlen.kinds.base import Setup, Transform
from varlen.kinds.reader import FieldReader, slots_of
from varlen.layout.contents import StepAxis
from varlen.recipe.parsing import refuse
from varlen.recipe.schema import Recipe

Transforms = Mapping[str, Transform]
Augments = Mapping[str, Augment]
Root = str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., object])


def setups(
    recipe: Recipe,
    tokenizer: object,
    root: Root | None,
    transforms: Transforms | None,
    processor: object,
    augment: Augments | None,
    train: bool,
) -> dict[str, Setup]:
    """What each field gets of the arguments that were given beside the recipe."""
    processors = processors_by_field(recipe, processor)
    tokenizers = given_tokenizers(recipe, tokenizers_by_field(recipe, tokenizer), processors)
    transforms = _functions("transforms", transforms, list(recipe.fields))
    sequences = [name for name, field in recipe.fields.items() if field.traits.sequence]
    waveforms = [f"{name}.waveform" for name in sequences if recipe.fields[name].traits.audible]
    checked = _functions("augment", augment, sequences + waveforms)
    augment = checked if train else {}
    folder = None if root is None else Path(root).expanduser().absolute()
    return {
        name: Setup(
            tokenizer=tokenizers.get(name),
            root=folder,
            transform=transforms.get(name),
            processor=processors.get(name),
            augment=augment.get(name),
            train=train,
            augment_waveform=augment.get(f"{name}.waveform"),
            pack=recipe.batching.pack,
        )
        for name in recipe.fields
    }


def compile_groups(recipe: Recipe, setups: Mapping[str, Setup], train: bool) -> list[FieldGroup]:
    """A group for each field that follows no other, in the recipe's order."""
    kinds = {name: field.traits(field, setups[name]) for name, field in recipe.fields.items()}  # type: ignore[operator]
    slots = [slots_of(field) - (field.length.protect is not None) for field in recipe.fields.values()]
    fields, slot = {}, 0
    for name, field in recipe.fields.items():
        reader = FieldReader(kinds[name], slot, bare=slots == [1])
        fields[name] = CompiledField(reader, kinds[field.follows or name], train)
        slot += slots_of(field)
    _refuse_colliding_keys(recipe, fields.values())
    return [
        FieldGroup(leader, [each for each in fields.values() if each.field.follows == name], recipe.batching, train)
        for name, leader in fields.items()
        if leader.field.follows is None
    ]


def step_axes(fields: Iterable[CompiledField]) -> dict[str, StepAxis]:
    """Each output that has a value for each step."""
    axes = {}
    for member in (member for member in fields if member.kind.sequence):
        name, out_axis = member.name, member.field.out_axis
        for key, extra in {name: "copy", **member.extras}.items():
            if extra in ("copy", "targets", "decoder_inputs"):
                axes[key] = StepAxis(name, out_axis, extra == "copy")
            elif extra == "pixel_mask" or (extra in STEPWISE and not (extra == "offsets" and member.kind.spatial_axes)):
                axes[key] = StepAxis(name, 1, extra == "pixel_mask")
    return axes


def _refuse_colliding_keys(recipe: Recipe, fields: Iterable[CompiledField]) -> None:
    """The keys of a chat's pictures are known only once its processor is loaded."""
    owners = {key: name for name, field in recipe.fields.items() for key in (name, *field.extras)}
    for member in fields:
        for key in member.pictures.keys if member.pictures else ():
            if owners.setdefault(key, member.name) != member.name:
                raise RecipeError(
                    f"fields.{member.name}.processor: its key {key!r} collides with one of the field {owners[key]}. "
                    "Rename that field, or make the two chats one field with each"
                )


def _functions(argument: str, given: Mapping[str, _Function] | None, names: list[str]) -> Mapping[str, _Function]:
    if given is not None and not isinstance(given, Mapping):
        raise RecipeError(f"{argument}: found {brief(given)}; expected a dict of callables by field")
    for name, function in (given or {}).items():
        if name not in names:
            raise refuse(argument, name, names or ["a sequence field, of which the recipe has none"])
        if not callable(function):
            raise RecipeError(f"{argument}.{name}: found {brief(function)}; expected a callable")
    return given or {}
