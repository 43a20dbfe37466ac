"""Consecutive samples of a stream, measured, from which batches are collated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from varlen.batch import Batch
from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.loading import digests
from varlen.loading.feeds import collate
from varlen.loading.lengths import Lengths, joined, measured_by, planner_inputs, promised
from varlen.loading.streams.copies import content_digest
from varlen.sampling.items import Items

_PROBES = 8


@dataclass(frozen=True)
class Stretch:
    """The samples of a stream from the place `start` on.

    Attributes:
        samples: None for each that is rejected.
        indices: each sample's index, which is unique over all the readers of a sharded stream.
    """

    pipeline: Pipeline
    start: int
    samples: list[Any]
    indices: np.ndarray
    lengths: Lengths

    @classmethod
    def measure(cls, pipeline: Pipeline, samples: Any, start: int, reader: int, readers: int) -> Stretch:
        indices = np.arange(start, start + len(samples)) * readers + reader
        lengths = joined(pipeline, [measure_samples(pipeline, samples, indices.tolist())])
        kept = [None if rejected else sample for sample, rejected in zip(samples, lengths.rejected.tolist())]
        return cls(pipeline, start, kept, indices, lengths)

    @classmethod
    def join(cls, parts: Sequence[Stretch], start: int, size: int | None) -> Stretch:
        """Of consecutive parts, the samples from `start` to the one that brings the kept items to `size`."""
        first = parts[0]
        codes = np.concatenate([part.lengths._codes for part in parts])
        begin = start - first.start
        end = len(codes) if size is None else begin + int(np.searchsorted(np.cumsum(codes[begin:] == 0), size)) + 1
        by_field = {
            name: np.concatenate([part.lengths[name] for part in parts])[begin:end] for name in first.lengths.fields
        }
        samples = [sample for part in parts for sample in part.samples][begin:end]
        indices = np.concatenate([part.indices for part in parts])[begin:end]
        return cls(first.pipeline, start, samples, indices, measured_by(first.pipeline, by_field, codes[begin:end]))

    @property
    def stop(self) -> int:
        return self.start + len(self.indices)

    @cached_property
    def items(self) -> Items:
        return planner_inputs(self.pipeline, self.lengths)

    @property
    def kept_samples(self) -> int:
        return int((~self.lengths.rejected).sum())

    @property
    def kept_items(self) -> int:
        return self.kept_samples

    def collate(self, items: list[int], epoch: int) -> Batch:
        samples = [self.samples[item] for item in items]
        return collate(self.pipeline, samples, self.indices[items].tolist(), epoch, promised(self.lengths, items))

    def digest(self, content: bool) -> str:
        """Changes if a sample is missing or out of place. With `content`, it does so where all have one length too."""
        lengths = [self.lengths[name] for name in self.lengths.fields]
        digest = digests.of_arrays([self.lengths.rejected, *lengths])
        kept = ~self.lengths.rejected
        if content and kept.any() and not any(np.ptp(each[kept]) for each in lengths):
            return digest + content_digest([self._values(sample) for sample in self._probes()], floats=False)
        return digest

    def fingerprint(self) -> str | None:
        """Is the same for two readers only if they read the same samples. None if the samples are all alike."""
        probes = [content_digest(sample, floats=True) for sample in self._probes()]
        return digests.of_json([self.digest(False), probes]) if len(set(probes)) > 1 else None

    def _probes(self) -> list[Any]:
        return [self.samples[at] for at in np.flatnonzero(~self.lengths.rejected)[-_PROBES:]]

    def _values(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return [sample.get(field.key) for field in self.pipeline.recipe.fields.values() if field.dtype]
