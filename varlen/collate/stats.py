"""Statistics that are right in every process, because all workers count in one shared table."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from varlen.errors import REASONS

_ROWS = 257  # row 0 holds the flags, and each of the others is one process's
_OWNER, _SAMPLES, _FIRST_FIELD = 0, 1, 1 + len(REASONS)  # a reason's column is _SAMPLES + its number
_ANY_REJECTED, _WARNED = 0, 1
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
    """

    samples: int
    rejected: int
    drop_rate: float
    reasons: dict[str, int]
    fields: dict[str, FieldStats]


class Counters:
    """A table in shared memory, with a row for each process: nobody waits, and a killed worker holds no lock.

    Forked workers inherit the table and spawned ones receive it. A copy made with plain `pickle` or
    `copy.deepcopy` starts from the same totals and counts on its own.
    """

    def __init__(self, tokenized: Mapping[str, bool], warn_drop_rate: float | None) -> None:
        """`tokenized` says for each sequence field whether it has a tokenizer."""
        table = torch.zeros((_ROWS, _FIRST_FIELD + 4 * len(tokenized)), dtype=torch.int64, device="cpu")
        self.__setstate__((table, dict(tokenized), warn_drop_rate))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._tensor, self._tokenized, self._warn_drop_rate

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._tensor, self._tokenized, self._warn_drop_rate = state
        try:
            self._tensor.share_memory_()
        except RuntimeError as error:
            message = f"varlen's statistics will miss what workers count: there is no shared memory ({error})"
            warnings.warn(message, stacklevel=2)
        self._table: np.ndarray = self._tensor.numpy()
        self._flags = self._row = self._table[0].data
        self._pid = 0

    def _claim_row(self) -> None:
        """Take the first row, from one that the process id picks, that no living process owns."""
        self._pid = pid = os.getpid()
        rows = [1 + (pid + step) % (_ROWS - 1) for step in range(_ROWS - 1)]
        owners = self._table[:, _OWNER]
        row = next((row for row in rows if owners[row] in (0, pid) or _has_ended(int(owners[row]))), rows[0])
        owners[row] = pid
        self._row = self._table[row].data

    def add_batch(self, samples: int, amounts: list[int]) -> None:
        """Count kept samples. `amounts` has each field's cropped samples, real steps, all steps and unknowns."""
        if self._pid != os.getpid():
            self._claim_row()
        row = self._row
        row[_SAMPLES] += samples
        for column, amount in enumerate(amounts, _FIRST_FIELD):
            if amount:
                row[column] += amount
        if self._flags[_ANY_REJECTED] and not self._flags[_WARNED]:
            self._warn_of_drops()

    def add_rejected(self, reasons: Mapping[str, int], samples: int = 0, amounts: list[int] | None = None) -> None:
        """Count rejected samples, together with the kept ones of their batch if they had one."""
        if self._pid != os.getpid():
            self._claim_row()
        rejected = int(sum(reasons.values()))
        for reason, count in reasons.items():
            self._row[_SAMPLES + REASONS.index(reason)] += int(count)
        if rejected and self._warn_drop_rate is not None:
            self._flags[_ANY_REJECTED] = 1
        self.add_batch(samples + rejected, amounts or [])

    def _warn_of_drops(self) -> None:
        totals = self._table[1:, _SAMPLES:_FIRST_FIELD].sum(axis=0)
        if totals[0] >= _WARN_AFTER and totals[1:].sum() / totals[0] > self._warn_drop_rate:
            self._flags[_WARNED] = 1
            stats = self.snapshot()
            warnings.warn(
                f"varlen has rejected {stats.rejected} of {stats.samples} samples, a drop rate of "
                f"{stats.drop_rate:.1%}: {stats.reasons}. Raise length.max or mend the data; "
                f"if this is meant, raise warn_drop_rate, which is {self._warn_drop_rate}",
                stacklevel=2,
            )

    def snapshot(self) -> Stats:
        totals = self._table[1:].sum(axis=0).tolist()
        samples = totals[_SAMPLES]
        reasons = {name: count for name, count in zip(REASONS[1:], totals[_SAMPLES + 1 :]) if count}
        rejected = sum(reasons.values())
        fields = {}
        for at, (name, tokenized) in enumerate(self._tokenized.items()):
            cropped, real, steps, unknown = totals[_FIRST_FIELD + 4 * at :][:4]
            unknown_rate = unknown / max(real, 1) if tokenized else None
            fields[name] = FieldStats(cropped, (steps - real) / max(steps, 1), unknown_rate)
        return Stats(samples, rejected, rejected / max(samples, 1), reasons, fields)

    def reset(self) -> None:
        self._table[0] = 0
        self._table[1:, _SAMPLES:] = 0


def _has_ended(pid: int) -> bool:
    if os.name != "posix":  # elsewhere os.kill cannot merely ask
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
