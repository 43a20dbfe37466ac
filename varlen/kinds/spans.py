"""Spans of characters in a text: an answer as extractive question answering has it, or a tag for each token."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from varlen.errors import SampleError, brief
from varlen.features.tokenizers.base import tokens_between
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.classes import IGNORED_ID, Classes
from varlen.kinds.tokens import TokenOptions
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import TextMarks, step_numbers
from varlen.layout.place import Placement
from varlen.layout.truncation import Truncation
from varlen.recipe.keys import Input, Key
from varlen.recipe.options import derived, option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, KindOptions, Recipe

OUTSIDE = "O"
_STARTS = ("start", "answer_start", "start_char", "start_offset")
_ENDS = ("end", "answer_end", "end_char", "end_offset")
_LABELS = ("label", "labels", "type", "tag", "entity_group", "entity")
_FORMS = "expected [start, end], {start, end} or {text, answer_start}, a list of these, or a mapping of lists"


class _Span(NamedTuple):
    """The characters from `start` up to `end`, with the label that they were given, if any."""

    start: int
    end: int
    label: object

    def __str__(self) -> str:
        return f"the span from character {self.start} to {self.end}"


@dataclass(frozen=True, kw_only=True)
class SpanOptions(KindOptions):
    """The options of a kind whose values may be spans of characters in the text that it follows."""

    text: Key | None = derived(None)  # the key of that text: the leader's, or the second of a pair

    @property
    def has_spans(self) -> bool:
        return getattr(self, "spans", True)

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        """A field of spans reads their text too, to check them against it."""
        own = super().sample_inputs(field)
        return own if self.text is None else (*own, Input(self.text, optional=True, positional=False))

    @staticmethod
    def _text_key(field: Field, recipe: Recipe, rules: Rules) -> Key | None:
        rules.need(field.follows, "follows", "is missing; name the text field that the spans are in")
        leader = recipe.fields[str(field.follows)]
        key = leader.options.spanned_key(leader) if isinstance(leader.options, TokenOptions) else None
        message = "spans need a text field of one text or a pair, without each, parts or chat"
        rules.need(key is not None, "follows", message)
        return key


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(SpanOptions):
    edge: Literal["both", "start", "end"] = option("Give the first token's place, the last's, or both.", "both")

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        return replace(field, options=replace(self, text=self._text_key(field, recipe, rules)))


@register_kind("span")
class Span(Kind):
    """Gives the places of the answer's first and last token in each row of the text that it follows.

    A row that does not hold the whole answer, or whose sample has none, points at its own first token.
    Of several answers, the first counts.
    """

    Options = AnswerOptions
    options: AnswerOptions
    dtype = "int64"
    pad = IGNORED_ID
    sequence = False
    holds_labels = True
    samples_per_read = 512
    stream_buffer = 8192
    common_keys = frozenset({"kind", "key", "optional", "follows"})

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.step = (2,) if self.options.edge == "both" else ()

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        return read_spans(values)

    def follow(self, column: Column, leader: Column) -> Column:
        """Each value becomes the steps of the answer in the whole text, or none."""
        values = as_steps(column, leader, lambda spans, *text: _covered_tokens(spans[0], *text) if spans else [])
        return Column(values, column.lengths, None, column.faults, column.absent)

    def in_batch(self, column: Column, leader: Column, truncation: Truncation, place: Placement) -> Column:
        edges = slice(None) if self.options.edge == "both" else int(self.options.edge == "end")
        values: list[object] = []
        for at, (answer, (_, start), size) in enumerate(zip(column.values, place.slots(), place.sizes)):
            kept = step_numbers(truncation.cuts.get(at), leader.lengths[at])[:size]
            first, stop = kept.searchsorted([answer.start, answer.stop]) if answer else (0, 0)
            places = [first, stop - 1] if stop - first == len(answer) > 0 else [0, 0]
            values.append([] if at in column.absent else (start + np.array(places))[edges][None])
        return Column(values, column.lengths, absent=column.absent)


def read_spans(values: Sequence[tuple[object, object]]) -> Column:
    """Each value's spans, from any form that data sets have them in. They are checked against the text beside it."""
    faults: Faults = {}
    spans = try_each(lambda pair: [_checked(span, pair[1]) for span in _listed(_plain(pair[0]))], values, faults, [])
    return Column(spans, [1] * len(spans), None, faults)


def as_steps(column: Column, leader: Column, convert: Callable[[list[_Span], TextMarks, int], Any]) -> list[Any]:
    """What `convert` makes of each value's spans, given the marks and the length of their text."""

    def steps(at: int) -> Sequence[int]:
        is_lacking = at in column.absent or at in leader.faults or at in leader.absent
        return [] if is_lacking else convert(column.values[at], leader.text_marks_at(at), leader.lengths[at])

    return try_each(steps, range(len(column.values)), column.faults, [])


def _own_steps(marks: TextMarks, length: int) -> slice:
    """The steps of the text that spans lie in."""
    return slice(marks.head if marks.separator is None else marks.separator.stop, length - marks.tail)


def _covered_tokens(span: _Span, marks: TextMarks, length: int) -> range:
    """The steps of the tokens that hold any of the span's characters."""
    own = _own_steps(marks, length)
    first, stop = tokens_between(np.asarray(marks.offsets)[own], span.start, span.end)
    tokens = range(own.start + first, own.start + stop)
    if not tokens:
        raise SampleError(
            f"no token holds any of the characters {span.start} to {span.end}, which may be white space or lie "
            "outside the text. Correct the span",
            "out_of_range",
        )
    return tokens


def token_tags(classes: Classes | None, pad: int, spans: list[_Span], marks: TextMarks, length: int) -> list[int]:
    """A tag for each token that is not a special one. Those of a pair's first text get `pad`."""
    tags: list[int | None] = [None] * length
    for span in spans:
        tokens = _covered_tokens(span, marks, length)
        if any(tags[at] is not None for at in tokens):
            cause = f"{span} shares a token with another, and a token has one tag"
            raise SampleError(f"{cause}. Keep one of them, or set on_error: reject", "invalid")
        tags[tokens.start : tokens.stop] = _tags_of(span, len(tokens), classes)
    outside = classes.id(OUTSIDE) if classes else 0
    own = [outside if tag is None else tag for tag in tags[_own_steps(marks, length)]]
    return [pad] * (marks.content(length) - len(own)) + own


def _tags_of(span: _Span, count: int, classes: Classes | None) -> list[int]:
    """The span's label on each of its tokens, in the scheme that the classes show: plain, BIO, BIOES or BILOU."""
    label = span.label
    if not (isinstance(label, int) or (classes and isinstance(label, str))):
        cause = f"{span} has the label {brief(label)}"
        raise SampleError(f"{cause}; expected a class's id, or with classes its name", "wrong_type")
    if not classes or f"B-{label}" not in classes:
        return [classes.id(label) if classes else label] * count  # type: ignore[list-item]

    def tag(*prefixes: str) -> int:
        names = [f"{prefix}-{label}" for prefix in prefixes]
        return classes.id(next((name for name in names if name in classes), names[-1]))

    return [tag("S", "U", "B")] if count == 1 else [tag("B"), *(tag("I") for _ in range(count - 2)), tag("E", "L", "I")]


def _plain(value: Any) -> Any:
    """A copy in dicts and lists, without keys that hold None, and with 34 where pandas has written 34.0."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> list[object]:
    """The spans of a single one, a list, or a mapping of lists."""
    if isinstance(value, dict) and isinstance(starts := _first_of(value, _STARTS), list):
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        if any(len(item) != len(starts) for item in lists.values()):
            cause = f"found {brief(value)}, whose lists differ in length; each needs one item for every span"
            raise SampleError(cause, "wrong_shape")
        return [dict(zip(lists, items)) for items in zip(*lists.values())]
    return value if isinstance(value, list) and not (value and isinstance(value[0], Real)) else [value]


def _checked(given: Any, text: object) -> _Span:
    start, end, label, quoted = None, None, None, None
    if isinstance(given, dict):
        start, end, label, quoted = (_first_of(given, keys) for keys in (_STARTS, _ENDS, _LABELS, ["text"]))
        if end is None and isinstance(start, int) and isinstance(quoted, str):
            end = start + len(quoted)
    elif isinstance(given, list) and len(given) in (2, 3):
        start, end, label = (*given, None)[:3]
    if not (isinstance(start, int) and isinstance(end, int)):
        raise SampleError(f"found {brief(given)}; {_FORMS}", "wrong_type")
    # Label Studio writes a label as a list.
    span = _Span(start, end, label[0] if isinstance(label, list) and len(label) == 1 else label)
    size = len(text) if isinstance(text, str) else max(span.end, 0)
    if not 0 <= span.start < span.end <= size:
        raise SampleError(
            f"{span} is empty or outside its text, which has {size} characters. "
            "Spans count characters from 0, and the end is not included",
            "out_of_range",
        )
    if isinstance(quoted, str) and isinstance(text, str) and (found := text[span.start : span.end]) != quoted:
        raise SampleError(
            f"the span says {brief(quoted)}, and its text has {brief(found)} from character {span.start}. "
            "Correct the span's start, or set on_error: reject",
            "invalid",
        )
    return span


def _first_of(mapping: Mapping[str, object], keys: Sequence[str]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)
