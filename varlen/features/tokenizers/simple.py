"""Tokenizers that add no special tokens: bytes, an alphabet, tiktoken, and any object with `encode`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from varlen._util.extras import require
from varlen.errors import RecipeError, SampleError, nearest
from varlen.features.tokenizers.base import Encoding, Ids, Tokenizer

if TYPE_CHECKING:
    import tiktoken


class _OfBytes(Tokenizer):
    """A tokenizer whose tokens are runs of a text's UTF-8 bytes."""

    has_offsets = True

    def _encode_spans(self, texts: list[str]) -> list[Encoding]:
        results = []
        for text, ids in zip(texts, self.encode(texts)):
            starts = np.frombuffer(text.encode(), np.uint8) >> 6 != 0b10  # the bytes that begin a character
            character = np.cumsum(starts, dtype=np.int32) - 1
            edges = np.cumsum([0, *self._sizes(ids)])
            results.append((ids, np.stack([character[edges[:-1]], character[edges[1:] - 1] + 1], 1)))
        return results

    def _sizes(self, ids: Ids) -> list[int]:
        """Each token's bytes."""
        return [1] * len(ids)


class Bytes(_OfBytes):
    """A text's UTF-8 bytes. NUL pads, and the other special tokens are bytes that UTF-8 never uses."""

    pad, mask, bos, eos, size = 0, 253, 254, 255, 256
    _NAMES: ClassVar = {pad: "<pad>", mask: "<mask>", bos: "<bos>", eos: "<eos>"}
    special = frozenset(_NAMES)

    def encode(self, texts: list[str]) -> list[Ids]:
        return [list(text.encode()) for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._NAMES.get(each) or (chr(each) if 0 < each < 128 else f"<{each:02X}>") for each in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._NAMES.get(each, "").encode() or bytes([each]) for each in ids).decode(errors="replace")


class BytesChat(Bytes):
    """`Bytes` with a chat format of its own, for trying chats out without a download."""


class Alphabet(_OfBytes):
    """One id for each character, from 1. Id 0 is the pad, and CTC's blank."""

    pad = 0
    special = frozenset({0})

    def __init__(self, alphabet: str) -> None:
        self._alphabet = alphabet
        self._ids = {character: at + 1 for at, character in enumerate(alphabet)}
        self.size = len(alphabet) + 1

    def encode(self, texts: list[str]) -> list[Ids]:
        try:
            return [list(map(self._ids.__getitem__, text)) for text in texts]
        except KeyError as error:
            raise SampleError(
                f"the character {error.args[0]!r} is not in the alphabet; add it there, or clean the text",
                "unknown_symbol",
            ) from None

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._alphabet[each - 1] if 0 < each <= len(self._alphabet) else "<pad>" for each in ids]

    def _sizes(self, ids: Ids) -> list[int]:
        return [len(self._alphabet[each - 1].encode()) for each in ids]

    def identity(self) -> object:
        return self._alphabet


class Tiktoken(_OfBytes):
    """Text that spells a special token stays ordinary text."""

    word_prefix = " "

    def __init__(self, encoding: tiktoken.Encoding) -> None:
        self._encoding = encoding
        special = {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}
        self.bos = self.eos = special.get("<|endoftext|>")
        self.special = frozenset(special.values())
        self.size = encoding.n_vocab

    @classmethod
    def named(cls, name: str, where: str) -> Tiktoken:
        library = require("tiktoken", "text", f"{where}.tiktoken")
        known = library.list_encoding_names()
        if name not in known:
            raise RecipeError(f"{where}.tiktoken: found {name!r}; allowed: {', '.join(known)}.{nearest(name, known)}")
        try:
            return cls(library.get_encoding(name))
        except (OSError, ValueError) as error:
            raise RecipeError(
                f"{where}.tiktoken: {name} cannot be downloaded ({error}). Point TIKTOKEN_CACHE_DIR at a "
                "copy, or give a ready encoding as build_collator(..., tokenizer=encoding)"
            ) from error

    def encode(self, texts: list[str]) -> list[Ids]:
        # tiktoken's batch call starts a thread pool, which costs more than a batch of short texts does.
        return list(map(self._encoding.encode_ordinary, texts))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._encoding.decode([each]) for each in ids]

    def _sizes(self, ids: Ids) -> list[int]:
        return list(map(len, self._encoding.decode_tokens_bytes(ids)))


class Encoder(Tokenizer):
    """A user's own tokenizer: `encode(text)`, and whichever of transformers' id attributes it has."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        for name in ("pad", "bos", "eos", "unk", "mask"):
            setattr(self, name, getattr(encoder, f"{name}_token_id", None))
        size = getattr(encoder, "vocab_size", None)
        self.size = size() if callable(size) else size
        self.special = frozenset(each for each in (self.pad, self.bos, self.eos, self.mask) if each is not None)

    def encode(self, texts: list[str]) -> list[Ids]:
        return [list(self._encoder.encode(text)) for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        decode = getattr(self._encoder, "decode", str)
        return [decode([each]) for each in ids]

    def identity(self) -> object:
        return [type(self._encoder).__qualname__, self.size, self.eos]
