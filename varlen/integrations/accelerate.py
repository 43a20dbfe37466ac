"""A varlen loader under Accelerate, which must not shard it a second time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.loading.loader import Loader

__all__ = ["prepare_loader"]


def prepare_loader(accelerator: Any, loader: Loader) -> PreparedLoader:
    """Do for a loader from `build_loader` what `accelerator.prepare` does for others, bar the sharding.

    Batches move to the accelerator's device, `accumulate` steps the optimizer at an epoch's last
    batch, and `save_state` and `load_state` keep the loader's position.
    """
    if not isinstance(loader, Loader):
        raise VarlenError(
            f"prepare_loader got a {type(loader).__name__}; expected what build_loader gives. "
            "Pass any other DataLoader to accelerator.prepare"
        )
    accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)


class PreparedLoader:
    """Has the loader's `epoch`, `set_epoch`, `stats` and the rest, and what Accelerate asks of its own loaders."""

    remainder = 0  # no sample is repeated to fill a batch, so `gather_for_metrics` has none to cut

    def __init__(self, accelerator: Any, loader: Loader) -> None:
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
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self._loader:
                self.end_of_dataloader = self._loader.epoch != epoch
                if accelerator.device_placement:
                    batch = batch.to(accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)
