"""From lengths to each rank's batches, as a pure function of recipe, epoch and world size."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from varlen.errors import SampleError, VarlenError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches, positions
from varlen.sampling.dealing import Dealer
from varlen.sampling.forming import TRIAL_EPOCHS, Former, budget_of
from varlen.sampling.progress import Legs
from varlen.sampling.share import Share


class Planner:
    """Plans epochs. It keeps a few arrays of one number a sample, which forked workers never touch.

    Args:
        lengths, widths: `[fields, samples]`: real steps, and the width in a batch of its own.
        reasons: for each sample, why it is rejected; 0 if it is kept.
        key: the seed of every draw.
        offset: the data set index of the first sample, for messages.
    """

    def __init__(
        self,
        batching: Batching,
        lengths: np.ndarray,
        widths: np.ndarray,
        reasons: np.ndarray,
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
        self._key, self._shuffle = key, batching.shuffle
        self._dealer = Dealer(batching.drop_last, batching.uneven, train)
        self._rejected = reasons[reasons > 0]
        planned = _fitting(batching, widths, reasons == 0, offset)
        self._never_full = len(reasons) - len(self._rejected) - int(planned.sum())
        self._planned = None if planned.all() else positions(len(planned))[planned]
        if self._planned is not None:
            lengths, widths = lengths[:, planned], widths[:, planned]
        self._widths = widths
        self._former = Former(batching, lengths, widths, key, train=train, trials=trials)

    def steps(self, world_size: int) -> int:
        """The steps that each rank takes in an epoch."""
        return self._dealer.steps(self._former.count, self._former.size, world_size)

    def share(self, epoch: int, rank: int, world_size: int, legs: Legs = ()) -> Share:
        """What `rank` has still to do in `epoch`. Costs one plan, however far `legs` have come."""
        if not legs or legs[-1][0] != world_size:
            legs = (*legs, (world_size, 0))
        first_size = legs[0][0]
        steps = self.steps(first_size)
        batches = self._ordered(self._former.form(epoch, steps * first_size), epoch)
        deal = self._dealer.deal(batches, steps, first_size, self._widths)
        due, rejected = self._former.size + self._never_full, self._rejected
        for (_, taken), (size, _) in pairwise(legs):
            batches = deal.after(_within(taken, deal.steps))
            due, rejected = batches.size, rejected[len(rejected) * taken // max(deal.steps, 1) :]
            deal = self._dealer.deal(batches, self._dealer.steps(len(batches), due, size), size, self._widths)
        _within(legs[-1][1], deal.steps)
        own = deal.batches.take(slice(rank, None, world_size))
        if self._planned is not None:
            own = replace(own, samples=self._planned[own.samples])
        once = deal.after(0).size
        share = Share(own, epoch, legs, rank, rejected, repeated=deal.batches.size - once, dropped=due - once)
        self._warn_of_losses(share, world_size)
        return share

    def _ordered(self, batches: Batches, epoch: int) -> Batches:
        """Whole batches are shuffled, never the samples between them."""
        if self._shuffle:
            return batches.take(np.random.default_rng([*self._key, epoch, 0, 2]).permutation(len(batches)))
        return batches.take(np.argsort(batches.samples[batches.starts]))

    def _warn_of_losses(self, share: Share, world_size: int) -> None:
        """Say what a plan repeats or leaves out, beyond the remainder that `drop_last` is for."""
        if self._never_full:
            warnings.warn(
                f"batching.drop_last leaves {self._never_full} samples out of every epoch: batch_size rows of "
                "their width would pass max_tokens. Remove drop_last or batch_size to keep them",
                stacklevel=2,
            )
        if share.repeated or (share.dropped and not self._dealer.drop_last):
            warnings.warn(
                f"batching.uneven is {self._dealer.uneven}: to give {world_size} ranks the same number of steps, "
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
