"""Whether a model and its trainer keep packed samples apart. No configuration says so, so the model is tried."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from varlen.batch import Batch
from varlen.collator import build_collator
from varlen.errors import RecipeError
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

_LENGTH = 4
_SAMPLES = [list(range(start, start + _LENGTH)) for start in (5, 9, 13, 17)]


def check_packing(cfg: Config, model: PreTrainedModel) -> None:
    """Try a transformers model on two tiny batches that are packed as the recipe's are.

    The second batch swaps two of the samples. The outputs of the samples behind them must stay as they were. A recipe
    that does not pack for `outputs: huggingface` passes at once.

    Raises:
        RecipeError: with this model and its attention implementation, the samples of a row see each other.
    """
    recipe = load_recipe(cfg)
    field = recipe.fields.get("input_ids")
    if recipe.batching.pack is None or field is None or "use_cache" not in field.extras:
        return
    flat, seq_idx = recipe.batching.pack == "flat", "seq_idx" in field.extras
    if not _leaks(model, flat, seq_idx):
        return
    remedy = "Remove batching.pack: batches grouped by length have about 2% padding"
    if not flat and not _leaks(model, True, seq_idx):
        remedy = "It does keep them apart with batching.pack: flat"
    elif not seq_idx:
        remedy += ". Layers with a convolution or a state may pack flat with the seq_idx output and their GPU kernels"
    raise RecipeError(f"batching.pack: {type(model).__name__} lets the samples of a row see each other. {remedy}")


def check_trainer_packs(trainer: Trainer, model: torch.nn.Module, recipe: Recipe) -> None:
    """Refuse packing where the trainer drops or splits the samples' boundaries, or its bare `model` ignores them."""
    if recipe.batching.pack is None:
        return
    if trainer.args.n_gpu > 1:
        raise RecipeError(
            "batching.pack: nn.DataParallel would split a packed batch, but not the boundaries of its samples. "
            "Start a process for each GPU, with torchrun or accelerate launch"
        )
    if getattr(trainer.accelerator.parallelism_config, "cp_size", 1) > 1:
        raise RecipeError(
            "batching.pack: context parallelism drops the mask that keeps packed samples apart. Remove one of them"
        )
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise RecipeError(
            "batching.pack: prompt and prefix tuning drop the position_ids that keep packed samples apart. "
            "Remove batching.pack, or use LoRA"
        )
    # A model whose weights are spread over processes cannot be run before the Trainer has prepared it.
    spread = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.get_tp_size() > 1
    if spread or not hasattr(model, "base_model"):
        return
    try:
        with trainer.accelerator.autocast():
            check_packing(recipe, model)
    except RecipeError:
        raise
    except Exception as error:  # a model may need more than ids, and its real batches may have that
        message = f"batching.pack: cannot try whether {type(model).__name__} keeps packed samples apart ({error!r})"
        warnings.warn(message, stacklevel=2)


def _leaks(model: PreTrainedModel, flat: bool, seq_idx: bool) -> bool:
    outputs = {"preset": "huggingface", "seq_idx": "seq_idx"} if seq_idx else "huggingface"
    fields = {"input_ids": {"kind": "text", "outputs": outputs}}
    collate = build_collator({"fields": fields, "batching": {"pack": "flat" if flat else 2 * _LENGTH}})
    # Both batches hold the same tokens, so a mixture of experts gives each expert the same work and rounds alike.
    batches = [collate([_SAMPLES[at] for at in order]).to(model.device) for order in ((0, 1, 2, 3), (2, 1, 0, 3))]
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            before, after = (_hidden_states(model, batch).float().reshape(len(_SAMPLES), -1) for batch in batches)
    finally:
        for module, training in modes.items():
            module.training = training
    change = (before - after).abs().mean(1)
    rounds_coarsely = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type)
    return bool(change[1::2].max() > (2e-2 if rounds_coarsely else 1e-5) * change[::2].min())


class _BaseModelDone(Exception):
    """Carries the base model's output past a head that the trial does not need."""


def _hidden_states(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """The base model's output when the whole model is called, since a head may not pass the boundaries on to it."""

    def stop(module: torch.nn.Module, inputs: object, output: Sequence[torch.Tensor]) -> None:
        raise _BaseModelDone(output[0])

    with model.base_model.register_forward_hook(stop):
        try:
            return model(**batch)[0]  # a head that calls the base model's layers itself gives its logits
        except _BaseModelDone as done:
            return done.args[0]
