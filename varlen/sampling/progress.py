"""Where a sampler or loader stands, and that position as a small, versioned, JSON-safe state."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from varlen.errors import VarlenError, brief

STATE_VERSION = 1

WorldSizeHistory = tuple[tuple[int, int], ...]
"""How far an epoch has come: a world size and the steps taken with it, for each size it has had."""


class Position(NamedTuple):
    """A point between two batches.

    Attributes:
        ended: the epoch's last batch has been handed over.
        buffer: in a stream, the buffer that `history` count steps in.
    """

    epoch: int = 0
    history: WorldSizeHistory = ()
    ended: bool = False
    buffer: dict[str, Any] | None = None


class Progress:
    """Follows the passes over one data set.

    Attributes:
        start: where the next pass begins. A pass that is given up leaves it as it is, so that a
            look at the first batch, or a batch that was prefetched and thrown away, loses nothing.
        now: just after the last batch that was handed over.
    """

    def __init__(self) -> None:
        self.start = self.now = Position()
        self._restored_end: int | None = None

    def reach(self, position: Position) -> None:
        """Note that the batch before `position` has been handed over."""
        self.now, self._restored_end = position, None
        if position.ended:
            self.start = Position(position.epoch + 1)

    def finish(self, start: Position) -> None:
        """Note that the pass from `start` is over, even if it had no batch to hand over."""
        if self.start is start:
            self.reach(Position(start.epoch, ended=True))

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        if epoch == self._restored_end:
            self.start = self.now
        elif epoch != self.start.epoch:
            self.start = self.now = Position(epoch)
            self._restored_end = None

    def state(self, identity: Mapping[str, str]) -> dict[str, Any]:
        """`now`, with the digests of what it is a position in."""
        epoch, history, ended, buffer = self.now
        steps = [{"world_size": size, "steps": taken} for size, taken in history]
        state = {"version": STATE_VERSION, **identity, "epoch": epoch, "ended": ended, "taken": steps}
        return state if buffer is None else {**state, "buffer": dict(buffer)}

    def restore(self, state: Mapping[str, Any], identity: Mapping[str, str]) -> None:
        """Go to the position in `state`, if it is one in the same recipe and data."""
        position = _read(state)
        for name, what in (("recipe", "recipe (or value of train)"), ("data", "data set")):
            if state.get(name) != identity[name]:
                raise VarlenError(
                    f"the state was saved with another {what}, so its position means nothing here. "
                    "Resume with the one it was saved with, or call set_epoch to start an epoch afresh"
                )
        self.start = position
        self.reach(position)
        self._restored_end = position.epoch if position.ended else None


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """`value` as an int, or an error that names the argument."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise VarlenError(f"{name} is {brief(value)}; expected a whole number of at least {least}")


def _read(state: Mapping[str, Any]) -> Position:
    remedy = "Pass what state_dict() gave, unchanged"
    if not isinstance(state, Mapping) or "version" not in state:
        raise VarlenError(f"{brief(state)} is not a varlen state. {remedy}")
    if state["version"] != STATE_VERSION:
        raise VarlenError(
            f"the state has version {brief(state['version'])}, and this varlen reads version {STATE_VERSION}. "
            "Use the varlen that saved it, or a later one"
        )
    try:
        history = tuple(
            (whole_number("world_size", leg["world_size"], 1), whole_number("steps", leg["steps"]))
            for leg in state["taken"]
        )
        buffer = state.get("buffer")
        if buffer is not None:
            buffer = {
                "start": whole_number("start", buffer["start"]),
                "size": whole_number("size", buffer["size"], 1),
                "check": str(buffer["check"]),
                "source": buffer["source"],
            }
        return Position(whole_number("epoch", state["epoch"]), history, bool(state["ended"]), buffer)
    except (KeyError, TypeError, VarlenError) as error:
        raise VarlenError(f"the state is damaged ({type(error).__name__}: {error}). {remedy}") from None
