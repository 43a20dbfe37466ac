"""Chats through a tokenizer's own template, with the assistant's tokens marked."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from varlen._util.extras import require
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.tokenizers.base import Ids, Tokenizer
from varlen.features.tokenizers.huggingface import Backend, Transformers
from varlen.features.tokenizers.simple import BytesChat

_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ue000"  # a private-use character, which no template writes and no filter trims

Message = dict[str, Any]


class Rendered(NamedTuple):
    text: str
    turns: list[tuple[int, int]]  # the span of characters of each assistant turn, with its closing
    messages: list[Message]


def _shared(first: str, second: str) -> int:
    """The length of the two texts' common start."""
    if first.startswith(second):
        return len(second)
    return next((at for at, (one, other) in enumerate(zip(first, second)) if one != other), len(first))


class Chat(ABC):
    """Renders and encodes chats. With `generate`, a last assistant turn gives way to the generation prompt."""

    def __init__(self, generate: bool) -> None:
        self._generate = generate

    def render(self, chat: Any) -> Any:
        """One chat, checked and ready for `encode`."""
        messages = _messages(chat)
        if not self._generate:
            answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and _says_something(each)]
            return self._render(messages, answers)
        return self._render(messages[:-1] if messages[-1]["role"] == "assistant" else messages, [])

    @abstractmethod
    def _render(self, messages: list[Message], answers: list[int]) -> Any: ...

    @abstractmethod
    def encode(self, chats: list[Any]) -> list[tuple[Ids, np.ndarray]]:
        """Each rendered chat's ids, and which of them are learned."""


def open_chat(tokenizer: Tokenizer, generate: bool, where: str) -> Chat:
    if isinstance(tokenizer, BytesChat):
        return _PlainChat(generate)
    if isinstance(tokenizer, Transformers) and tokenizer.original.chat_template:
        return _TemplateChat(tokenizer, generate, where)
    raise RecipeError(
        f"{where}: the tokenizer has no chat template. Use an instruction-tuned model's tokenizer or bytes_chat, "
        "set its chat_template and pass it as tokenizer=, or write the format out with parts"
    )


class _PlainChat(Chat):
    """Each turn is the bytes of `ROLE: CONTENT`, and EOS."""

    def _render(self, messages: list[Message], answers: list[int]) -> list[tuple[str, bool, bool]]:
        """Stretches of text, each with whether it is learned and whether EOS closes it."""
        stretches = []
        for at, message in enumerate(messages):
            stretches += [
                (f"{message['role']}: ", False, False),
                (str(message.get("content") or ""), at in answers, True),
            ]
        return stretches + [("assistant: ", False, False)] * self._generate

    def encode(self, chats: list[Any]) -> list[tuple[Ids, np.ndarray]]:
        encoded = []
        for stretches in chats:
            pieces = [text.encode() + bytes([BytesChat.eos]) * closed for text, _, closed in stretches]
            learned = np.repeat([learn for _, learn, _ in stretches], list(map(len, pieces)))
            encoded.append((list(b"".join(pieces)), learned))
        return encoded


class _TemplateChat(Chat):
    """A transformers tokenizer's own template, with or without generation markers."""

    def __init__(self, tokenizer: Transformers, generate: bool, where: str) -> None:
        super().__init__(generate)
        if not isinstance(tokenizer.encoder, Backend):
            raise RecipeError(f"{where}: needs a fast tokenizer, which can say where each token stands")
        require("jinja2", "text", where)
        self._tokenizer = tokenizer.original
        self._backend = tokenizer.encoder
        added = [re.escape(token) for token in self._tokenizer.get_added_vocab() if token.strip()]
        self._added = re.compile("|".join(sorted(added, key=len, reverse=True)) or "(?!)")
        self._marked = bool(_MARKER.search(self._tokenizer.get_chat_template()))

    def _render(self, messages: list[Message], answers: list[int]) -> Rendered:
        text = self._apply(messages, tokenize=False, add_generation_prompt=self._generate)
        return Rendered(text, [self._turn(text, messages, at) for at in answers], messages)

    def encode(self, chats: list[Rendered]) -> list[tuple[Ids, np.ndarray]]:
        encoded = self._backend.encode_spans([chat.text for chat in chats])
        return [(ids, self._learned(chat, spans)) for chat, (ids, spans) in zip(chats, encoded)]

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise SampleError(f"the chat template refuses these messages ({error}); mend them") from error

    def _turn(self, text: str, messages: list[Message], at: int) -> tuple[int, int]:
        """Find a turn by rendering the chat with a stand-in for it: what differs is its content.

        This asks neither that the content comes out unchanged nor that earlier turns are rendered
        alike once later ones follow. It costs two renderings a turn.
        """
        stand_in = _STAND_IN
        while stand_in in text:
            stand_in += "\ue001"
        swapped = [*messages[:at], {"role": "assistant", "content": stand_in}, *messages[at + 1 :]]
        before, found, after = self._apply(swapped, tokenize=False).partition(stand_in)
        if not found:
            return 0, 0
        start = _shared(text, before)
        shared = len(after) if text.endswith(after) else _shared(text[::-1], after[::-1])
        end = max(start, len(text) - shared)
        closing = after
        if at + 1 < len(messages):
            closing = self._apply(swapped[: at + 1], tokenize=False).partition(stand_in)[2]
        closing = closing[: _shared(text[end:], closing)]
        # What follows the end-of-turn token is a line break, or the start of the next turn.
        token = self._added.search(closing)
        return start, end + (token.end() if token else len(closing.rstrip() or closing))

    def _learned(self, chat: Rendered, spans: list[tuple[int, int]]) -> np.ndarray:
        starts, ends = np.array(spans, dtype=np.int64).reshape(-1, 2).T
        learned = np.zeros(len(spans), dtype=bool)
        for start, end in chat.turns:
            learned |= (ends > start) & (starts < end)
        if self._marked and chat.turns:
            options = {"return_dict": True, "return_assistant_tokens_mask": True}
            learned |= np.array(self._apply(chat.messages, **options)["assistant_masks"], dtype=bool)
        return learned


def _says_something(message: Message) -> bool:
    return bool(message.get("content") or message.get("tool_calls"))


def _messages(chat: Any) -> list[Message]:
    chat = chat.tolist() if isinstance(chat, np.ndarray) else chat
    if isinstance(chat, str) or not isinstance(chat, Sequence) or not chat:
        raise SampleError(f"found {brief(chat)}; expected a list of at least one message", "wrong_type")
    for at, message in enumerate(chat):
        whole = isinstance(message, Mapping) and "role" in message
        if not (whole and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))):
            raise SampleError(
                f"message {at} is {brief(message)}; expected a mapping with a 'role' and a 'content' text",
                "wrong_type",
            )
    return [dict(message) for message in chat]
