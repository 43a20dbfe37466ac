"""The literal text around one part of a prompt."""

from __future__ import annotations

from varlen.errors import RecipeError, SampleError
from varlen.features.tokenizers import Tokenizer
from varlen.recipe.schema import Part


class Template:
    """A string is tokenized together with its template, and ids are put between the template's own."""

    def __init__(self, part: Part, tokenizer: Tokenizer | None, where: str) -> None:
        self.key = part.key
        self.learn = part.learn
        self._before, _, self._after = part.template.partition("{}")
        encoded: list[list[int]] = [[], [], []]
        if part.template != "{}":
            if tokenizer is None:
                raise RecipeError(f"{where}.template: needs a tokenizer. Name one, or pass tokenizer=")
            try:
                encoded = [tokenizer.encode([text])[0] for text in (self._before, self._before.rstrip(), self._after)]
            except (SampleError, UnicodeError) as error:
                raise RecipeError(f"{where}.template: {error}") from None
        self._opening, self._closing = encoded[0], encoded[2]
        self._sure = len(encoded[1])

    def fill(self, text: str) -> str:
        return self._before + text + self._after

    def around(self, ids: list[int]) -> list[int]:
        return [*self._opening, *ids, *self._closing]

    def value_span(self, ids: list[int], span: range, tokenized_together: bool) -> range:
        """The steps of `span`, which holds the filled template's `ids`, that are the value's own."""
        opening = len(self._opening)
        if tokenized_together and ids[:opening] != self._opening:
            opening = self._sure  # the template's last space has become part of the value's first token
        return span[opening : max(len(span) - len(self._closing), 0)]
