"""Evaluation and prediction under the Trainer: each sample once and in order, on any number of processes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

import torch
from accelerate.utils import gather, gather_object, recursively_apply

from varlen.batch import Batch
from varlen.errors import RecipeError, VarlenError
from varlen.integrations._ranks import DataParallel
from varlen.integrations.accelerate import PreparedLoader
from varlen.loading.loader import Loader
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from accelerate import Accelerator

_Nested = TypeVar("_Nested")


def rows_per_sample(recipe: Recipe) -> int | None:
    """How many rows the first field with alternatives gives each sample; None where that varies."""
    each = next((field.alternatives for field in recipe.fields.values() if field.alternatives), None)
    if each is None:
        return 1
    return len(each.each) if isinstance(each.each, tuple) else None


def for_evaluation(recipe: Recipe, batch_size: int, with_predictions: bool) -> Recipe:
    """The recipe with unpacked batches of `batch_size` samples in data set order, as far as its outputs allow."""
    quiet = ["warn_drop_rate=null"]  # `EvaluationBatches` reports every sample that is left out
    rows = rows_per_sample(recipe)
    if rows is not None:
        unpacked = ["batching=null", f"batching.batch_size={batch_size * rows}"]
        unpacked += [
            f"fields.{name}.outputs.seq_idx=null"
            for name, field in recipe.fields.items()
            if "seq_idx" in field.extras.values()
        ]
        try:
            return load_recipe(recipe, quiet + unpacked)
        except RecipeError as error:
            if with_predictions:
                raise RecipeError(f"predictions need a row for each sample, but without packing: {error}") from None
    return load_recipe(recipe, [*quiet, "batching.evaluate=in_order", "batching.mix=null"])


def refuse_split(recipe: Recipe, targets_suffice: bool) -> None:
    """The Trainer returns a row for each piece of a split sample, and nothing that says whose it is."""
    for name, field in recipe.fields.items():
        if field.length.splits and not (targets_suffice and field.targets):
            raise RecipeError(
                f"fields.{name}.length.policy: split gives a long sample several rows, and the Trainer's predictions "
                "would not say which. Run the model over build_loader(..., train=False) and join the rows with "
                "varlen.Merger, or evaluate the loss alone"
            )


def gather_rows(data: _Nested) -> _Nested:
    """Accelerate's `gather`, for tensors whose number of rows differs among processes."""

    def gather_one(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim == 0:
            return gather(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        if len(counts) == 1:
            return tensor
        padding = tensor.new_zeros((max(counts) - len(tensor), *tensor.shape[1:]))
        blocks = gather(torch.cat([tensor, padding])).unflatten(0, (len(counts), max(counts)))
        return torch.cat([block[:count] for block, count in zip(blocks, counts)])

    return recursively_apply(gather_one, data)


class EvaluationBatches(PreparedLoader):
    """A loader with `train=False` for the Trainer's evaluation loop, and the way to gather its results.

    Every process must call the model in every round. One that has no sample left in the last round is given a batch
    again, and `gather` leaves its results out. With `needs_all`, a rejected sample is an error on every process.
    """

    def __init__(
        self, accelerator: Accelerator, loader: Loader, recipe: Recipe, parallel: DataParallel, needs_all: bool
    ) -> None:
        super().__init__(accelerator, loader)
        self._needs_all = needs_all
        self._rows_per_sample = rows_per_sample(recipe) or 1
        self._reports = accelerator.process_index % parallel.group_size == 0
        self._counted = 0  # the samples of the current batch whose results are gathered
        self._loss_is_next = False

    def _batches(self) -> Iterator[Batch]:
        self._loader.reset_stats()
        filler = None
        for batch in self._loader:
            filler = filler or _with_samples(batch)
            self._counted = batch.size if self._reports else 0
            if filler:
                yield (batch if batch.size else filler).copy()
        reasons = self._loader.stats().reasons
        found = [each for each in gather_object([reasons]) if each]
        if found and self._needs_all:
            raise VarlenError(
                "predict gives a row for each sample, but some were rejected after they had been measured: "
                f"{found[0]}. `varlen check` finds them: mend or remove them"
            )
        if found and not filler:
            raise VarlenError(f"the recipe rejects every sample to evaluate: {found[0]}. `varlen check` says why")
        if reasons:
            warnings.warn(f"the evaluation leaves out samples that the recipe rejects: {reasons}", stacklevel=2)

    def expect_loss(self) -> None:
        """Say that the next tensor to gather is the batch's loss, which the Trainer repeats for a full batch."""
        self._loss_is_next = True

    def gather(self, data: _Nested) -> _Nested:
        """The current round's results from all processes, in data set order."""
        is_loss, self._loss_is_next = self._loss_is_next, False
        return gather_rows(recursively_apply(self._own_losses if is_loss else self._own_rows, data))

    def _own_losses(self, repeated: torch.Tensor) -> torch.Tensor:
        return repeated[:1].repeat(self._counted)

    def _own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        if not self._counted:
            return tensor[:0]
        if len(tensor) == self._counted * self._rows_per_sample:
            # A batch holds alternatives key by key. Sample by sample, the order does not depend on the batches.
            return tensor.unflatten(0, (self._rows_per_sample, self._counted)).transpose(0, 1).flatten(0, 1)
        return tensor


def _with_samples(batch: Batch) -> Batch | None:
    """This process's batch, or else another's, if any has samples. All processes call this together."""
    if all(gather_object([batch.size])):
        return batch
    return next((Batch(each) for each in gather_object([dict(batch) if batch.size else None]) if each), None)
