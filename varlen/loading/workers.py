"""Running jobs on a user's data set in DataLoader workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError

# Samples that are read at a time, by the heaviest kind in the recipe. Any other kind counts as audio.
_CHUNKS = {"image": 8, "audio": 64, "text": 512, "sequence_label": 512, "label": 512, "meta": 512}


def chunk_size(pipeline: Pipeline) -> int:
    return min(_CHUNKS.get(field.kind, _CHUNKS["audio"]) for field in pipeline.recipe.fields.values())


class Job(ABC):
    """What a worker does with each ticket. To its DataLoader it is the data set, and tickets are indices."""

    def __init__(self, pipeline: Pipeline, dataset: Any) -> None:
        self.pipeline, self.dataset = pipeline, dataset

    @abstractmethod
    def run(self, ticket: Any) -> Any: ...

    def __getitem__(self, ticket: Any) -> Any:
        try:
            return self.run(ticket)
        except VarlenError as error:
            if get_worker_info() is None:
                raise
            return error  # raised in a worker, it would arrive as text, without its field and index

    def fetch(self, indices: Sequence[int]) -> list[Any]:
        if indices and getattr(self.dataset, "__getitems__", None):
            return list(self.dataset.__getitems__(list(indices)))
        return [self.dataset[index] for index in indices]

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        init(worker)


class Workers:
    """A DataLoader that runs a job on each of a pass's tickets, in order, with the user's options."""

    def __init__(self, job: Job, **options: Any) -> None:
        # A generator of its own, or starting a pass would use up a draw of the training loop's.
        self._own_generator = None if options.get("generator") else torch.Generator()
        options["generator"] = self._own_generator or options["generator"]
        options["worker_init_fn"] = _WorkerInit(options.get("worker_init_fn"))
        self._tickets = _Tickets()
        self._loader: DataLoader[Any] = DataLoader(
            job,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_as_it_is,
            **options,
        )

    def run(self, tickets: Iterable[Any], seed: int = 0) -> Iterator[Any]:
        """Each ticket's result. `seed` starts the workers' own random generators."""
        self._tickets.items = tickets
        if self._own_generator:
            self._own_generator.manual_seed(seed)
        persistent = getattr(self._loader._iterator, "_workers", ())
        if not all(worker.is_alive() for worker in persistent):
            self._loader._iterator = None  # one was killed in an earlier pass: start new ones
        for result in self._loader:
            if isinstance(result, VarlenError):
                raise result
            yield result


class _Tickets:
    items: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


@dataclass
class _WorkerInit:
    """Makes `get_worker_info().dataset` the user's data set, as their code expects."""

    init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        job = info.dataset
        object.__setattr__(info, "dataset", job.dataset)
        if self.init:
            job.start_worker(self.init, worker)


def _as_it_is(result: Any) -> Any:
    return result
