"""Token sequences: one text, a pair, a prompt in parts, or a chat."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from varlen._util.arrays import as_array, cast_exactly
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers import Tokenizer
from varlen.features.tokenizers.huggingface import Ends
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.classes import IGNORED_ID
from varlen.kinds.special_tokens import INT64
from varlen.kinds.text.chat import ChatReader
from varlen.kinds.text.options import ChatOptions, TextOptions
from varlen.kinds.text.parts import PartsReader
from varlen.kinds.text.pictures import Pictures
from varlen.kinds.tokens import Tokens
from varlen.layout.columns import Column, try_each
from varlen.layout.marks import UNMARKED, TextMarks
from varlen.recipe.rules import fits
from varlen.recipe.schema import Field
from varlen.recipe.text import Targets


@register_kind("text")
class Text(Tokens):
    Options = TextOptions
    options: TextOptions
    pictures: Pictures | None = None

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.target_options = self.options.targets
        self.tracks_offsets = self.options.spanned or "offsets" in field.extras.values()
        self._needs_words = "word_ids" in field.extras.values()
        self._takes_as_given &= not self.tracks_offsets
        if self.tracks_offsets and not (self.tokenizer and self.tokenizer.has_offsets):
            raise RecipeError(
                f"{self.where}.tokenizer: offsets and spans need one that tells each token's characters: "
                "a fast Hugging Face tokenizer, tiktoken, bytes or an alphabet"
            )
        self._choose_pad()
        if self.options.chat and hasattr(self.processor, "image_processor"):
            self.pictures = Pictures(self.processor, field, setup.pack)
        elif self.options.chat_options.images not in (ChatOptions.images, False):
            raise RecipeError(f"{self.where}.chat.images: needs a processor. Name one as processor, or pass processor=")
        self._reader: ChatReader | PartsReader | None = None  # it joins a value that is more than one text
        if self.options.chat:
            self._reader = ChatReader(self, self.options, self.pictures)
        elif self.options.parts or self.options.pair or self.options.answer_keys(field):
            self._reader = PartsReader(self, self.options)
        if self.options.pair and self.tokenizer:
            self.special_tokens = replace(self.special_tokens, separator=range(len(self.tokenizer.pair.separator)))
        self._masks = bool(self.target_options and self.target_options.objective == "masked")
        # A table of the ids that may be masked. Ids past either end read its last entry, and may be too.
        special = sorted(self.tokenizer.special) if self.tokenizer else [*self.around_ids.head, *self.around_ids.tail]
        self._ordinary = np.ones(max(special, default=0) + 2 if self._masks else 0, dtype=bool)
        self._ordinary[special if self._masks else []] = False

    def _open_tokenizer(self, given: object) -> Tokenizer | None:
        if given is None and self.options.chat and hasattr(self.processor, "image_processor"):
            given = getattr(self.processor, "tokenizer", None)  # no other knows its picture tokens
        return super()._open_tokenizer(given)

    def _choose_pad(self) -> None:
        tokenizer, written = self.tokenizer, self.field.pad.value
        if tokenizer is None:
            return
        if written is None:
            self.pad = next((each for each in (tokenizer.pad, tokenizer.eos) if each is not None), 0)
            if not fits(self.pad, str(self.field.dtype)):
                raise RecipeError(f"{self.where}.dtype: {self.field.dtype} cannot hold the pad id {self.pad}")
        elif tokenizer.pad not in (None, written):
            raise RecipeError(
                f"{self.where}.pad.value: found {written}, but the tokenizer pads with {tokenizer.pad}. Remove it"
            )

    def _added_by(self, tokenizer: Tokenizer) -> Ends:
        if self.options.chat:  # its template writes them
            return (), ()
        return (tokenizer.pair.head, tokenizer.pair.tail) if self.options.pair else (tokenizer.head, tokenizer.tail)

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        targets, masks = self.target_options, None
        if targets and targets.source is not None:
            values, masks = [text for text, _ in values], [mask for _, mask in values]
            types = set(map(type, values))
        column = self._reader.read(values) if self._reader else super().read_column(values, types)

        def finish(at: int) -> TextMarks:
            ids, marks = column.values[at], column.text_marks_at(at)
            if self._needs_words and marks.word is None and len(ids) > len(self.around_ids.head + self.around_ids.tail):
                cause = f"found {brief(values[at])}; the output word_ids needs a list of words"
                raise SampleError(f"{cause}. Give one, or use offsets", "wrong_type")
            if targets and masks:
                marks = _supervised(targets, masks[at], self.exact_ids(ids), marks)
            return self._unlearn_special(ids, marks) if unlearns else marks

        unlearns = self._masks or (targets and self.special_tokens.head > 1)
        if unlearns or masks or self._needs_words:
            column.marks = try_each(finish, range(len(values)), column.faults, UNMARKED)
        return column

    def _unlearn_special(self, ids: Sized, marks: TextMarks) -> TextMarks:
        """Opening special tokens are never learned, and no special token is ever masked."""
        learned = np.ones(len(ids), dtype=bool) if marks.learned is None else marks.learned
        learned[: marks.head] = False
        if self._masks:
            learned &= self._ordinary[self.exact_ids(ids).clip(-1, len(self._ordinary) - 1)]
            learned[len(ids) - marks.tail :] = False
        return replace(marks, learned=learned)


def _supervised(targets: Targets, value: object, ids: np.ndarray, marks: TextMarks) -> TextMarks:
    """`marks` with the sample's own loss mask or labels, `value`. `ids` have their special tokens."""
    is_mask, values, units = targets.given is None, as_array(value), marks.units(len(ids))
    key = "targets.learn" if is_mask else "targets.given"
    if values.ndim != 1 or len(values) not in (units, len(ids)):
        raise SampleError(
            f"{targets.source!r} has the shape {values.shape}; {key} expects a value for each of {units} ids or words",
            "wrong_shape",
        )
    values = cast_exactly(values, INT64)
    for wrong in values[(values < 0) | (values > 1) if is_mask else (values < 0) & (values != IGNORED_ID)]:
        allowed = "0 or 1; for labels, use targets.given" if is_mask else f"an id or {IGNORED_ID}"
        raise SampleError(f"{targets.source!r} holds {wrong}; {key} expects {allowed}", "out_of_range")
    steps, end = np.arange(len(ids)), len(ids) - marks.tail
    unit = marks.unit_of(steps, len(ids)) if len(values) == units else steps
    flags = values != (0 if is_mask else IGNORED_ID)
    learned = np.append(flags, False)[unit]  # an added BOS is never learned
    labels = ids if is_mask else np.where(learned, np.append(values, 0)[unit], ids)
    learned[end:] |= (unit[end:] < 0) & flags[-1:].any()  # and an added EOS is learned with the step before it
    marks = replace(marks, learned=learned, labels=None if np.array_equal(labels, ids) else labels)
    if marks.tail and learned[-1]:
        marks.answer = range(int(np.flatnonzero(~learned[:end]).max(initial=-1)) + 1, end) or None
    return marks


def pictures_of(kind: Kind) -> Pictures | None:
    return kind.pictures if isinstance(kind, Text) else None
