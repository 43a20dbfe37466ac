"""A transformers `Trainer`, or one of TRL's, that takes its batches from a recipe."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset
from transformers.utils.versions import require_version

from varlen.collator import build_collator
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._packing import check_packing
from varlen.integrations._ranks import DataParallel
from varlen.integrations._settings import for_prediction
from varlen.integrations._trainer import arguments, trl
from varlen.integrations._trainer.evaluation import EvaluationBatches, EvaluationLoop, Prompts
from varlen.loading import build_loader
from varlen.loading.loader import Loader
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

__all__ = ["RecipeMixin", "Trainer", "check_packing"]

# The options that say how a sample is read, such as `tokenizer` and `root`. Evaluation shares them with training.
_READING = inspect.signature(build_collator).parameters.keys() - {"cfg", "train", "augment"}
_WORKERS = {"num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "worker_init_fn", "timeout"}


class RecipeMixin(EvaluationLoop):
    """Makes a `Trainer` subclass batch by a recipe: `class Mine(RecipeMixin, SFTTrainer)`.

    Each loss is multiplied by its batch's `weight`, and the optimizer steps once for each global batch. Evaluation
    and prediction use the recipe with `train=False`, unpacked, in batches of `per_device_eval_batch_size` samples.
    A training argument about the data is followed, or is an error where the recipe says otherwise.

    Args:
        recipe: in any form that `load_recipe` takes.
        loader_options: for `build_loader`, such as `tokenizer`, `augment` or `cache`. Workers and pinning follow the
            `dataloader_*` training arguments unless they are named here.
    """

    def __init__(
        self, *args: object, recipe: Config, loader_options: Mapping[str, Any] | None = None, **kwargs: object
    ) -> None:
        require_version("transformers>=5.25", "varlen's Trainer needs it: pip install -U transformers")
        given = inspect.signature(super().__init__).bind_partial(*args, **kwargs)
        if (given.arguments | kwargs).get("data_collator") is not None:
            raise VarlenError("this Trainer takes no data_collator, because the recipe makes the batches. Remove it")
        self._recipe, self._loader_options = load_recipe(recipe), dict(loader_options or {})
        self._batch_weights = {"train": [], "eval": []}
        kwargs["data_collator"] = list  # a placeholder, so that the trainer makes none of its own
        if name := trl.trl_trainer(self):
            self._init_trl(name, args, kwargs, arguments.changed((given.arguments | kwargs).get("args")))
        else:
            super().__init__(*args, **kwargs)
        self.args.remove_unused_columns = False  # the recipe reads columns that the model does not take
        arguments.for_training(self._recipe, self.args)  # a contradiction is reported now, and not after measuring
        self._check_model_fits()
        # Only now is the tokenizer settled: TRL loads one, and sets its special tokens and its chat template.
        own = self._loader_options.get("tokenizer"), self._loader_options.get("processor")
        self._loader_options |= arguments.served_by(self.processing_class, self._recipe, *own)
        self.data_collator = build_collator(
            self._fitted(self._recipe), train=False, **self._options(_READING, self._recipe)
        )

    def _init_trl(self, name: str, args: tuple[object, ...], kwargs: dict[str, Any], settings: dict[str, Any]) -> None:
        dataset = kwargs.get("train_dataset")
        row, recipe = trl.first_row(dataset), trl.following(name, self._recipe, settings)
        self._trl_tokenizes = bool(kwargs.get("formatting_func")) or trl.needs_trls_ids(recipe, dataset, row)
        if name == "SFTTrainer":
            self._recipe = trl.for_sft(recipe, settings, row, self._trl_tokenizes)
        else:
            self._recipe = trl.for_preferences(name, recipe, row)
        # TRL would act on these for its own collator, and overwrite the first.
        hidden: dict[str, Any] = {"pad_to_multiple_of": None}
        if self._trl_tokenizes:  # TRL then appends the EOS
            ending = [name for name, field in recipe.fields.items() if field.option("eos")]
            self._recipe = load_recipe(self._recipe, [f"fields.{name}.eos=false" for name in ending])
        else:
            kwargs["train_dataset"], hidden["assistant_only_loss"] = trl.as_trl_takes(dataset, row), False
        config = next((each for each in (*args, kwargs.get("args")) if hasattr(each, "pad_to_multiple_of")), None)
        with patch.multiple(config, create=True, **hidden) if config else nullcontext():
            super().__init__(*args, **kwargs)
        if not self._trl_tokenizes:
            self.train_dataset = dataset
        if name != "SFTTrainer" and self.args.world_size > 1:
            self.accelerator.gather = partial(recursively_apply, trl.gather_rows)

    def _prepare_dataset(self, dataset: object, *args: object, **kwargs: object) -> object:
        """TRL's tokenizing, for a recipe that needs it. A recipe with a limit of its own does the cutting."""
        if not self._trl_tokenizes:
            return dataset
        config = args[1]
        with patch.multiple(config, max_length=None) if self._recipe.fields["input_ids"].length.max else nullcontext():
            return super()._prepare_dataset(dataset, *args, **kwargs)

    def get_train_dataloader(self) -> Loader:
        """The loader of `train_dataset`, at the position of the checkpoint that is being resumed."""
        if self.train_dataset is None:
            raise VarlenError("the Trainer has nothing to train on. Pass train_dataset")
        self._check_parallelism()
        checkpoint, parallel = self._checkpoint, self._data_parallel()
        recipe = arguments.for_training(self._recipe, self.args, checkpoint is None or checkpoint.follows_seed)
        defaults: dict[str, Any] = {
            "rank": parallel.rank,
            "world_size": parallel.world_size,
            **arguments.worker_options(self.args),
        }
        loader = build_loader(self._fitted(recipe), self.train_dataset, **defaults | self._loader_options)
        if not loader.is_stream and not len(loader.global_batches()):
            raise VarlenError(
                "train_dataset gives no batch: it is empty, the recipe rejects every sample, or "
                "batching.drop_last drops them. `varlen check` says which"
            )
        if checkpoint:
            checkpoint.restore(loader, self.args)
        return loader

    def _check_model_fits(self) -> None:
        """A subclass with a loss or a step of its own may read a batch in any way."""
        model, fields = self._bare_model(), self._recipe.fields
        owners = [base for base in type(self).__mro__ if vars(base).keys() & {"compute_loss", "training_step"}]
        is_plain = all(base.__module__.startswith(("varlen.", "transformers.", "trl.")) for base in owners)
        taken = inspect.signature(model.forward).parameters.keys() - set(self.label_names)
        keys = {key for name, field in fields.items() for key in (name, *field.extras)}
        if is_plain and getattr(model, "main_input_name", None) in taken and not taken & keys:
            raise RecipeError(
                f"fields: {type(model).__name__} takes none of {', '.join(fields)}. Name its input field "
                f"{model.main_input_name}, with its column as key and outputs: huggingface, and its label field labels"
            )
        is_causal = isinstance(model, transformers.GenerationMixin) and not self._is_encoder_decoder()
        if is_causal and is_plain and self.compute_loss_func is None:
            for name, field in fields.items():
                if field.output_key("targets") == "labels" and field.option("targets").shift:
                    raise RecipeError(
                        f"fields.{name}.targets.shift: {type(model).__name__} shifts the labels itself, and would "
                        "learn two steps ahead. Remove it, and set outputs: huggingface"
                    )

    def _check_parallelism(self) -> None:
        if self.get_sp_size() > 1:
            raise VarlenError("varlen's Trainer does not work with DeepSpeed's sequence parallelism. Use cp_size")
        if self._recipe.batching.pack is None or not self._recipe.batching.isolate:
            return
        if self.args.n_gpu > 1:
            raise RecipeError(
                "batching.pack: nn.DataParallel would split a packed batch, but not the boundaries of its samples. "
                "Start a process for each GPU, with torchrun or accelerate launch"
            )
        if self.get_cp_size() > 1:
            raise RecipeError(
                "batching.pack: context parallelism drops the mask that keeps packed samples apart. Remove one of them"
            )

    def _prepare_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = super()._prepare_inputs(inputs)
        predicts = not self.model.training and getattr(self.callback_handler.eval_dataloader, "needs_all", False)
        for name in self.label_names:
            present = inputs.pop(f"{name}_present", None)  # models do not take this flag, and ignore the label -100
            if present is not None and inputs[name].is_floating_point() and not (predicts or present.all()):
                raise VarlenError(
                    f"fields.{name}.optional: a sample has no {name}, and the loss would take 0 for its value. Remove "
                    "such samples, or give the field another name and use its _present flag in a compute_loss of yours"
                )
        if "margin_present" in inputs and trl.trl_trainer(self) == "RewardTrainer":
            inputs["margin"] = inputs["margin"].where(inputs.pop("margin_present"), 0)
        # For a loss of its own the Trainer withholds the labels, from which the model would make its decoder's inputs.
        withholds_labels = self.label_smoother is not None or self.compute_loss_func is not None
        if withholds_labels and self._is_encoder_decoder() and "labels" in inputs and "decoder_input_ids" not in inputs:
            if hasattr(model := self._bare_model(), "prepare_decoder_input_ids_from_labels"):
                inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=inputs["labels"])
            else:
                shifted = torch.nn.functional.pad(inputs["labels"], (1, -1), value=model.config.decoder_start_token_id)
                inputs["decoder_input_ids"] = shifted.masked_fill(shifted == -100, model.config.pad_token_id)
        return inputs

    def compute_loss(self, model: torch.nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. The weights need a batch's mean, and a CTC model by default gives its samples' sum."""
        result, bare = super().compute_loss(model, inputs, *args, **kwargs), self._bare_model()
        is_sum = arguments.is_ctc(bare) and getattr(bare.config, "ctc_loss_reduction", "") == "sum"
        if not is_sum or "labels" not in inputs:  # the Trainer takes the labels out for a `compute_loss_func`
            return result
        samples = len(inputs["labels"])
        return (result[0] / samples, *result[1:]) if isinstance(result, tuple) else result / samples

    def get_eval_dataloader(self, eval_dataset: object = None) -> EvaluationBatches:
        """The batches of `evaluate`. Samples that the recipe rejects are left out, and counted in the metrics."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise VarlenError("the Trainer has nothing to evaluate. Pass eval_dataset")
        with_predictions = self.compute_metrics is not None and not self.args.prediction_loss_only
        return self._evaluation_batches(self._recipe, dataset, with_predictions, needs_all=False)

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationBatches:
        """The batches of `predict`, which hold every sample."""
        dataset = list(test_dataset) if isinstance(test_dataset, IterableDataset) else test_dataset
        recipe = arguments.without_absent_labels(for_prediction(self._recipe), self.label_names, dataset)
        lacks_labels = "labels" in self._recipe.fields.keys() - recipe.fields.keys()
        if lacks_labels and self._is_encoder_decoder() and not getattr(self.args, "predict_with_generate", False):
            raise VarlenError(
                "these samples have no labels, which the model's decoder takes as its input. To generate its output, "
                "use RecipeMixin with Seq2SeqTrainer, and set predict_with_generate=True"
            )
        return self._evaluation_batches(recipe, dataset, with_predictions=True, needs_all=True)

    def _evaluation_batches(
        self, recipe: Recipe, dataset: Any, with_predictions: bool, needs_all: bool
    ) -> EvaluationBatches:
        recipe = self._fitted(arguments.for_evaluation(recipe, self.args.eval_batch_size, with_predictions))
        prompts, parallel = None, self._data_parallel()
        generates = with_predictions and getattr(self.args, "predict_with_generate", False)
        is_causal = "input_ids" in recipe.fields and not self._is_encoder_decoder()
        if generates and is_causal and recipe.fields["input_ids"].option("targets"):
            dataset = list(dataset) if isinstance(dataset, IterableDataset) else dataset
            prompts = Prompts(recipe, dataset, self._options(_READING, recipe))
        shared = _READING | _WORKERS | ({"sharded", "buffer_size"} if isinstance(dataset, IterableDataset) else set())
        options = arguments.worker_options(self.args) | self._options(shared, recipe)
        options.update(persistent_workers=False, rank=parallel.rank, world_size=parallel.world_size)
        loader = build_loader(recipe, dataset, train=False, **options)
        return EvaluationBatches(self, loader, prompts, needs_all)

    def _options(self, names: set[str], recipe: Recipe) -> dict[str, Any]:
        """These of the loader's options, for a recipe that may lack some of the fields."""
        options = {name: value for name, value in self._loader_options.items() if name in names}
        for name, value in options.items():
            if isinstance(value, Mapping):
                options[name] = {field: each for field, each in value.items() if field in recipe.fields}
        return options

    def _fitted(self, recipe: Recipe) -> Recipe:
        """Asked for each loader, because `train` gives the model the tokenizer's pad id."""
        model = self._bare_model()
        return arguments.padded_for(model, arguments.with_loss_terms_of(model, recipe))

    def _bare_model(self) -> transformers.PreTrainedModel:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _is_encoder_decoder(self) -> bool:
        return getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)

    def _data_parallel(self) -> DataParallel:
        return DataParallel.of(self.accelerator, self.get_tp_size())


class Trainer(RecipeMixin, transformers.Trainer):
    """`transformers.Trainer` with a `recipe` in place of `data_collator`."""
