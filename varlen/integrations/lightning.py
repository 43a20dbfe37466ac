"""A Lightning data module that takes its batches from a recipe."""

from __future__ import annotations

import inspect
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from torch.utils.data import IterableDataset

from varlen.batch import Batch
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._packing import check_packing_on_first_call
from varlen.integrations._ranks import load_own_state, state_of_all_processes
from varlen.integrations._settings import for_prediction, global_batches_per_step, refuse_rejected, with_seed
from varlen.loading import build_loader
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

__all__ = ["DataModule"]


class DataModule(LightningDataModule):
    """Loaders for the data sets given, all but `train` in evaluation order.

    The loss that `training_step` returns is multiplied by the batch's `weight`, and the optimizer steps once for each
    global batch. Under manual optimization the module does both itself, and gets a global batch as a list.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        loader_options: for `build_loader`. A `cache` must be a folder if there are several data sets.

    >>> data = DataModule({"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 2}}, val=[[1, 2], [3]])
    >>> [batch["ids"].tolist() for batch in data.val_dataloader()]
    [[[1, 2], [3, 0]]]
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

    def train_dataloader(self) -> Loader | _TrainingBatches:
        if self.trainer is None:
            return self._loader("train", self._recipe)
        return _TrainingBatches(partial(self._loader, "train"), self._recipe, self.trainer)

    def val_dataloader(self) -> Loader:
        return self._loader("val", self._recipe)

    def test_dataloader(self) -> Loader:
        return self._loader("test", self._recipe)

    def predict_dataloader(self) -> _PredictionBatches:
        return _PredictionBatches(self._loader("predict", for_prediction(self._recipe)))

    def _loader(self, name: str, recipe: Recipe) -> Loader:
        dataset, options = self._datasets[name], dict(self._options)
        if dataset is None:
            raise VarlenError(f"the DataModule has no {name} data set. Pass one as {name}=")
        if name != "train" and self._datasets["train"] is not None:
            # Options are written for the training set, and some fit no other, or only one of its type.
            unfit = {"cache"} if isinstance(dataset, IterableDataset) else {"sharded", "buffer_size"}
            options = {key: value for key, value in options.items() if key not in {"lengths", *unfit}}
        if self.trainer is not None:
            _WeightedSteps(self.trainer)
            check_packing_on_first_call(recipe, self.trainer.lightning_module)
            if (ranks := self.trainer.distributed_sampler_kwargs) and not options.keys() & {"rank", "world_size"}:
                options.update(rank=ranks["rank"], world_size=ranks["num_replicas"])
        return build_loader(recipe, dataset, train=name == "train", **options)


class _PredictionBatches:
    """To predict, Lightning rebuilds whatever is a DataLoader around a sampler of its own. This is none."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            refuse_rejected(self._loader.stats().reasons)  # Lightning may stop at the last batch
            yield batch
        refuse_rejected(self._loader.stats().reasons)

    def __len__(self) -> int:
        return len(self._loader)


class _TrainingBatches:
    """A loader's global batches, with the position after the last one that Lightning has trained on as its state."""

    def __init__(self, build: Callable[[Recipe], Loader], recipe: Recipe, trainer: Trainer) -> None:
        self._build, self._recipe, self._trainer, self._follows_seed = build, recipe, trainer, True
        module = trainer.lightning_module
        self._fetches_itself = "dataloader_iter" in inspect.signature(module.training_step).parameters
        self._as_list = list if self._fetches_itself or not module.automatic_optimization else _MicroBatches
        trainer.accumulate_grad_batches = global_batches_per_step(
            recipe, "accumulate_grad_batches", trainer.accumulate_grad_batches
        )
        if recipe.batching.global_batch and trainer.strategy.handles_gradient_accumulation:
            raise RecipeError(
                f"batching.global_batch: {type(trainer.strategy).__name__} steps the optimizer after a fixed number of "
                "batches. Use the DDP or FSDP strategy, or remove batching.global_batch"
            )
        self._loader = build(with_seed(recipe, int(os.environ.get("PL_GLOBAL_SEED", 42))))  # from `seed_everything`
        self._before_latest, self._is_restored = self._loader._progress.now, False

    def __len__(self) -> int:
        return len(self._loader.global_batches())

    def __iter__(self) -> Iterator[Batch | list[Batch]]:
        loader, trainer = self._loader, self._trainer
        if not (self._is_restored and self._is_read_ahead()):  # such a pass begins before Lightning knows its epoch
            loader.set_epoch(0 if trainer.overfit_batches else trainer.fit_loop.epoch_progress.current.processed)
        self._before_latest, self._is_restored = loader._progress.now, False
        for batches in loader.global_batches():
            yield self._as_list(batches) if self._recipe.batching.global_batch else batches[0]
            self._before_latest = loader._progress.now

    def _is_read_ahead(self) -> bool:
        """Lightning fetches one batch ahead to notice the end, unless it knows a length or the module fetches."""
        has_length = not self._loader.is_stream or isinstance(self._trainer.limit_train_batches, int)
        return not (has_length or self._fetches_itself)

    def state_dict(self) -> dict[str, Any]:
        state = self._loader._state_at(self._before_latest) if self._is_read_ahead() else self._loader.state_dict()
        return state_of_all_processes(state, self._loader.sharded, self._follows_seed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._follows_seed, self._is_restored = state.get("follows_seed", False), True
        if not self._follows_seed and self._loader.recipe.seed != self._recipe.seed:
            self._loader = self._build(self._recipe)
        loader, trainer = self._loader, self._trainer
        # Up to 0.2.0, a checkpoint held a list of states only for a sharded stream.
        load_own_state(loader, {"processes": [state], **state}, trainer.global_rank)
        progress, shift = trainer.fit_loop.epoch_loop.batch_progress, 0
        done = progress.current
        if not loader.is_stream and not trainer.overfit_batches:
            # Lightning decides by its own count of batches when the epoch ends, and the budget may have changed.
            is_same_epoch = loader.epoch == trainer.fit_loop.epoch_progress.current.processed
            shift = len(self) - (loader.global_batches().remaining if is_same_epoch else 0) - done.processed
        elif self._is_read_ahead() and progress.is_last_batch and done.completed < done.processed:
            # Saved with a stream's last batch. Lightning would begin the next epoch without setting back its count,
            # by which it accumulates gradients.
            shift = -done.processed
        vars(done).update({name: count + shift for name, count in vars(done).items()})


class _MicroBatches(list[Batch]):
    """One global batch on its way into Lightning, which counts, schedules, validates and saves by these lists."""


class _WeightedSteps:
    """Makes a trainer run each of a global batch's micro-batches, with its weight, before the optimizer steps.

    Lightning has no hook for this, so private parts are used. Its own hooks see the first micro-batch, and
    `training_step` sees each.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop.automatic_optimization
        self._batches: list[Batch] = []
        trainer.precision_plugin.convert_input, self._loop._make_closure = self._convert_input, self._make_closure

    def _convert_input(self, data: Any) -> Any:
        """The first thing that Lightning does with a batch. A true precision would rebuild it from its keys."""
        if isinstance(data, _MicroBatches) or (isinstance(data, Batch) and self._trainer.training):
            self._batches = data if isinstance(data, _MicroBatches) else [data]
        return self._in_precision(data[0] if isinstance(data, _MicroBatches) else data)

    def _in_precision(self, data: Any) -> Any:
        plugin = self._trainer.precision_plugin
        if not isinstance(data, Batch):
            return type(plugin).convert_input(plugin, data)
        batch = data.copy()
        batch.update(type(plugin).convert_input(plugin, dict(data)))
        return batch

    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: torch.optim.Optimizer, index: int) -> Closure:
        batches, self._batches = self._batches, []
        if not batches:
            return type(self._loop)._make_closure(self._loop, kwargs, optimizer, index)
        return Closure(partial(self._forward_and_backward, batches, kwargs, optimizer, index))

    def _forward_and_backward(
        self, batches: list[Batch], kwargs: OrderedDict[str, Any], optimizer: torch.optim.Optimizer, index: int
    ) -> ClosureResult:
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        zero_grad, backward = self._loop._make_zero_grad_fn(index, optimizer), self._loop._make_backward_fn(optimizer)
        result, losses = ClosureResult(None), []
        with self._logging_means() if isinstance(batches, _MicroBatches) else nullcontext():
            for at, batch in enumerate(batches):
                if at:
                    moved = strategy.batch_to_device(module._on_before_batch_transfer(self._in_precision(batch)))
                    kwargs = OrderedDict(kwargs, batch=moved)
                self._weight = batch.weight
                with _block_parallel_sync_behavior(strategy, block=at < len(batches) - 1):
                    own = self._loop._training_step(kwargs)
                    if zero_grad and not at:
                        zero_grad()
                    if own.closure_loss is not None:
                        result = own
                        backward(own.closure_loss * batch.weight)
                        losses.append((own.loss, batch.weight))
        if losses:
            result.loss = _weighted_mean(losses)
        return result

    @contextmanager
    def _logging_means(self) -> Iterator[None]:
        """Have `self.log` give one mean over the micro-batches. Lightning would keep the last one's value."""
        module, values, calls = self._trainer.lightning_module, defaultdict(list), {}
        log = module.log

        def note(name: str, value: Any, *args: object, **options: Any) -> None:
            is_mean = options.get("reduce_fx", "mean") in ("mean", "avg", torch.mean)
            if module._current_fx_name != "training_step" or isinstance(value, torch.nn.Module) or not is_mean:
                return log(name, value, *args, **options)
            values[name].append((value.detach() if torch.is_tensor(value) else value, self._weight))
            calls[name] = args, {**options, "batch_size": 1}

        with patch.multiple(module, log=note):
            yield
        with patch.multiple(module, _current_fx_name="training_step"):
            for name, (args, options) in calls.items():
                mean = _weighted_mean(values[name])
                if options.get("sync_dist"):  # Lightning takes a plain mean over the processes
                    own = torch.tensor(sum(weight for _, weight in values[name]), device=module.device)
                    mean = mean * own / self._trainer.strategy.reduce(own.clone())
                log(name, mean, *args, **options)


def _weighted_mean(pairs: list[tuple[Any, float]]) -> Any:
    if not (total := sum(weight for _, weight in pairs)):
        return pairs[-1][0] * 0
    return sum(value * weight for value, weight in pairs if weight) / total
