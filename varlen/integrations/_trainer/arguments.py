"""The training arguments about data: each is followed, or the user is told that the recipe decides."""

from __future__ import annotations

import dataclasses
import warnings
from typing import TYPE_CHECKING

from varlen.errors import VarlenError
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import TrainingArguments

# Arguments of transformers and TRL, and what takes the place of each in a recipe.
_REPLACED = {
    "train_sampling_strategy": "batching.shuffle and batching.max_padding",
    "group_by_length": "batching.max_padding",
    "auto_find_batch_size": "batching.max_tokens",
    "max_length": "length.max",
    "truncation_mode": "length.anchor",
    "dataset_text_field": "the field's key",
    "completion_only_loss": "parts with learn: false",
    "packing": "batching.pack",
    "eval_packing": "batching.pack, for training alone",
}
_REFUSED = {
    "padding_free": "Set batching.pack: flat in the recipe",
    "precompute_ref_log_probs": "The reference model then runs in each training step; with LoRA it takes no memory",
}


def refuse_unsupported(args: TrainingArguments) -> None:
    """Stop at an argument that needs the trainer's own collator."""
    refused = dict(_REFUSED)
    if getattr(args, "packing_strategy", "wrapped") != "wrapped":
        refused["packing"] = "Set batching.pack in the recipe"
    for name, remedy in refused.items():
        if getattr(args, name, False):
            raise VarlenError(f"{name}=True needs the trainer's own collator, so leave it out. {remedy}")


def warn_of_unused(args: TrainingArguments, recipe: Recipe) -> None:
    """Name the arguments that were set, and that the recipe overrules."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    unused = {
        name: key for name, key in _REPLACED.items() if getattr(args, name, None) not in (None, defaults.get(name))
    }
    if args.dataloader_drop_last and not recipe.batching.drop_last:
        unused["dataloader_drop_last"] = "batching.drop_last"
    if args.data_seed not in (None, recipe.seed):
        unused["data_seed"] = "seed"
    if unused:
        listed = "; ".join(f"{name} (the recipe has {key})" for name, key in unused.items())
        warnings.warn(f"the recipe makes the batches, so these arguments have no effect: {listed}", stacklevel=3)


def following(args: TrainingArguments, recipe: Recipe) -> Recipe:
    """The recipe with `data_seed` and `dataloader_drop_last`, where it says nothing of its own."""
    written, overrides = recipe.to_dict(), []
    if args.data_seed is not None and "seed" not in written:
        overrides.append(f"seed={args.data_seed}")
    # Beside max_tokens, drop_last would drop every batch of long samples.
    by_count = recipe.batching.batch_size and not (recipe.batching.max_tokens or recipe.batching.max_seconds)
    if args.dataloader_drop_last and by_count and "drop_last" not in written["batching"]:
        overrides.append("batching.drop_last=true")
    return load_recipe(recipe, overrides)


def worker_options(args: TrainingArguments) -> dict[str, object]:
    """The `dataloader_*` arguments as options of `build_loader`."""
    options: dict[str, object] = {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
    }
    if args.dataloader_num_workers:
        options["multiprocessing_context"] = getattr(args, "dataloader_multiprocessing_context", None)
    return options
