"""The DataLoader whose workers measure and collate. It gives them tasks, where torch would give them indices."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.loading.failures import WorkerFailure

_TOKENS_IN_A_CHUNK = 1 << 20

Run = Callable[[Iterable[Any]], Generator[Any, None, None]]
"""Hands tasks to the workers, and gives their results in order."""


def chunk_size(pipeline: Pipeline) -> int:
    """How many samples are read at a time, which the recipe's heaviest kind decides."""
    return min(each.kind.samples_per_read for each in pipeline.fields.values())


class ChunkSize:
    """How many samples to measure next, so that a chunk holds about a million tokens however long they are.

    It starts small and follows the samples that were seen last. Media is read by its headers, at the usual size.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        kinds = {name: each.kind for name, each in pipeline.fields.items() if each.kind.sequence}
        self._texts = [name for name, kind in kinds.items() if kind.tokenized]
        self._most = chunk_size(pipeline)
        if len(self._texts) == len(kinds) and not (pipeline.tokenizers or pipeline.transforms):
            self._most *= 8  # ids that are given cost so little that larger chunks pay
        self.samples = min(self._most, 8) if self._texts else self._most

    def follow(self, samples: int, raw: Mapping[str, np.ndarray]) -> None:
        """`raw` has, by field, the lengths before truncation of so many samples."""
        tokens = sum(int(raw[name].sum()) for name in self._texts)
        if samples:
            self.samples = max(1, min(self._most, 8 * self.samples, _TOKENS_IN_A_CHUNK * samples // max(tokens, 1)))


class Job:
    """What a worker does with each task. To torch the job is the data set.

    Attributes:
        dataset: the user's, which `get_worker_info().dataset` gives, as their code expects.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def run(self, task: Any) -> Any:
        raise NotImplementedError

    def run_all(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """In the loader's own process, where a job can see the tasks to come."""
        return map(self.run, tasks)

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        init(worker)

    def __getitem__(self, task: object) -> object:
        try:
            return self.run(task)
        except Exception as error:
            if get_worker_info() is None:
                raise
            return WorkerFailure(error)


class Workers(DataLoader[Any]):
    """Runs a job on each task of a pass, in order. Task `i` goes to worker `i % num_workers`."""

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, batch_size=None, sampler=(), **options)  # type: ignore[arg-type]
        vars(self)["dataset"] = job.dataset
        self._job = job
        self._idle: tuple[Iterator[object] | None, _Tasks] | None = None  # persistent workers that serve no pass

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_idle": None}

    def _run(self, tasks: Iterable[object], seed: int = 0) -> Generator[Any, None, None]:
        """Each task's result. `seed` starts the workers' own generators. Passes that overlap share no workers."""
        if not (self.num_workers or self.pin_memory):
            yield from self._job.run_all(iter(tasks))  # torch's iterator would cost as much as collating a small batch
            return
        (idle, sampler), self._idle = self._idle or (None, _Tasks()), None
        sampler.tasks = tasks
        results = internals.start_iterator(
            self,
            idle,
            dataset=self._job,
            sampler=sampler,
            batch_sampler=None,
            collate_fn=_unchanged,
            worker_init_fn=_WorkerInit(self.worker_init_fn),
            # A generator of its own, or starting a pass would use up a draw of the training loop's.
            generator=self.generator or torch.Generator().manual_seed(seed),
        )
        try:
            for result in results:
                if isinstance(result, WorkerFailure):
                    raise result.exception()
                yield result
        finally:
            sampler.tasks = ()
            if self.persistent_workers and self._idle is None:
                self._idle = results, sampler
            del results  # or an exception's traceback would keep the workers running


class _Tasks:
    """A sampler that gives the tasks of the current pass."""

    tasks: Iterable[object] = ()

    def __iter__(self) -> Iterator[object]:
        return iter(self.tasks)


@dataclass
class _WorkerInit:
    init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        job = info.dataset
        internals.replace_worker_dataset(job.dataset)
        if self.init:
            job.start_worker(self.init, worker)


def _unchanged(result: object) -> object:
    return result
