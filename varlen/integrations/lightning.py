"""A Lightning data module that takes its batches from a recipe."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torch.utils.data import IterableDataset

from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.integrations._prediction import for_prediction
from varlen.loading import build_loader
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

__all__ = ["DataModule"]


class DataModule(LightningDataModule):
    """Loaders for the data sets given, all but `train` in evaluation order.

    A loader from `build_loader` can also be handed to `fit` as it is. This module is needed to predict, to resume a
    stream, and under tensor parallelism, where it shards by the data-parallel rank.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        loader_options: for `build_loader`. A `cache` must be a folder if there are several data sets.
    """

    def __init__(
        self,
        cfg: Config,
        train: object = None,
        val: object = None,
        test: object = None,
        predict: object = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self._recipe, self._options = load_recipe(cfg), loader_options
        self._datasets = {"train": train, "val": val, "test": test, "predict": predict}
        for name in ("val", "test", "predict"):
            if self._datasets[name] is None:  # Lightning takes a hook that is None for one that is not there
                setattr(self, f"{name}_dataloader", None)

    def train_dataloader(self) -> Loader | _TrainingStream:
        loader = self._loader("train")
        if loader.batch_sampler is not None or self.trainer is None:
            return loader
        # Lightning fetches a stream's first batch before it sets the epoch.
        loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return _TrainingStream(loader, self.trainer)

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> _PredictionBatches:
        return _PredictionBatches(self._loader("predict"))

    def _loader(self, name: str) -> Loader:
        dataset, options = self._datasets[name], dict(self._options)
        if dataset is None:
            raise VarlenError(f"the DataModule has no {name} data set. Pass one as {name}=")
        if name != "train" and self._datasets["train"] is not None:
            # Options are written for the training set, and some fit no other, or only one of its type.
            unfit = {"cache"} if isinstance(dataset, IterableDataset) else {"sharded", "buffer_size"}
            options = {key: value for key, value in options.items() if key not in {"lengths", *unfit}}
        ranks = self.trainer and self.trainer.distributed_sampler_kwargs
        if ranks and not options.keys() & {"rank", "world_size"}:
            options.update(rank=ranks["rank"], world_size=ranks["num_replicas"])
        recipe = for_prediction(self._recipe) if name == "predict" else self._recipe
        return build_loader(recipe, dataset, train=name == "train", **options)


class _PredictionBatches:
    """To predict, Lightning rebuilds whatever is a DataLoader around a sampler of its own. This is none."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        epoch = self._loader.epoch
        for batch in self._loader:
            # Lightning stops at the last batch, so nothing after the loop would run.
            if self._loader.epoch != epoch and (reasons := self._loader.stats().reasons):
                message = f"there is no prediction for the samples that the recipe rejects: {reasons}"
                warnings.warn(f"{message}. batch.indices says which samples a batch holds", stacklevel=2)
            yield batch

    def __len__(self) -> int:
        return len(self._loader)


class _TrainingStream:
    """A stream whose state is the position after the last batch that Lightning has trained on."""

    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        self._loader, self._trainer, self.sampler = loader, trainer, loader.sampler
        self._before_latest = loader.state_dict()

    def __iter__(self) -> Iterator[Batch]:
        self._before_latest = self._loader.state_dict()
        for batch in self._loader:
            yield batch
            self._before_latest = self._loader.state_dict()

    def state_dict(self) -> dict[str, Any]:
        state = self._before_latest if self._is_read_ahead() else self._loader.state_dict()
        if not self._loader.sharded:
            return state
        # Every process takes part in a checkpoint, but only the first one's is written.
        states = [state] * self._trainer.world_size
        if len(states) > 1:
            dist.all_gather_object(states, state)
        return {"processes": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # With another number of processes, the loader says whether it can go on from this position.
        states = state.get("processes", [state])
        self._loader.load_state_dict(states[self._trainer.global_rank % len(states)])

    def _is_read_ahead(self) -> bool:
        """Lightning fetches one batch ahead to notice the end, unless it knows a length or the module fetches."""
        fetches_itself = "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters
        return math.isinf(self._trainer.num_training_batches) and not fetches_itself
