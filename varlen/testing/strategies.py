"""`samples`: a Hypothesis strategy of valid samples for any recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from varlen._util.extras import require
from varlen.errors import SampleError, VarlenError, nearest
from varlen.recipe.keys import Each
from varlen.recipe.loading import Config
from varlen.recipe.schema import Field
from varlen.testing.clips import takes_frames
from varlen.testing.contract import (
    Augments,
    Contract,
    Root,
    Transforms,
    has_own_read,
    is_line,
    is_sequence,
    value_keys,
)
from varlen.testing.cutting import shifts
from varlen.testing.making import Maker, Values
from varlen.testing.making_images import line_values, stack_values
from varlen.testing.numbers import is_float
from varlen.testing.reading import read_sequence
from varlen.testing.variants import expect_at_every_speed

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_SHORT = 12
_MOST_NUMBERS = 1 << 22  # in one value: boundaries that lie further out are not visited
_ATTEMPTS = 8


def samples(
    cfg: Config,
    *,
    tokenizer: object = None,
    processor: object = None,
    root: Root = None,
    transforms: Transforms = None,
    train: bool = True,
    augment: Augments = None,
    values: Mapping[str, SearchStrategy[Any]] | None = None,
) -> SearchStrategy[Any]:
    """A Hypothesis strategy of one sample that the recipe's collator takes without an error.

    A sample is a dict, or a tuple where all the recipe's keys are numbers. Lengths are empty, short, or at
    and around each limit, so the recipe may reject some. Those drawn in one test fit in one batch.

    Args:
        cfg: the recipe, in any form that `build_collator` takes.
        tokenizer, processor, root, transforms, train, augment: as the collator gets them.
        values: by field, a strategy for its values, instead of the made-up ones. A kind of your own
            needs one, unless it takes plain arrays.
    """
    hypothesis = require("hypothesis", "testing", "varlen.testing.samples")
    st = require("hypothesis.strategies", "testing", "varlen.testing.samples")
    contract = Contract(cfg, tokenizer, root, transforms, train, processor, augment)
    for name in values or {}:
        if name not in contract.recipe.fields:
            raise VarlenError(f"values: the recipe has no field {name!r}.{nearest(name, contract.recipe.fields)}")
    drawer = _Drawer(contract, values or {}, st)

    @st.composite
    def sample(draw: DrawFn) -> Any:
        for attempt in range(_ATTEMPTS):
            made = drawer.sample(draw, attempt)
            expectation = expect_at_every_speed(contract, made, 0)
            if not (
                expectation.invalid
                or expectation.doubtful
                or (expectation.rejected and contract.recipe.on_empty == "raise")
            ):
                return made
        return hypothesis.reject()

    return sample()


class _Drawer:
    """Hypothesis draws, and so shrinks, the lengths, the sizes and which fields are absent; a seed the rest."""

    def __init__(self, contract: Contract, given: Mapping[str, Any], st: Any) -> None:
        self.contract, self.given = contract, given
        self._seeds = st.integers(0, 2**32)
        self._absent = st.sampled_from([False, False, False, "left out", None])
        self._steps = {
            field.name: st.shared(st.sampled_from(steps), key=("varlen", field.name, *steps))
            for field in contract.fields
            if (steps := _step_choices(field))
        }
        self._lengths = {field.name: st.sampled_from(self._length_choices(field)) for field in contract.leaders}

    def sample(self, draw: DrawFn, attempt: int) -> Any:
        """One sample, which may yet be invalid."""
        maker = Maker(self.contract, draw(self._seeds) + attempt)
        sample: Values = {}
        for field in self.contract.fields:
            if field.follows is not None or self._lacks(draw, field, sample):
                continue
            if field.alternatives:
                self._alternatives(draw, maker, field, sample, attempt)
            elif is_sequence(field):
                self._family(draw, maker, field, sample, attempt)
            elif field.name in self.given:
                sample.setdefault(field.sole_key, draw(self.given[field.name]))
            else:
                sample.setdefault(field.sole_key, maker.label(field, draw(self._steps[field.name])))
        if all(isinstance(key, int) for key in self.contract.keys):
            return tuple(sample.get(place) for place in range(max(map(int, self.contract.keys)) + 1))
        return sample

    def _lacks(self, draw: DrawFn, field: Field, sample: Values) -> bool:
        absent = field.optional and draw(self._absent)
        if absent is None:
            sample.update({key: None for key in value_keys(field) if key not in sample})
        return absent is not False

    def _alternatives(self, draw: DrawFn, maker: Maker, leader: Field, sample: Values, attempt: int) -> None:
        """Make each alternative as a sample of its own, in which `each` is a key, and gather them."""
        each = cast(Each, leader.alternatives)
        rows: list[Values] = []
        for _ in range(len(each.each) if isinstance(each.each, tuple) else maker.pick(2, 1, 3)):
            self._family(draw, maker, leader, row := dict(sample), attempt)
            rows.append(row)
            sample.update((key, value) for key, value in row.items() if not isinstance(key, Each))
            for part in leader.parts or ():  # a part that the first alternative lacks, all lack
                if part.key is not None and not isinstance(part.key, Each):
                    sample.setdefault(part.key, None)
        for key in {key for row in rows for key in row if isinstance(key, Each)}:
            if all(key in row for row in rows):
                values = [row[key] for row in rows]
                sample.update(zip(key.each, values) if isinstance(key.each, tuple) else [(key.each, values)])

    def _family(self, draw: DrawFn, maker: Maker, leader: Field, sample: Values, attempt: int) -> None:
        step = draw(self._steps[leader.name])
        plane = tuple(maker.pick(*_side_choices(leader, axis)) for axis in (0, 1))
        if math.prod(plane) > 1000:  # one long side at a time keeps stacks small
            plane = maker.pick((plane[0], 2), (2, plane[1]))

        def make(field: Field, length: int, step: tuple[int, ...]) -> Values:
            if field.name in self.given:
                value, keys = draw(self.given[field.name]), [each.key for each in field.inputs if each.positional]
                return dict(zip(keys, value if len(keys) > 1 else [value]))
            if field.traits.spatial_axes:
                made = stack_values(maker, field, length, (*step, *plane))
            else:
                made = line_values(maker, field, length) if is_line(field) else maker.values(field, length, step)
            if has_own_read(field) and field.sole_key in made:
                _try_own_kind(self.contract, field, made[field.sole_key])
            return made

        # Later attempts count up from the least, in case the test's simplest draws give no valid sample.
        length = draw(self._lengths[leader.name]) if attempt < _ATTEMPTS // 2 else leader.length.min + attempt - 2
        made = make(leader, length, step)
        try:
            reading = read_sequence(self.contract, leader, {**made, **sample})
            if (leader.parts or leader.chat) and len(reading.steps) > length > _SHORT:
                made = make(leader, max(0, 2 * length - len(reading.steps)), step)  # less the templates
                reading = read_sequence(self.contract, leader, {**made, **sample})
            units = reading.units
        except SampleError:
            units = length
        if leader.length.protect is not None:
            made[leader.length.protect] = maker.marks(units)
        for field in self.contract.fields:
            if field.follows != leader.name or self._lacks(draw, field, made):
                continue
            if field.traits.has_spans(field) and field.name not in self.given:
                made.setdefault(field.sole_key, maker.spans(field, str({**made, **sample}[field.options.text])))
            else:
                made = {**make(field, math.ceil(units * field.ratio), draw(self._steps[field.name])), **made}
        sample.update({key: value for key, value in made.items() if key not in sample})

    def _length_choices(self, field: Field) -> list[int]:
        """Short lengths, and those around each limit, with and without special tokens."""
        length, pack = field.length, self.contract.recipe.batching.pack
        tokenizer = self.contract.tokenizers[field.name]
        specials = {0, bool(field.bos) + bool(field.eos)}
        if tokenizer:
            specials.add(sum(map(len, tokenizer.pair[:3] if field.pair else (tokenizer.head, tokenizer.tail))))
        widths = [length.max, pack, field.pad.multiple_of, *(() if isinstance(field.pad.to, str) else field.pad.to)]
        limits = [each - count + shifts(field) for each in widths if isinstance(each, int) for count in specials]
        edges = {limit + off for limit in (*limits, length.min) for off in (-1, 0, 1)}
        if length.max and length.chosen != "pad":
            edges |= {length.max + 2, length.max + 5, length.max * 2 + 1}
        if field.clock and (field.timed or field.processor):
            edges |= {field.clock.steps_in(seconds) for seconds in (0.2, 1)}
        most = _MOST_NUMBERS // (field.clock.hop if field.clock else math.prod(field.shape or ()) or 1)
        if length.max and length.chosen == "pad":
            most = min(most, length.max + shifts(field))
        return [each for each in (*range(_SHORT), *sorted(edges)) if 0 <= each <= most]


def _try_own_kind(contract: Contract, field: Field, value: object) -> None:
    try:
        contract.own_kind(field).read(value)
    except Exception as error:  # a user's code, given what it may never have expected
        raise VarlenError(
            f"field {field.name!r}: its kind, {field.kind}, does not take plain arrays ({error}). "
            f"Say what it takes: samples(..., values={{{field.name!r}: STRATEGY}})"
        ) from error


def _step_choices(field: Field) -> list[tuple[int, ...]]:
    """The step sizes that a test may settle on. Those of a stack leave out its plane."""
    if field.traits.spatial_axes and (field.channels or isinstance(field.sole_key, tuple)):
        return [(field.channels or len(field.sole_key),), *([()] if field.channels == 1 and not field.axis else [])]  # type: ignore[arg-type]
    if field.shape is not None:
        return [field.shape[:-2] if field.traits.spatial_axes > 0 else field.shape]
    if (
        field.traits.tokenized
        or (field.traits.audible and not takes_frames(field))
        or (field.classes and not field.traits.spatial_axes)
        or field.traits.has_spans(field)
    ):
        return [()]
    if not is_sequence(field):
        return [(), (3,)]
    # Both axes must exist: `axis` in the value, and `out_axis` in the batch, which has one more.
    rank = max(field.axis + 1, -field.axis, field.out_axis, -field.out_axis - 1)
    if field.traits.spatial_axes > 0:
        return [step for step in [(), (1,), (3,)] if len(step) + 3 >= rank]
    if field.traits.audible:
        return [(3,), (1,), (13,), *([()] if rank == 1 and field.axis == 0 and is_float(field.dtype) else [])]
    return [(2,) * (rank - 1), (3,) * rank, (1,) * rank, (2,) * rank + (3,)]


def _side_choices(field: Field, axis: int) -> list[int]:
    if field.crop_or_pad:
        size = field.crop_or_pad[axis]
        return [2, 3, size, size + 1, size + 2, max(size - 1, 1)]
    if field.traits.spatial_axes > 0 and field.shape:
        return [field.shape[axis - 2]]
    rounding = field.plane.multiple_of
    return [2, 1, 3, 4, *((rounding, rounding + 1) if rounding > 3 else ())]
