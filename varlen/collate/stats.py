"""Statistics that are right in every process, because all workers count in shared memory."""

from __future__ import annotations

import mmap
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch

from varlen.errors import REASONS

_ROWS = 257  # row 0 holds the flags, and each of the others is one process's
_LOOK_DUE, _WARNED = 0, 1  # the drop rate must be looked at; it was warned of
_WARN_AFTER = 200


@dataclass(frozen=True)
class FieldStats:
    """One sequence field's totals.

    Attributes:
        cropped: samples that the policy shortened.
        padding_rate: the share of the steps given out that were padding.
        unknown_rate: the share of real tokens that were the unknown token; None without a tokenizer.
    """

    cropped: int
    padding_rate: float
    unknown_rate: float | None


@dataclass(frozen=True)
class Stats:
    """Totals over all workers since the collator was built or its statistics were reset.

    Attributes:
        samples: all samples seen, the rejected ones included.
        drop_rate: `rejected / samples`.
        reasons: how many were rejected, for each reason that occurred.
        pieces: the pieces that were given out. Unless a field splits, each kept sample is one.
    """

    samples: int
    rejected: int
    drop_rate: float
    reasons: dict[str, int]
    fields: dict[str, FieldStats]
    pieces: int = 0


# A row's columns: its process, pieces, samples, each reason for a rejection, and then each field's counts.
_OWNER, _PIECES, _SAMPLES = 0, 1, 2
_FIRST_FIELD = _SAMPLES + len(REASONS)
_FIELD_COUNTS = 4  # real steps, all steps, cropped samples and unknown tokens


class Counters:
    """Tables in shared memory, with a row for each process: nobody waits, and a killed worker holds no lock.

    The first table is anonymous memory, which forked workers inherit and which needs no file descriptor. A second,
    which can be sent, is added for the first spawned worker. A copy made with plain `pickle` or `copy.deepcopy`
    starts from the same totals and counts on its own.

    Args:
        tokenized: for each sequence field, whether it has a tokenizer.
        totals: what a copy starts from.
        shared: in a spawned worker, the table to count in.
    """

    def __init__(
        self,
        tokenized: Mapping[str, bool],
        warn_drop_rate: float | None,
        totals: np.ndarray | None = None,
        shared: torch.Tensor | None = None,
    ) -> None:
        self._tokenized, self._warn_drop_rate, self._shared = dict(tokenized), warn_drop_rate, shared
        shape = (_ROWS, _FIRST_FIELD + _FIELD_COUNTS * len(tokenized))
        table = (
            np.ndarray(shape, np.int64, mmap.mmap(-1, 8 * shape[0] * shape[1])) if shared is None else shared.numpy()
        )
        if totals is not None:
            table[0], table[1, _PIECES:] = totals[0], totals[1, _PIECES:]
        self._tables: list[np.ndarray] = []
        self._count_in(table)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return Counters, (self._tokenized, self._warn_drop_rate, np.stack([self._tables[-1][0], self._totals()]))

    def _reduce_for_worker(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        if self._shared is None:
            try:
                self._shared = torch.zeros(self._tables[0].shape, dtype=torch.int64, device="cpu").share_memory_()
            except RuntimeError as error:
                message = f"varlen's statistics will miss what workers count: there is no shared memory ({error})"
                warnings.warn(message, stacklevel=2)
                return self.__reduce__()
            self._shared[0] = torch.from_numpy(self._tables[0][0])
            self._count_in(self._shared.numpy())
        return Counters, (self._tokenized, self._warn_drop_rate, None, self._shared)

    def _count_in(self, table: np.ndarray) -> None:
        self._tables.append(table)
        self._flags = self._row = table[0].data
        self._pid = 0

    def _claim_row(self) -> memoryview:
        """Take the first row, from one that the process id picks, that no living process owns."""
        self._pid = pid = os.getpid()
        rows = [1 + (pid + offset) % (_ROWS - 1) for offset in range(_ROWS - 1)]
        owners = self._tables[-1][:, _OWNER]
        row = next((row for row in rows if owners[row] in (0, pid) or _has_ended(int(owners[row]))), rows[0])
        owners[row] = pid
        self._row = self._tables[-1][row].data
        return self._row

    def add_batch(self, samples: int, pieces: int, fields: Sequence[int]) -> None:
        """Count a batch's samples and pieces. `fields` has the counts of each sequence field, one after another."""
        row = self._row if self._pid == os.getpid() else self._claim_row()
        row[_SAMPLES] += samples
        row[_PIECES] += pieces
        for column, count in enumerate(fields, _FIRST_FIELD):
            if count:
                row[column] += count
        if self._flags[_LOOK_DUE] and not self._flags[_WARNED]:
            self._warn_of_drops()

    def add_rejected(self, reasons: Mapping[str, int]) -> None:
        """Count rejected samples, by their reasons."""
        row = self._row if self._pid == os.getpid() else self._claim_row()
        for reason, count in reasons.items():
            row[_SAMPLES + REASONS.index(reason)] += int(count)
            self._flags[_LOOK_DUE] = self._warn_drop_rate is not None
        self.add_batch(int(sum(reasons.values())), 0, ())

    def _totals(self) -> np.ndarray:
        return np.sum([table[1:].sum(axis=0) for table in self._tables], axis=0)

    def _warn_of_drops(self) -> None:
        stats = self.snapshot()
        self._flags[_LOOK_DUE] = stats.samples < _WARN_AFTER  # after that, only a rejection can raise the rate
        if stats.samples >= _WARN_AFTER and stats.drop_rate > (self._warn_drop_rate or 0):
            self._flags[_WARNED] = 1
            warnings.warn(
                f"varlen has rejected {stats.rejected} of {stats.samples} samples, a drop rate of "
                f"{stats.drop_rate:.1%}: {stats.reasons}. Raise length.max or fix the samples. "
                f"If this is intended, raise warn_drop_rate, which is {self._warn_drop_rate}",
                stacklevel=2,
            )

    def snapshot(self) -> Stats:
        totals = self._totals()
        samples, *rejections = totals[_SAMPLES:_FIRST_FIELD].tolist()
        reasons = {name: count for name, count in zip(REASONS[1:], rejections) if count}
        rejected = sum(reasons.values())
        by_field = totals[_FIRST_FIELD:].reshape(-1, _FIELD_COUNTS).tolist()
        fields = {
            name: FieldStats(cropped, (steps - real) / max(steps, 1), unknown / max(real, 1) if tokenized else None)
            for (name, tokenized), (real, steps, cropped, unknown) in zip(self._tokenized.items(), by_field)
        }
        return Stats(samples, rejected, rejected / max(samples, 1), reasons, fields, int(totals[_PIECES]))

    def reset(self) -> None:
        for table in self._tables:
            table[0] = 0
            table[1:, _PIECES:] = 0


def _has_ended(pid: int) -> bool:
    if os.name != "posix":  # elsewhere os.kill cannot merely ask
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


ForkingPickler.register(Counters, Counters._reduce_for_worker)
