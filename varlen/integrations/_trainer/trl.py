"""What TRL's trainers need beyond the Trainer's. Nothing here imports TRL."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from torch.utils.data import IterableDataset

from varlen._util.extras import require
from varlen.errors import RecipeError
from varlen.integrations._trainer.evaluation import rows_per_sample
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe


def trl_trainer(trainer: object) -> str | None:
    """The name of the TRL trainer that this one derives from, if any."""
    return next((base.__name__ for base in type(trainer).__mro__ if base.__module__.startswith("trl.")), None)


def reads_trls_ids(recipe: Recipe, dataset: object) -> bool:
    """Whether the recipe reads `input_ids` from a data set of texts, which TRL must then tokenize first."""
    columns = getattr(dataset, "column_names", None)
    keys = {key for field in recipe.fields.values() for key in field.input_keys}
    return isinstance(columns, list) and "input_ids" in keys and "input_ids" not in columns


def as_trl_takes(dataset: object) -> object:
    """TRL's trainers insist on a Hugging Face data set, and look at its first row. Others get such a stand-in."""
    datasets = require("datasets", "text", "TRL's trainers")
    if dataset is None or isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return dataset
    columns = {key: [value] for key, value in _first_row(dataset).items()}
    return datasets.Dataset.from_dict({"row": [0]}).with_transform(lambda _: columns or {"row": [0]})


def warn_of_unread_margin(trainer: str, recipe: Recipe, dataset: object) -> None:
    """TRL's own pipeline takes a `margin` column into the reward loss."""
    if trainer != "RewardTrainer" or "margin" in recipe.fields:
        return
    if "margin" in (getattr(dataset, "column_names", None) or _first_row(dataset)):
        warnings.warn(
            "the data has a margin column, which the recipe does not read, so the loss has no margin. "
            "To use it, add the field margin: {kind: label, dtype: float32}",
            stacklevel=4,
        )


def _first_row(dataset: object) -> Mapping[str, object]:
    # A stream is not opened, since it may be readable only once. A dict holds the data sets of a mix.
    if dataset is None or isinstance(dataset, IterableDataset | Mapping):
        return {}
    first = next(iter(dataset), None)  # type: ignore[call-overload]
    return first if isinstance(first, Mapping) else {}


def fitted_to(trainer: str, recipe: Recipe) -> Recipe:
    """The recipe with the keys that this trainer of TRL's takes, or an error if it would misread the batches."""
    if trainer not in ("SFTTrainer", "DPOTrainer", "RewardTrainer"):
        return recipe
    field = recipe.fields.get("input_ids")
    if field is None:
        raise RecipeError(f"fields: {trainer} reads a text field named input_ids; found {', '.join(recipe.fields)}")
    if trainer == "SFTTrainer":
        if "labels" not in {*recipe.fields, *(key for each in recipe.fields.values() for key in each.extras)}:
            raise RecipeError("fields.input_ids: SFTTrainer needs labels in each batch, so give it targets")
        return recipe
    if rows_per_sample(recipe) != 2 or recipe.batching.pack is not None:
        raise RecipeError(
            f"fields.input_ids: {trainer} takes the first half of a batch's rows as chosen and the second as "
            "rejected. Give the field the key {each: [chosen, rejected]}, and do not pack"
        )
    if "attention_mask" not in field.extras:
        raise RecipeError(f"fields.input_ids: {trainer} needs attention_mask, so give it outputs: huggingface")
    overrides = ["={preset: huggingface}"] if field.outputs == "huggingface" else []
    if field.targets:
        overrides.append(".targets=false")  # neither trainer takes labels
    if trainer == "DPOTrainer":
        overrides.append(".learned=completion_mask")
    return load_recipe(recipe, [f"fields.input_ids.outputs{each}" for each in overrides])
