"""How a framework changes a recipe. A setting is followed where the recipe says nothing, and else must agree."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from varlen.errors import RecipeError, VarlenError
from varlen.recipe.loading import load_recipe
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Recipe


def written(recipe: Recipe, key: str) -> Any:
    """What the recipe says under a dotted key, or None if it leaves the key out."""
    return Rules("", recipe.to_dict()).value(key)


def contradiction(setting: str, key: str, value: object) -> RecipeError:
    """The error for a `setting` such as `"max_length=512"`, where the recipe has another `value` under `key`."""
    return RecipeError(
        f"{setting} contradicts the recipe, which has {key}: {json.dumps(value)}. Remove the argument or that key"
    )


def follow(recipe: Recipe, setting: str, values: dict[str, object]) -> Recipe:
    """The recipe with the `values`, by dotted key, that a `setting` asks for."""
    for key, value in values.items():
        if written(recipe, key) not in (None, value):
            raise contradiction(setting, key, written(recipe, key))
    try:
        return load_recipe(recipe, [f"{key}={json.dumps(value)}" for key, value in values.items()])
    except RecipeError as error:
        raise RecipeError(f"{setting} cannot be applied to this recipe, so remove the argument. {error}") from None


def with_seed(recipe: Recipe, seed: int) -> Recipe:
    """The recipe with a framework's general seed, unless it has one of its own.

    The frameworks' default, 42, and the recipe's, 0, trade places. So a run that sets no seed has the batches of
    `build_loader`, and no two seeds share an order.
    """
    if written(recipe, "seed") is not None or seed == 42:
        return recipe
    return load_recipe(recipe, [f"seed={seed or 42}"])


def global_batches_per_step(recipe: Recipe, setting: str, accumulation: int) -> int:
    """How many of the loader's global batches make one optimizer step, under the framework's `accumulation`."""
    global_batch = recipe.batching.global_batch
    if global_batch is None:
        return accumulation
    if accumulation not in (1, global_batch.micro_batches):
        raise RecipeError(
            f"{setting}={accumulation} contradicts batching.global_batch, which already says what one optimizer step "
            f"sees. Remove {setting}. For a fixed number of micro-batches in a step, set "
            f"batching.global_batch.micro_batches: {accumulation}"
        )
    return 1


def refuse_resharding(config: object) -> None:
    """Refuse what in Accelerate's `DataLoaderConfiguration` would cut up a batch that is already one process's."""
    for name in ("split_batches", "dispatch_batches"):
        if getattr(config, name):
            raise RecipeError(
                f"{name}=True would split batches among the processes, but varlen already gives each process its "
                "own. Remove it. To fix the size of a step over all processes, set batching.global_batch"
            )


def for_prediction(recipe: Recipe) -> Recipe:
    """The recipe that keeps a sample with nothing to learn, since that is no reason to predict nothing for it."""
    names = [name for name, each in recipe.fields.items() if getattr(each.option("targets"), "if_none", "") == "reject"]
    return load_recipe(recipe, ["warn_drop_rate=null", *(f"fields.{name}.targets.if_none=keep" for name in names)])


def refuse_rejected(reasons: Mapping[str, int]) -> None:
    """Predictions with a gap would be matched with the wrong samples."""
    if reasons:
        raise VarlenError(
            f"predict gives a row for each sample, but the recipe rejects some: {dict(reasons)}. `varlen check` lists "
            "them. Remove them from the data set, or let the recipe keep them, as length.policy: crop keeps long ones"
        )
