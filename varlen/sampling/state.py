"""A position as a small, versioned, JSON-safe state.

Version 1 serves data sets, and streams whose buffers hold a fixed number of samples. Version 2 is
for streams whose buffers follow the budget and the ranks, for sharded streams, for `batching.mix`,
and for packed data sets whose plan differs from that of version 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from varlen.errors import VarlenError, brief
from varlen.sampling.progress import BufferMark, Position, ReaderPosition, ShardPosition, whole_number

LATEST_VERSION = 2
REPLICATED, SHARDED = "stream", "sharded stream"
_REMEDY = "Pass what state_dict() gave, unchanged"


class Identity(NamedTuple):
    """What a position is a position in: digests of the recipe and of the lengths, or the kind of stream."""

    recipe: str
    data: str


def write_state(position: Position, identity: Identity, version: int = 1) -> dict[str, object]:
    taken = [{"world_size": size, "steps": steps} for size, steps in position.history]
    state = {"version": version, **identity._asdict(), "epoch": position.epoch, "ended": position.ended, "taken": taken}
    if position.buffer:
        state["buffer"] = _write_mark(position.buffer)
    if position.shard:
        readers = [{**each._asdict(), "buffer": _write_mark(each.buffer)} for each in position.shard.readers]
        state["shard"] = {**position.shard._asdict(), "readers": readers}
    return state


def read_state(state: Mapping[str, object], identity: Identity) -> Position:
    """The position in `state`, if it is one in the same recipe and data."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise VarlenError(f"{brief(state)} is not a varlen state. {_REMEDY}")
    if state["version"] not in range(1, LATEST_VERSION + 1):
        raise VarlenError(
            f"the state has version {brief(state['version'])}, and this varlen reads versions 1 to {LATEST_VERSION}. "
            "Use the varlen that saved it, or a later one"
        )
    try:
        position = _read_position(state)
    except (KeyError, TypeError, AttributeError, VarlenError) as error:
        raise VarlenError(f"the state is damaged ({type(error).__name__}: {error}). {_REMEDY}") from None
    if state.get("recipe") != identity.recipe:
        other = "another recipe (or value of train)"
    elif state.get("data") == identity.data:
        return position
    elif state.get("data") in (REPLICATED, SHARDED) and identity.data in (REPLICATED, SHARDED):
        other = f"sharded={state['data'] == SHARDED}"
    else:
        other = "another data set"
    raise VarlenError(
        f"the state was saved with {other}, so its position means nothing here. "
        "Resume with what it was saved with, or call set_epoch to start an epoch afresh"
    )


def _read_position(state: Mapping[str, Any]) -> Position:
    history = tuple(
        (whole_number("world_size", each["world_size"], 1), whole_number("steps", each["steps"]))
        for each in state["taken"]
    )
    shard = state.get("shard")
    if shard is not None:
        readers = tuple(
            ReaderPosition(_read_mark(each["buffer"]), whole_number("taken", each["taken"]), bool(each["ended"]))
            for each in shard["readers"]
        )
        numbers = {name: whole_number(name, shard[name]) for name in ("rank", "turn", "lap", "repeated", "dropped")}
        shard = ShardPosition(readers=readers, **numbers)
        if len(history) != 1 or shard.turn >= len(readers):
            raise VarlenError("its parts do not fit together")
    epoch = whole_number("epoch", state["epoch"])
    return Position(epoch, history, bool(state["ended"]), _read_mark(state.get("buffer")), shard)


def _write_mark(mark: BufferMark | None) -> dict[str, object] | None:
    return mark and {name: value for name, value in mark._asdict().items() if value or name != "skip"}  # type: ignore[return-value]


def _read_mark(mark: Mapping[str, object] | None) -> BufferMark | None:
    if mark is None:
        return None
    start, size = whole_number("start", mark["start"]), whole_number("size", mark["size"], 1)
    return BufferMark(start, size, str(mark["check"]), mark["source"], whole_number("skip", mark.get("skip", 0)))
