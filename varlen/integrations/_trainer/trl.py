"""What TRL's trainers need beyond the Trainer's, and their arguments about data. Nothing here imports TRL."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from varlen._util.extras import require
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._settings import contradiction, follow, written
from varlen.integrations._trainer.arguments import rows_per_sample
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

_FIELD = "fields.input_ids"
_datasets = partial(require, "datasets", "text", "TRL's trainers")
_SUPPORTED = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
_REFUSED = {
    "packing": "Set batching.pack in the recipe",
    "padding_free": "Set batching.pack: flat in the recipe",
    "eval_packing": "Evaluation gives a row for each sample, and the same loss",
    "precompute_ref_log_probs": "The reference model then runs in each training step; with LoRA it takes no memory",
    "pad_token": "Set the tokenizer's pad_token",
}


def trl_trainer(trainer: object) -> str | None:
    """The name of the TRL trainer that this one derives from, if any."""
    name = next((base.__name__ for base in type(trainer).__mro__ if base.__module__.startswith("trl.")), None)
    if name not in (None, *_SUPPORTED):
        raise VarlenError(
            f"RecipeMixin works with TRL's {', '.join(_SUPPORTED)}, and not with {name}, which makes batches of its "
            "own. Use it without the mixin, or batch rollouts with collator.micro_batches in a loop of your own"
        )
    return name


def first_row(dataset: Any) -> Mapping[str, object]:
    """A stream that is not of `datasets` stays closed, since it may be readable only once."""
    if isinstance(dataset, Mapping):  # the data sets of a mix
        return {key: value for each in dataset.values() for key, value in first_row(each).items()}
    if dataset is None or (isinstance(dataset, IterableDataset) and not _is_huggingface(dataset)):
        return {}
    first = next(iter(dataset), None)
    return first if isinstance(first, Mapping) else {}


def _is_huggingface(dataset: object) -> bool:
    return isinstance(dataset, _datasets().Dataset | _datasets().IterableDataset)


def as_trl_takes(dataset: object, row: Mapping[str, object]) -> object:
    """TRL's trainers insist on a Hugging Face data set, and look at its first `row`. Others get such a stand-in."""
    if dataset is None or _is_huggingface(dataset):
        return dataset
    columns = {key: [value] for key, value in row.items()} or {"row": [0]}
    return _datasets().Dataset.from_dict({"row": [0]}).with_transform(lambda _: columns)


def gather_rows(tensor: torch.Tensor) -> torch.Tensor:
    """In place of Accelerate's `gather`: TRL gathers a value for each pair, and the batches differ in size."""
    return torch.cat(gather_object([torch.atleast_1d(tensor.detach().cpu())])).to(tensor.device)


def needs_trls_ids(recipe: Recipe, dataset: object, row: Mapping[str, object]) -> bool:
    """Whether the recipe reads `input_ids` from a data set of texts, which TRL must then tokenize first."""
    return _is_huggingface(dataset) and "input_ids" in recipe.fields["input_ids"].input_keys and "input_ids" not in row


def following(trainer: str, recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with the `settings` of TRL's that say how a sample is read, cut and padded."""
    if getattr(recipe.fields.get("input_ids"), "kind", None) != "text":
        raise RecipeError(f"fields: {trainer} reads a text field named input_ids; found {', '.join(recipe.fields)}")
    for name, remedy in _REFUSED.items():
        if settings.get(name):
            raise RecipeError(f"{name}={settings[name]!r} needs TRL's own collator, so remove it. {remedy}")
    if limit := settings.get("max_length"):
        length = {"max": limit}
        if recipe.fields["input_ids"].length.max is None:  # RewardTrainer drops a long pair, and the others cut it
            cut = {"policy": "crop", "anchor": "tail" if "truncation_mode" in settings else "head"}
            length |= {"source": "outlier", **({} if trainer == "RewardTrainer" else cut)}
        recipe = follow(recipe, f"max_length={limit}", {f"{_FIELD}.length.{key}": length[key] for key in length})
    if "truncation_mode" in settings:
        recipe = follow(recipe, "truncation_mode='keep_end'", {f"{_FIELD}.length.anchor": "tail"})
    if multiple := settings.get("pad_to_multiple_of"):
        recipe = follow(recipe, f"pad_to_multiple_of={multiple}", {f"{_FIELD}.pad.multiple_of": multiple})
    if settings.get("shuffle_dataset"):
        recipe = follow(recipe, "shuffle_dataset=True", {"batching.shuffle": True})
    return recipe


def for_sft(recipe: Recipe, settings: Mapping[str, Any], row: Mapping[str, object], trl_tokenizes: bool) -> Recipe:
    """The recipe that learns the tokens which SFTTrainer would, or an error if it says otherwise."""
    field = recipe.fields["input_ids"]
    targets, parts, chat = map(field.option, ("targets", "parts", "chat"))
    if "labels" not in {*recipe.fields, *(key for each in recipe.fields.values() for key in each.extras)}:
        raise RecipeError(f"{_FIELD}: SFTTrainer needs labels in each batch, so give it targets")
    # SFTTrainer counts a batch's tokens by their positions.
    if not recipe.batching.isolate and field.outputs == "huggingface":
        recipe = load_recipe(recipe, [f"{_FIELD}.outputs={{preset: huggingface, positions: position_ids}}"])
    reads_ids = "input_ids" in field.input_keys
    if reads_ids and targets and targets.source is None:
        waived = {"completion_mask"} if settings.get("completion_only_loss") is False else set()
        masks = list(({"completion_mask", "assistant_masks"} - waived) & row.keys())
        if trl_tokenizes or "labels" in row:
            recipe = load_recipe(recipe, [f"{_FIELD}.targets.given=labels"])
        elif len(masks) == 1:
            recipe = load_recipe(recipe, [f"{_FIELD}.targets.learn={masks[0]}"])
    if trl_tokenizes and reads_ids:  # TRL follows its own arguments then
        return recipe
    if name := settings.get("dataset_text_field"):
        recipe = follow(recipe, f"dataset_text_field={name!r}", {f"{_FIELD}.key": name})
    has_mask = "labels" in recipe.fields or getattr(recipe.fields["input_ids"].option("targets"), "source", None)
    has_prompt = any(not part.learn for part in parts or ())
    if settings.get("completion_only_loss") is False and has_prompt:
        raise contradiction("completion_only_loss=False", f"{_FIELD}.parts", written(recipe, f"{_FIELD}.parts"))
    for name, masked in (("completion_only_loss", has_prompt or chat), ("assistant_only_loss", chat)):
        if settings.get(name) and not (masked or has_mask):
            raise RecipeError(
                f"{name}=True contradicts the recipe, which does not mask those tokens. Remove the argument, or give "
                f"{_FIELD} chat: true for messages, parts with learn: false for a prompt, or targets.learn for a mask"
            )
    return recipe


def for_preferences(trainer: str, recipe: Recipe, row: Mapping[str, object]) -> Recipe:
    """The recipe with the keys that DPOTrainer or RewardTrainer takes, or an error if it would misread the batches."""
    field = recipe.fields["input_ids"]
    if rows_per_sample(recipe) != 2 or recipe.batching.pack is not None:
        raise RecipeError(
            f"{_FIELD}: {trainer} takes the first half of a batch's rows as chosen and the second as "
            "rejected. Give the field the key {each: [chosen, rejected]}, and do not pack"
        )
    if "attention_mask" not in field.extras:
        raise RecipeError(f"{_FIELD}: {trainer} needs attention_mask, so give it outputs: huggingface")
    overrides = [f"{_FIELD}.outputs={{preset: huggingface}}"] if field.outputs == "huggingface" else []
    if field.option("targets"):
        overrides.append(f"{_FIELD}.outputs.targets=false")  # neither trainer takes labels
    if trainer == "DPOTrainer":
        overrides.append(f"{_FIELD}.outputs.learned=completion_mask")
    elif "margin" not in recipe.fields and ("margin" in row or not row):  # a stream's columns are not known
        overrides.append("fields.margin={kind: label, dtype: float32, optional: true}")
    if recipe.batching.loss_terms not in (None, "samples"):
        raise RecipeError(f"batching.loss_terms: {trainer} averages its loss over pairs, so remove this key")
    return load_recipe(recipe, [*overrides, "batching.loss_terms=samples"])
