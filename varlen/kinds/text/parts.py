"""A text that is joined from several values: a prompt in parts, or a pair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from varlen._util.memo import memoized
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers.base import Tokenized, Tokenizer, shared_start
from varlen.kinds.text.options import Part, TextOptions, is_empty, lacks_prompt
from varlen.kinds.tokens import MarkedIds, Tokens, column_of, is_words
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import TextMarks
from varlen.recipe.registry import POLICIES


@dataclass(slots=True)
class _Piece:
    """One part of one sample. Literal text has no value, or only ids to put behind it."""

    part: Part
    value: Any
    continued: bool  # it follows a text, and the tokenizer would otherwise put a space between the two
    text: str | None  # a string in its template, which is tokenized with those of the other samples
    ids: list[int]
    spans: np.ndarray | None = None

    def offsets(self) -> np.ndarray:
        """Each token's characters in the part's own value; 0, 0 for one that lies wholly in its template."""
        if self.spans is None or self.part.template == "{}":
            return np.zeros((len(self.ids), 2), np.int32) if self.spans is None else self.spans
        spans, size = self.spans - len(self.part.around[0]), len(self.value)
        return np.where((spans[:, 1:] <= 0) | (spans[:, :1] >= size), 0, spans.clip(0, size))


def _starts_with(answer: Any, prompt: Any) -> bool:
    """For two strings, or two lists of ids."""
    if isinstance(answer, str) or isinstance(prompt, str):
        return isinstance(answer, str) and isinstance(prompt, str) and answer.startswith(prompt)
    if not all(isinstance(each, list) or getattr(each, "ndim", 0) == 1 for each in (answer, prompt)):
        return False
    start, ids = (each if isinstance(each, list) else each.tolist() for each in (answer[: len(prompt)], prompt))
    return start == ids


class PartsReader:
    """Tokenizes each part by itself. It joins them with a loss mask, or a pair by the tokenizer's separator.

    It reads a value for each part that has a key, and then one for each of `TextOptions.answer_keys`.
    """

    def __init__(self, kind: Tokens, options: TextOptions) -> None:
        self._kind, self._tokenizer, self._options = kind, kind.tokenizer, options
        self._parts = options.parts or [Part(key) for key in options.pair or [kind.field.sole_key]]
        self._may_continue = bool(kind.tokenizer and kind.tokenizer.is_continued("a") and not options.pair)
        self._cuts_alike = not POLICIES[kind.field.length.chosen].random
        self._keyed = sum(part.key is not None for part in self._parts)
        for at, part in enumerate(self._parts):
            where = f"{kind.where}.pair" if options.pair else f"{kind.where}.parts.{at}.template"
            if kind.tokenizer is None and (options.pair or part.template != "{}"):
                raise RecipeError(f"{where}: needs a tokenizer. Name one, or pass tokenizer=")
            try:
                self._literal(part.template.replace("{}", ""), False)
            except SampleError as error:
                raise RecipeError(f"{where}: {error}") from None

    @memoized
    def _literal(self, text: str, continued: bool) -> list[int]:
        return Tokenized(self._tokenizer, continued=continued)[text][0] if text and self._tokenizer else []

    def read(self, values: Sequence[Any]) -> Column:
        kind, tokenizer = self._kind, self._tokenizer
        faults: Faults = {}
        samples = try_each(self._pieces, values if len(kind.field.inputs) > 1 else zip(values), faults, ([], [], False))
        texts: tuple[list[str], list[str]] = [], []  # by whether they are continued
        for pieces, others, _ in samples:
            for piece in pieces + others:
                if piece.text is not None:
                    texts[piece.continued].append(piece.text)
        options = {"alike": bool(kind.field.alternatives), "spans": kind.tracks_offsets}  # rows share a prompt's ids
        encoded = [Tokenized(tokenizer, texts[each], continued=each, **options) for each in (False, True) if tokenizer]

        def read(sample: tuple[list[_Piece], list[_Piece], bool]) -> MarkedIds:
            pieces, others, needs_prompt = sample
            for piece in pieces + others:
                if piece.text is not None:
                    piece.ids, piece.spans = encoded[piece.continued][piece.text]
            shared = shared_start(piece.ids for piece in others) if others else 0
            if others and needs_prompt and not shared:
                raise lacks_prompt(self._parts[0])
            return self._paired(*pieces) if self._options.pair else self._joined(pieces, shared)

        return column_of(read, samples, faults)

    def _pieces(self, given: Sequence[Any]) -> tuple[list[_Piece], list[_Piece], bool]:
        """The sample's pieces; one for each alternative if no prompt comes before them; and whether it is missing."""
        values, answers = iter(given), given[self._keyed :]
        pieces: list[_Piece] = []
        others: list[_Piece] = []
        prompt = None
        for part in self._parts:
            value: Any = [] if part.key is None else next(values)
            if part.optional and is_empty(value):
                continue
            if "{}" in part.around[1]:
                for own in self._history(part, value):
                    pieces.append(self._piece(*own, pieces))
                continue
            if part.is_each and len(answers) > 1 and not any(each is None for each in answers):
                if prompt is None:
                    others = [self._piece(part, each, pieces) for each in answers]
                elif all(_starts_with(each, prompt) for each in answers) and len(value) > len(prompt):
                    value = value[len(prompt) :]
            pieces.append(self._piece(part, value, pieces))
            prompt = prompt if part.key is None else value
        return pieces, others, given[0] is None

    def _piece(self, part: Part, value: Any, earlier: list[_Piece]) -> _Piece:
        continued = self._may_continue and self._is_continued(earlier)
        if self._tokenizer and isinstance(value, str):
            return _Piece(part, value, continued, value.join(part.around), [])
        ids = value if part.key is None else self._kind.as_ids(value)
        ids = ids if isinstance(ids, list) else ids.tolist()
        if part.template != "{}":
            ids = [*self._literal(part.around[0], continued), *ids, *self._literal(part.around[1], True)]
        return _Piece(part, value, continued, None, ids)

    def _history(self, part: Part, pairs: Any) -> list[tuple[Part, Any]]:
        """For a template with two `{}`: of each pair the prompt, the answer, EOS and the text behind that."""
        is_list = isinstance(pairs, list | tuple | np.ndarray)
        if not (is_list and all(is_words(pair) and len(pair) == 2 for pair in pairs)):
            cause = f"{part.key!r} is {brief(pairs)}; expected a list of [prompt, answer] pairs"
            raise SampleError(cause, "wrong_type")
        opening, middle, closing = part.template.split("{}")
        header = middle.rstrip(" ")  # a space belongs to the answer's first token
        prompt = replace(part, template=f"{opening}{{}}{header}", learn=False)
        answer = replace(part, template=middle[len(header) :] + "{}")
        eos = self._kind.around_ids.tail or {getattr(self._tokenizer, "eos", None)} - {None}
        ends = [(Part(learn=part.learn), list(eos)), (Part(template=closing, learn=False), [])]
        return [own for pair in pairs for own in (*zip((prompt, answer), pair), *ends)]

    def _is_continued(self, earlier: list[_Piece]) -> bool:
        for piece in reversed(earlier):
            text = piece.text or piece.part.fill("" if is_empty(piece.value) else "a")  # ids are taken to end in a word
            if text and self._tokenizer:
                return self._tokenizer.is_continued(text)
        return False

    def _paired(self, first: _Piece, second: _Piece) -> MarkedIds:
        special, separator = self._kind.around_text, cast(Tokenizer, self._tokenizer).pair.separator
        start = special.marks.head + len(first.ids)
        marks = TextMarks(separator=range(start, stop := start + len(separator)))
        if second.part.is_each:
            marks.alternative = range(stop, stop + len(second.ids))
        elif first.part.is_each:
            marks.alternative = range(special.marks.head, start)
        if self._kind.tracks_offsets:
            marks.offsets = special.offsets(first.offsets(), np.zeros((stop - start, 2), np.int32), second.offsets())
        return self._kind.enclosed([*first.ids, *separator, *second.ids], special, marks)

    def _joined(self, pieces: list[_Piece], shared: int) -> MarkedIds:
        """`shared` ids at the start of the alternative are the prompt."""
        kind, cut_first, special = self._kind, self._kind.field.length.cut_first, self._kind.around_ids
        ids: list[int] = []
        for piece in pieces:
            ids += piece.ids
            special = special if piece.text is None else kind.around_text
        content = slice(0, len(ids)) if kind.tracks_offsets else special.content(ids)
        start, tail = special.marks.head - content.start, special.marks.tail
        learned, learns = np.zeros(start + content.stop + tail, dtype=bool), False
        marks = TextMarks(learned=learned)
        for piece in pieces:
            part, steps = piece.part, range(start, start := start + len(piece.ids))
            if cut_first is not None and marks.cut_first is None and part.is_named(cut_first):
                marks.cut_first = self._without_template(piece, steps)
            marks.answer, prompt = steps, shared if part.is_each else 0
            if part.is_each and self._cuts_alike and (prompt or len(self._parts) > 1):
                marks.alternative = marks.answer = steps[prompt:]
                if prompt and cut_first is not None and marks.cut_first is None:
                    marks.cut_first = steps[:prompt]
            if learns := part.learn and (part.key is None or len(piece.value) > 0):  # not an empty answer's template
                learned[steps.start + prompt : steps.stop] = True
            if self._options.generate:  # the literal text after the last value asks for the answer
                closing = self._literal(part.around[1], True)
                marks.keep_last = marks.keep_last + len(steps) if part.key is None else len(closing)
        if tail:
            learned[-tail:] = learns
        if kind.tracks_offsets:
            marks.offsets = special.offsets(*map(_Piece.offsets, pieces))
        return kind.enclosed(ids, special, marks, content)

    def _without_template(self, piece: _Piece, steps: range) -> range:
        """Of the `steps` that hold the filled template, those that are the value's own."""
        before, after = piece.part.around
        opening = self._literal(before, piece.continued)
        if piece.ids[: len(opening)] != opening:  # the template's last space is part of the value's first token
            opening = self._literal(before.rstrip(), piece.continued)
        return steps[len(opening) : max(len(steps) - len(self._literal(after, True)), 0)]
