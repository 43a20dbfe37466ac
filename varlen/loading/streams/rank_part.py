"""What one rank hands over in an epoch of a sharded stream."""

from __future__ import annotations

import numpy as np

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.channel import Channel
from varlen.loading.streams.readers import RankReaders, ReaderBatch

_NO_REASONS = np.zeros(0, dtype=np.uint8)


class RankPart:
    """A rank's own batches and, after them, what it fills the epoch with. It reads one of its own ahead.

    Attributes:
        position: just after the batch that was taken last.
    """

    def __init__(
        self, pipeline: Pipeline, readers: RankReaders, epoch: int, channel: Channel | None, name: str
    ) -> None:
        self._pipeline, self._readers, self._epoch, self._channel, self._name = pipeline, readers, epoch, channel, name
        self.position = readers.position
        self._rejected: list[np.ndarray] = []
        self._fingerprints: set[str] = set()
        self._dropped = self.position.dropped
        self._ahead = None if self.position.lap else self._next_own()

    @property
    def batches_left(self) -> int:
        """How many more of its own the rank is known to have. If it is 0, there are none."""
        return 0 if self._ahead is None else 1 + self._readers.batches_left

    @property
    def items_left(self) -> int:
        """The samples that are read and not yet taken."""
        ahead = 0 if self._ahead is None else self._ahead.batch.size + self._readers.items_left  # type: ignore[union-attr]
        return ahead + self._dropped - self.position.dropped

    def take(self) -> Batch | None:
        if self._ahead is not None:
            answer, self.position = self._ahead, self._readers.position._replace(dropped=self._dropped)
            self._rejected.append(answer.rejected)
            self._ahead = self._next_own()
            return answer.batch
        if not self._pipeline.train:
            return self._pipeline.collate([], indices=[], epoch=self._epoch, report=[])
        if (batch := self._next_repeat()) is None:
            self._readers.next_lap()
            batch = self._next_repeat()
        if batch is None:
            raise VarlenError(
                "the sharded stream gave no samples when it was read again, so this rank has none to repeat. "
                "Let its __iter__ start over, or set batching.uneven to drop"
            )
        repeated = self.position.repeated + batch.size
        self.position = self._readers.position._replace(repeated=repeated, dropped=self.position.dropped)
        return batch

    def take_rejected(self) -> np.ndarray:
        rejected, self._rejected = self._rejected or [_NO_REASONS], []
        return rejected[0] if len(rejected) == 1 else np.concatenate(rejected)

    def _next_own(self) -> ReaderBatch | None:
        while answer := self._readers.next():
            self._dropped += answer.dropped
            if answer.fingerprint:
                self._check_unique(answer.fingerprint)
            if answer.batch is not None:
                return answer
            self._rejected.append(answer.rejected)
        return None

    def _next_repeat(self) -> Batch | None:
        while answer := self._readers.next():
            if answer.batch is not None:
                return answer.batch
        return None

    def _check_unique(self, fingerprint: str) -> None:
        rank, channel = str(self.position.rank), self._channel
        first = channel.store.compare_set(f"{self._name}/part/{fingerprint}", "", rank).decode() if channel else rank
        if first != rank or fingerprint in self._fingerprints:
            who, remedy = ("workers", "get_worker_info()") if first == rank else ("ranks", "its rank")
            message = (
                f"the stream gives two {who} the same samples, so they would be repeated. With sharded=True it must "
                f"choose its own part by {remedy}, as WebDataset's split_by_node and split_by_worker do. "
                "Or leave out sharded=True, and build_loader splits it"
            )
            raise channel.fail(message) if channel else VarlenError(message)
        self._fingerprints.add(fingerprint)
