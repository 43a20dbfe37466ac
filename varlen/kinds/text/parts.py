"""A text that is joined from several values: a prompt in parts, or a pair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from varlen._util.memo import memoized
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers.base import Tokenized, shared_start
from varlen.kinds.text.options import Part, TextOptions, is_empty, lacks_prompt
from varlen.kinds.tokens import MarkedIds, Tokens, column_of, is_words
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import TextMarks
from varlen.recipe.registry import POLICIES


class _Piece(NamedTuple):
    """One part of one sample. Literal text has no value, or only ids to put behind it."""

    part: Part
    value: Any
    continued: bool  # it follows a text, and the tokenizer would otherwise put a space between the two


class PartsReader:
    """Tokenizes each part by itself. It joins them with a loss mask, or a pair by the tokenizer's separator.

    It reads a value for each part that has a key, and then one for each of `TextOptions.answer_keys`.
    """

    def __init__(self, kind: Tokens, options: TextOptions) -> None:
        self._kind, self._tokenizer, self._options = kind, kind.tokenizer, options
        self._parts = options.parts or [Part(key) for key in options.pair or [kind.field.sole_key]]
        self._may_continue = bool(kind.tokenizer and kind.tokenizer.is_continued("a") and not options.pair)
        self._cuts_alike = not POLICIES[kind.field.length.chosen].random
        self._is_single = len(kind.field.inputs) == 1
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
        return Tokenized(self._tokenizer, continued=continued)[text].ids if text and self._tokenizer else []

    def read(self, values: Sequence[Any]) -> Column:
        faults: Faults = {}
        samples = try_each(self._pieces, zip(values) if self._is_single else values, faults, ([], [], False))
        texts: tuple[list[str], list[str]] = [], []  # by whether they are continued
        for part, value, continued in chain.from_iterable(pieces + others for pieces, others, _ in samples):
            if isinstance(value, str):
                texts[continued].append(part.fill(value))
        tokenizer, spans = self._tokenizer, self._kind.tracks_offsets
        encoded = [
            Tokenized(tokenizer, texts[each], continued=each, spans=spans) for each in (False, True) if tokenizer
        ]

        def ids_of(piece: _Piece) -> list[int]:
            part, value, continued = piece
            if isinstance(value, str) and encoded:
                return encoded[continued][part.fill(value)].ids
            ids, (before, after) = value if part.key is None else self._kind.as_ids(value), part.around
            ids = ids if isinstance(ids, list) else ids.tolist()
            return [*self._literal(before, continued), *ids, *self._literal(after, True)] if before or after else ids

        def offsets_of(piece: _Piece, ids: list[int]) -> np.ndarray:
            """Each token's characters in the part's own value; 0, 0 for one that lies wholly in its template."""
            part, value, continued = piece
            if part.key is None:
                return np.zeros((len(ids), 2), np.int32)
            spans = encoded[continued][part.fill(value)].spans - len(part.around[0])
            outside = (spans[:, 1] <= 0) | (spans[:, 0] >= len(value))
            return spans if part.template == "{}" else np.where(outside[:, None], 0, spans.clip(0, len(value)))

        def read(sample: tuple[list[_Piece], list[_Piece], bool]) -> MarkedIds:
            pieces, others, needs_prompt = sample
            shared = shared_start(map(ids_of, others)) if others else 0
            if others and needs_prompt and not shared:
                raise lacks_prompt(self._parts[0])
            tokens = list(map(ids_of, pieces))
            marks, learns = self._marks(pieces, tokens, shared)
            if self._kind.tracks_offsets:
                marks.offsets = np.concatenate([np.zeros((0, 2), np.int32), *map(offsets_of, pieces, tokens)])
            is_text = self._options.pair or any(isinstance(piece.value, str) for piece in pieces)
            special = self._kind.around_text if is_text else self._kind.around_ids
            return self._kind.enclosed(list(chain.from_iterable(tokens)), special, marks, learns)

        return column_of(read, samples, faults)

    def _pieces(self, given: Sequence[Any]) -> tuple[list[_Piece], list[_Piece], bool]:
        """The sample's pieces; one for each alternative if no prompt comes before them; and whether it is missing."""
        rest = iter(given)
        values: list[Any] = [[] if part.key is None else next(rest) for part in self._parts]
        answers = list(rest)
        pieces: list[_Piece] = []
        others: list[_Piece] = []
        prompt = None
        for part, value in zip(self._parts, values):
            if part.optional and is_empty(value):
                continue
            if "{}" in part.around[1]:
                for own in self._history(part, value):
                    pieces.append(_Piece(*own, self._is_continued(pieces)))
                continue
            piece = _Piece(part, value, self._is_continued(pieces))
            if part.is_each and len(answers) > 1 and not any(each is None for each in answers):
                if prompt is None:
                    others = [piece._replace(value=each) for each in answers]
                elif {*map(type, answers), type(prompt)} == {str} and all(each.startswith(prompt) for each in answers):
                    piece = piece._replace(value=value[len(prompt) :] or value)
            pieces.append(piece)
            prompt = prompt if part.key is None else value
        if self._options.pair and self._tokenizer:
            pieces.insert(1, _Piece(Part(), list(self._tokenizer.pair.separator), False))
        return pieces, others, given[0] is None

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

    def _is_continued(self, before: list[_Piece]) -> bool:
        for part, value, _ in reversed(before) if self._may_continue else ():
            # Ids are taken to end in a word.
            text = part.fill(value if isinstance(value, str) else "" if is_empty(value) else "a")
            if text and self._tokenizer:
                return self._tokenizer.is_continued(text)
        return False

    def _marks(self, pieces: list[_Piece], tokens: list[list[int]], shared: int) -> tuple[TextMarks, bool]:
        """The marks of the joined `tokens`, and whether the last piece is learned.

        `shared` ids at the start of the alternative are the prompt.
        """
        marks, cut_first = TextMarks(), self._kind.field.length.cut_first
        edges = list(accumulate(map(len, tokens), initial=0))
        learned, learns = np.zeros(edges[-1], dtype=bool), False
        for (part, value, continued), own, steps in zip(pieces, tokens, map(range, edges, edges[1:])):
            if cut_first is not None and marks.cut_first is None and part.is_named(cut_first):
                marks.cut_first = self._without_template(part, own, steps, continued)
            prompt = shared if part.is_each else 0
            marks.answer = steps
            if part.is_each and self._cuts_alike and (prompt or len(self._parts) > 1):
                marks.alternative = marks.answer = steps[prompt:]
                if prompt and cut_first is not None and marks.cut_first is None:
                    marks.cut_first = steps[:prompt]
            learns = part.learn and (part.key is None or len(value) > 0)  # an empty answer's template teaches nothing
            learned[steps.start + prompt : steps.stop] = learns
            if self._options.generate:  # the literal text after the last value asks for the answer
                closing = self._literal(part.around[1], True)
                marks.keep_last = marks.keep_last + len(own) if part.key is None else len(closing)
        if self._options.pair:
            return TextMarks(separator=range(*edges[1:3]), alternative=marks.alternative), False
        marks.learned = learned
        return marks, learns

    def _without_template(self, part: Part, ids: list[int], steps: range, continued: bool) -> range:
        """Of the `steps` that hold the filled template's `ids`, those that are the value's own."""
        before, after = part.around
        opening = self._literal(before, continued)
        if ids[: len(opening)] != opening:  # the template's last space is part of the value's first token
            opening = self._literal(before.rstrip(), continued)
        return steps[len(opening) : max(len(steps) - len(self._literal(after, True)), 0)]
