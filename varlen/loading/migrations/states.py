"""Loader states of versions 1 and 2, which varlen 0.1 and 0.2 saved.

They count batches in a plan, and do not list samples. The count is carried in `Delivered.earlier` until the block is
at hand, and `plans.delivered_in` then makes that plan once more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.digests import behavior_of, chosen_keys, of_json
from varlen.loading.migrations.recipes import as_loaded_then, former_budgets, without_gained_keys
from varlen.loading.position import Delivered, Position, whole_number
from varlen.loading.state import REMEDY, VERSION, Identity, damaged

_STREAMS = ("stream", "sharded stream")


def position_after(epoch: int, batches: int, of: int, version: int, world_size: int) -> Position:
    """For a checkpoint that tells only that each rank has taken so many batches `of` those of its epoch."""
    earlier = {"version": version, "taken": [[world_size, batches]], "rounds": of}
    return Position(epoch, delivered=Delivered(earlier=earlier) if batches else Delivered())


def upgrade_state(state: Mapping[str, Any], pipeline: Pipeline, identity: Identity) -> dict[str, Any]:
    """The same position as a state of today's version."""
    saved, readings = str(state.get("recipe")), (dict, without_gained_keys)
    budgets = former_budgets(pipeline.recipe, of_any=True)
    budget = next((each for each in budgets if saved in _recipe_digests(pipeline, readings, each)), None)
    try:
        position = _position(state, budget)
    except (KeyError, TypeError, AttributeError, IndexError, VarlenError) as error:
        raise damaged(error) from None
    if budget is None:
        raise VarlenError(
            f"this checkpoint was saved with a different recipe, seed or value of train. {REMEDY}. It is from varlen "
            "0.2 or earlier, so the batch size cannot change either until you have saved a new one"
        )
    data = state.get("data")
    source = {"source": data} if data in _STREAMS else {"source": "data set", "lengths": data}
    return {"version": VERSION, "settings": identity.settings, "samples": identity.samples, **source, **position}


def _position(state: Mapping[str, Any], budget: Mapping[str, Any] | None) -> dict[str, Any]:
    epoch, version = state["epoch"], state["version"]
    taken = [
        [whole_number("world_size", each["world_size"], 1), whole_number("steps", each["steps"])]
        for each in state["taken"]
    ]

    def within(ended: bool, taken: list[list[int]], mark: Mapping[str, Any] | None) -> dict[str, Any]:
        position: dict[str, Any] = {"epoch": epoch, "ended": ended}
        if taken and not ended:
            position["delivered"] = {"earlier": {"version": version, "taken": taken, "budget": budget}}
        if mark and not ended:
            # Version 1 read a `datasets` stream row by row, so its state does not suit tables. It is read again.
            source = None if version == 1 and "examples_iterable" in str(mark["source"]) else mark["source"]
            stream = {"start": mark["start"], "source": source, "skip": mark.get("skip", 0)}
            position["buffer"] = {"streams": [stream], "size": mark["size"], "check": mark["check"]}
        return position

    if (shard := state.get("shard")) is None or state["ended"]:
        return within(state["ended"], taken, state.get("buffer"))
    readers = [
        within(each["ended"], [[1, each["taken"]]] if each["taken"] else [], each["buffer"])
        for each in shard["readers"]
    ]
    shard = {**shard, "world_size": taken[0][0], "taken": taken[0][1], "readers": readers}
    return {"epoch": epoch, "ended": False, "shard": shard}


def _recipe_digests(
    pipeline: Pipeline, readings: Sequence[Callable[[dict[str, Any]], object]], budget: Mapping[str, Any]
) -> Iterator[str]:
    """What 0.2 and 0.1 wrote into a state for this recipe, under each reading of its fields."""
    recipe, train = as_loaded_then(pipeline.recipe), pipeline.train
    batching = chosen_keys(replace(recipe.batching, **budget), ("loss_terms", "distinct"))
    unread = ("outputs", "attention", "out_axis", "pad", "tokenizer", "processor")
    tokenizers = {name: behavior_of(tokenizer) for name, tokenizer in pipeline.tokenizers.items()}
    widths = {name: chosen_keys(field.pad, ("side", "value")) for name, field in recipe.fields.items()}
    used = {key: value for key, value in batching.items() if key != ("evaluate" if train else "mix")}
    for as_then in readings:
        read, whole = (
            as_then({name: chosen_keys(field, left_out) for name, field in recipe.fields.items()})
            for left_out in (unread, ())
        )
        yield of_json([of_json(read), tokenizers, widths, used, recipe.seed, train])
        yield of_json([whole, batching, recipe.seed, train])
