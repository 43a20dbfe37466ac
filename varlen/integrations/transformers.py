"""A transformers `Trainer`, or one of TRL's, that takes its batches from a recipe."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from varlen._util.extras import require
from varlen._util.internals import TrlPreparation
from varlen.batch import Batch
from varlen.collator import build_collator
from varlen.errors import VarlenError
from varlen.integrations._prediction import for_prediction
from varlen.integrations._ranks import DataParallel
from varlen.integrations._trainer import arguments, evaluation, plans, trl
from varlen.integrations._trainer.packing import check_packing, check_trainer_packs
from varlen.integrations._trainer.streams import EndlessPasses, StreamPasses
from varlen.integrations._trainer.tokenizers import padded_for, served_by
from varlen.loading import build_loader, measure
from varlen.loading.datasets import MapDataset
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
    from transformers import TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_utils import EvalLoopOutput, TrainOutput
else:
    _Trainer = object

__all__ = ["RecipeMixin", "Trainer", "check_packing"]

_transformers = require("transformers", "text", "varlen's Trainer")
# The options that say how a sample is read, such as `tokenizer` and `root`. Evaluation shares them with training.
_READING = inspect.signature(build_collator).parameters.keys() - {"cfg", "train"}
_WORKERS = {"num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "worker_init_fn", "timeout"}


class RecipeMixin(TrlPreparation, _Trainer):
    """Makes a `Trainer` subclass batch by a recipe: `class Mine(RecipeMixin, SFTTrainer)`.

    The recipe's `batching` stands in for `per_device_train_batch_size`. Evaluation and prediction use the recipe with
    `train=False`, unpacked, in batches of `per_device_eval_batch_size` samples. The trainer's `processing_class`
    serves each text field that names no tokenizer.

    Args:
        recipe: in any form that `load_recipe` takes.
        loader_options: for `build_loader`, such as `tokenizer`, `augment` or `cache`. Workers and pinning follow the
            `dataloader_*` training arguments unless they are named here.
    """

    def __init__(
        self, *args: object, recipe: Config, loader_options: Mapping[str, Any] | None = None, **kwargs: object
    ) -> None:
        if kwargs.pop("data_collator", None) is not None:
            raise VarlenError("this Trainer takes no data_collator: the recipe makes the batches")
        self._recipe, self._loader_options = load_recipe(recipe), dict(loader_options or {})
        self._checkpoint: Path | None = None
        self._trl_prepares = False
        if name := trl.trl_trainer(self):
            self._init_trl(name, args, kwargs)
        else:
            super().__init__(*args, data_collator=self._collate, **kwargs)
        self.args.remove_unused_columns = False  # the recipe reads columns that the model does not take
        self._recipe = arguments.following(self.args, self._recipe)
        if not self._trl_prepares:
            arguments.warn_of_unused(self.args, self._recipe)
        # Only now is the tokenizer settled: TRL loads one, and sets its special tokens and its chat template.
        given = self._loader_options.get("tokenizer"), self._loader_options.get("processor")
        self._loader_options |= served_by(self.processing_class, self._recipe, *given)
        self.data_collator = build_collator(self._fitted(self._recipe), train=False, **self._options(_READING))
        self._loader_callback = _LoaderCallback()
        self.add_callback(self._loader_callback)

    def _init_trl(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        for each in (*args, kwargs.get("args")):
            arguments.refuse_unsupported(each)
        self._recipe = trl.fitted_to(name, self._recipe)
        dataset = kwargs.get("train_dataset")
        trl.warn_of_unread_margin(name, self._recipe, dataset)
        self._trl_prepares = bool(kwargs.get("formatting_func")) or trl.reads_trls_ids(self._recipe, dataset)
        if self._trl_prepares:  # TRL then appends the EOS
            ending = [name for name, field in self._recipe.fields.items() if field.eos]
            self._recipe = load_recipe(self._recipe, [f"fields.{name}.eos=false" for name in ending])
        else:
            kwargs["train_dataset"] = trl.as_trl_takes(dataset)
        super().__init__(*args, data_collator=self._collate, **kwargs)
        if not self._trl_prepares:
            self.train_dataset = dataset
        # TRL gathers a value for each pair, and the ranks' batches differ in size.
        self.accelerator.gather = evaluation.gather_rows

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        """As the Trainer's. A stream goes on from the position that its checkpoint holds."""
        folder = resume_from_checkpoint
        if folder is True:
            folder = _transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._checkpoint = Path(str(folder)) if folder else None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Batch] | StreamPasses:
        if self.train_dataset is None:
            raise VarlenError("the Trainer has nothing to train on. Pass train_dataset")
        check_trainer_packs(self, self._bare_model(), self._recipe)
        parallel = self._data_parallel()
        defaults = {"rank": parallel.rank, "world_size": parallel.world_size, **arguments.worker_options(self.args)}
        loader = build_loader(self._fitted(self._recipe), self.train_dataset, **{**defaults, **self._loader_options})
        if self._checkpoint:
            plans.restore_version(loader, self._checkpoint)
        self._loader_callback.loader = loader
        if loader.batch_sampler is not None:
            if not len(loader):
                raise VarlenError(
                    "train_dataset gives no batch: it is empty, the recipe rejects every sample, or "
                    "batching.drop_last drops them. `varlen check` says which"
                )
            return loader
        if not hasattr(_transformers.Trainer, "get_resumed_dataloader"):
            # Such a version resumes through a loader of its own over `dataset`, which must therefore give batches.
            return DataLoader(EndlessPasses(loader), batch_size=None, collate_fn=copy.copy)
        return StreamPasses(loader, self.args)

    def get_resumed_dataloader(self, dataloader: Loader | StreamPasses, num_batches: int) -> Loader | StreamPasses:
        """Go on from a checkpoint, `num_batches` into its epoch."""
        if isinstance(dataloader, StreamPasses):
            dataloader.resume(self._checkpoint, num_batches // self.args.gradient_accumulation_steps)
        elif isinstance(dataloader, Loader):
            epoch, share = divmod(self.state.epoch, 1)
            if round(share * len(dataloader)) != num_batches:
                warnings.warn(
                    f"the checkpoint was saved {share:.0%} through an epoch, but its training steps lead to batch "
                    f"{num_batches} of {len(dataloader)}, so this epoch will skip or repeat samples. Resume with the "
                    "same data, recipe, number of processes and gradient_accumulation_steps",
                    stacklevel=2,
                )
            dataloader._skip(int(epoch), num_batches)
        else:  # the Trainer has wrapped the loader, as it does for sequence parallelism
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def training_step(
        self, model: torch.nn.Module, inputs: Mapping[str, object], *args: object, **kwargs: object
    ) -> torch.Tensor:
        """As the Trainer's, which cannot skip a batch."""
        if isinstance(inputs, Batch) and inputs._contents is not None and not inputs.size:
            raise VarlenError(
                f"every sample of a batch in training step {self.state.global_step + 1} was rejected after it had "
                "been measured, as a file with a damaged body is, and the Trainer cannot skip a batch. "
                "`varlen check` finds such samples: mend or remove them"
            )
        return super().training_step(model, inputs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: object = None) -> evaluation.EvaluationBatches:
        """The batches of `evaluate`. Samples that the recipe rejects are left out, with a warning."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise VarlenError("the Trainer has nothing to evaluate. Pass eval_dataset")
        with_predictions = self.compute_metrics is not None and not self.args.prediction_loss_only
        if with_predictions:
            evaluation.refuse_split(self._recipe, targets_suffice=True)
        recipe = evaluation.for_evaluation(self._recipe, self.args.eval_batch_size, with_predictions)
        return self._evaluation_batches(recipe, dataset)

    def get_test_dataloader(self, test_dataset: MapDataset | IterableDataset[object]) -> evaluation.EvaluationBatches:
        """The batches of `predict`, which hold every sample."""
        evaluation.refuse_split(self._recipe, targets_suffice=False)
        recipe = evaluation.for_evaluation(for_prediction(self._recipe), self.args.eval_batch_size, True)
        dataset = list(test_dataset) if isinstance(test_dataset, IterableDataset) else test_dataset
        lengths = measure(recipe, dataset, train=False, **self._options(_READING))
        if lengths.reasons:
            raise VarlenError(
                f"predict gives a row for each sample, but the recipe rejects some: {lengths.reasons}, the first being "
                f"sample {lengths.rejected.argmax()}. Take them out of the data set (varlen.measure marks them), or "
                "let the recipe keep them"
            )
        return self._evaluation_batches(recipe, dataset, needs_all=True, lengths=lengths)

    def evaluation_loop(self, dataloader: object, *args: object, **kwargs: object) -> EvalLoopOutput:
        """As the Trainer's, which cannot gather batches of several sizes by itself."""
        if not isinstance(dataloader, evaluation.EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = dataloader.gather
        # Each batch's loss is weighted by its samples, so it must not also be scaled by its share of the round's
        # tokens. A model that is split over processes needs that scaling, to count its tokens once.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = averages and self._data_parallel().group_size > 1
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages

    def prediction_step(self, *args: object, **kwargs: object) -> tuple[torch.Tensor | None, ...]:
        """As the Trainer's."""
        loss, predictions, labels = super().prediction_step(*args, **kwargs)
        batches = self.callback_handler.eval_dataloader
        if loss is not None and isinstance(batches, evaluation.EvaluationBatches):
            batches.expect_loss()
        return loss, predictions, labels

    def _evaluation_batches(
        self, recipe: Recipe, dataset: object, needs_all: bool = False, **more: object
    ) -> evaluation.EvaluationBatches:
        options: dict[str, Any] = {**arguments.worker_options(self.args), "persistent_workers": False}
        options |= self._options(_READING | _WORKERS) | more
        if isinstance(dataset, IterableDataset):
            options |= self._options({"sharded", "buffer_size"})
        parallel = self._data_parallel()
        options |= {"rank": parallel.rank, "world_size": parallel.world_size}
        loader = build_loader(self._fitted(recipe), dataset, train=False, **options)
        return evaluation.EvaluationBatches(self.accelerator, loader, recipe, parallel, needs_all)

    def _collate(self, samples: list[object]) -> Batch:
        """Stands in for the collator while the trainer is built."""
        return self.data_collator(samples)

    def _leaves_data_to_trl(self) -> bool:
        return self._trl_prepares

    def _options(self, names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self._loader_options.items() if name in names}

    def _fitted(self, recipe: Recipe) -> Recipe:
        """Asked for each loader, because `train` gives the model the tokenizer's pad id."""
        return padded_for(self._bare_model(), recipe)

    def _bare_model(self) -> torch.nn.Module:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _data_parallel(self) -> DataParallel:
        return DataParallel.of(self.accelerator, self.get_tp_size())


class _LoaderCallback(_transformers.TrainerCallback):  # type: ignore[name-defined]
    loader: Loader | None = None  # the Trainer may hold it only inside another

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        # Versions without `get_resumed_dataloader` resume through a copy of the loader, which gets no epoch.
        if isinstance(loader := given["train_dataloader"], Loader):
            loader.set_epoch(int(state.epoch or 0))

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object) -> None:
        if state.is_hyper_param_search:
            return
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self.loader is not None and args.should_save:
            plans.save_version(self.loader, checkpoint)
        if isinstance(passes := given["train_dataloader"], StreamPasses):
            passes.save(checkpoint)


class Trainer(RecipeMixin, _transformers.Trainer):  # type: ignore[name-defined]
    """`transformers.Trainer` with a `recipe` in place of `data_collator`."""
