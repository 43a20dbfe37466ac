"""A Lightning data module that takes its batches from a recipe."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.loading import build_loader
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe

__all__ = ["DataModule"]


class DataModule(LightningDataModule):
    """Loaders for the data sets given, all but `train` in evaluation order.

    A loader from `build_loader` can also be handed to `fit` as it is. This module is needed to
    predict, and to resume a stream.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        loader_options: for `build_loader`. A `cache` must be a folder if there are several data sets.
    """

    def __init__(
        self,
        cfg: Config,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self._recipe, self._options = load_recipe(cfg), loader_options
        self._datasets = {"train": train, "val": val, "test": test, "predict": predict}
        for name in ("val", "test", "predict"):
            if self._datasets[name] is None:  # Lightning takes a hook that is None for one that is not there
                setattr(self, f"{name}_dataloader", None)

    def train_dataloader(self) -> Any:
        loader = self._loader("train")
        if loader.batch_sampler is not None:
            return loader
        # Lightning fetches a stream's first batch before it sets the epoch.
        loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return _ReadAhead(loader)

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return _Opaque(self._loader("predict"))

    def _loader(self, name: str) -> Loader:
        if self._datasets[name] is None:
            raise VarlenError(f"the DataModule has no {name} data set. Pass one as {name}=")
        return build_loader(self._recipe, self._datasets[name], train=name == "train", **self._options)


class _Opaque:
    """To predict, Lightning rebuilds whatever is a DataLoader around a sampler of its own. This is none."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class _ReadAhead:
    """Lightning holds one batch of a stream in hand, so a checkpoint needs the state from before it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.sampler = loader, loader.sampler
        self._state = loader.state_dict()

    def __iter__(self) -> Iterator[Batch]:
        self._state = self._loader.state_dict()
        for batch in self._loader:
            yield batch
            self._state = self._loader.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)
