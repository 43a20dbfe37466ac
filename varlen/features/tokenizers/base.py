"""What the collator asks of a tokenizer."""

from __future__ import annotations

import contextlib
import functools
import string
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from varlen._util.extras import raise_if_import_failed
from varlen._util.memo import memoized
from varlen.errors import SampleError, brief

Ids = list[int]
# The ids, and as [ids, 2] each one's first character and the one after its last, which are empty unless asked for.
Encoding = tuple[Ids, np.ndarray]
_T = TypeVar("_T")
_PROBE = "Sphinx of black quartz, judge my vow 12345.\n  Größe 用户"
_ANCHORS = "\ue000§。\n"  # the first is a private-use character, which few vocabularies have
_NO_SPANS = np.zeros((0, 2), np.int32)
_MOST_CHARACTERS = 200_000  # in one call of a tokenizer, which needs hundreds of bytes for each token


class PairTemplate(NamedTuple):
    """The special tokens around and between two texts, and the token type of each of the five stretches."""

    head: tuple[int, ...] = ()
    separator: tuple[int, ...] = ()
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
    has_offsets = False  # it can tell each token's characters
    no_timestamps: int | None = None  # Whisper's token, which the ids of its time stamps follow
    model_start: int | None = None  # the id that a decoder puts before its labels, which `head` then lacks
    adds_space = False  # a text's first word is encoded as if a space came before it
    word_prefix = ""  # what marks a word's start, where the tokenizer does not add it

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Ids]:
        """Each text's ids, without special tokens, in one call. The lists are the caller's."""

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id as readable text."""

    def decode(self, ids: Sequence[int]) -> str:
        """The ids as running text, special tokens included."""
        return "".join(self.pieces(ids))

    def tokenize(self, texts: list[str], continued: bool = False, spans: bool = False) -> list[Encoding]:
        """As `encode`. No space is put before texts that are `continued`, and `spans` need `has_offsets`."""
        if not (continued and (anchor := self._anchor)):
            return self._encode_spans(texts) if spans else [(ids, _NO_SPANS) for ids in self.encode(texts)]
        if not self.has_offsets:
            alone, *rows = self.encode([anchor + text for text in ("", *texts)])
            return [(ids[len(alone) :], _NO_SPANS) for ids in rows]
        encodings = self._encode_spans([anchor + text for text in texts])
        for at, (ids, own) in enumerate(encodings):
            # By position, not by count: an unknown anchor and an unknown first character are one token.
            first = bisect_right(own[:, 1], 1)
            encodings[at] = ids[first:], (own[first:] - 1).clip(0)
        return encodings

    def _encode_spans(self, texts: list[str]) -> list[Encoding]:
        raise NotImplementedError

    def is_continued(self, before: str) -> bool:
        """Whether a text that comes right after `before` must be tokenized as `continued`.

        SentencePiece puts a space before every text. That space is wanted only where it stands in for white space
        that the tokenizer drops from the end of `before`.
        """
        if not before or self._anchor is None:
            return False
        return not before[-1].isspace() or self._keeps_last(before[-1])

    @functools.cached_property
    def _anchor(self) -> str | None:
        """A character that takes the added space and joins no token after it; None if no space is added."""
        for anchor in _ANCHORS if self.adds_space else "":
            alone, followed = self.encode([anchor, anchor + "the"])
            rest = followed[len(alone) :]
            if alone and followed[: len(alone)] == alone and rest and rest != self.encode(["the"])[0]:
                return anchor
        return None

    @memoized
    def _keeps_last(self, space: str) -> bool:
        plain, spaced = self.encode(["a", "a" + space])
        return plain != spaced

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether a text gets other ids each time, as under BPE dropout."""
        try:
            first, second = self.encode([f"{string.ascii_lowercase} the international understanding " * 8] * 2)
        except Exception:  # a small vocabulary may refuse this text in any way
            return False
        return first != second

    def identity(self) -> object:
        """JSON-safe facts that change when the lengths it gives would."""
        return [self.size, self.head, self.tail, self.eos, self.encode([_PROBE])]


def encode_all(encode: Callable[[list[str]], list[_T]], texts: Sequence[str]) -> list[_T]:
    """What `encode` gives for each text, in as few calls as memory allows."""
    if len(texts) > 1 and sum(map(len, texts)) > _MOST_CHARACTERS:
        return encode_all(encode, texts[: len(texts) // 2]) + encode_all(encode, texts[len(texts) // 2 :])
    try:
        return encode(list(texts)) if texts else []
    except SampleError:
        raise
    except Exception as error:  # `tokenizers` raises TypeError for a lone surrogate, and a bare Exception
        raise_if_import_failed(error, "The tokenizer")
        cause = f"the tokenizer cannot encode {brief(texts[0])} ({error})"
        raise SampleError(f"{cause}. Clean the text", "wrong_type") from None


class Tokenized(dict[str, Encoding]):
    """The encoding of any text. `texts` are tokenized together; if that fails, each when it is looked up.

    A random tokenizer draws anew for each of several equal texts, unless they must be `alike`.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str] = (), alike: bool = False, **options: Any) -> None:
        self._tokenize, distinct = functools.partial(tokenizer.tokenize, **options), list(dict.fromkeys(texts))
        if alike or len(distinct) == len(texts) or not tokenizer.is_random:
            with contextlib.suppress(SampleError):
                self.update(zip(distinct, encode_all(self._tokenize, distinct)))

    def __missing__(self, text: str) -> Encoding:
        return encode_all(self._tokenize, [text])[0]


def shared_start(sequences: Iterable[Sequence[object]]) -> int:
    """How many items all the sequences begin with."""
    return sum(1 for _ in takewhile(lambda items: items.count(items[0]) == len(items), zip(*sequences)))


def tokens_between(spans: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """The first token that holds any of these characters, and the one after the last."""
    # NumPy's searchsorted would copy such a column for every call.
    return bisect_right(spans[:, 1], start), bisect_left(spans[:, 0], end)
