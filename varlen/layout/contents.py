"""What a batch remembers besides its outputs: which samples it holds, and where their steps lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from varlen.errors import VarlenError
from varlen.io.images.geometry import AxisTurn
from varlen.io.source import Steps
from varlen.layout.place import Placement
from varlen.layout.planes import Box

VERSION = 1  # of a pickled batch


class StepAxis(NamedTuple):
    """An output that has a value for each step: its field, the axis of the steps, and whether planes follow."""

    field: str
    axis: int
    has_plane: bool


class FieldLayout(NamedTuple):
    """Where one sequence field's values lie, and what they were cut from. A value is a sample, a piece or an
    alternative, and each list has an entry for each.

    Attributes:
        boxes: for images, each value's plane.
        lengths: the steps before the policy, special tokens included.
        cuts: the kept steps of each value that did not keep them all.
        special: the special tokens at the start and at the end, and the range between a pair's texts.
        words: for a follower of a list of words, the word that each kept step holds, or -1, and how many there are.
        owners: with `each`, the place in `Batch.kept` of the sample that each value belongs to.
        one_step: each value is one picture, and the outputs leave out the axis of the steps.
        targets: where the field has language-model targets, how many.
    """

    place: Placement
    boxes: list[Box] | None
    lengths: list[int]
    cuts: dict[int, Steps]
    special: list[tuple[int, int, range | None]] | None = None
    words: list[tuple[np.ndarray, int] | None] | None = None
    owners: list[int] | None = None
    one_step: bool = False
    targets: int = 0


class Contents(NamedTuple):
    """A batch's samples. Where a field splits, `kept` has an entry for each piece.

    Attributes:
        kept: positions in the list given to the collator.
        indices: the data set index of every sample in that list, if it is known.
        given: the length of that list.
        pieces: where a field splits, each entry's number among its sample's pieces, and how many those are.
        draws: what `Draws.record` gave, from which `check_batch` makes the same random choices.
        parts: under `packing: concat`, the `Pieces` that were asked for, as a plain tuple.
    """

    kept: Sequence[int]
    indices: Sequence[int] | None
    fields: Mapping[str, FieldLayout]
    axes: Mapping[str, StepAxis]
    given: int
    pieces: list[tuple[int, int]] | None = None
    draws: tuple[int, Sequence[int] | None] | None = None
    parts: tuple[Any, ...] | None = None


def as_plain_data(contents: Contents) -> dict[str, Any]:
    """The contents without any class of varlen's, so that a pickled batch outlives changes to those."""

    def plain(layout: FieldLayout) -> dict[str, Any]:
        own = layout._asdict() | {"place": layout.place.__reduce__()[1]}
        if layout.boxes:
            own["boxes"] = [box._asdict() | {"from_file": tuple(box.from_file)} for box in layout.boxes]
        return own

    fields = {name: plain(layout) for name, layout in contents.fields.items()}
    axes = {key: tuple(axis) for key, axis in contents.axes.items()}
    return contents._asdict() | {"version": VERSION, "fields": fields, "axes": axes}


def contents_from(data: dict[str, Any]) -> Contents:
    """The inverse of `as_plain_data`."""
    data = dict(data)
    if (version := data.pop("version")) > VERSION:
        raise VarlenError(f"this batch has the format {version}, and this varlen reads {VERSION}. Upgrade varlen")

    def layout(own: dict[str, Any]) -> FieldLayout:
        boxes = own["boxes"] and [Box(**box)._replace(from_file=AxisTurn(*box["from_file"])) for box in own["boxes"]]
        return FieldLayout(**own)._replace(place=Placement(*own["place"]), boxes=boxes)

    fields = {name: layout(own) for name, own in data["fields"].items()}
    return Contents(**data)._replace(fields=fields, axes={key: StepAxis(*axis) for key, axis in data["axes"].items()})
