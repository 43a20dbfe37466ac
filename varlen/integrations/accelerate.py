"""A varlen loader under Accelerate, which must not shard it a second time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from varlen.batch import Batch
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._packing import check_packing_on_first_call
from varlen.integrations._ranks import DataParallel, read_state
from varlen.integrations._settings import global_batches_per_step, refuse_resharding
from varlen.loading.loader import Loader

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.nn import Module

__all__ = ["prepare_loader"]

_SHARDED_LOADERS: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def prepare_loader(accelerator: Accelerator, loader: Loader) -> PreparedLoader:
    """Do for a loader from `build_loader` what `accelerator.prepare` does for others, without sharding it again.

    Batches move to the accelerator's device, gradients are reduced once for each global batch, and `save_state` and
    `load_state` keep the loader's position. A loader that was given no `rank` and `world_size` takes the
    data-parallel ones, so the processes of a tensor- or context-parallel group get the same batches.

    >>> import accelerate, varlen
    >>> recipe = {"fields": {"ids": {"kind": "text"}}, "batching": {"global_batch": {"samples": 3}, "batch_size": 2}}
    >>> loader = prepare_loader(accelerate.Accelerator(cpu=True), varlen.build_loader(recipe, [[1, 2]] * 3))
    >>> [sorted(round(batch.weight, 2) for batch in micro_batches) for micro_batches in loader.global_batches()]
    [[0.33, 0.67]]
    """
    if not isinstance(loader, Loader):
        raise VarlenError(
            f"prepare_loader got a {type(loader).__name__}; expected what build_loader gives. "
            "Pass any other DataLoader to accelerator.prepare"
        )
    refuse_resharding(accelerator.dataloader_config)
    if (seed := accelerator.dataloader_config.data_seed) not in (None, loader.recipe.seed):
        raise RecipeError(
            f"data_seed={seed} contradicts the recipe's seed: {loader.recipe.seed}. Set seed: {seed} in it"
        )
    # `backward` divides by this, and the weights of a global batch need no division.
    accelerator.gradient_accumulation_steps = global_batches_per_step(
        loader.recipe, "gradient_accumulation_steps", accelerator.gradient_accumulation_steps
    )
    parallel = DataParallel.of(accelerator)
    loader._ranks.set_defaults(parallel.rank, parallel.world_size)
    if loader.sharded:  # each process has a state of its own, and of a registered object only the first is saved
        number = _SHARDED_LOADERS[accelerator] = _SHARDED_LOADERS.get(accelerator, -1) + 1
        name = f"varlen_stream_{number}_{accelerator.process_index}.json"
        accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: Path(folder, name).write_text(json.dumps(loader.state_dict()))
        )
        accelerator.register_load_state_pre_hook(
            lambda models, folder: loader.load_state_dict(read_state(Path(folder, name)))
        )
    else:
        accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)


def optimizer_steps(loader: Loader, accumulation: int) -> Iterator[list[Batch]]:
    """One pass, as the micro-batches of each optimizer step of `accumulation` global batches."""
    global_batches = iter(loader.global_batches())
    while step := [batch for micro_batches in islice(global_batches, accumulation) for batch in micro_batches]:
        yield step


def accumulating(accelerator: Accelerator, batches: Sequence[Batch], models: Sequence[Module]) -> Iterator[Batch]:
    """The micro-batches of one optimizer step. The `models` reduce their gradients only with the last."""
    always = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or accelerator.state.deepspeed_plugin
    for number, batch in enumerate(batches, 1):
        accelerator.sync_gradients = number == len(batches)
        with ExitStack() as stack:
            if not (accelerator.sync_gradients or always):
                for model in models:
                    stack.enter_context(accelerator.no_sync(model))
            yield batch


class PreparedLoader:
    """Has the loader's `epoch`, `set_epoch`, `stats` and the rest, and what Accelerate asks of its own loaders."""

    remainder = 0  # no sample is repeated to fill a batch, so `gather_for_metrics` has none to cut
    end_of_dataloader = _packing_is_checked = False

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        """Batch by batch. Under `batching.global_batch`, a prepared optimizer steps with a global batch's last."""
        accelerator = self._accelerator
        for batches in self._steps(1):
            if not (self._loader.recipe.batching.global_batch and self._loader.train):
                yield from batches
                continue
            with patch.multiple(accelerator, _do_sync=lambda: None):  # `accumulate` would count the batches itself
                yield from accumulating(accelerator, batches, models=())

    def global_batches(self) -> _GlobalBatches:
        """The micro-batches of each optimizer step: a global batch, or `gradient_accumulation_steps` batches."""
        return _GlobalBatches(self, self._accelerator)

    def _steps(self, accumulation: int) -> Iterator[list[Batch]]:
        accelerator, epoch = self._accelerator, self._loader.epoch
        if not self._packing_is_checked:  # only now is the model sure to have been prepared
            self._packing_is_checked = True
            for model in accelerator._models:
                check_packing_on_first_call(self._loader.recipe, model)
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)  # it reads `end_of_dataloader` and `remainder`
        try:
            for batches in optimizer_steps(self._loader, accumulation):
                self.end_of_dataloader = self._loader.epoch != epoch
                if accelerator.device_placement:
                    batches = [batch.to(accelerator.device, non_blocking=accelerator.non_blocking) for batch in batches]
                yield batches
        finally:
            accelerator.gradient_state._remove_dataloader(self)


class _GlobalBatches:
    def __init__(self, loader: PreparedLoader, accelerator: Accelerator) -> None:
        self._loader, self._accelerator = loader, accelerator

    def __len__(self) -> int:
        return ceil(len(self._loader._loader.global_batches()) / self._accelerator.gradient_accumulation_steps)

    def __iter__(self) -> Iterator[list[Batch]]:
        for batches in self._loader._steps(self._accelerator.gradient_accumulation_steps):
            yield _MicroBatches(batches, self._accelerator)


class _MicroBatches(list[Batch]):
    """A list that tells Accelerate, while it is iterated, when the optimizer step is complete."""

    def __init__(self, batches: list[Batch], accelerator: Accelerator) -> None:
        super().__init__(batches)
        self._accelerator = accelerator

    def __iter__(self) -> Iterator[Batch]:
        return accumulating(self._accelerator, self[:], self._accelerator._models)
