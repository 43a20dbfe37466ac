"""`batching.packing: concat`: a block whose items are the rows of a tape of documents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from varlen._util.draws import Draws
from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.collate.work import GroupRows, Work
from varlen.io.tokens.table import TokenTable
from varlen.layout.truncation import Pieces
from varlen.loading import bitmaps
from varlen.loading.block import Block, Request, Tally
from varlen.loading.store import Store
from varlen.recipe.batching import Batching
from varlen.sampling.rows import LengthsOf, RowPlan, Tape


class TokenFileStore(Store):
    """Token files whose documents the recipe takes as they are, so that only a batch's own tokens are read."""

    def __init__(self, pipeline: Pipeline, table: TokenTable) -> None:
        super().__init__(pipeline)
        self.table, [self._member] = table, pipeline.fields.values()

    def __reduce__(self) -> tuple[object, ...]:
        return TokenFileStore, (self.pipeline, self.table)

    def read(self, indices: Sequence[int], epoch: int, parts: Any = ()) -> Work:
        """Read just the documents' `parts`: an array with the lists of their `Pieces`, and what `locate` found."""
        work = Work(len(indices), indices, Draws(self.pipeline.recipe.seed, epoch, indices))
        column = self._member.kind.read_column(self.table.read(parts[4:]), {np.ndarray})
        work.groups[self._member.name], work.parts = GroupRows([column]), Pieces(work.kept, *parts[:4].tolist())
        return work


@dataclass(kw_only=True)
class RowBlock(Block):
    """The rows are always delivered in their order, so a state only counts them.

    Attributes:
        lengths: gives the tokens of some of the tape's documents.
        learned: the share of the tokens that a loss mask leaves.
        batching, world_size: of the ranks that share the block.
    """

    store: Store
    tape: Tape
    lengths: LengthsOf
    learned: float
    batching: Batching
    world_size: int

    def plan(self, epoch: int, before: str) -> tuple[RowPlan, Tally]:
        due = range(bitmaps.count(before, len(self.tape)), len(self.tape))
        plan = RowPlan(self.batching, self.world_size, self.store.pipeline.train, due, self.last, self._terms)
        return plan, lambda batches, micro_batches: bitmaps.prefix(plan.first_row(batches, micro_batches))

    def requests(self, batches: Sequence[np.ndarray], epoch: int) -> list[Request]:
        """All the rows are looked up together, since a call to NumPy is slow."""
        spans, store = self.tape.spans(np.concatenate(batches)), self.store
        bounds = spans.rows.searchsorted(list(accumulate(map(len, batches), initial=0))).tolist()
        by_batch = map(slice, bounds, bounds[1:])
        documents = spans.documents if self.indices is None else self.indices[spans.documents]
        parts = [documents, spans.numbers, spans.rows, spans.starts, spans.stops]
        if isinstance(store, TokenFileStore):
            columns = np.stack([*parts, *store.table.locate(spans.documents, spans.starts, spans.stops)])
            return [Request(columns[0, own].tolist(), epoch, {}, None, columns[1:, own]) for own in by_batch]
        columns = np.stack([*parts, self.lengths(spans.documents)])
        return [self._request(epoch, columns[:, own]) for own in by_batch]

    def _request(self, epoch: int, columns: np.ndarray) -> Request:
        (indices, *parts, lengths), width = columns.tolist(), self.tape.cutter.width
        # The store keeps a document that is in many rows, instead of reading it for each.
        uses = [length // width for length in lengths] if max(lengths, default=0) >= 2 * width else []
        return Request(indices, epoch, {self.batching.by[0]: lengths}, Pieces(range(len(indices)), *parts), uses)

    def _terms(self, rows: range) -> float:
        """The measured loss terms of these rows."""
        tape, counter = self.tape, LossTerms(self.store.pipeline.recipe)
        if tape.cutter.isolate and not (tape.cutter.shift and counter.field):
            spans = tape.spans(np.arange(rows.start, rows.stop))
            sizes = spans.stops - spans.starts - tape.cutter.shift
        else:
            sizes = np.full(len(rows), tape.cutter.width)
            sizes[-1:] -= tape.padding if rows.stop == len(tape) else 0
        return self.learned * float(counter.from_lengths(sizes).sum())


def learned_share(pipeline: Pipeline, lengths: np.ndarray, terms: np.ndarray | None) -> float:
    """Of the tokens that could be targets, the share that measuring found to be."""
    counter = LossTerms(pipeline.recipe)
    if terms is None or counter.field is None or not pipeline.concat:
        return 1
    possible = counter.from_lengths(pipeline.concat.cutter.places(lengths)).sum(dtype=np.float64)
    return float(terms.sum(dtype=np.float64, where=lengths > 0) / possible) if possible else 1
