"""One compiled field: from its truncated column to its keys of the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import storage_dtype
from varlen._util.augment import augmented
from varlen._util.draws import RowKeys
from varlen.collate.derive import EXTRAS, FieldResult, is_present
from varlen.collate.fill import ArrayWriter
from varlen.collate.followers import ByLearnedToken, ByRate, ByStep
from varlen.collate.gather import BadSamples, kept_values, map_or_raise, shifted, source_or_array
from varlen.collate.memory import to_tensor
from varlen.collate.targets import CausalTargets, MaskedTargets
from varlen.io.source import PaddedSource, Source, Steps
from varlen.kinds import Kind
from varlen.kinds.reader import FieldReader
from varlen.kinds.spans import Span
from varlen.kinds.text import pictures_of
from varlen.kinds.tokens import Tokens, targets_of, tokenizer_of
from varlen.layout.columns import Column, Faults
from varlen.layout.marks import count_steps
from varlen.layout.place import Placement
from varlen.layout.planes import BatchPlane, check_planes, cropped
from varlen.layout.truncation import Truncation
from varlen.recipe.schema import Field

_Augment = Callable[[np.ndarray], np.ndarray]


class CompiledField:
    """One field, with what reads it, fills it and derives its extras. `leader` is its own kind unless it follows.

    Attributes:
        following: for a sequence that follows, where its values lie under its leader's steps.
        in_batch: for a label that points at its leader's steps, what turns it into places in their rows.
        targets: the options of its language-model targets, and `target_maker` what makes them.
    """

    def __init__(self, reader: FieldReader, leader: Kind, train: bool) -> None:
        kind, field = reader.kind, reader.kind.field
        self.reader, self.kind, self.field = reader, kind, field
        self.name, self.leads = field.name, kind.sequence and field.follows is None
        self.writer, self.tokenizer, self.pictures = ArrayWriter(kind), tokenizer_of(kind), pictures_of(kind)
        self.in_batch = kind.in_batch if isinstance(kind, Span) else None
        following = ByRate if field.follows_by_rate else ByLearnedToken if field.follow_only else ByStep
        self.following = following(kind, leader.field) if field.follows and kind.sequence else None
        self.targets = targets_of(kind)
        self.target_maker: CausalTargets | MaskedTargets | None = None
        if isinstance(kind, Tokens) and self.targets:
            maker = MaskedTargets if self.targets.objective == "masked" else CausalTargets
            self.target_maker = maker(kind, self.targets, train)
        self._shift = kind.sequence and getattr(targets_of(leader), "shift", False)
        self._tensor = _to_bfloat16 if field.dtype == "bfloat16" else to_tensor
        self.extras = {
            key: extra
            for key, extra in field.extras.items()
            if (extra != "own_token_types" or (self.tokenizer and self.tokenizer.has_token_types))
            and not (self.pictures and key in self.pictures.keys)
        }
        changes = kind.augment or kind.spatial_axes or field.fixed_width or self.pictures or self._shift
        self._as_read = not (changes or self.following) and field.out_axis == 1

    def write(self, outputs: dict[str, object], result: FieldResult, first: FieldResult | None, keys: RowKeys) -> None:
        """Add a sequence field's keys to `outputs`. For a follower, `first` is its leader's result."""
        column = result.column
        if self._as_read and not result.truncation.cuts:
            values = column.values
            result.grid = out = self.writer.write(values, result.place, True, column.form)
        else:
            values, out = self.fill(result, first, keys)
        if self.writer.unknown is not None:
            result.unknown = int(np.count_nonzero(result.grid[result.place.mask] == self.writer.unknown))
        if self.target_maker:
            self.target_maker.add_to(result, values, keys)
        if self.field.pad.mode == "repeat":
            _repeat_into_padding(result.grid, result.place)
        outputs[self.name] = data = self._tensor(out).squeeze(1) if self.kind.one_step else self._tensor(out)
        for key, extra in self.extras.items():
            value = data if extra == "copy" else EXTRAS[extra](result)
            outputs[key] = to_tensor(value) if type(value) is np.ndarray else value
        if self.pictures:
            faults: Faults = {}
            outputs.update(self.pictures.write(column, result.truncation, result.place, result.grid, faults))
            if faults:
                raise BadSamples(faults)

    def write_labels(self, outputs: dict[str, object], column: Column) -> None:
        """Add the keys of a field with one value for each sample, which is written as a sequence of one step."""
        name, ones = self.field.name, [1] * len(column.values)
        if self.field.dtype is None:
            outputs[name] = [None if at in column.absent else value for at, value in enumerate(column.values)]
        else:
            out = self.writer.write(column.values, Placement(ones, ones, 1), not column.absent)
            outputs[name] = self._tensor(out).squeeze_(1)
        for key in self.extras:
            outputs[key] = to_tensor(is_present(column))

    def fill(
        self, result: FieldResult, first: FieldResult | None, keys: RowKeys | None
    ) -> tuple[Sequence[Any], np.ndarray]:
        """Give `result` its grid. Returns the kept values and the output. Without `keys`, nothing is augmented."""
        kind, field, column, plane = self.kind, self.field, result.column, None
        if self.pictures:
            self.pictures.make_room(column, result.truncation, result.place)
        if kind.spatial_axes:
            plane = self._plane(result, first)
            column, result.boxes = cropped(column, plane.boxes), plane.boxes
        values = self.kept(column, result.leader, result.truncation)
        # A follower or a label that is absent has a place, and no value for it.
        whole = all(column.lengths) or (kind.sequence and column.lengths == result.leader.lengths)
        if isinstance(rate := self.following, ByRate):  # from here on, it counts in its own steps
            result.truncation, result.place = rate.truncation(result.truncation), rate.placement(result.place)
            result.leader = result.column
        place = result.place
        augments: list[_Augment | None] = [None] * len(values)
        if keys and kind.augment:
            change = partial(augmented, kind.augment, dtype=storage_dtype(field.dtype), name=field.name)
            augments = [partial(change, key=keys.for_augment(at)) for at in range(len(values))]
        if field.fixed_width:
            cuts = result.truncation.cuts
            values = [
                _PaddedRow(value, cuts.get(at), field.fixed_width, augments[at])
                if isinstance(value, PaddedSource)
                else value
                for at, value in enumerate(column.values)
            ]
            place = Placement(sizes := list(map(len, values)), sizes, field.fixed_width)
        elif any(augments):
            values = map_or_raise(lambda pair: self._augmented(*pair), zip(values, augments))
        # Values of learned tokens lie under the targets, and all others under the inputs.
        inputs = shifted(values, 1 if field.follow_only else 0) if self._shift else values
        out = self.writer.write(inputs, place, whole, None, plane)
        result.grid = self.writer.as_grid(out)
        if result.truncation.repeated and labels_once(field):
            for at, (row, start) in enumerate(place.slots()):
                result.grid[row, start : start + result.truncation.repeated.get(at, 0)] = kind.pad
        return values, out

    def kept(self, column: Column, leader: Column, truncation: Truncation) -> Sequence[Any]:
        """Each value's steps that go into the batch."""
        if self.following:
            return self.following.kept(column, leader, truncation)
        return kept_values(column, truncation.cuts)

    def _plane(self, result: FieldResult, first: FieldResult | None) -> BatchPlane:
        if first is None or first.boxes is None:
            return self.kind.planes.fit(result.column.values, result.truncation.corners or {})
        if faults := check_planes(result.column, first.column, first.kind.field.name):
            raise BadSamples(faults)
        return BatchPlane(first.grid.shape[-2:], first.boxes)

    def _augmented(self, value: Any, augment: Any) -> object:
        return self.kind.augmented(source_or_array(value), augment) if len(value) else value


class _PaddedRow(Source):
    """A value's kept steps, perhaps augmented, and then the padding that a model's feature extractor gives."""

    def __init__(self, value: PaddedSource, steps: Steps | None, width: int, augment: _Augment | None) -> None:
        self._value, self._augment, self.shape = value, augment, (width, *value.shape[1:])
        self._steps = slice(0, len(value)) if steps is None else steps

    def take(self, steps: Steps) -> np.ndarray:
        row = self._value.take_padded(self._steps)
        if self._augment and len(real := row[: count_steps(self._steps)]):
            real[...] = self._augment(real)
        return row[steps]


def _repeat_into_padding(grid: np.ndarray, place: Placement) -> None:
    """Go on with each row's steps from their start, or on the left, up to their end. An empty row stays as it is."""
    for row, size in zip(grid[:, ::-1] if place.left else grid, place.sizes):
        while 0 < size < place.width:
            row[size : 2 * size] = row[: min(size, place.width - size)]
            size *= 2


def labels_once(field: Field) -> bool:
    """Whether its labels are left out where pieces overlap, as targets are. That takes an id that losses ignore."""
    return bool(field.follows and field.traits.holds_labels and (field.pad.value is None or field.pad.value < 0))


def _to_bfloat16(data: np.ndarray) -> Tensor:
    return to_tensor(data).bfloat16()
