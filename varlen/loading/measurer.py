"""Measuring a data set in chunks: in workers, divided among ranks, and keeping the tokens on the way."""

from __future__ import annotations

import contextlib
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from varlen._util import internals
from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.errors import NotWrittenWarning
from varlen.forms import ColumnGuard
from varlen.loading import digests
from varlen.loading.cache.token_files import Records, write_tokens
from varlen.loading.cache.tokens import Recorder, TokenStore
from varlen.loading.datasets import MapDataset, SampleReader, size_of
from varlen.loading.lengths import Lengths, lengths_of
from varlen.loading.ranks import Ranks
from varlen.loading.workers import ChunkSize, Job, Workers, chunk_size

_BAR_FROM = 65  # the samples from which a terminal shows progress
_PARTS_FOR_A_RANK = 4  # so that a rank that is fast can take work from one that is slow
_MOST_PARTS = 128  # each has a token file that every rank keeps open
_MOST_IN_A_PART = 400_000  # numbers, which must fit in one message between ranks

OfSamples = Callable[[Pipeline, Sequence[object]], Any]


class MeasuredChunk(NamedTuple):
    indices: Sequence[int]
    lengths: Lengths
    records: Records
    raw: Mapping[str, np.ndarray]


class Measurer(Job):
    """Reads one data set with one pipeline. `options` are a DataLoader's, and `name` is the data set's in a mix.

    Attributes:
        token_fields: those whose tokens are kept. A transform may draw, and must then run in every epoch.
    """

    def __init__(self, pipeline: Pipeline, dataset: MapDataset, options: Mapping[str, object], name: str = "") -> None:
        super().__init__(dataset)
        self.pipeline, self.name, self._options = pipeline, name, options
        self.size, self.reader, self._guard = size_of(dataset), SampleReader(dataset), ColumnGuard(pipeline)
        steady = {field for field, tokenizer in pipeline.tokenizers.items() if not tokenizer.is_random}
        self.token_fields = frozenset(steady - pipeline.transforms.keys())
        self.reader.open_columns(pipeline)

    def run(self, task: tuple[Sequence[int], OfSamples | None]) -> object:
        """Apply the function to the samples at these indices, or without one measure them."""
        indices, function = task
        samples = self.reader.fetch(indices)
        if function:
            return function(self.pipeline, samples)
        self._guard.check(samples, indices, self.name and f"the data set {self.name!r}")
        measured = measure_samples(self.pipeline, samples, indices, recorder := Recorder(self.token_fields))
        return MeasuredChunk(indices, lengths_of(measured), recorder.result(), measured.raw)

    def map(self, function: OfSamples, indices: Sequence[int]) -> Iterator[Any]:
        """What `function` gives for each chunk of these samples."""
        size, workers = chunk_size(self.pipeline), Workers(self, **({} if self.reader.in_memory else self._options))
        return workers._run((indices[start : start + size], function) for start in range(0, len(indices), size))

    def digest_contents(self, values: bool, files: bool) -> tuple[str, ...]:
        """`digests.of_contents` for the whole data set."""
        digest = partial(digests.of_contents, values=values, files=files)
        parts = self.map(digest, range(self.size)) if values or files else ()
        return tuple(digests.of_json(each) if any(each) else "" for each in zip(("", ""), *parts))

    def measure_some(self, most: int, others: Sequence[int] = ()) -> Iterator[MeasuredChunk]:
        """Measure a few samples from all over the data set, and `others`.

        Workers are started only for many samples, or where the data set needs its `worker_init_fn`.
        """
        spread = np.linspace(0, self.size - 1, min(self.size, most, 2 + self.size // 16), dtype=np.int64).tolist()
        indices = sorted({*spread, *others})
        needs_workers = len(indices) > 8 * chunk_size(self.pipeline) or self._options.get("worker_init_fn")
        return self._measure(Workers(self, **(self._options if needs_workers else {})), indices)

    def measure_all(self, ranks: Ranks, stem: Path | None = None) -> tuple[Lengths, bool]:
        """The lengths, and whether all tokens could be written: to files that start with `stem`, or temporary ones."""
        count = self._count_parts(ranks.current().world_size) if ranks.connected else 1
        persist = {"persistent_workers": True} if count > 1 and self._options.get("num_workers") else {}
        workers, own = Workers(self, **self._options, **persist), {}
        is_shown = self.size >= _BAR_FROM and sys.stderr and sys.stderr.isatty()
        with internals.progress_bar("Measuring", self.size) if is_shown else contextlib.nullcontext() as bar:

            def measure_part(number: int) -> tuple[Lengths, bool]:
                indices = range(self.size * number // count, self.size * (number + 1) // count)
                path = stem and Path(f"{stem}-{number + 1}-of-{count}.npy")
                own[number] = self._collect(self._measure(workers, indices, bar), len(indices), path)
                return own[number]

            if not ranks.connected:
                return measure_part(0)
            shared = ranks.share(self._topic(stem), count, lambda number: pickle.dumps(measure_part(number)))
        parts, written = map(list, zip(*map(pickle.loads, shared)))
        for number, (part, _) in own.items():  # a temporary file lasts as long as the object that made it
            parts[number] = replace(parts[number], _tokens=part._tokens)
        return Lengths._concatenate(parts), all(written)

    def _measure(self, workers: Workers, indices: Sequence[int], bar: Any = None) -> Iterator[MeasuredChunk]:
        size = ChunkSize(self.pipeline)

        def tasks() -> Iterator[tuple[Sequence[int], None]]:
            stop = 0
            while stop < (len(indices) or 1):
                start, stop = stop, stop + size.samples
                yield indices[start:stop], None

        for chunk in workers._run(tasks()):
            size.follow(len(chunk.indices), chunk.raw)
            if bar is not None:
                bar.update(len(chunk.indices))
            yield chunk

    def _collect(self, chunks: Iterator[MeasuredChunk], size: int, path: Path | None) -> tuple[Lengths, bool]:
        """`measure_all` for the chunks of one part, which has `size` samples."""
        parts: list[Lengths] = []

        def records() -> Iterator[Records]:
            for chunk in chunks:
                parts.append(chunk.lengths)
                if chunk.records.data:
                    yield chunk.records

        try:
            file = write_tokens(records(), path)
        except OSError as error:
            parts += (chunk.lengths for chunk in chunks)
            if sum(map(len, parts)) < size:  # the error ended the chunks, so it is the data set's own
                raise
            place, remedy = (path.parent, "cache=") if path else (tempfile.gettempdir(), "TMPDIR")
            warnings.warn(
                f"the tokens cannot be written to {place} ({error.strerror or error}), so every epoch will "
                f"tokenize again. Set {remedy} to a folder that exists and has room",
                NotWrittenWarning,
                stacklevel=2,
            )
            return Lengths._concatenate(parts), False
        tokens = TokenStore([file], self.token_fields) if file else None
        return replace(Lengths._concatenate(parts), _tokens=tokens), True

    def _count_parts(self, world_size: int) -> int:
        recipe = self.pipeline.recipe
        wanted = min(_PARTS_FOR_A_RANK * world_size, _MOST_PARTS, self.size // 8)
        numbers = len(recipe.fields) + 32 * len(recipe.batching.distinct)  # a sample may have many values to keep apart
        return max(wanted, 1 + self.size * numbers // _MOST_IN_A_PART)

    def _topic(self, stem: Path | None) -> str:
        """Ranks trust each other's lengths only if all that can be known of their work ahead is the same."""
        probes = [(*chunk.lengths._arrays.values(), chunk.records.entries["check"]) for chunk in self.measure_some(16)]
        data = [self.name, self.size, self.reader.fingerprint, self.digest_contents(self.reader.in_memory, files=False)]
        results = digests.of_arrays(np.concatenate(arrays, axis=-1) for arrays in zip(*probes))
        return f"measure/{digests.of_json([digests.of_lengths(self.pipeline), data, results, stem and stem.name])}"
