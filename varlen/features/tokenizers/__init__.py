"""Every tokenizer behind one interface."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from varlen._util.extras import require
from varlen.errors import RecipeError, brief
from varlen.features.processors import load_pretrained
from varlen.features.tokenizers.base import PairTemplate, Tokenizer
from varlen.features.tokenizers.huggingface import Backend, FastTransformers, Transformers
from varlen.features.tokenizers.simple import Alphabet, Bytes, BytesChat, Encoder, Tiktoken
from varlen.recipe.text import TokenizerOptions

__all__ = ["PairTemplate", "Tokenizer", "open_tokenizer"]

_BUILT_IN = {"bytes": Bytes, "bytes_chat": BytesChat}
_ALLOWED = "Allowed: bytes, {alphabet: ...}, {tiktoken: ...}, a Hugging Face name or folder, or a tokenizer.json"
# The options that only change how texts become ids. The others of `from_pretrained` name files, hosts or code.
_OPTIONS = re.compile(
    r"language|task|predict_timestamps|(src|tgt|source|target)_lang|language_codes|legacy(_behaviour)?"
    r"|(add|do)_[a-z_]+|strip_accents|keep_accents|tokenize_chinese_chars|trim_offsets|normalize|errors"
    r"|split_special_tokens|(bos|eos|unk|sep|pad|cls|mask|word_delimiter)_token|(additional|extra)_special_tokens"
    r"|extra_ids|model_max_length|padding_side|truncation_side|clean_up_tokenization_spaces|fix_mistral_regex|use_fast"
)


def open_tokenizer(given: Any, where: str) -> Tokenizer:
    """Adapt a recipe's `tokenizer`, or a ready object. `where` names it in errors."""
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, TokenizerOptions):
        if given.huggingface:
            return _load(given.huggingface, where, given.values)
        if not (given.alphabet or given.tiktoken):
            raise RecipeError(f"{where}: has options and no name. Add huggingface: NAME, or pass tokenizer=")
        return Alphabet(given.alphabet) if given.alphabet else Tiktoken.named(str(given.tiktoken), where)
    if isinstance(given, str):
        return _BUILT_IN[given]() if given in _BUILT_IN else _load(given, where, {})
    if hasattr(given, "all_special_ids"):
        return FastTransformers(given) if hasattr(given, "backend_tokenizer") else Transformers(given)
    if hasattr(given, "post_processor"):
        return Backend(given)
    if hasattr(given, "encode_ordinary"):
        return Tiktoken(given)
    if callable(getattr(given, "encode", None)):
        return Encoder(given)
    raise RecipeError(
        f"{where}: found {brief(given)}; expected a tokenizer of transformers, tokenizers or tiktoken, "
        "or an object whose encode(text) gives ids"
    )


_open_loaded = functools.lru_cache(maxsize=8)(open_tokenizer)  # unlike a user's object, these never change


def _load(name: str, where: str, options: Mapping[str, object]) -> Tokenizer:
    for key in options:
        if not _OPTIONS.fullmatch(key):
            raise RecipeError(
                f"{where}.options.{key}: not allowed. An option may only change how texts become ids, as language, "
                "task, src_lang, tgt_lang, add_prefix_space and pad_token do; none may run code or name a file or "
                "a host. For any other, load the tokenizer yourself and pass it as tokenizer="
            )
    if not name.lower().endswith(".json"):
        return _open_loaded(load_pretrained("AutoTokenizer", name, where, _ALLOWED, **options), "")
    if options:
        raise RecipeError(f"{where}.options: a tokenizer.json takes none. Name the folder of a whole tokenizer")
    library = require("tokenizers", "text", where)
    try:
        return Backend(library.Tokenizer.from_str(Path(name).read_text(encoding="utf-8-sig")))
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise RecipeError(f"{where}: {name!r} cannot be loaded ({error}). {_ALLOWED}") from error
