"""Labels that are a sequence: tags under tokens, a translation, a CTC transcript."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from varlen.features.tokenizers import Tokenizer
from varlen.features.tokenizers.huggingface import Transformers
from varlen.kinds.base import Setup, register_kind
from varlen.kinds.classes import IGNORED_ID, Classes, ClassOptions
from varlen.kinds.ctc import Ctc, check_labels, vocabulary_case
from varlen.kinds.spans import OUTSIDE, SpanOptions, as_steps, read_spans, token_tags
from varlen.kinds.tokens import TokenOptions, Tokens, is_words
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import UNMARKED, Marks
from varlen.layout.truncation import Truncation
from varlen.recipe.options import option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe


@dataclass(frozen=True, kw_only=True)
class SequenceLabelOptions(ClassOptions, SpanOptions, TokenOptions):
    ctc: Ctc | None = option("Reject samples whose labels CTC cannot align.", None)
    case: Literal["lower", "upper", "vocabulary"] | None = option("The case in which a text is tokenized.", None)
    decoder_start: int | None = option("The id that opens decoder_inputs.", None)
    decoder_pad: int | None = option("The id that pads decoder_inputs; the tokenizer's, else 0.", None)
    spans: bool = option("The value is a list of labelled spans of characters in the text that it follows.", False)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        self.check_classes(rules)
        rules.only_if(self.classes is None, ["tokenizer", "processor", "vocab_size", "case"], "beside classes")
        self._refuse_in_follower(field, rules, ["ctc"])
        if self.spans:
            rules.only_if(False, ["tokenizer"], "beside spans")
            outside = self.classes is None or OUTSIDE in self.classes
            rules.need(outside, "classes", f"with spans, add the class {OUTSIDE} for the tokens outside them")
        keys = ["decoder_start", "decoder_pad"]
        rules.only_if(field.named_outputs.get("decoder_inputs"), keys, "unless outputs names a key for decoder_inputs")
        return super().resolve_field(field, rules)

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        if self.ctc:
            self.ctc.check(field, recipe.fields, rules)
            rules.need(recipe.batching.pack is None, "ctc", "it cannot go with batching.pack. Remove one of the two")
        options = replace(self, text=self._text_key(field, recipe, rules)) if self.spans else self
        return TokenOptions.resolve_in_recipe(options, field, recipe, rules)

    def own_outputs(self, field: Field, pack: int | str | None) -> dict[str, str | None]:
        return {"decoder_inputs": None} if self.decoder_start is not None and pack is None else {}


@register_kind("sequence_label")
class SequenceLabel(Tokens):
    Options = SequenceLabelOptions
    options: SequenceLabelOptions
    pad = IGNORED_ID
    holds_labels = True

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._model_start = getattr(self.tokenizer, "model_start", None)
        self._classes = Classes(self.options) if self.options.classes else None
        self._case = vocabulary_case(self.tokenizer) if self.options.case == "vocabulary" else self.options.case
        self._blank = self.options.ctc.blank_id(field, self.tokenizer) if self.options.ctc else 0

    def _open_tokenizer(self, given: object) -> Tokenizer | None:
        tokenizer = None if self.options.classes and given is None else super()._open_tokenizer(given)
        if tokenizer is None or self.field.follows:
            return tokenizer
        if isinstance(tokenizer, Transformers) and "tgt_lang" not in self.options.sample_options:
            tokenizer = tokenizer.as_target(f"{self.where}.tokenizer")
        if self.field.has_preset and tokenizer.head and not self.options.ctc:
            start = self.options.decoder_start
            if start is None and isinstance(tokenizer, Transformers):
                start = tokenizer.decoder_start()
            if start == tokenizer.head[0]:
                tokenizer = copy.copy(tokenizer)
                tokenizer.model_start, tokenizer.head = start, tokenizer.head[1:]
        return tokenizer

    def _prepared(self, value: Any) -> object:
        """A text or words in the field's case, or ids without the start token that the model adds."""
        if isinstance(value, str):
            return getattr(value, self._case)() if self._case else value
        if is_words(value):
            return list(map(self._prepared, value))
        ids = self.as_ids(value)
        return ids[1:] if len(ids) and ids[0] == self._model_start else ids

    def faults_among(self, columns: Mapping[str, Column], truncations: Mapping[str, Truncation]) -> Faults:
        ctc = self.options.ctc
        return ctc.faults(columns[self.field.name], columns[ctc.input], truncations[ctc.input].lengths) if ctc else {}

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        if self.options.spans:
            return read_spans(values)
        faults: Faults = {}
        if self._defaults:
            values = try_each(lambda each: (self._prepared(each[0]), *each[1:]), values, faults, ([],))
        elif self._classes or self._case or self._model_start is not None:
            values = try_each(self._classes.id if self._classes else self._prepared, values, faults, [])
            types = set(map(type, values))
        column = super().read_column(values, types)
        column.faults.update(faults)
        if self.options.ctc:
            column.marks = try_each(lambda at: self._for_ctc(column, at), range(len(values)), column.faults, UNMARKED)
        return column

    def follow(self, column: Column, leader: Column) -> Column:
        """Spans become a tag for each token."""
        if not self.options.spans:
            return column
        values = as_steps(column, leader, partial(token_tags, self._classes, int(self.pad)))
        return Column(values, list(map(len, values)), None, column.faults, column.absent)

    def _for_ctc(self, column: Column, at: int) -> Marks:
        labels = self.exact_ids(column.values[at])
        check_labels(labels, self._blank, self.tokenizer)
        return replace(column.text_marks_at(at), repeated_labels=int((labels[1:] == labels[:-1]).sum()))
