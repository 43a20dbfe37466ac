"""Token sequences: one text, a pair, a prompt in parts, or a chat."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from varlen.errors import RecipeError
from varlen.features.tokenizers import PairTemplate, Tokenizer
from varlen.features.tokenizers.chat import Chat, open_chat
from varlen.kinds.base import Setup, register_kind
from varlen.kinds.parts import Template
from varlen.kinds.tokens import Ids, Tokens, in_one_call
from varlen.layout.columns import UNMARKED, Column, Faults, Marks, each
from varlen.recipe.rules import fits
from varlen.recipe.schema import Field, Part


@register_kind("text")
class Text(Tokens):
    accepts = Tokens.accepts | {"pair", "parts", "chat", "generate", "targets"}

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._choose_pad()
        tokenizer = self.tokenizer
        for key in ("pair", "chat"):
            if getattr(field, key) and not tokenizer:
                raise RecipeError(f"{self._where}.{key}: needs a tokenizer. Name one, or pass tokenizer=")
        self._chat = open_chat(tokenizer, field.generate, f"{self._where}.chat") if field.chat and tokenizer else None
        parts = field.parts or [Part(key) for key in field.pair or ()]
        self._templates = [Template(part, tokenizer, f"{self._where}.parts.{at}") for at, part in enumerate(parts)]
        self._pair = tokenizer.pair if tokenizer and field.pair else PairTemplate()
        self.keys = tuple(part.key for part in parts) or self.keys
        if field.pair:
            self.frame = replace(self.frame, seam=range(len(self._pair.seam)))
        self._masks = bool(field.targets and field.targets.objective == "masked")
        # A table of the ids that may be masked. Ids past either end read its last entry, and may be too.
        special = sorted(tokenizer.special) if tokenizer else [*self._for_ids.head, *self._for_ids.tail]
        self._ordinary = np.ones(max(special, default=0) + 2 if self._masks else 0, dtype=bool)
        self._ordinary[special if self._masks else []] = False

    def _choose_pad(self) -> None:
        tokenizer, written = self.tokenizer, self.field.pad.value
        if tokenizer is None:
            return
        if written is None:
            self.pad = next((each for each in (tokenizer.pad, tokenizer.eos) if each is not None), 0)
            if not fits(self.pad, str(self.field.dtype)):
                raise RecipeError(f"{self._where}.dtype: {self.field.dtype} cannot hold the pad id {self.pad}")
        elif tokenizer.pad not in (None, written):
            raise RecipeError(
                f"{self._where}.pad.value: found {written}, but the tokenizer pads with {tokenizer.pad}. Remove it"
            )

    def _added_by(self, tokenizer: Tokenizer) -> tuple[Ids, Ids]:
        if self.field.chat:  # its template writes them
            return (), ()
        return (tokenizer.pair.head, tokenizer.pair.tail) if self.field.pair else (tokenizer.head, tokenizer.tail)

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        if self._chat:
            column = self._read_chats(self._chat, values)
        elif self._templates:
            column = self._read_parts(values if len(self.keys) > 1 else [(value,) for value in values])
        else:
            column = super().read_column(values, types)
        if self._masks or (self.field.targets and self.frame.head > 1):
            pairs = list(zip(column.values, column.marks or [UNMARKED] * len(values)))
            column.marks = each(self._spare_specials, pairs, column.faults, UNMARKED)
        return column

    def _spare_specials(self, sample: tuple[Any, Marks]) -> Marks:
        """Opening special tokens are never learned, and no special token is ever masked."""
        ids, marks = sample
        learned = np.ones(len(ids), dtype=bool) if marks.learned is None else marks.learned
        learned[: marks.head] = False
        if self._masks:
            learned &= self._ordinary[self._exact(ids).clip(-1, len(self._ordinary) - 1)]
            learned[len(ids) - marks.tail :] = False
        return replace(marks, learned=learned)

    def _read_parts(self, samples: list[tuple[Any, ...]]) -> Column:
        faults: Faults = {}
        size = len(self._templates)
        texts = {
            at * size + number: template.fill(value)
            for at, values in enumerate(samples)
            for number, (template, value) in enumerate(zip(self._templates, values))
            if isinstance(value, str)
        }
        failed: Faults = {}
        encoded = in_one_call(self.tokenizer.encode, texts, failed) if self.tokenizer else {}
        faults.update((place // size, fault) for place, fault in failed.items())

        def read(at: int) -> tuple[Any, Marks]:
            places = range(at * size, (at + 1) * size)
            pieces = [
                encoded[place] if place in encoded else template.around(self._id_list(value))
                for place, template, value in zip(places, self._templates, samples[at])
            ]
            return self._pair_of(*pieces) if self.field.pair else self._joined(pieces, samples[at])

        return self._column(read, range(len(samples)), faults)

    def _id_list(self, value: Any) -> list[int]:
        ids = self._ids(value)
        return ids if isinstance(ids, list) else ids.tolist()

    def _pair_of(self, first: list[int], second: list[int]) -> tuple[Any, Marks]:
        frame, seam = self._for_text, self._pair.seam
        start = len(frame.head) + len(first)
        ids = self._in_place(first + second)
        joined = frame.around([*ids[: len(first)], *seam, *ids[len(first) :]])
        return joined, Marks(len(frame.head), len(frame.tail), seam=range(start, start + len(seam)))

    def _joined(self, pieces: list[list[int]], values: tuple[Any, ...]) -> tuple[Any, Marks]:
        frame = self._for_text if any(isinstance(value, str) for value in values) else self._for_ids
        marks = Marks(len(frame.head), len(frame.tail))
        ids: list[int] = []
        learned = bytearray(marks.head)
        learns = False
        for template, piece, value in zip(self._templates, pieces, values):
            marks.answer = range(len(learned), len(learned) + len(piece))
            if template.key == self.field.length.cut_first and marks.spare is None:
                marks.spare = template.value_span(piece, marks.answer, isinstance(value, str))
            learns = template.learn and len(value) > 0  # an empty answer teaches nothing, nor does its template
            learned += bytes([learns]) * len(piece)
            ids += piece
        marks.learned = np.frombuffer(learned + bytes([learns]) * marks.tail, dtype=bool)
        return frame.around(self._in_place(ids)), marks

    def _read_chats(self, chat: Chat, values: list[Any]) -> Column:
        faults: Faults = {}
        rendered = {at: text for at, text in enumerate(each(chat.render, values, faults, None)) if text}
        encoded = in_one_call(chat.encode, rendered, faults)
        return self._column(lambda at: self._framed_chat(*encoded[at]), range(len(values)), faults)

    def _framed_chat(self, ids: list[int], learned: np.ndarray) -> tuple[Any, Marks]:
        """BOS and EOS that the template wrote are not added again, and survive a cut like added ones."""
        head, tail = self._for_text.head, self._for_text.tail
        bos = head[0] if head else getattr(self.tokenizer, "bos", None)
        start, stop = int(ids[:1] == [bos]), len(ids)
        if start and self.field.bos is not False:
            head = (ids[0],)
        answered = np.flatnonzero(learned)
        closed = len(answered) > 0 and answered[-1] >= len(ids) - 2  # the last turn is the assistant's
        if tail and tail[0] in ids[-2:]:  # a line break may follow it
            stop -= 1 if ids[-1] == tail[0] else 2
        marks = Marks(len(head), len(tail))
        marks.learned = np.concatenate([np.zeros(len(head), bool), learned[start:stop], np.full(len(tail), closed)])
        if closed:
            opening = np.flatnonzero(~learned[: answered[-1]]).max(initial=-1) + 1
            marks.answer = range(opening - start + len(head), min(answered[-1] + 1, stop) - start + len(head))
        return [*head, *self._in_place(ids[start:stop]), *tail], marks
