"""What all sources have in common: a position, a state, and passes in step with the other ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from varlen.collate.pipeline import Pipeline
from varlen.loading import digests
from varlen.loading.channel import Channel
from varlen.loading.digests import chosen_keys
from varlen.loading.migrations.states import upgrade_state
from varlen.loading.plan import Delivery
from varlen.loading.position import Place, Position, Progress
from varlen.loading.ranks import Rank, Ranks
from varlen.loading.state import VERSION, Identity, read_state, settings_of, version_of, write_state
from varlen.loading.workers import Job, Run


class PassSpec(NamedTuple):
    """All that a process must know to plan a pass. `number` tells the loader's passes apart."""

    number: int
    start: Position
    rank: Rank

    @property
    def place(self) -> str:
        """Is the same on all ranks if they begin at the same batch."""
        start = self.start
        if start.shard:
            return f"{start.epoch}/{start.shard.taken}"
        done = start.delivered
        return f"{start.epoch}/{digests.of_json([start.buffer and start.buffer.start, done]) if done else 0}"


class Source(ABC):
    """Turns a position into the deliveries that follow it.

    Attributes:
        job: what the loader's workers do with the tasks of `deliveries`.
    """

    kind: ClassVar[str]
    job: Job

    def __init__(self, pipeline: Pipeline, ranks: Ranks) -> None:
        self.pipeline, self.ranks, self.progress = pipeline, ranks, Progress()
        self._passes = 0

    @abstractmethod
    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        """The rest of the epoch. The last delivery's position has `ended`, even if there is no batch at all."""

    @contextmanager
    def new_pass(self, start: Position) -> Iterator[tuple[PassSpec, Channel | None]]:
        self._passes += 1
        # Ranks whose seed or budget differs must still find each other, so that they are told of it.
        topic = f"{self.kind}/{','.join(self.pipeline.recipe.fields)}/{self.pipeline.train}"
        with self.ranks.during_pass(topic) as channel:
            yield PassSpec(self._passes, start, self.ranks.current()), channel

    @cached_property
    def identity(self) -> Identity:
        return Identity(settings_of(self.pipeline), self.kind)

    @cached_property
    def _agreement(self) -> str:
        """What all ranks must have in common."""
        return digests.of_json([self.identity, chosen_keys(self.pipeline.recipe.batching)])

    def state_at(self, position: Place) -> dict[str, Any]:
        return write_state(position.resolve(), self.identity)

    def load_state(self, state: Mapping[str, Any]) -> None:
        if version_of(state) < VERSION:
            state = upgrade_state(state, self.pipeline, self.identity)
        position = read_state(state, self.identity)
        self._check(position)
        self.progress.restore(position)

    def _check(self, position: Position) -> None:  # noqa: B027
        """Refuse a position that this loader cannot go on from."""
