"""Chats as ids, with the tokens that are learned."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from varlen._util.extras import require
from varlen.errors import RecipeError, SampleError
from varlen.features.chat.forms import MessageWriter, write
from varlen.features.chat.losses import LossCheck
from varlen.features.chat.markers import Markers
from varlen.features.chat.messages import ASSISTANT, SYSTEM, Conversation, Message, as_json
from varlen.features.chat.template import RESERVED_OPTIONS, AtomSplitter, ChatTemplate
from varlen.features.chat.turns import Turn, TurnFinder
from varlen.features.tokenizers.base import Ids, Tokenizer
from varlen.features.tokenizers.huggingface import Backend, Transformers
from varlen.features.tokenizers.simple import BytesChat

_MOST_TEMPLATES = 64  # sets of options whose probes are remembered


@dataclass(slots=True)
class EncodedChat:
    ids: Ids
    learned: np.ndarray  # a bool for each id
    ends: list[int]  # for each message, the number of ids up to the end of its text
    answer: range | None = None  # the ids of the last message, if that is a learned answer
    prompt: int = 0  # when generating, the number of ids after the last message's text


class ChatFormat(ABC):
    """Renders and encodes chats. With `generate` they end in the generation prompt, and nothing is learned."""

    def __init__(self, generate: bool) -> None:
        self.generate = generate

    @abstractmethod
    def encode(self, chats: list[Conversation]) -> list[EncodedChat]:
        """All chats in one call of the tokenizer. Raises `SampleError` if one of them cannot be rendered."""


def open_chat(tokenizer: Tokenizer, generate: bool, where: str, template: str | None = None) -> ChatFormat:
    """The tokenizer's chat format. `template` is a processor's chat template, to use instead of its own."""
    if isinstance(tokenizer, BytesChat):
        return BytesFormat(generate)
    if isinstance(tokenizer, Transformers) and (template or tokenizer.original.chat_template):
        return TemplateFormat(tokenizer, generate, where, template)
    raise RecipeError(
        f"{where}: the tokenizer has no chat template. Use an instruction-tuned model's tokenizer or bytes_chat, "
        "set its chat_template and pass it as tokenizer=, or write the format out with parts"
    )


class BytesFormat(ChatFormat):
    """Each message is the bytes of `ROLE: CONTENT` and EOS. Tools and tool calls are written as JSON."""

    def encode(self, chats: list[Conversation]) -> list[EncodedChat]:
        return [self._encode(chat) for chat in chats]

    def _encode(self, chat: Conversation) -> EncodedChat:
        eos = bytes([BytesChat.eos])
        ids = bytearray(f"tools: {as_json(chat.tools)}".encode() + eos if chat.tools else b"")
        ends, answers = [], []
        for at, message in enumerate(chat.messages):
            ids += f"{message.role}: ".encode()
            start = len(ids)
            ids += _plain_text(message, at).encode()
            ends.append(len(ids))
            ids += eos
            if message.is_answer and not self.generate:
                answers.append(range(start, len(ids)))
        ids += f"{ASSISTANT}: ".encode() * self.generate
        learned = np.zeros(len(ids), dtype=bool)
        for answer in answers:
            learned[answer.start : answer.stop] = True
        last = answers[-1] if answers and chat.messages[-1].is_answer else None
        return EncodedChat(list(ids), learned, ends, last, (len(ids) - ends[-1]) * self.generate)


def _plain_text(message: Message, at: int) -> str:
    for part in message.parts:
        if part["type"] != "text":
            raise SampleError(f"message {at} has a part of the type {part['type']!r}; bytes_chat takes only text")
    reasoning = f"<think>{message.reasoning}</think>" if message.reasoning else ""
    calls = [
        f"<call>{call.name} {call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)}</call>"
        for call in message.calls
    ]
    return "".join([reasoning, *(str(part["text"]) for part in message.parts), *calls])


class _Probed(NamedTuple):
    """A template with one set of options, and what probes have found out about it."""

    template: ChatTemplate
    writer: MessageWriter
    finder: TurnFinder


class _Rendering(NamedTuple):
    text: str
    turns: list[Turn]  # those that are learned
    ends: list[int]  # for each message, the character at which its text ends


class TemplateFormat(ChatFormat):
    """A transformers chat template, as it is. Each chat is rendered twice, whatever its length."""

    def __init__(self, tokenizer: Transformers, generate: bool, where: str, template: str | None) -> None:
        super().__init__(generate)
        if not isinstance(tokenizer.encoder, Backend):
            raise RecipeError(f"{where}: needs a fast tokenizer, which can say where each token stands")
        require("jinja2", "text", where)
        self._tokenizer = tokenizer.original
        self._apply = functools.partial(self._tokenizer.apply_chat_template, chat_template=template)
        self._backend = tokenizer.encoder
        self._split = AtomSplitter(self._tokenizer.get_added_vocab())
        self._losses = LossCheck(where)
        self._probed: dict[tuple[str, bool], _Probed] = {}

    def encode(self, chats: list[Conversation]) -> list[EncodedChat]:
        renderings = [self._render(chat) for chat in chats]
        encoded = self._backend.encode_spans([rendering.text for rendering in renderings])
        return [self._mark(rendering, ids, spans) for rendering, (ids, spans) in zip(renderings, encoded)]

    def _for(self, chat: Conversation) -> _Probed:
        key = repr(chat.options), bool(chat.tools)
        if key not in self._probed:
            if len(self._probed) >= _MOST_TEMPLATES:
                self._probed.clear()
            for name in chat.options.keys() & RESERVED_OPTIONS:
                raise SampleError(
                    f"its chat_template_kwargs hold {name!r}, which is no option of a template; remove it"
                )
            template = ChatTemplate(self._apply, chat.options, bool(chat.tools))
            writer = MessageWriter(template)
            self._probed[key] = _Probed(template, writer, TurnFinder(writer, self._split, self._tokenizer.eos_token))
        return self._probed[key]

    def _render(self, chat: Conversation) -> _Rendering:
        template, writer, finder = self._for(chat)
        messages = writer.adapt(chat.messages)
        text = template.render(write(messages), chat.tools, self.generate)
        markers = Markers(text)
        marked = template.render(write(markers.mark_messages(messages)), markers.mark_tools(chat.tools), self.generate)
        located = markers.locate(marked)
        self._losses.check(text, messages, markers.sources, located, writer)
        ends = [0] * len(messages)
        for each in located:
            if each.source.message >= 0:
                ends[each.source.message] = each.end
        if self.generate:
            return _Rendering(text, [], ends)
        system = list(takewhile(lambda message: message.role == SYSTEM, messages))
        turns = [turn for turn in finder.find(text, located, system) if messages[turn.message].is_answer]
        return _Rendering(text, turns, ends)

    def _mark(self, rendering: _Rendering, ids: Ids, spans: list[tuple[int, int]]) -> EncodedChat:
        text, turns, _ = rendering
        offsets = np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(spans))
        starts, ends = offsets[::2], offsets[1::2]
        chat = EncodedChat(ids, np.zeros(len(ids), dtype=bool), starts.searchsorted(rendering.ends).tolist())
        firsts = ends.searchsorted([turn.start for turn in turns], side="right").tolist()
        stops = starts.searchsorted([turn.end for turn in turns]).tolist()
        for turn, first, stop in zip(turns, firsts, stops):
            start, end = spans[first] if first < len(spans) else (turn.start, turn.start)
            # A header's token that has swallowed the white space after it is still the header's.
            first += bool(text[start : turn.start].strip()) and not text[turn.start : end].strip()
            chat.learned[first:stop] = True
            chat.answer = range(first, stop) if turn.message == len(rendering.ends) - 1 else None
        chat.prompt = len(ids) - chat.ends[-1] if self.generate else 0
        return chat
