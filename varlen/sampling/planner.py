"""From lengths to each rank's batches, as a pure function of recipe, epoch and world size."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from varlen.errors import SampleError, VarlenError
from varlen.recipe.batching import Batching
from varlen.sampling.assignment import RankAssigner
from varlen.sampling.batches import Batches, positions
from varlen.sampling.builder import TRIAL_EPOCHS, BatchBuilder, budget_of
from varlen.sampling.items import Items
from varlen.sampling.progress import WorldSizeHistory
from varlen.sampling.rank_epoch import RankEpoch


class EpochPlanner:
    """Plans epochs. It keeps a few arrays of one number a sample, which forked workers never touch.

    Args:
        key: the seed of every draw.
        offset: the data set index of the first sample, for messages.
    """

    def __init__(
        self,
        batching: Batching,
        items: Items,
        key: Sequence[int],
        *,
        train: bool = True,
        trials: Sequence[int] = TRIAL_EPOCHS,
        offset: int = 0,
    ) -> None:
        if not train:
            batching = replace(
                batching, shuffle=False, drop_last=False, max_padding=1, buckets=None, bucket_shares=None
            )
        lengths, widths, reasons = items.lengths, items.widths, items.reasons
        self._key, self._shuffle = key, batching.shuffle
        self._assigner = RankAssigner(batching.drop_last, batching.uneven, train)
        self._rejected = reasons[reasons > 0]
        planned = _fitting(batching, widths, reasons == 0, offset)
        self._never_full = len(reasons) - len(self._rejected) - int(planned.sum())
        self._planned = None if planned.all() else positions(len(planned))[planned]
        if self._planned is not None:
            lengths, widths = lengths[:, planned], widths[:, planned]
        self._widths = widths
        self._builder = BatchBuilder(batching, lengths, widths, key, train=train, trials=trials)

    def steps(self, world_size: int) -> int:
        """The steps that each rank takes in an epoch."""
        return self._assigner.steps(self._builder.count, self._builder.size, world_size)

    def plan(self, epoch: int, rank: int, world_size: int, history: WorldSizeHistory = ()) -> RankEpoch:
        """What `rank` has still to do in `epoch`. Costs one plan, however far `history` have come."""
        if not history or history[-1][0] != world_size:
            history = (*history, (world_size, 0))
        first_size = history[0][0]
        steps = self.steps(first_size)
        batches = self._ordered(self._builder.form(epoch, steps * first_size), epoch)
        deal = self._assigner.assign(batches, steps, first_size, self._widths)
        due, rejected = self._builder.size + self._never_full, self._rejected
        for (_, taken), (size, _) in pairwise(history):
            batches = deal.after(_within(taken, deal.steps))
            due, rejected = batches.size, rejected[len(rejected) * taken // max(deal.steps, 1) :]
            deal = self._assigner.assign(batches, self._assigner.steps(len(batches), due, size), size, self._widths)
        _within(history[-1][1], deal.steps)
        own = deal.batches.take(slice(rank, None, world_size))
        if self._planned is not None:
            own = replace(own, samples=self._planned[own.samples])
        once = deal.after(0).size
        share = RankEpoch(own, epoch, history, rank, rejected, repeated=deal.batches.size - once, dropped=due - once)
        self._warn_of_losses(share, world_size)
        return share

    def _ordered(self, batches: Batches, epoch: int) -> Batches:
        """Whole batches are shuffled, never the samples between them."""
        if self._shuffle:
            return batches.take(np.random.default_rng([*self._key, epoch, 0, 2]).permutation(len(batches)))
        return batches.take(np.argsort(batches.samples[batches.starts]))

    def _warn_of_losses(self, share: RankEpoch, world_size: int) -> None:
        """Say what a plan repeats or leaves out, beyond the remainder that `drop_last` is for."""
        if self._never_full:
            warnings.warn(
                f"batching.drop_last leaves {self._never_full} samples out of every epoch: batch_size rows of "
                "their width would pass max_tokens. Remove drop_last or batch_size to keep them",
                stacklevel=2,
            )
        if share.repeated or (share.dropped and not self._assigner.drop_last):
            warnings.warn(
                f"batching.uneven is {self._assigner.uneven}: to give {world_size} ranks the same number of steps, "
                f"{share.repeated or share.dropped} samples are {'repeated' if share.repeated else 'dropped'}",
                stacklevel=2,
            )


def _within(taken: int, steps: int) -> int:
    if taken > steps:
        raise VarlenError(f"the state is at step {taken} of an epoch that has {steps}; it is not from this loader")
    return taken


def _fitting(batching: Batching, widths: np.ndarray, kept: np.ndarray, offset: int) -> np.ndarray:
    """The kept samples that can be in a batch. One that fits in none is an error."""
    budget = budget_of(batching)
    totals = widths[0] if len(widths) == 1 else widths.sum(axis=0)
    over = kept & (totals > np.int64(budget.tokens))
    if over.any():
        index = int(over.argmax())
        key = "pack" if isinstance(batching.pack, int) else "max_tokens"
        raise SampleError(
            f"it is {totals[index]} steps wide, and batching.{key} is {budget.tokens}, so it fits in no batch "
            f"({over.sum()} such in all, up to {totals[over].max()} wide). "
            f"Raise {key}, or set length.max with a policy that shortens or rejects",
            "too_long",
            " + ".join(batching.by),
            index=offset + index,
        )
    if batching.drop_last and batching.batch_size and batching.pack is None:
        # Left in the plan, these would take their batch-mates with them.
        return kept & (totals <= np.int64(budget.tokens // budget.rows))
    return kept
