"""Opens the recipes, batches and lengths that varlen 0.1 and 0.2 pickled, with plain `pickle.load` or `torch.load`.

Those pickles name the classes of their release. This module is imported when such a pickle makes its first object. It
gives every name that has gone since a stand-in, and teaches the three classes their earlier states.
"""

from __future__ import annotations

import importlib
import json
import sys
from types import ModuleType
from typing import Any

import numpy as np

from varlen.batch import Batch
from varlen.layout.contents import Contents, FieldLayout, StepAxis
from varlen.loading import Lengths
from varlen.recipe.loading import load_resolved
from varlen.recipe.schema import Recipe

_PICKLED_NAMES = {
    "features.audio.options": "Mel MeanAndStd MfccOptions",
    "io.images.geometry": "AxisTurn",
    "kinds.answer": "Span",
    "kinds.audio.options": "AudioOptions",
    "kinds.ctc": "Ctc",
    "kinds.image.lines": "LineImage",
    "kinds.image.options": "Foreground Plane",
    "kinds.image.stacks": "Image",
    "kinds.sequence_label": "SequenceLabel",
    "kinds.text.options": "ChatOptions Part TextOptions",
    "layout.contents": "Contents FieldLayout StepAxis Words",
    "layout.place": "Placement",
    "layout.planes": "Box",
    "loading.lengths": "Signature",
    "recipe.batching": "Batching Mix",
    "recipe.clock": "Clock",
    "recipe.schema": "Attention Batching Ctc FrozenMap Length Mfcc Pad Part Targets Tokenizer",
    "recipe.text": "Targets TokenizerOptions",
}


class _StandIn(tuple[Any, ...]):
    """Takes the place of a named tuple or a dataclass, and of a kind with its `Options`."""

    Options: type

    def __new__(cls, *items: object) -> _StandIn:
        return super().__new__(cls, items)


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return sys.modules.setdefault(name, ModuleType(name))


def _set_recipe(recipe: Recipe, state: dict[str, Any]) -> None:
    vars(recipe).update(vars(load_resolved(json.loads(state["_written"]))))


def _set_batch(batch: Batch, state: dict[str, Any]) -> None:
    """0.2's named tuples are today's without the last items, which have defaults. Its seeds stood for `one_step`."""
    batch._contents = contents = state.get("_contents")
    if contents:
        contents.fields.update({name: layout._replace(one_step=False) for name, layout in contents.fields.items()})
    if "_kept" in state:  # 0.1 did not note how many samples the collator was given
        fields = {name: FieldLayout(*layout) for name, layout in state["_spots"].items()}
        axes = {key: StepAxis(*axis) for key, axis in state["_keys"].items()}
        batch._contents = Contents(state["_kept"], state["_indices"], fields, axes, max(state["_kept"], default=-1) + 1)


def _set_lengths(lengths: Lengths, state: dict[str, Any]) -> None:
    by_field, codes = state["_by_field"], state["_codes"]
    table = np.array(list(by_field.values()), "<i4").reshape(len(by_field), len(codes))
    arrays = {"lengths": table, "reasons": codes, **state.get("_details", {})}
    signature = {"fields": state["_made_for"]}
    if noted := state.get("_signature"):  # since 0.2
        encoders, passed, tokens = noted
        signature |= {**encoders, "passed": "yes" if passed else "", "tokens": tokens}
    Lengths.__init__(lengths, tuple(by_field), arrays, signature, state.get("_groups"), state.get("_tokens"))


_StandIn.Options = _StandIn
for _path, _names in _PICKLED_NAMES.items():
    for _name in _names.split():
        vars(_module(f"varlen.{_path}")).setdefault(_name, _StandIn)
vars(sys.modules.setdefault("varlen.batching.lengths", ModuleType("varlen.batching.lengths")))["Lengths"] = Lengths
Batch.__setstate__ = _set_batch  # type: ignore[method-assign, assignment]
Lengths.__setstate__ = _set_lengths  # type: ignore[attr-defined]
Recipe.__setstate__ = _set_recipe  # type: ignore[attr-defined]
