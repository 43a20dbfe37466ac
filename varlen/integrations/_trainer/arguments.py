"""The arguments of transformers that bear on the data: each is followed, or refused where the recipe says otherwise."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from varlen.collate.given import given_tokenizers, processors_by_field, tokenizer_difference, tokenizers_by_field
from varlen.collate.terms import LossTerms
from varlen.errors import RecipeError
from varlen.features.tokenizers import open_tokenizer
from varlen.integrations import _settings as settings
from varlen.integrations._settings import contradiction, follow, written
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Field, Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

_BUDGETS = ("batch_size", "max_tokens", "max_seconds", "max_pixels")
# Whether each `train_sampling_strategy` shuffles. Shuffled batches are always grouped by length.
_SHUFFLES = {"sequential": False, "group_by_length": True}


def changed(args: object) -> dict[str, Any]:
    """The arguments that differ from their defaults."""
    fields = dataclasses.fields(args) if dataclasses.is_dataclass(args) else ()
    return {field.name: value for field in fields if (value := getattr(args, field.name)) != field.default}


def rows_per_sample(recipe: Recipe) -> int | None:
    """How many rows the first field with alternatives gives each sample; None where that varies."""
    each = next((field.alternatives for field in recipe.fields.values() if field.alternatives), None)
    if each is None:
        return 1
    return len(each.each) if isinstance(each.each, tuple) else None


def for_training(recipe: Recipe, args: TrainingArguments, follows_seed: bool = True) -> Recipe:
    """The recipe with all that the arguments say about the training batches."""
    settings.refuse_resharding(args.accelerator_config)
    settings.global_batches_per_step(recipe, "gradient_accumulation_steps", args.gradient_accumulation_steps)
    if args.auto_find_batch_size:
        raise RecipeError(
            "auto_find_batch_size=True cannot change the batches of a recipe, so remove it. After running out of "
            "memory, lower batching.max_tokens or batching.batch_size and resume from the last checkpoint"
        )
    if args.train_sampling_strategy not in ("random", *_SHUFFLES):
        raise RecipeError(
            f"train_sampling_strategy={args.train_sampling_strategy!r} needs the Trainer's own sampler, so remove it. "
            "To give all processes equal work in each step, set batching.global_batch"
        )
    if args.world_size > 1 and not args.average_tokens_across_devices:
        raise RecipeError(
            "average_tokens_across_devices=False would let a token's weight depend on its batch. Remove it. "
            "To weigh samples alike instead of tokens, set batching.loss_terms: samples"
        )
    recipe = _with_batch_size(recipe, args)
    if (strategy := args.train_sampling_strategy) in _SHUFFLES:
        recipe = follow(recipe, f"train_sampling_strategy={strategy!r}", {"batching.shuffle": _SHUFFLES[strategy]})
    if getattr(args, "sortish_sampler", False):
        recipe = follow(recipe, "sortish_sampler=True", {"batching.shuffle": True})
    if args.dataloader_drop_last:
        recipe = follow(recipe, "dataloader_drop_last=True", {"batching.drop_last": True})
    if args.data_seed is not None:
        return follow(recipe, f"data_seed={args.data_seed}", {"seed": args.data_seed})
    return settings.with_seed(recipe, args.seed) if follows_seed else recipe


def _with_batch_size(recipe: Recipe, args: TrainingArguments) -> Recipe:
    setting = f"per_device_train_batch_size={args.per_device_train_batch_size}"
    rows = 1 if recipe.batching.pack else rows_per_sample(recipe)  # with packing, it counts packed rows
    budgets = {key: value for key in _BUDGETS if (value := written(recipe, f"batching.{key}")) is not None}
    is_sized = budgets or written(recipe, "batching.global_batch.micro_batches")
    if is_sized and "per_device_train_batch_size" not in changed(args):
        return recipe
    if budgets and "batch_size" not in budgets:
        key, value = budgets.popitem()
        raise contradiction(setting, f"batching.{key}", value)
    if rows == 1 or (rows and budgets and recipe.batching.batch_unit == "rows"):
        return follow(recipe, setting, {"batching.batch_size": args.train_batch_size * rows})
    return follow(recipe, setting, {"batching.batch_size": args.train_batch_size, "batching.batch_unit": "samples"})


def for_evaluation(recipe: Recipe, batch_size: int, with_predictions: bool) -> Recipe:
    """The recipe with unpacked batches of `batch_size` samples, as far as its outputs allow."""
    quiet = ["warn_drop_rate=null"]  # the metrics count every sample that is left out
    is_concat = recipe.batching.concat  # a document may be longer than the model's context
    if with_predictions or not is_concat:
        kept = {key: written(recipe, f"batching.{key}") for key in ("loss_terms", "group_by", "distinct")}
        kept |= {"batch_size": batch_size, "batch_unit": None if rows_per_sample(recipe) == 1 else "samples"}
        unpacked = ["batching=null", f"batching={json.dumps(kept)}"]
        if written(recipe, "fields.input_ids.outputs.seq_idx"):
            unpacked.append("fields.input_ids.outputs.seq_idx=null")
        if is_concat:
            unpacked.append(f"fields.{recipe.batching.by[0]}.length={{policy: split, max: {recipe.batching.pack}}}")
        try:
            return load_recipe(recipe, quiet + unpacked)
        except RecipeError as error:
            if with_predictions:
                raise RecipeError(f"predictions need a row for each sample, but without packing: {error}") from None
    rows = [] if recipe.batching.pack == "flat" else [f"batching.batch_size={batch_size}"]
    return load_recipe(recipe, [*quiet, *rows, "batching.mix=null", "batching.static_shapes=null"])


def without_absent_labels(recipe: Recipe, label_names: Sequence[str], dataset: Any) -> Recipe:
    """The recipe without the model's label fields that no sample has, as the samples to predict often do not."""

    def is_absent(key: str) -> bool:
        if columns := getattr(dataset, "column_names", None):
            return key not in columns
        return all(isinstance(row := dataset[at], Mapping) and row.get(key) is None for at in range(len(dataset)))

    keys = {name: recipe.fields[name].key for name in label_names if name in recipe.fields}
    absent = [name for name, key in keys.items() if isinstance(key, str) and is_absent(key.split(".")[0])]
    return load_recipe(recipe, ["batching.by=null", *(f"fields.{name}=null" for name in absent)]) if absent else recipe


def worker_options(args: TrainingArguments) -> dict[str, Any]:
    """The `dataloader_*` arguments as options of `build_loader`."""
    return {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": args.dataloader_multiprocessing_context if args.dataloader_num_workers else None,
    }


def served_by(processing_class: Any, recipe: Recipe, tokenizer: object, processor: object) -> dict[str, object]:
    """The options `tokenizer` and `processor`: those given, and the trainer's for each field that has neither.

    Raises:
        RecipeError: the user has named or given other tokenizers, and none of them is the trainer's.
    """
    tokenizers = dict(tokenizers_by_field(recipe, tokenizer))
    processors = {name: processing_class for name, field in recipe.fields.items() if _is_for(processing_class, field)}
    processors |= processors_by_field(recipe, processor)
    trainers, takers = getattr(processing_class, "tokenizer", processing_class), []
    with suppress(RecipeError):  # no field takes a tokenizer
        takers = list(tokenizers_by_field(recipe, trainers)) if hasattr(trainers, "all_special_ids") else []
    takers = [name for name in takers if not hasattr(processors.get(name), "tokenizer")]
    chosen = [name for name in takers if name in tokenizers or recipe.fields[name].option("tokenizer")]
    conflicts = {name: error for name in chosen if (error := _conflict(recipe, name, tokenizers.get(name), trainers))}
    # An encoder-decoder model may have a vocabulary for each side, and the trainer holds only one of them.
    if chosen and len(conflicts) == len(chosen):
        raise conflicts[chosen[0]]
    tokenizers = {name: trainers for name in takers if name not in conflicts} | tokenizers
    return {"tokenizer": tokenizers or None, "processor": processors or None}


def _is_for(processor: Any, field: Field) -> bool:
    """Whether this is a processor of what the field holds, and the recipe leaves its features to one."""
    pictures = getattr(processor, "image_processor", processor)
    if field.traits.audible:
        is_raw = field.has_preset and not (field.option("features") or field.shape)
        hears = hasattr(getattr(processor, "feature_extractor", processor), "sampling_rate")
        return hears and (is_raw or bool(field.option("processor")))
    if field.option("chat"):
        return pictures is not processor
    return field.options.shaped_by_processor and field.has_preset and hasattr(pictures, "max_num_patches")


def _conflict(recipe: Recipe, name: str, given: object, trainers: object) -> RecipeError | None:
    if given is None:
        try:
            given_tokenizers(recipe, {name: trainers}, {})
        except RecipeError as error:
            return RecipeError(f"{error}. The one that was passed is the trainer's processing_class")
    elif given is not trainers:
        both = open_tokenizer(given, "tokenizer"), open_tokenizer(trainers, "processing_class")
        if what := tokenizer_difference(*both, is_chat=bool(recipe.fields[name].option("chat"))):
            return RecipeError(
                f"fields.{name}.tokenizer: the one in loader_options has another {what} than the trainer's "
                "processing_class, which is saved with the model. Remove it from loader_options"
            )
    return None


def is_ctc(model: PreTrainedModel) -> bool:
    return type(model).__name__.endswith("ForCTC")


def with_loss_terms_of(model: PreTrainedModel, recipe: Recipe) -> Recipe:
    """The recipe that counts what the model's loss is a mean over, where it would count something else by default."""
    labels, counted = recipe.fields.get("labels"), LossTerms(recipe).field
    if labels is None or recipe.batching.loss_terms:
        return recipe
    if counted and is_ctc(model):
        return load_recipe(recipe, ["batching.loss_terms=samples"])
    if not counted and labels.kind == "label" and labels.optional:  # a sample without a class is left out of the mean
        return load_recipe(recipe, ["batching.loss_terms=labels"])
    return recipe


def padded_for(model: PreTrainedModel, recipe: Recipe) -> Recipe:
    """The recipe with the model's pad id, by which a classifier on a decoder finds each row's last token."""
    field = recipe.fields.get("input_ids")
    if field is None or field.pad.value is not None or not type(model).__name__.endswith("ForSequenceClassification"):
        return recipe
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return recipe if pad is None else load_recipe(recipe, [f"fields.input_ids.pad.value={pad}"])
