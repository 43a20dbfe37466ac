"""A chat's ids as the text that the model reads, in passages that are learned or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from varlen.features.tokenizers import Tokenizer

_LONG_RUN = 8  # so many of one special token, as a picture has, are written once with their number


class ChatPassage(NamedTuple):
    """`cut` is how many tokens a cut removed just before it."""

    text: str
    is_learned: bool
    cut: int = 0


def chat_passages(
    tokenizer: Tokenizer, ids: list[int], learned: Sequence[bool], cuts: Mapping[int, int]
) -> list[ChatPassage]:
    """`cuts` has the number of tokens that were removed before each position."""
    changes = {at for at in range(1, len(ids)) if learned[at] != learned[at - 1]}
    edges = sorted({0, len(ids), *changes, *cuts})
    passages = [
        ChatPassage(_decoded(tokenizer, ids, start, stop), bool(learned[start]), cuts.get(start, 0))
        for start, stop in pairwise(edges)
    ]
    return [*passages, ChatPassage("", False, cuts[len(ids)])] if len(ids) in cuts else passages


def _decoded(tokenizer: Tokenizer, ids: list[int], start: int, stop: int) -> str:
    def decode(first: int, end: int) -> str:
        # With the token before them, since SentencePiece drops the space that opens a text.
        context, text = (tokenizer.decode(ids[max(first - 1, 0) : each]) for each in (first, end))
        return text[len(context) :] if text.startswith(context) else tokenizer.decode(ids[first:end])

    pieces, first, at = [], start, start
    for token, run in groupby(ids[start:stop]):
        count = len(list(run))
        if count >= _LONG_RUN and token in tokenizer.special:
            pieces.append(f"{decode(first, at + 1)}×{count}")
            first = at + count
        at += count
    return "".join([*pieces, decode(first, stop)])
