"""A position as a versioned, JSON-safe state, with what it is a position in.

A state lists the items that were delivered, so it does not depend on the plan that delivered them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_type_hints

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError, brief
from varlen.loading import bitmaps, digests
from varlen.loading.digests import chosen_keys
from varlen.loading.position import BufferMark, Delivered, Position, ShardPosition, StreamMark, whole_number

VERSION = 3
REMEDY = "Resume with what it was saved with, or leave the loader's state out and call set_epoch to start an epoch"
_UNCHANGED = "Pass what state_dict() gave, unchanged"
_LONGEST_VALUE = 60
# The parts of a position, by their names in a state.
_PARTS = {
    "delivered": Delivered,
    "buffer": BufferMark,
    "streams": StreamMark,
    "shard": ShardPosition,
    "readers": Position,
}


class Identity(NamedTuple):
    """What must be the same when a state is loaded. The ranks, the workers and the budget need not be.

    Attributes:
        settings: by key, the recipe's values that decide which items an epoch holds and what is in them.
        source: "data set", "stream" or "sharded stream".
        samples, lengths: of a data set, its size and a digest of its lengths.
    """

    settings: Mapping[str, object]
    source: str
    samples: int | None = None
    lengths: str | None = None


def settings_of(pipeline: Pipeline) -> dict[str, object]:
    """A tokenizer counts by what it does to a fixed text, so that a state outlives new versions of libraries."""
    recipe, batching = pipeline.recipe, chosen_keys(pipeline.recipe.batching)
    selecting = ["by", "packing"]
    if pipeline.train:
        selecting += ["mix", "bucket_shares"]
    if "bucket_shares" in batching:
        selecting.append("buckets")
    if "packing" in batching:  # the items are then rows of this width
        selecting += ["pack", "shuffle", "isolate"]
    if "mix" in batching:
        selecting.append("shuffle")
    fields = {name: chosen_keys(field, digests.UNREAD) for name, field in recipe.fields.items()}
    for name, tokenizer in pipeline.tokenizers.items():
        fields[name]["tokenizer"] = f"#{digests.of_json(digests.behavior_of(tokenizer))}"
    chosen = {key: batching[key] for key in selecting if key in batching}
    return dict(_flattened({"seed": recipe.seed, "train": pipeline.train, "fields": fields, "batching": chosen}, ""))


def _flattened(section: Mapping[str, object], path: str) -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{path}{key}.")
        else:
            text = json.dumps(value, default=str)
            yield f"{path}{key}", text if len(text) <= _LONGEST_VALUE else f'"#{digests.of_json(value)}"'


def write_state(position: Position, identity: Identity) -> dict[str, Any]:
    known = {name: value for name, value in identity._asdict().items() if value is not None}
    where = {"epoch": position.epoch, "ended": position.ended} | ({} if position.ended else _written(position))
    return {"version": VERSION, **known, "settings": dict(identity.settings), **where}


def version_of(state: object) -> int:
    if not isinstance(state, Mapping) or "version" not in state:
        raise VarlenError(f"{brief(state)} is not a varlen state. {_UNCHANGED}")
    if state["version"] not in range(1, VERSION + 1):
        raise VarlenError(
            f"the state has version {brief(state['version'])}, and this varlen reads versions 1 to {VERSION}. "
            "Upgrade varlen to the version that saved it"
        )
    return int(state["version"])


def damaged(error: Exception) -> VarlenError:
    return VarlenError(f"the state is damaged ({type(error).__name__}: {error}). {_UNCHANGED}")


def read_state(state: Mapping[str, Any], identity: Identity) -> Position:
    """The position in a state of today's version, if it is one in the same recipe and data."""
    try:
        parts = {name: state[name] for name in _PARTS if name in state}
        position = _read(Position, {"epoch": state["epoch"], "ended": bool(state["ended"]), **parts})
        saved = Identity(dict(state["settings"]), state["source"], state.get("samples"), state.get("lengths"))
    except (KeyError, TypeError, ValueError, AttributeError, VarlenError) as error:
        raise damaged(error) from None
    if difference := _difference(saved, identity):
        raise VarlenError(f"this checkpoint was saved with {difference}. {REMEDY}")
    return position


def _difference(saved: Identity, now: Identity) -> str | None:
    changes = [
        _change(key, saved.settings.get(key, "unset"), now.settings.get(key, "unset"))
        for key in {**saved.settings, **now.settings}
        if saved.settings.get(key) != now.settings.get(key)
    ]
    if changes:
        return f"a different recipe: {'; '.join(changes[:5])}"
    if saved.source != now.source:
        return f"different data: it read a {saved.source}, and this loader reads a {now.source}"
    if saved.samples != now.samples:
        return f"different data: the data set had {saved.samples} samples and now has {now.samples}"
    if saved.lengths != now.lengths:
        return "different data: the samples' lengths have changed, or their order"
    return None


def _change(key: str, saved: object, now: object) -> str:
    is_digest = any(str(value).startswith('"#') for value in (saved, now))
    return f"{key} has changed" if is_digest else f"{key} was {saved} and is now {now}"


def _written(record: Any) -> dict[str, object]:
    """A position or a part of one, without the values that are its defaults."""
    written = {
        name: value for name, value in record._asdict().items() if value != record._field_defaults.get(name, ...)
    }
    for name in written.keys() & _PARTS:
        part = tuple(each.resolve() for each in written[name]) if name == "readers" else written[name]
        written[name] = list(map(_written, part)) if type(part) is tuple else _written(part)
    return written


def _read(kind: Any, section: Mapping[str, Any]) -> Any:
    """The inverse of `_written`."""
    values = dict(section)
    for name, value in section.items():
        if part := _PARTS.get(name):
            values[name] = tuple(_read(part, each) for each in value) if type(value) is list else _read(part, value)
        elif name in ("items", "before") and not bitmaps.TEXT.fullmatch(value):
            raise ValueError("its list of delivered samples cannot be read")
        elif get_type_hints(kind)[name] is int:
            whole_number(name, value, least=1 if name == "size" else 0)
    if kind is ShardPosition and values.get("turn", 0) >= len(values["readers"]):
        raise ValueError("its parts do not fit together")
    return kind(**values)
