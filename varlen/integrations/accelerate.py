"""A varlen loader under Accelerate, which must not shard it a second time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from varlen._util.internals import accelerate_iterating
from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.integrations._ranks import DataParallel, read_state, write_state
from varlen.loading.loader import Loader

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["prepare_loader"]

_SHARDED_LOADERS: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def prepare_loader(accelerator: Accelerator, loader: Loader) -> PreparedLoader:
    """Do for a loader from `build_loader` what `accelerator.prepare` does for others, without sharding it again.

    Batches move to the accelerator's device, `accumulate` steps the optimizer at an epoch's last batch, and
    `save_state` and `load_state` keep the loader's position. A loader that was given no `rank` and `world_size` takes
    the data-parallel ones, so the processes of a tensor- or context-parallel group get the same batches.
    """
    if not isinstance(loader, Loader):
        raise VarlenError(
            f"prepare_loader got a {type(loader).__name__}; expected what build_loader gives. "
            "Pass any other DataLoader to accelerator.prepare"
        )
    seed = accelerator.dataloader_config.data_seed
    if seed is not None and seed != loader.collate_fn.recipe.seed:  # type: ignore[union-attr]
        warnings.warn(f"data_seed has no effect on a varlen loader. Set seed: {seed} in the recipe", stacklevel=2)
    parallel = DataParallel.of(accelerator)
    loader._ranks.set_defaults(parallel.rank, parallel.world_size)
    if loader.sharded:
        _save_for_each_process(accelerator, loader)
    else:
        accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)


def _save_for_each_process(accelerator: Accelerator, loader: Loader) -> None:
    """Of a registered object Accelerate keeps the main process's state, and a sharded stream has one in each."""
    number = _SHARDED_LOADERS[accelerator] = _SHARDED_LOADERS.get(accelerator, -1) + 1
    name = f"varlen_stream_{number}_{accelerator.process_index}.json"
    accelerator.register_save_state_pre_hook(
        lambda models, weights, folder: write_state(Path(folder, name), loader.state_dict())
    )
    accelerator.register_load_state_pre_hook(
        lambda models, folder: loader.load_state_dict(read_state(Path(folder, name)))
    )


class PreparedLoader:
    """Has the loader's `epoch`, `set_epoch`, `stats` and the rest, and what Accelerate asks of its own loaders."""

    remainder = 0  # no sample is repeated to fill a batch, so `gather_for_metrics` has none to cut

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, epoch = self._accelerator, self._loader.epoch
        self.end_of_dataloader = False
        with accelerate_iterating(accelerator, self):
            for batch in self._batches():
                self.end_of_dataloader = self._loader.epoch != epoch
                if accelerator.device_placement:
                    batch = batch.to(accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch

    def _batches(self) -> Iterator[Batch]:
        return iter(self._loader)
