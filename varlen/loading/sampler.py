"""`build_sampler`: the planner's batches as a PyTorch batch sampler that can be resumed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from torch.utils.data import Sampler

from varlen._util.internals import calling_lightning_trainer
from varlen.collate.pipeline import Pipeline
from varlen.errors import RecipeError
from varlen.loading.block import SampleBlock
from varlen.loading.lengths import Lengths, as_lengths
from varlen.loading.ranks import Ranks
from varlen.loading.sources.dataset import DatasetSource, SampleSource
from varlen.recipe.loading import Config, load_recipe
from varlen.sampling.epochs import EpochPlan

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def build_sampler(
    cfg: Config,
    lengths: Lengths | ArrayLike,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    tokenizer: object = None,
    processor: object = None,
    train: bool = True,
) -> BatchSampler:
    """Build a batch sampler that follows the recipe's `batching`, for a DataLoader of your own.

    Args:
        cfg: a recipe, in any form that `load_recipe` takes.
        lengths: `measure`'s result, or a 1-D integer array of the `batching.by` field's lengths
            before the policy and special tokens.
        rank, world_size: by default those of `torch.distributed`.
        tokenizer, processor: as for `build_collator`; they tell which special tokens are added, and the widths.
        train: false gives each sample exactly once, in the order that `batching.evaluate` says.

    >>> recipe = {"fields": {"ids": {"kind": "text"}}, "batching": {"max_tokens": 8}}
    >>> list(build_sampler(recipe, [2, 3, 8, 4], train=False))
    [[0, 1], [2], [3]]
    """
    pipeline = Pipeline(load_recipe(cfg), tokenizer=tokenizer, processor=processor, train=train)
    _refuse_what_needs_a_loader(pipeline)
    lengths = as_lengths(pipeline, lengths, knows_tokenizer=tokenizer is not None, reads=False)
    return BatchSampler(SampleSource(pipeline, lengths, Ranks(rank, world_size)))


def _refuse_what_needs_a_loader(pipeline: Pipeline) -> None:
    if pipeline.train and pipeline.recipe.batching.global_batch:
        raise RecipeError(
            "batching.global_batch: a sampler gives only indices, which cannot say where an optimizer step ends or "
            "what each batch weighs. Use build_loader, or remove global_batch"
        )
    if pipeline.concat:
        raise RecipeError(
            "batching.packing: concat cuts documents, and a sampler gives only indices, which cannot say where. "
            "Use build_loader, or packing: whole"
        )
    if pipeline.splitting:
        raise RecipeError(
            f"fields.{pipeline.splitting.name}.length.policy: found 'split', and a sampler gives only indices, which "
            "cannot say which pieces of a sample a batch holds. Use build_loader, or give build_collator to a "
            "DataLoader with a batch_size, whose batches then hold all pieces of their samples"
        )


class BatchSampler(Sampler[list[int]]):
    """Yields this rank's batches as lists of data set indices.

    Its position counts the batches it has handed out. A DataLoader with workers takes them ahead
    of the training loop, so resume through `build_loader` or torchdata's `StatefulDataLoader`.

    Attributes:
        repeated, dropped: the samples that `uneven` and `drop_last` added to, or took out of,
            the latest pass, over all ranks.
    """

    # There is no `batch_size` attribute: Accelerate would take it for the size of every batch.

    def __init__(self, source: DatasetSource) -> None:
        self._source, self._progress = source, source.progress
        self.repeated = self.dropped = 0

    def __len__(self) -> int:
        """The batches of a whole epoch: the same in every epoch and on every rank."""
        return self._source.count_batches()

    def __iter__(self) -> Iterator[list[int]]:
        source = self._source
        _refuse_what_needs_a_loader(source.pipeline)
        with self._progress.new_pass() as this:
            if this.start.ended:
                return
            with source.new_pass(this.start) as (spec, channel):
                rest = source.agreed_plan(spec, channel)
                plan, selected = cast(EpochPlan, rest.plan), cast(SampleBlock, rest.block).selected
                # Indices cannot say that a batch is a filler, so the item that stands in for an empty one is a repeat.
                fillers = int((plan.batches.sizes == 0).sum()) if source.pipeline.train else 0
                self.repeated, self.dropped = plan.repeated + fillers, plan.dropped
                rank, world_size = spec.rank
                own = plan.batches.take(slice(rest.numbers.start * world_size + rank, None, world_size))
                for number, start, stop in zip(rest.numbers, own.starts.data, own.stops.data):
                    self._progress.advance(this, rest.place(number + 1))
                    items = np.array([plan.filler(number)]) if fillers and start == stop else own.items[start:stop]
                    yield (items if selected is None else selected[items]).tolist()

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self._progress.start.epoch

    @property
    def sampler(self) -> BatchSampler:
        """Itself: Lightning and Accelerate call `batch_sampler.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch. A position restored in it is kept."""
        self._progress.set_epoch(0 if getattr(calling_lightning_trainer(), "overfit_batches", 0) else epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: JSON-safe, and the same on every rank."""
        return self._source.state_at(self._progress.now)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give what was still to come, also with other ranks or another budget."""
        self._source.load_state(state)
