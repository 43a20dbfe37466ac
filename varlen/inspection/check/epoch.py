"""One epoch of the real loader over the sound samples: its shapes, bytes, padding and loss weights."""

from __future__ import annotations

import heapq
import math
from array import array
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.errors import SampleError, VarlenError
from varlen.inspection.check.report import Findings
from varlen.inspection.chunks import Chunk, FieldRows
from varlen.inspection.data import Data
from varlen.inspection.lengths import quantiles
from varlen.recipe.loading import load_resolved
from varlen.recipe.schema import Recipe

_USUAL_BATCH = 32
_MOST_SAMPLES = 20_000  # of a larger data set, the epoch is run on so many
_LONGEST = 64
_SIZES = {"batch_size", "max_tokens", "max_seconds", "max_pixels", "global_batch"}
# The ratio of the heaviest to the lightest loss term past which a plain mean is unsound, and what makes it sound. With
# masked prompts, the learned tokens of a batch vary by nature.
_UNEVEN = {
    "sample": (1.5, "batching.batch_size and no other budget"),
    "token": (3, "batching.max_tokens instead of batch_size"),
}


class Epoch:
    """Keeps a few numbers for each sample, and the longest samples. Of a stream it also keeps the first buffer."""

    def __init__(self, pipeline: Pipeline, source: Data, recipe: Recipe, findings: Findings) -> None:
        self._source, self._recipe, self._findings = source, recipe, findings
        self._lengths = {member.name: array("I") for member in pipeline.fields.values() if member.leads}
        self._indices = array("I")
        self._buffer: dict[int, object] = {}
        self._room = pipeline.stream_buffer if source.size is None else 0
        self._longest: list[tuple[float, int, object]] = []  # the steps, the index and, of a stream, the sample
        self._columns: set[str] = set()
        self._padding: dict[str, float] = {}

    def add(self, chunk: Chunk) -> None:
        self._indices.extend(index for index in dict.fromkeys(chunk.indices) if index not in self._indices[-1:])
        self._columns.update(chunk.columns)
        self._buffer.update(zip(chunk.indices, chunk.samples) if len(self._buffer) < self._room else ())
        steps = np.zeros(len(chunk.indices))
        for rows in (FieldRows(chunk, name) for name in self._lengths):
            layout = rows.layout  # a picture is one step, and as long as it has pixels
            sizes = [math.prod(box.kept) for box in layout.boxes or ()] if layout.one_step else layout.place.sizes
            self._lengths[rows.name].extend(sizes)
            np.add.at(steps, rows.owners, sizes)
        own = [(steps[at], chunk.indices[at], self._room and chunk.samples[at]) for at in steps.argsort()[-_LONGEST:]]
        self._longest = heapq.nlargest(_LONGEST, self._longest + own, key=itemgetter(0))

    def statistics(self, leader: str) -> dict[str, object]:
        """A field's lengths after the policy, and its padding once the epoch has run."""
        return {"lengths": quantiles(np.asarray(self._lengths[leader])), "padding_rate": self._padding.get(leader)}

    def _samples(self) -> tuple[Any, list[int]]:
        """The samples to run the epoch on, and their indices in the data."""
        held, dataset = self._buffer | {index: sample for _, index, sample in self._longest}, self._source.dataset
        if self._room:
            return list(held.values()), list(held)
        indices = sorted({*self._indices[:: 1 + len(self._indices) // (_MOST_SAMPLES + 1)], *held})
        return dataset if len(indices) == self._source.size else Subset(dataset, indices), indices

    def run(self, build_loader: Callable[..., Any]) -> dict[str, object]:
        """With no `batching`, the batches are those of a shuffling `DataLoader`."""
        written: dict[str, Any] = self._recipe.to_dict()
        batching = {key: value for key, value in (written.get("batching") or {}).items() if value is not None}
        assumed = ["each sample once, without batching.mix"] if batching.pop("mix", None) else []
        if not (has_size := _SIZES & batching.keys()):
            is_plain = batching.keys() <= {"by"}
            batching |= {"batch_size": _USUAL_BATCH} | ({"max_padding": 1} if is_plain else {})
            assumed.append(f"{'random ' if is_plain else ''}batches of {_USUAL_BATCH}, since the recipe sets no size")
        data, indices = self._samples()
        if len(indices) < len(self._indices):
            assumed.append(f"the epoch is like that of {len(indices):,} of the samples, the longest among them")
        # Faults of samples and columns are findings already.
        written |= {"batching": batching, "ignore_columns": list(self._columns)}
        written |= {"on_error": "reject", "on_empty": "empty", "warn_drop_rate": 1}
        shapes, sizes, weights = set(), [], []
        try:
            loader: Any = build_loader(load_resolved(written), data) if indices and self._lengths else ()
            for batch in loader:
                tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
                shapes.add(tuple(value.shape for value in tensors))
                sizes.append(sum(value.nbytes for value in tensors))
                weights.append(batch.weight)
        except VarlenError as error:
            shapes, sizes = set(), []
            if isinstance(error, SampleError) and error.reason == "too_long":
                self._findings.add("error", "over_budget", error.field, indices[error.index or 0], error.cause)
            elif "VARLEN_MAX_BATCH_BYTES" in str(error):
                self._findings.add("warning", "too_large", None, self._longest[0][1], str(error))
            else:
                self._findings.add("error", "batching", None, None, str(error))
        if sizes:
            self._padding = {name: field.padding_rate for name, field in loader.stats().fields.items()}
            # The lightest batch is the epoch's remainder.
            self._check_weights(loader.recipe, [each for each in sorted(weights)[1:] if each and has_size])
        count, largest = round(len(sizes) * len(self._indices) / max(len(indices), 1)), max(sizes, default=0)
        return {"count": count, "shapes": len(shapes), "largest_bytes": largest, "assumed": "; ".join(assumed) or None}

    def _check_weights(self, recipe: Recipe, weights: list[float]) -> None:
        """A plain mean gives each of a batch's loss terms the inverse of `batch.weight`. `weights` are in order."""
        term, batching = "sample" if LossTerms(recipe).field is None else "token", recipe.batching
        is_sound = batching.global_batch or (term == "token" and (batching.max_tokens or batching.pack))
        is_for_generation = any(field.option("generate") for field in recipe.fields.values())
        limit, remedy = _UNEVEN[term]
        if weights and weights[-1] > limit * weights[0] and not is_sound and not is_for_generation:
            message = (
                f"under a plain mean loss, a {term} counts from {1 / weights[-1]:.2g} to {1 / weights[0]:.2g} "
                f"times the average, since batches differ in their number of {term}s. Multiply the loss by "
                f"batch.weight, as the trainer integrations do, or set {remedy}"
            )
            self._findings.add("warning", "uneven_weights", None, None, message)
