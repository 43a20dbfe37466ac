"""Consecutive samples of a stream, measured, from which batches are collated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varlen.batch import Batch
from varlen.collate.measuring import measure_work
from varlen.collate.pipeline import Pipeline
from varlen.io.in_memory import all_rows
from varlen.layout.plan import Pieces
from varlen.loading import digests
from varlen.loading.lengths import joined, planner_inputs
from varlen.loading.streams.copies import content_digest
from varlen.loading.streams.cursor import StreamChunk
from varlen.loading.streams.held import HeldSamples, is_held
from varlen.sampling.items import Items

_PROBES = 8


@dataclass(frozen=True)
class MeasuredSamples:
    """The samples of a stream from the place `start` on. An *item* is a sample, or a piece of a split one.

    Attributes:
        indices: each sample's index, which is unique over all the readers of a sharded stream.
        lengths: by field, each sample's steps.
        kept: whether the recipe keeps each sample.
        parts: the kept samples, after `offset` others that belong to an earlier buffer.
    """

    pipeline: Pipeline
    start: int
    indices: np.ndarray
    lengths: dict[str, np.ndarray]
    kept: np.ndarray
    items: Items
    parts: Sequence[HeldSamples]
    offset: int = 0

    @classmethod
    def measure(cls, pipeline: Pipeline, chunk: StreamChunk, reader: int, readers: int) -> MeasuredSamples:
        samples = chunk.samples
        indices = np.arange(chunk.start, chunk.start + len(samples)) * readers + reader
        work = pipeline.read(samples if isinstance(samples, list) else all_rows(samples), indices.tolist(), 0)
        measured = measure_work(pipeline, work)
        items, held = planner_inputs(pipeline, joined(pipeline, [measured])), HeldSamples.of(pipeline, work, samples)
        return cls(pipeline, chunk.start, indices, measured.lengths, measured.reasons == 0, items, [held])

    @classmethod
    def join(cls, chunks: Sequence[MeasuredSamples], start: int, size: int | None) -> MeasuredSamples:
        """Of consecutive chunks, the samples from `start` to the one that brings the kept items to `size`."""
        first, begin = chunks[0], start - chunks[0].start
        samples = np.concatenate([chunk.item_samples + (chunk.start - first.start) for chunk in chunks])
        reasons = np.concatenate([chunk.items.reasons for chunk in chunks])
        low, end = int(samples.searchsorted(begin)), chunks[-1].stop - first.start
        if size is not None and size <= len(kept_items := np.flatnonzero(reasons[low:] == 0)):
            end = int(samples[low + kept_items[size - 1]]) + 1
        own = slice(low, int(samples.searchsorted(end)))

        def by_sample(arrays: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate(list(arrays))[begin:end]

        def by_item(name: str) -> np.ndarray:
            return np.concatenate([getattr(chunk.items, name) for chunk in chunks], axis=1)[:, own]

        rows = None if first.items.rows is None else by_item("rows")
        pieces_of = samples[own] - begin if first.pipeline.splitting else None
        return cls(
            first.pipeline,
            start,
            by_sample(chunk.indices for chunk in chunks),
            {name: by_sample(chunk.lengths[name] for chunk in chunks) for name in first.lengths},
            by_sample(chunk.kept for chunk in chunks),
            Items(by_item("lengths"), by_item("widths"), reasons[own], rows, pieces_of),
            [part for chunk in chunks if chunk.start - first.start < max(end, 1) for part in chunk.parts],
            int(first.kept[:begin].sum()),
        )

    @property
    def stop(self) -> int:
        return self.start + len(self.indices)

    @property
    def item_samples(self) -> np.ndarray:
        return np.arange(len(self.items)) if self.items.samples is None else self.items.samples

    @property
    def kept_samples(self) -> int:
        return int(self.kept.sum())

    @property
    def kept_items(self) -> int:
        return int((self.items.reasons == 0).sum())

    def collate(self, items: list[int], epoch: int) -> Batch:
        samples, pieces = np.array(items, dtype=np.int64), None
        if (pieces_of := self.items.samples) is not None:
            numbers = samples - pieces_of.searchsorted(pieces_of[samples])
            samples, positions = np.unique(pieces_of[samples], return_inverse=True)
            pieces = Pieces(positions.tolist(), numbers.tolist())
        work = self._held.work(self._places[samples].tolist(), self.indices[samples].tolist(), epoch)
        measured = {name: self.lengths[name][samples].tolist() for name in self._read_again}
        # A batch with no sample only keeps an evaluating rank in time with the others: no cause for a warning.
        return self.pipeline.finish(work, pieces, measured, None if items else [])

    def digest(self, content: bool) -> str:
        """Changes if a sample is missing or out of place. With `content`, it does so where all have one length too."""
        digest = digests.of_arrays([~self.kept, *self.lengths.values()])
        if content and self.kept.any() and not any(np.ptp(each[self.kept]) for each in self.lengths.values()):
            return digest + content_digest(list(map(self._tensor_values, self._probes())), floats=False)
        return digest

    def fingerprint(self) -> str | None:
        """Is the same for two readers only if they read the same samples. None if the samples are all alike."""
        probes = [content_digest(self._held.everything(place), floats=True) for place in self._probes()]
        return digests.of_json([self.digest(False), probes]) if len(set(probes)) > 1 else None

    @cached_property
    def _held(self) -> HeldSamples:
        return HeldSamples.join(self.parts)

    @cached_property
    def _places(self) -> np.ndarray:
        """Each kept sample's place among those that are held."""
        return np.cumsum(self.kept) + (self.offset - 1)

    @cached_property
    def _read_again(self) -> list[str]:
        return [name for name in self.lengths if not is_held(self.pipeline.group_of[name])]

    def _probes(self) -> list[int]:
        return self._places[self.kept][-_PROBES:].tolist()

    def _tensor_values(self, place: int) -> list[object]:
        """A held sample's values in the fields that become tensors."""
        work = self._held.work([place], [0], 0)
        groups = [work.groups[group.name] for group in self.pipeline.groups if group.leader.field.dtype]
        return [list(column.values) for rows in groups for column in rows.columns]
