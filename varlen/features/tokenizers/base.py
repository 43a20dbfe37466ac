"""What the collator asks of a tokenizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

Ids = list[int]
_PROBE = "Sphinx of black quartz, judge my vow 12345.\n  Größe 用户"


class PairTemplate(NamedTuple):
    """The special tokens around and between two texts, and the token type of each of the five stretches."""

    head: tuple[int, ...] = ()
    seam: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    types: tuple[int, ...] = (0, 0, 0, 1, 1)


class Tokenizer(ABC):
    """Ids are None where the tokenizer has no such token."""

    pad: int | None = None
    bos: int | None = None
    eos: int | None = None
    unk: int | None = None
    mask: int | None = None
    size: int | None = None
    special: frozenset[int] = frozenset()
    head: tuple[int, ...] = ()  # what it puts before a text
    tail: tuple[int, ...] = ()  # and behind
    pair = PairTemplate()
    has_token_types = False
    word_prefix = ""  # what marks a word's start, where the tokenizer does not add it

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Ids]:
        """Each text's ids, without special tokens, in one call. The lists are the caller's."""

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id as readable text."""

    def encode_words(self, sentences: list[list[str]]) -> list[tuple[Ids, list[int]]]:
        """Each sentence's ids, and for each id the number of its word."""
        encoded = iter(self.encode([self.word_prefix + word for words in sentences for word in words]))
        grouped = [[next(encoded) for _ in words] for words in sentences]
        return [
            (list(chain.from_iterable(words)), [at for at, ids in enumerate(words) for _ in ids]) for words in grouped
        ]

    def identity(self) -> object:
        """JSON-safe facts that change when the lengths it gives would."""
        return [self.size, self.head, self.tail, self.eos, self.encode([_PROBE])]
