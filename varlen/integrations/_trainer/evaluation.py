"""The Trainer's evaluation: each sample once and in order, on any number of processes.

The Trainer can gather only batches of one size and one row for each sample. So its loop only runs the model, and the
results are gathered here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from accelerate.utils import gather_object, send_to_device
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from varlen.batch import Batch
from varlen.collate.terms import LossTerms
from varlen.collator import build_collator
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._settings import refuse_rejected, written
from varlen.integrations._trainer.results import Entry, Results
from varlen.integrations._trainer.training import TrainingLoop
from varlen.loading.loader import Loader
from varlen.loading.measuring import as_read_by
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import Trainer

_FIELD = "fields.input_ids"
_Step = tuple[torch.Tensor | None, Any, Any]  # a batch's loss, predictions and labels


class Prompts:
    """For a causal model to generate from: each sample's left-padded prompt alone, with its answer as the reference."""

    def __init__(self, recipe: Recipe, dataset: Any, options: Mapping[str, Any]) -> None:
        field = recipe.fields["input_ids"]
        chat, parts = field.option("chat"), field.option("parts") or ()
        learned = [at for at, part in enumerate(parts) if part.learn]
        if field.length.splits or field.alternatives or not (chat or len(parts) > 1):
            raise RecipeError(
                f"predict_with_generate=True needs one prompt and one answer in each sample, and {_FIELD} does not "
                "tell them apart. Give it chat: true or parts, without length.policy: split or each"
            )
        alone = [f"fields.{name}=null" for name in recipe.fields if name != "input_ids"]
        alone += ["batching=null", "on_error=raise", f"{_FIELD}.outputs=huggingface", f"{_FIELD}.pad=null"]
        prompts = [f"{_FIELD}.targets=null", f"{_FIELD}.eos=null", f"{_FIELD}.generate=true"]
        # A reference is the last answer, whole.
        references = [f"{_FIELD}.length=null", f"{_FIELD}.targets.if_none=keep"]
        references += [f"{_FIELD}.parts.{at}.learn=false" for at in learned[:-1]]
        if chat and not parts:
            is_mapping = isinstance(written(recipe, f"{_FIELD}.chat"), dict)
            references.append(f"{_FIELD}.chat.learn=last" if is_mapping else f"{_FIELD}.chat={{learn: last}}")
        self._dataset, root = as_read_by(recipe, dataset, options.get("root"))
        self._prompts, self._references = (
            build_collator(load_recipe(recipe, alone + own), train=False, **{**options, "root": root})
            for own in (prompts, references)
        )

    def of(self, indices: Sequence[int]) -> tuple[Batch, torch.Tensor]:
        """The samples' prompts, and their references, padded on the right with -100."""
        samples = [self._dataset[index] for index in indices]
        prompts, labels = self._prompts(samples), self._references(samples)["labels"]
        if lost := [index for at, index in enumerate(indices) if at not in prompts.kept]:
            raise RecipeError(f"the recipe rejects the prompt of sample {lost[0]}. Raise {_FIELD}.length.max")
        # In a chat that ends with a question, the last answer lies inside the prompt and is no reference.
        ends = [length for length, _ in prompts.steps("input_ids")]
        references = [row[row != -100] if (row[end:] != -100).any() else row[:0] for row, end in zip(labels, ends)]
        return prompts, pad_sequence(references, batch_first=True, padding_value=-100)


class EvaluationBatches:
    """A loader with `train=False` that gives every process a batch in each round, and gathers the model's results.

    Attributes:
        losses: the mean loss and the number of loss terms of each batch of each process.
        rejected: the samples that the recipe has left out, by reason. With `needs_all` they are an error.
    """

    rejected: Counter[str]

    def __init__(self, trainer: Trainer, loader: Loader, prompts: Prompts | None, needs_all: bool) -> None:
        self._trainer, self._loader, self.needs_all = trainer, loader, needs_all
        self.dataset, self.prompts = loader.dataset, prompts
        self._results, self._terms = Results(loader.recipe, trainer.label_names), LossTerms(loader.recipe)
        self._extras, self._preprocess = trainer.args.include_for_metrics, trainer.preprocess_logits_for_metrics
        self._streams = trainer.args.batch_eval_metrics and not (needs_all or self._results.split)
        self._group_size = trainer._data_parallel().group_size  # of a group, only the first process's results count

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        self._entries: list[Entry] = []
        self.losses: list[tuple[float | None, int]] = []
        self._loader.reset_stats()
        for own in self._loader:
            self._own = own
            self._count_rejected()
            if all(gather_object([own.size])):
                yield own
            elif others := [each for each in gather_object([own]) if each.size]:  # all must call the model
                yield own if own.size else others[0]
        self._count_rejected()

    def _count_rejected(self) -> None:
        self.rejected = sum(gather_object([Counter(self._loader.stats().reasons)])[:: self._group_size], Counter())
        if self.needs_all:
            refuse_rejected(self.rejected)

    def run(
        self, predict: Callable[..., _Step], model: torch.nn.Module, batch: Batch, *args: Any, **kwargs: Any
    ) -> _Step:
        """Stands in for the trainer's `prediction_step`, which is `predict`, and keeps the results to itself."""
        if self._streams and self._entries:  # only now is it known that these were not the last
            self.report(is_last=False)
        loss, predictions, labels = predict(model, batch.to(self._trainer.args.device), *args, **kwargs)
        entries = []
        if predictions is not None:
            if self._preprocess and not self._results.averages:
                predictions = self._preprocess(predictions, labels)
            results = {"predictions": predictions, "label_ids": labels}
            if "inputs" in self._extras:
                main = getattr(self._trainer.model, "main_input_name", "input_ids")
                results["inputs"] = dict(batch) if self._streams else batch[main]
            if "loss" in self._extras and loss is not None:
                results["losses"] = loss.repeat(batch.size)
            entries = self._results.entries(batch, results)
        own, mean = self._own, None if loss is None else loss.mean().item()
        means, terms, found = zip(*gather_object([(mean, self._terms.count(own), entries if own.size else [])]))
        self.losses += zip(means, terms)
        self._trainer._batch_weights["eval"].append(sum(terms))
        self._entries += [entry for each in found[:: self._group_size] for entry in each]
        return None, None, None

    def report(self, is_last: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
        """The results since the last report as arrays, and what `compute_metrics` makes of them."""
        if not self._entries:
            return {"predictions": None, "label_ids": None}, {}
        args, compute = self._trainer.args, self._trainer.compute_metrics
        results, self._entries = self._results.joined(self._entries), []
        if self._preprocess and self._results.averages:  # scores can be averaged, and classes picked from them cannot
            results["predictions"] = self._preprocess(results["predictions"], results["label_ids"])
        arrays = {name: each if each is None else nested_numpify(each) for name, each in results.items()}
        if not args.eval_do_concat_batches:
            arrays = {name: each if each is None else [each] for name, each in arrays.items()}
        if compute is None or results["label_ids"] is None:
            return arrays, {}
        if args.batch_eval_metrics:
            return arrays, compute(EvalPrediction(**send_to_device(results, args.device)), compute_result=is_last)
        return arrays, compute(EvalPrediction(**arrays))


class EvaluationLoop(TrainingLoop):
    """The overrides that evaluate and predict."""

    def evaluation_loop(self, dataloader: object, description: str, *args: object, **kwargs: Any) -> EvalLoopOutput:
        """As the Trainer's, with a row for each sample, and the mean over all loss terms as the loss."""
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, description, *args, **kwargs)
        self._batch_weights["eval"] = []
        with (
            patch.multiple(self, prediction_step=partial(dataloader.run, self.prediction_step)),
            patch.multiple(self.args, include_for_metrics=[]),
            self._mean_losses(),
        ):
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        arrays, metrics = dataloader.report()
        if losses := [(mean * terms, terms) for mean, terms in dataloader.losses if terms and mean is not None]:
            metrics["loss"] = sum(total for total, _ in losses) / sum(terms for _, terms in losses)
        if rejected := dataloader.rejected:
            if not dataloader.losses:
                raise VarlenError(f"the recipe rejects every sample to evaluate: {dict(rejected)}. Run `varlen check`")
            metrics["rejected_samples"] = rejected.total()
        prefix = f"{kwargs.get('metric_key_prefix', 'eval')}_"
        output.metrics.update(
            {prefix + name.removeprefix(prefix): each for name, each in denumpify_detensorize(metrics).items()}
        )
        return output._replace(predictions=arrays["predictions"], label_ids=arrays["label_ids"])

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, prediction_loss_only: bool, *args: object, **kwargs: object
    ) -> _Step:
        """As the Trainer's. A causal model generates from the prompts, and only its new tokens are the predictions."""
        source = getattr(self.callback_handler.eval_dataloader, "prompts", None)
        if prediction_loss_only or source is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        prompts, references = source.of(inputs.indices)
        loss, _, _ = super().prediction_step(model, inputs, True, *args, **kwargs)
        _, tokens, _ = super().prediction_step(model, prompts, False, *args, **kwargs)
        return loss, tokens[:, prompts["input_ids"].shape[1] :], references
