"""`batching.packing: concat`: the documents of a data set as a block of rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from varlen.collate.measuring import extra_keys
from varlen.collate.pipeline import Pipeline
from varlen.errors import RecipeError
from varlen.io.tables import DataFile
from varlen.io.tokens.table import COLUMN, TokenTable
from varlen.kinds.text import Text
from varlen.loading import digests
from varlen.loading.datasets import MapDataset, NamedDatasets
from varlen.loading.lengths import Lengths
from varlen.loading.position import Position
from varlen.loading.ranks import Ranks
from varlen.loading.rows import RowBlock, learned_share
from varlen.loading.sources.dataset import DatasetSource
from varlen.loading.state import Identity, settings_of
from varlen.loading.store import Store
from varlen.recipe.batching import Mix
from varlen.sampling.mixing import shares_of
from varlen.sampling.rows import LengthsOf, RowPlan, Tape, document_order, mixed_tape, places_in

_CHUNK = 1 << 16  # documents


def token_table(pipeline: Pipeline, dataset: object) -> TokenTable | None:
    """The table of token files whose documents the recipe takes as they are. Those need no measuring."""
    files = dataset.parts if isinstance(dataset, NamedDatasets) else [dataset]
    tables = [file._tokens for file in files if type(file) is DataFile and file._tokens]
    [member, *others] = pipeline.fields.values()
    kind, field = member.kind, member.field
    if not pipeline.concat or len(tables) < len(files) or others or type(kind) is not Text:
        return None
    has_ends = kind.around_ids.head or kind.around_ids.tail or kind.options.parts or kind.options.chat
    is_changed = has_ends or pipeline.transforms or field.length.max or field.length.min
    return None if is_changed or list(field.input_keys) != [COLUMN] else TokenTable.joined(tables)


class ConcatSource(DatasetSource):
    """`documents` are the measured lengths of the data set, or its `token_table`."""

    def __init__(
        self, pipeline: Pipeline, documents: Lengths | TokenTable, ranks: Ranks, dataset: MapDataset, store: Store
    ) -> None:
        assert pipeline.concat
        batching = pipeline.recipe.batching
        self._size, self._documents, self._cutter = len(dataset), documents, pipeline.concat.cutter
        self._lengths_of: LengthsOf
        if isinstance(documents, TokenTable):
            self._lengths_of, self._rejected, self._learned = documents.lengths, b"", 1.0
        else:
            lengths = documents[batching.by[0]]
            self._lengths_of, self._rejected = lengths.take, documents._codes[documents._codes > 0].tobytes()
            terms = documents._measured().extra.get(extra_keys(pipeline.recipe).get("terms", ""))
            self._learned = learned_share(pipeline, lengths, terms)
        self._corpora: dict[str, np.ndarray] = {}
        if pipeline.train and batching.mix:
            self._corpora = self._find_corpora(dataset)
            self._quotas = self._rows_of_corpora(batching.mix)
            self._rows = sum(self._quotas)
        else:
            places = (self._cutter.places(lengths).sum(dtype=np.int64) for lengths in self._all_lengths())
            self._rows = self._cutter.count_rows(int(sum(places)))
        self._tapes: dict[int, Tape] = {}  # that of the last epoch that was asked for
        super().__init__(pipeline, ranks, dataset, store)
        if self._rows and not self.count():
            raise RecipeError(
                f"batching.drop_last would drop all {self._rows} rows, because they are too few for one optimizer step "
                f"on {ranks.current().world_size} ranks. Remove drop_last, or make the batches smaller"
            )

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_tapes": {}}

    def count(self) -> int:
        """Every epoch has as many rows, so no tape is laid for this."""
        batching, world_size = self.pipeline.recipe.batching, self.ranks.current().world_size
        return len(RowPlan(batching, world_size, self.pipeline.train, range(self._rows), True, len))

    def _all_lengths(self) -> Iterator[np.ndarray]:
        for at in range(0, self._size, _CHUNK):
            yield self._lengths_of(np.arange(at, min(at + _CHUNK, self._size)))

    def _find_corpora(self, dataset: MapDataset) -> dict[str, np.ndarray]:
        """The documents of each data set, or with each value of `mix.by`."""
        if isinstance(self._documents, Lengths) and (groups := self._documents._groups):
            return {name: np.flatnonzero(groups.numbers == at) for at, name in enumerate(groups.names)}
        assert isinstance(dataset, NamedDatasets)
        bounds = pairwise(accumulate(map(len, dataset.parts), initial=0))
        return {name: np.arange(*own, dtype=np.uint32) for name, own in zip(dataset.datasets, bounds)}

    def _rows_of_corpora(self, mix: Mix) -> list[int]:
        """An epoch has about as many tokens as all the corpora together."""
        corpora = self._corpora.values()
        totals = np.array([places_in(self._cutter, members, self._lengths_of) for members in corpora])
        shares = shares_of(mix, list(self._corpora), totals)
        if mix.unit == "samples":
            shares = shares * totals / [max(np.count_nonzero(self._lengths_of(members)), 1) for members in corpora]
        rows = shares / shares.sum() * totals.sum() / self._cutter.width
        return [max(round(count), 1) if count else 0 for count in rows]

    def _tape(self, epoch: int) -> Tape:
        recipe = self.pipeline.recipe
        seed = recipe.seed if self.pipeline.train and recipe.batching.shuffle else None
        if self._corpora:
            return mixed_tape(self._cutter, list(self._corpora.values()), self._quotas, self._lengths_of, seed, epoch)
        key = None if seed is None else [seed, epoch]
        return Tape.of(self._cutter, document_order(self._size, key), self._lengths_of, key)

    def _block(self, start: Position, world_size: int) -> RowBlock:
        assert self._store
        if start.epoch not in self._tapes:
            self._tapes.clear()  # its memory is needed for the next
            self._tapes[start.epoch] = self._tape(start.epoch)
        return RowBlock(
            store=self._store,
            rejected=self._rejected,
            tape=self._tapes[start.epoch],
            lengths=self._lengths_of,
            learned=self._learned,
            batching=self.pipeline.recipe.batching,
            world_size=world_size,
        )

    @cached_property
    def identity(self) -> Identity:
        digest = digests.of_arrays(self._all_lengths())
        if self._corpora:
            digest = digests.of_json([digest, list(self._corpora), digests.of_arrays(self._corpora.values())])
        return Identity(settings_of(self.pipeline), self.kind, self._size, digest)
