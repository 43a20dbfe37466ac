"""A Lightning data module that takes its batches from a recipe."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from varlen.batching import build_loader
from varlen.errors import VarlenError
from varlen.extras import require
from varlen.recipe.loading import Config, load_recipe

__all__ = ["DataModule"]

_lightning = require("lightning.pytorch", "dev", "varlen's DataModule")


class DataModule(_lightning.LightningDataModule):  # type: ignore[name-defined]
    """Loaders for the data sets given, all but `train` in evaluation order.

    A loader from `build_loader` can also be handed to Lightning as it is. It is sharded once,
    gets its epoch and is saved in checkpoints either way.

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
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return _Opaque(self._loader("predict"))

    def _loader(self, name: str) -> Any:
        if self._datasets[name] is None:
            raise VarlenError(f"the DataModule has no {name} data set. Pass one as {name}=")
        return build_loader(self._recipe, self._datasets[name], train=name == "train", **self._options)


class _Opaque:
    """To predict, Lightning rebuilds whatever is a DataLoader around a sampler of its own. This is none."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Any:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)
