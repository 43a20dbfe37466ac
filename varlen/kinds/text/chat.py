"""A text that is a chat, rendered by the tokenizer's own template."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen.features.tokenizers.chat import Chat
from varlen.kinds.tokens import MarkedIds, Tokens, column_of, in_one_call
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import Marks


class ChatReader:
    def __init__(self, kind: Tokens, chat: Chat) -> None:
        self._kind = kind
        self._chat = chat

    def read(self, values: Sequence[object]) -> Column:
        faults: Faults = {}
        rendered = {at: text for at, text in enumerate(try_each(self._chat.render, values, faults, None)) if text}
        encoded = in_one_call(self._chat.encode, rendered, faults)
        return column_of(lambda at: self._with_special_tokens(*encoded[at]), len(values), faults)

    def _with_special_tokens(self, ids: list[int], learned: np.ndarray) -> MarkedIds:
        """BOS and EOS that the template wrote are not added again, and survive a cut like added ones."""
        kind = self._kind
        head, tail = kind.around_text.head, kind.around_text.tail
        bos = head[0] if head else getattr(kind.tokenizer, "bos", None)
        start, stop = int(ids[:1] == [bos]), len(ids)
        if start and kind.options.bos is not False:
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
        return MarkedIds([*head, *kind.transform_in_place(ids[start:stop]), *tail], marks)
