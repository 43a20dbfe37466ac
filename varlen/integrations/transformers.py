"""A transformers `Trainer` that takes its batches from a recipe."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from varlen._util.extras import require
from varlen.batch import Batch
from varlen.collator import build_collator
from varlen.errors import VarlenError
from varlen.loading import build_loader
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe

__all__ = ["RecipeMixin", "Trainer"]

_transformers = require("transformers", "text", "varlen's Trainer")


class RecipeMixin:
    """Makes any `Trainer` subclass batch by a recipe: `class Mine(RecipeMixin, Seq2SeqTrainer)`.

    Training batches come from `build_loader`, so the recipe's `batching` stands in for
    `per_device_train_batch_size`. Evaluation keeps the Trainer's own loader, with the recipe's
    collator at `train=False`, because the Trainer can gather only batches of one size.

    Args:
        recipe: in any form that `load_recipe` takes.
        loader_options: for `build_loader`, such as `tokenizer`, `root` or `cache`. Workers and
            pinning follow the `dataloader_*` training arguments unless they are named here.
    """

    args: Any
    state: Any
    train_dataset: Any

    def __init__(
        self, *args: Any, recipe: Config, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if kwargs.pop("data_collator", None) is not None:
            raise VarlenError("this Trainer takes no data_collator: the recipe makes the batches")
        self._recipe, self._loader_options = load_recipe(recipe), dict(loader_options or {})
        reading = {name: self._loader_options.get(name) for name in ("tokenizer", "root", "transforms")}
        kwargs["data_collator"] = build_collator(self._recipe, train=False, **reading)
        super().__init__(*args, **kwargs)
        self.args.remove_unused_columns = False  # the recipe reads columns that the model does not take
        self.add_callback(_EpochSetter())  # type: ignore[attr-defined]

    def get_train_dataloader(self) -> DataLoader[Batch]:
        options = {
            "rank": self.args.process_index,
            "world_size": self.args.world_size,
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory and self.args.device.type != "cpu",
            "persistent_workers": self.args.dataloader_persistent_workers,
            "prefetch_factor": self.args.dataloader_prefetch_factor,
        }
        loader = build_loader(self._recipe, self.train_dataset, **{**options, **self._loader_options})
        if loader.batch_sampler is None and not hasattr(_transformers.Trainer, "get_resumed_dataloader"):
            # Such a version resumes through a loader of its own over `dataset`, which must therefore give batches.
            return DataLoader(_AfterSteps(loader, 0), batch_size=None, collate_fn=copy.copy)
        return loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Any:
        """Go on from a checkpoint, `num_batches` into its epoch."""
        if dataloader.batch_sampler is None:
            return _AfterSteps(dataloader, num_batches)
        dataloader._skip(int(self.state.epoch), num_batches)
        return dataloader


class _EpochSetter(_transformers.TrainerCallback):  # type: ignore[name-defined]
    """Versions without `get_resumed_dataloader` resume through a copy of the loader, which gets no epoch."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **others: Any) -> None:
        if isinstance(train_dataloader, Loader) and train_dataloader.batch_sampler is not None:
            train_dataloader.set_epoch(int(state.epoch or 0))


class _AfterSteps(IterableDataset[Batch]):
    """A stream behind its first steps. The Trainer counts those over all passes, as it knows no length."""

    def __init__(self, loader: Loader, steps: int) -> None:
        self._loader, self._steps = loader, steps

    def __iter__(self) -> Iterator[Batch]:
        return islice(self._passes(), self._steps, None)

    def _passes(self) -> Iterator[Batch]:
        while True:
            batch = None
            for batch in self._loader:
                yield batch
            if batch is None:
                return


class Trainer(RecipeMixin, _transformers.Trainer):  # type: ignore[name-defined]
    """`transformers.Trainer` with a `recipe` in place of `data_collator`."""
