"""Running jobs on a user's data set, in DataLoader workers or in this process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.loading.failures import WorkerFailure

Task = TypeVar("Task")
Result = TypeVar("Result")


def chunk_size(pipeline: Pipeline) -> int:
    """How many samples are read at a time, which the recipe's heaviest kind decides."""
    return min(each.kind.samples_per_read for each in pipeline.fields.values())


class Job(ABC, Generic[Task, Result]):
    """What a worker does with each task. To its DataLoader the job is the data set, and tasks are indices."""

    def __init__(self, pipeline: Pipeline, dataset: Any) -> None:
        self.pipeline, self.dataset = pipeline, dataset

    @abstractmethod
    def run(self, task: Task) -> Result: ...

    def __getitem__(self, task: Task) -> Result | WorkerFailure:
        try:
            return self.run(task)
        except Exception as error:
            if get_worker_info() is None:
                raise
            return WorkerFailure(error)

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        init(worker)


class Workers(Generic[Task, Result]):
    """Runs a job on each task of a pass, in order, with the user's DataLoader options.

    Task `i` of a pass goes to worker `i % num_workers`. Passes may overlap: each has workers of its own.
    """

    def __init__(self, job: Job[Task, Result], **options: object) -> None:
        self._job, self._options = job, options
        self._idle: _Pool | None = None

    def run(self, tasks: Iterable[Task], seed: int = 0) -> Generator[Result, None, None]:
        """Each task's result. `seed` starts the workers' own random generators."""
        if not (self._options.get("num_workers") or self._options.get("pin_memory")):
            yield from map(self._job.run, tasks)  # a DataLoader would cost as much as collating a small batch
            return
        pool, self._idle = self._idle or _Pool(self._job, self._options), None
        try:
            for result in pool.start(tasks, seed):
                if isinstance(result, WorkerFailure):
                    raise result.exception()
                yield result
        finally:
            self._idle = self._idle or pool


class _Pool:
    """A DataLoader that serves one pass at a time."""

    def __init__(self, job: Job[Task, Result], options: Mapping[str, Any]) -> None:
        # A generator of its own, or starting a pass would use up a draw of the training loop's.
        self._own_generator = None if options.get("generator") else torch.Generator()
        self._tasks = _Tasks()
        options = {
            **options,
            "generator": self._own_generator or options["generator"],
            "worker_init_fn": _WorkerInit(options.get("worker_init_fn")),
        }
        self._loader: DataLoader[object] = DataLoader(
            job,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            **options,
        )

    def start(self, tasks: Iterable[object], seed: int) -> Iterator[Any]:
        self._tasks.replace(tasks)
        if self._own_generator:
            self._own_generator.manual_seed(seed)
        internals.forget_dead_workers(self._loader)
        return iter(self._loader)


class _Tasks:
    """A sampler that gives the tasks of the current pass."""

    def __init__(self) -> None:
        self._tasks: Iterable[object] = ()

    def replace(self, tasks: Iterable[object]) -> None:
        self._tasks = tasks

    def __iter__(self) -> Iterator[object]:
        return iter(self._tasks)


@dataclass
class _WorkerInit:
    """Makes `get_worker_info().dataset` the user's data set, as their code expects."""

    init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        job = info.dataset
        internals.replace_worker_dataset(job.dataset)
        if self.init:
            job.start_worker(self.init, worker)


def _unchanged(result: Result) -> Result:
    return result
