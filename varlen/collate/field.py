"""One field's way from a planned column to its keys of the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import storage_dtype
from varlen._util.draws import Draws
from varlen.collate import taking
from varlen.collate.derive import EXTRAS, Scene, present
from varlen.collate.fill import BadSamples, Filled, Writer
from varlen.collate.memory import to_tensor
from varlen.collate.targets import Causal, Masked
from varlen.kinds import Kind
from varlen.layout.columns import Column, Faults, Plan, each
from varlen.layout.place import Placement


class Laid:
    """A field once it is filled: what its followers take from it, and what the statistics count."""

    __slots__ = ("column", "filled", "place", "plan", "unknown")

    def __init__(self, column: Column, plan: Plan, place: Placement) -> None:
        self.column = column
        self.plan = plan
        self.place = place
        self.filled: Filled | None = None
        self.unknown = 0


class FieldLayout:
    """Fills one field and derives its extras. `shift` says that it, or its leader, gives shifted inputs."""

    def __init__(self, kind: Kind, shift: bool, train: bool) -> None:
        field, tokenizer = kind.field, kind.tokenizer
        self._kind = kind
        self._name = field.name
        self._shift = shift
        self._bfloat16 = field.dtype == "bfloat16"
        self._writer = Writer(kind)
        self._targets: Causal | Masked | None = None
        if targets := field.targets:
            self._targets = Masked(kind, targets, train) if targets.objective == "masked" else Causal(kind, targets)
        has_types = bool(tokenizer and tokenizer.has_token_types)
        self._extras = [(key, extra) for key, extra in field.extras.items() if extra != "own_token_types" or has_types]
        # GPT-2 calls its end-of-text token unknown, though it has no unknown text.
        known = tokenizer is None or tokenizer.unk in (tokenizer.pad, tokenizer.bos, tokenizer.eos)
        self.unknown = None if known else getattr(tokenizer, "unk", None)

    def lay(self, batch: dict[str, Any], column: Column, leader: Laid, draws: Draws, positions: Sequence[int]) -> Laid:
        """Add a sequence field's keys to `batch`. `leader` is the field's own, not yet filled, unless it follows."""
        plan, place = leader.plan, leader.place
        laid, values, whole = leader, self._kept(column, leader.column, plan), True
        if column is not leader.column:
            laid = Laid(column, plan, place)
            whole = all(own or not steps for own, steps in zip(column.lengths, leader.column.lengths))
        inputs = taking.shifted(values, 0) if self._shift else values
        laid.filled = filled = self._writer.write(inputs, place, whole, leader.filled)
        if self.unknown is not None:
            laid.unknown = int(np.count_nonzero(filled.grid[place.mask] == self.unknown))
        scene = Scene(self._kind, self._writer.allocator, leader.column, column.absent, plan, place, filled)
        if self._targets:
            scene.targets = self._targets.make(filled.grid, values, plan, place, draws, positions)
        batch[self._name] = self._tensor(filled.out)
        for key, extra in self._extras:
            value = EXTRAS[extra](scene)
            batch[key] = to_tensor(value) if type(value) is np.ndarray else value
        return laid

    def lay_singles(self, batch: dict[str, Any], column: Column) -> None:
        """Add the keys of a field with one value for each sample, which is written as a sequence of one step."""
        if self._kind.field.dtype is None:
            batch[self._name] = [None if at in column.absent else value for at, value in enumerate(column.values)]
        else:
            ones = [1] * len(column.values)
            filled = self._writer.write(column.values, Placement(ones, ones, 1, False), not column.absent)
            batch[self._name] = self._tensor(filled.out).squeeze_(1)
        for key, _ in self._extras:
            batch[key] = to_tensor(present(len(column.values), column.absent))

    def try_out(self, column: Column, leader: Column, plan: Plan | None) -> None:
        """Raise `BadSamples` for what fill would find wrong with the kept values that are in memory."""
        faults: Faults = {}
        if self._kind.field.dtype:
            each(self._writer.try_out, self._kept(column, leader, plan) if plan else column.values, faults, None)
        if faults:
            raise BadSamples(faults)

    def _kept(self, column: Column, leader: Column, plan: Plan) -> list[Any]:
        if column is leader:
            return taking.kept_values(column, plan)
        faults: Faults = {}
        dtype = storage_dtype(self._kind.field.dtype)
        values = taking.followed_values(column, leader, plan, dtype, self._kind.pad, faults)
        if faults:
            raise BadSamples(faults)
        return values

    def _tensor(self, data: np.ndarray) -> Tensor:
        return to_tensor(data).bfloat16() if self._bfloat16 else to_tensor(data)
