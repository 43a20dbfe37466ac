"""Prediction gives a result for every sample, in whichever framework."""

from __future__ import annotations

from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe


def for_prediction(recipe: Recipe) -> Recipe:
    """The recipe that keeps a sample with nothing to learn, since that is no reason to predict nothing for it."""
    rejecting = [name for name, field in recipe.fields.items() if field.targets and field.targets.if_none == "reject"]
    return load_recipe(recipe, [f"fields.{name}.targets.if_none=keep" for name in rejecting])
