"""One global batch of samples in hand, as a rank's weighted micro-batches."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from varlen.batch import Batch, as_filler
from varlen.collate.items import items_of
from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.errors import RecipeError, VarlenError
from varlen.layout.truncation import Pieces
from varlen.sampling.budget import refuse_oversized
from varlen.sampling.micro_batches import MicroPlanner


def micro_batches(pipeline: Pipeline, samples: Sequence[object], rank: int, world_size: int, epoch: int) -> list[Batch]:
    """See `Collator.micro_batches`. The ranks do not communicate: each finds the same plan, draws and counts."""
    if not (type(rank) is type(world_size) is int and 0 <= rank < world_size):
        raise VarlenError(
            f"micro_batches got rank={rank!r} and world_size={world_size!r}. Pass whole numbers, with "
            "0 <= rank < world_size"
        )
    if pipeline.concat:
        raise RecipeError(
            "batching.packing: micro_batches deals whole samples to the ranks, and concat cuts them. "
            "Use build_loader, or packing: whole"
        )
    recipe, terms = pipeline.recipe, LossTerms(pipeline.recipe)
    items = items_of(pipeline, measure_samples(pipeline, samples, range(len(samples))))
    refuse_oversized(recipe.batching, items, 0)
    kept, rejected = np.flatnonzero(items.reasons == 0), np.flatnonzero(items.reasons)
    planner = MicroPlanner(recipe.batching, items, world_size)
    sample_of = np.arange(len(items)) if items.samples is None else items.samples
    piece_of = np.arange(len(items)) - np.searchsorted(sample_of, sample_of)
    # Other samples get other windows and masks, though they have the same places in the list.
    epoch = zlib.crc32(items.lengths.tobytes(), epoch)

    def collate(chosen: np.ndarray, pipeline: Pipeline = pipeline) -> Batch:
        indices, pieces = sample_of[chosen], None
        if pipeline.splitting:
            indices, places = np.unique(indices, return_inverse=True)
            pieces = Pieces(places.tolist(), piece_of[chosen].tolist())
        given = [samples[index] for index in indices]
        return pipeline.finish(pipeline.read(given, indices.tolist(), epoch), pieces)

    if not len(kept):
        collate(rejected)  # which counts them, and follows `on_empty`
        return []
    uncounted = copy.copy(pipeline)  # for fillers and other ranks' batches, which `stats()` must not show
    uncounted.counters = copy.deepcopy(pipeline.counters)
    ranks = planner.plan(kept)
    own = list(ranks[rank])
    if rank == 0:
        own[0] = np.append(own[0], rejected)  # the collator rejects them again, and counts them
    batches = [collate(chosen) if len(chosen) else None for chosen in own]
    counts = [terms.count(batch) if batch else 0 for batch in batches]
    others = [chosen for other in ranks[:rank] + ranks[rank + 1 :] for chosen in other if len(chosen)]
    if recipe.on_error == "reject" or terms.are_estimated(pipeline):
        total = sum(counts) + sum(terms.count(collate(chosen, uncounted)) for chosen in others)
    else:
        total = sum(counts) + round(sum(map(items.terms_in, others)))

    spares = (collate(item[None], uncounted) for item in items.best_fillers(kept))
    fillers = cycle(spare for spare in spares if spare.size)  # there may be more micro-batches than samples
    weighted = []
    for batch, count in zip(batches, counts):
        if batch is not None and batch.size:
            batch.weight = count * world_size / (total or 1)
            weighted.append(batch)
        elif (filler := next(fillers, None)) is not None:
            weighted.append(as_filler(filler))
    return weighted
