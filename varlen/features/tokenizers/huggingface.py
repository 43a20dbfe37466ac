"""Tokenizers of the `tokenizers` and `transformers` libraries."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers.base import Encoding, Ids, PairTemplate, Tokenizer

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

# A tokenizer.json does not say which special token plays which role.
_USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "unk": ("[UNK]", "<unk>"),
    "mask": ("[MASK]", "<mask>"),
}
_SPACES = ("▁", "Ġ", " ")  # a space as SentencePiece and byte-level BPE write it
_TRANSCRIPT_START = "<|startoftranscript|>"  # known without a configuration, which a tokenizer made in code lacks
Ends = tuple[tuple[int, ...], tuple[int, ...]]  # the special tokens before a text and behind it


def _ends(ids: Ids, is_special: list[int]) -> Ends:
    return tuple(ids[: is_special.index(0)]), tuple(ids[len(ids) - is_special[::-1].index(0) :])


def _pair_template(ids: Ids, is_special: list[int], types: list[int]) -> PairTemplate:
    """The template of one text that was encoded as a pair with itself."""
    own = [at for at, flag in enumerate(is_special) if not flag]
    count, a, b = len(own) // 2, own[0], own[len(own) // 2]
    own_types = tuple(types[min(start, len(types) - 1)] for start in (0, a, a + count, b, b + count))
    return PairTemplate(tuple(ids[:a]), tuple(ids[a + count : b]), tuple(ids[b + count :]), own_types)


class Backend(Tokenizer):
    """A `tokenizers.Tokenizer`. Its own truncation and padding are never applied, and it is never changed."""

    has_offsets = True

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._splits_special = backend.encode_special_tokens
        added = backend.get_added_tokens_decoder()
        self.special = frozenset(each for each, token in added.items() if token.special)
        self.size = backend.get_vocab_size()
        if getattr(backend.model, "dropout", None):  # whatever language its merges are for
            self.is_random = True
        for role, names in _USUAL_NAMES.items():
            found = (backend.token_to_id(name) for name in names)
            setattr(self, role, next((each for each in found if each is not None), None))
        if backend.padding:
            self.pad = backend.padding["pad_id"]
        text = backend.normalizer.normalize_str("a b") if backend.normalizer else "a b"
        if backend.pre_tokenizer is not None:
            # A byte-level tokenizer knows a word's start by its space, and may not add one.
            pieces = [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str("a b")]
            self.word_prefix = " " if pieces[0] == "a" and "".join(pieces) != "ab" else ""
            text = "".join(piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text))
        self.adds_space = text.startswith(_SPACES)
        for text in chain("a", (backend.id_to_token(each) for each in range(self.size) if each not in self.special)):
            with contextlib.suppress(Exception):  # the vocabulary may have no token for this text
                single, pair = self.backend.encode(text), self.backend.encode(text, text)
                self.head, self.tail = _ends(single.ids, single.special_tokens_mask)
                self.pair = _pair_template(pair.ids, pair.special_tokens_mask, pair.type_ids)
                break
        self.has_token_types = self.pair.types[3] != self.pair.types[1] and bool(self.pair.separator)

    @property
    def backend(self) -> tokenizers.Tokenizer:
        # transformers leaves the truncation and padding of its last call set on the backend.
        backend = self._backend
        if backend.truncation or backend.padding or backend.encode_special_tokens != self._splits_special:
            self._backend = backend = copy.deepcopy(backend)
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = self._splits_special
        return backend

    def encode(self, texts: list[str]) -> list[Ids]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_spans(self, texts: list[str]) -> list[Encoding]:
        return [
            (each.ids, np.fromiter(chain.from_iterable(each.offsets), np.int32).reshape(-1, 2))
            for each in self.backend.encode_batch(texts, add_special_tokens=False)
        ]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        decoded = [self._backend.decode([each], skip_special_tokens=False) for each in ids]
        return [
            text if text and "\ufffd" not in text else self._backend.id_to_token(each) or "?"
            for each, text in zip(ids, decoded)
        ]


class Transformers(Tokenizer):
    """A transformers tokenizer, which knows the roles of its tokens, its target language and a chat template."""

    side = "text"  # its argument for a text: text or text_target

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._take_roles(tokenizer)
        single = tokenizer("a", return_special_tokens_mask=True)
        pair = tokenizer("a", "a", return_special_tokens_mask=True, return_token_type_ids=True)
        self.head, self.tail = _ends(single["input_ids"], single["special_tokens_mask"])
        self.pair = _pair_template(pair["input_ids"], pair["special_tokens_mask"], pair["token_type_ids"])
        self.adds_space = "".join(tokenizer.tokenize("a")).startswith(_SPACES)

    def _take_roles(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.original = tokenizer
        self.pad, self.unk, self.mask = tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.mask_token_id
        self.bos = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.eos = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.no_timestamps = tokenizer.get_added_vocab().get("<|notimestamps|>")
        self.special, self.size = self.special | frozenset(tokenizer.all_special_ids), len(tokenizer)
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names

    def encode(self, texts: list[str]) -> list[Ids]:
        return self.original(**{self.side: texts}, add_special_tokens=False, verbose=False)["input_ids"]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self.original.convert_ids_to_tokens(list(ids))

    def decode(self, ids: Sequence[int]) -> str:
        return self.original.decode(list(ids), clean_up_tokenization_spaces=False)

    def _ends_of(self, tokenizer: PreTrainedTokenizerBase, side: str) -> Ends:
        encoded = tokenizer(**{side: "a"}, return_special_tokens_mask=True)
        head, tail = _ends(encoded["input_ids"], encoded["special_tokens_mask"])
        if self.unk in {*head, *tail} - {self.bos, self.eos}:
            raise ValueError("it has no token for that language")
        return head, tail

    def as_target(self, where: str) -> Transformers:
        """The tokenizer for a decoder's labels, which may be in another language than the inputs."""
        target = copy.copy(self)
        target.side = "text_target"  # Marian has a vocabulary for each side
        try:
            if self.head or self.tail:
                target.head, target.tail = self._ends_of(self.original, target.side)
        except Exception as error:  # a tokenizer with no target language fails in ways of its own
            raise RecipeError(
                f"{where}: the tokenizer cannot encode a target text ({error}). Give it the target's language, "
                "as in {huggingface: NAME, options: {tgt_lang: ...}}"
            ) from error
        return target

    @functools.cached_property
    def _copy(self) -> PreTrainedTokenizerBase:
        """Setting a language changes a tokenizer, which may be the user's."""
        return copy.deepcopy(self.original)

    def ends_with(self, options: dict[str, object]) -> Ends:
        """`head` and `tail` under other options, such as a language or a task."""
        if "tgt_lang" not in options and all(getattr(self.original, name) == options[name] for name in options):
            return self.head, self.tail
        try:
            for name, value in options.items():
                setattr(self._copy, name, value)
            if hasattr(self._copy, "set_prefix_tokens"):  # Whisper's reads its attributes only here
                self._copy.set_prefix_tokens()
            head, tail = self._ends_of(self._copy, "text_target" if "tgt_lang" in options else self.side)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"the tokenizer does not take the options {brief(options)}: {brief(str(error), 200)}"
            raise SampleError(cause, "unknown_symbol") from None
        return head[1:] if head[:1] == (self.model_start,) else head, tail

    def decoder_start(self) -> int | None:
        """The id that the tokenizer's model puts before its labels, if that is known."""
        from transformers import PreTrainedConfig

        if self.head and self.pieces(self.head[:1]) == [_TRANSCRIPT_START]:
            return self.head[0]
        if not self.original.name_or_path:
            return None
        try:  # loading a tokenizer by name has fetched its model's configuration too
            config, _ = PreTrainedConfig.get_config_dict(self.original.name_or_path, local_files_only=True)
        except (OSError, ValueError):
            return None
        return config.get("decoder_start_token_id")

    def identity(self) -> object:
        return [super().identity(), json.dumps(self.original.chat_template)]


class FastTransformers(Backend, Transformers):
    """One that is not written in Python, and so encodes through its backend."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer.backend_tokenizer)
        self._take_roles(tokenizer)
