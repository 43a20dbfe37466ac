"""`samples`: a Hypothesis strategy of valid samples for any recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from varlen._util.extras import require
from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.errors import Rejection, VarlenError, nearest
from varlen.kinds import Kind
from varlen.recipe.keys import Each, Key
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Field
from varlen.testing.making import Maker, Values
from varlen.testing.making_images import image_values, is_picture, side_choices
from varlen.testing.trial import Trial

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
    root: Root | None = None,
    transforms: Transforms | None = None,
    train: bool = True,
    augment: Augments | None = None,
    values: Mapping[str, SearchStrategy[Any]] | None = None,
) -> SearchStrategy[Any]:
    """A Hypothesis strategy of one sample that the recipe's collator takes without an error.

    A sample is a dict, or a tuple where all the recipe's keys are numbers. Lengths are empty, short, or at
    and around each limit, so the recipe may reject some. Those drawn in one test fit in one batch.

    >>> import hypothesis
    >>> recipe = {"fields": {"ids": {"kind": "text"}, "tags": {"kind": "sequence_label", "follows": "ids"}}}
    >>> sample = hypothesis.find(samples(recipe), lambda sample: len(sample["ids"]) == 2)
    >>> len(sample["tags"])
    2

    Args:
        cfg: the recipe, in any form that `build_collator` takes.
        tokenizer, processor, root, transforms, train, augment: as the collator gets them.
        values: by field, a strategy for its values, instead of the made-up ones. A kind of your own
            needs one, unless it takes plain arrays.
    """
    hypothesis = require("hypothesis", "testing", "varlen.testing.samples")
    st = require("hypothesis.strategies", "testing", "varlen.testing.samples")
    pipeline = Pipeline(load_recipe(cfg), tokenizer, root, transforms, train, processor=processor, augment=augment)
    for name in values or {}:
        if name not in pipeline.fields:
            raise VarlenError(f"values: the recipe has no field {name!r}.{nearest(name, pipeline.fields)}")
    drawer, allowed = _Drawer(pipeline, values or {}, st), Rejection if pipeline.recipe.on_empty != "raise" else ()

    @st.composite
    def sample(draw: DrawFn) -> Any:
        for attempt in range(_ATTEMPTS):
            made = drawer.sample(draw, attempt)
            faults = Trial(pipeline, [made]).faults
            pipeline.counters.reset()  # so that it does not warn of the share of rejected samples
            if all(isinstance(fault, allowed) for fault in faults):
                return made
        return hypothesis.reject()

    return sample()


class _Drawer:
    """Hypothesis draws, and so shrinks, the lengths, the sizes and which fields are absent; a seed the rest."""

    def __init__(self, pipeline: Pipeline, given: Mapping[str, Any], st: Any) -> None:
        self.pipeline, self.given, self.fields = pipeline, given, list(pipeline.recipe.fields.values())
        self._seeds = st.integers(0, 2**32)
        self._absent = st.sampled_from([False, False, False, "left out", None])
        self._steps = {
            field.name: st.shared(st.sampled_from(steps), key=("varlen", field.name, *steps))
            for field in self.fields
            if (steps := _step_choices(field))
        }
        self._shared_plane = st.shared(st.sampled_from([(20, 30), (3, 2), (33, 33)]), key="varlen plane")
        leaders = [member.field for member in pipeline.fields.values() if member.leads]
        self._lengths = {field.name: st.sampled_from(self._length_choices(field)) for field in leaders}

    def sample(self, draw: DrawFn, attempt: int) -> Any:
        """One sample, which may yet be invalid."""
        maker = Maker(self.pipeline, draw(self._seeds) + attempt)
        sample: Values = {}
        for field in self.fields:
            if field.follows is not None or self._lacks(draw, field, sample):
                continue
            if field.alternatives:
                self._alternatives(draw, maker, field, sample, attempt)
            elif field.traits.sequence:
                self._family(draw, maker, field, sample, attempt)
            elif field.name in self.given:
                sample.setdefault(field.sole_key, draw(self.given[field.name]))
            else:
                sample.setdefault(field.sole_key, maker.label(field, draw(self._steps[field.name])))
        keys = [key for field in self.fields for key in (*value_keys(field), field.length.protect) if key is not None]
        if all(isinstance(key, int) for key in keys):
            return tuple(sample.get(place) for place in range(max(map(int, keys)) + 1))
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
            for part in leader.option("parts") or ():  # a part that the first alternative lacks, all lack
                if part.key is not None and not isinstance(part.key, Each):
                    sample.setdefault(part.key, None)
        for key in {key for row in rows for key in row if isinstance(key, Each)}:
            if all(key in row for row in rows):
                values = [row[key] for row in rows]
                sample.update(zip(key.each, values) if isinstance(key.each, tuple) else [(key.each, values)])

    def _family(self, draw: DrawFn, maker: Maker, leader: Field, sample: Values, attempt: int) -> None:
        step = draw(self._steps[leader.name])
        plane = tuple(maker.pick(*side_choices(leader, axis)) for axis in (0, 1))
        if math.prod(plane) > 1000:  # one long side at a time keeps stacks small
            plane = maker.pick((plane[0], 2), (2, plane[1]))
        if leader.option("buckets"):  # a batch holds one bucket
            plane = draw(self._shared_plane)

        def make(field: Field, length: int, step: tuple[int, ...]) -> Values:
            if field.name in self.given:
                value, keys = draw(self.given[field.name]), [each.key for each in field.inputs if each.positional]
                return dict(zip(keys, value if len(keys) > 1 else [value]))
            if hasattr(field.options, "intensity"):
                made = image_values(maker, field, length, step, plane)
            else:
                made = maker.values(field, length, step)
            if field.traits.read is not Kind.read and field.sole_key in made:  # type: ignore[attr-defined]
                _try_own_kind(self.pipeline.fields[field.name].kind, made[field.sole_key])
            return made

        # Later attempts count up from the least, in case the test's simplest draws give no valid sample.
        length = draw(self._lengths[leader.name]) if attempt < _ATTEMPTS // 2 else leader.length.min + attempt - 2
        made = make(leader, length, step)
        steps, units = self._measure(leader, {**made, **sample}) or (length, length)
        if (leader.option("parts") or leader.option("chat")) and steps > length > _SHORT:
            made = make(leader, max(0, 2 * length - steps), step)  # less the templates
            steps, units = self._measure(leader, {**made, **sample}) or (length, length)
        if leader.length.protect is not None:
            made[leader.length.protect] = maker.marks(units)
        for field in self.fields:
            if field.follows != leader.name or self._lacks(draw, field, made):
                continue
            if field.option("has_spans") and field.name not in self.given:
                made.setdefault(field.sole_key, maker.spans(field, str({**made, **sample}[field.option("text")])))
            elif field.follow_only and field.name not in self.given:
                made.setdefault(field.sole_key, 1)  # one number stands for all learned tokens
            elif not field.traits.sequence and field.name not in self.given:
                made.setdefault(field.sole_key, maker.label(field, draw(self._steps[field.name])))
            else:
                made = {**make(field, math.ceil(units * field.ratio), draw(self._steps[field.name])), **made}
        sample.update({key: value for key, value in made.items() if key not in sample})

    def _measure(self, leader: Field, values: Values) -> tuple[int, int] | None:
        """How many steps a value has, and how many values its followers need; None if it cannot be read."""
        sample: dict[Any, object] = {key: value for key, value in values.items() if not isinstance(key, Each)}
        for key, value in values.items():
            if isinstance(key, Each):
                sample.update(dict.fromkeys(key.each, value) if isinstance(key.each, tuple) else {key.each: [value]})
        column = self.pipeline.fields[leader.name].reader.read([sample], dict)
        if column.faults or not column.lengths:
            return None
        return column.lengths[0], column.marks_at(0).units(column.lengths[0])

    def _length_choices(self, field: Field) -> list[int]:
        """Short lengths, and those around each limit, with and without special tokens."""
        length, pack = field.length, self.pipeline.recipe.batching.pack
        group = self.pipeline.group_of[field.name]
        specials, shift = {0, -group.special_tokens.content(0)}, group.truncator.shift if group.truncator else 0
        widths = [length.max, pack, field.pad.multiple_of, *(() if isinstance(field.pad.to, str) else field.pad.to)]
        limits = [each - count + shift for each in widths if isinstance(each, int) for count in specials]
        edges = {limit + off for limit in (*limits, length.min) for off in (-1, 0, 1)}
        if length.max and length.chosen != "pad":
            edges |= {length.max + 2, length.max + 5, length.max * 2 + 1}
        if field.clock and (field.timed or field.option("extractor")):
            edges |= {field.clock.steps_in(seconds) for seconds in (0.2, 1)}
        most = _MOST_NUMBERS // (field.clock.hop if field.clock else math.prod(field.shape or ()) or 1)
        if length.max and length.chosen == "pad":
            most = min(most, length.max + shift)
        return [each for each in (*range(_SHORT), *sorted(edges)) if 0 <= each <= most]


def value_keys(field: Field) -> list[Key]:
    """The keys of the sample that hold a field's values, without those of details such as an offset."""
    return [key for each in field.inputs if each.positional for key in each.keys]


def _try_own_kind(kind: Kind, value: object) -> None:
    field = kind.field
    try:
        kind.read(value)
    except Exception as error:  # a user's code, given what it may never have expected
        raise VarlenError(
            f"field {field.name!r}: its kind, {field.kind}, does not take plain arrays ({error}). "
            f"Say what it takes: samples(..., values={{{field.name!r}: STRATEGY}})"
        ) from error


def _step_choices(field: Field) -> list[tuple[int, ...]]:
    """The step sizes that a test may settle on. Those of a stack leave out its plane."""
    # Both axes must exist: `axis` in the value, and `out_axis` in the batch, which has one more.
    rank = max(field.axis + 1, -field.axis, field.out_axis, -field.out_axis - 1)
    if is_picture(field) or (field.option("states_rate") and rank == 1 and not field.shape):
        return [()]
    channels = field.option("channels") or (len(field.key) if isinstance(field.key, tuple) else 0)
    if field.traits.spatial_axes and channels:
        return [(channels,), ()] if field.option("channels") == 1 and not field.axis else [(channels,)]
    if field.shape is not None:
        return [field.shape[:-2] if field.traits.spatial_axes > 0 else field.shape]
    is_number = field.option("has_spans") or (field.option("classes") and not field.traits.spatial_axes)
    if is_number or field.traits.tokenized or (field.traits.audible and not _takes_frames(field)):
        return [()]
    if not field.traits.sequence:
        return [(), (3,)]
    if field.traits.spatial_axes > 0:
        return [step for step in [(), (1,), (3,)] if len(step) + 3 >= rank]
    if field.traits.audible:
        return [(3,), (1,), (13,), *([()] if rank == 1 and field.axis == 0 and "float" in str(field.dtype) else [])]
    return [(2,) * (rank - 1), (3,) * rank, (1,) * rank, (2,) * rank + (3,)]


def _takes_frames(field: Field) -> bool:
    needs_clip = any(field.option(name) for name in ("features", "segmented", "speed", "file"))
    return not (needs_clip or field.timed or field.option("channel") != "mean" or isinstance(field.key, tuple))
