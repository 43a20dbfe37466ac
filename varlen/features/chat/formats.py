"""Chats as ids, through a transformers template or the built-in format of `bytes_chat`."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from varlen._util.extras import require
from varlen._util.memo import memoized
from varlen.errors import RecipeError, SampleError
from varlen.features.chat.markers import locate_texts, unused
from varlen.features.chat.messages import ASSISTANT, SYSTEM, TOOL, Json, Message, as_text, is_answer, parts_of, text_of
from varlen.features.chat.template import ANSWER, FIRST, QUESTION, TAG, ChatTemplate, merged
from varlen.features.chat.turns import TurnFinder
from varlen.features.tokenizers.base import Encoding, Tokenized, Tokenizer, encode_all, tokens_between
from varlen.features.tokenizers.huggingface import Transformers
from varlen.features.tokenizers.simple import BytesChat

_ESCAPE = "6574839201928374650"  # digits, which JSON and a template's filters leave alone
_REASONING = re.compile("think|thought|reason|channel", re.IGNORECASE)  # messages may spell these tokens on purpose


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Json]
    options: Json  # arguments for the template
    pictures: list[str]  # for each image part, the text of the tokens that its picture becomes


class Rendering(NamedTuple):
    """A chat as a format writes it. The ranges count the characters of `text`, until there are `ids` to count."""

    text: str
    ids: list[int]
    messages: list[range]  # each message's own text
    answers: list[tuple[int, range]]  # each turn that is learned, and its message
    pictures: list[range]
    escape: str = ""  # what stands inside each turn token that a message spells, if any does


class BytesFormat:
    """Each message is the bytes of `ROLE: CONTENT` and EOS. Tools and tool calls are written as JSON."""

    source = ""  # it has no template, and so no options

    def render(self, chat: Chat, generate: bool) -> Rendering:
        eos = bytes([BytesChat.eos])
        ids = bytearray(_utf8(f"tools: {as_text(chat.tools)}") + eos if chat.tools else b"")
        texts, answers = [], []
        for at, message in enumerate(chat.messages):
            for kind in {part["type"] for part in parts_of(message)} - {"text"}:
                raise SampleError(f"message {at} has a part of the type {kind!r}; bytes_chat takes only text")
            reasoning = f"<think>{message['reasoning']}</think>" if message.get("reasoning") else ""
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [f"<call>{each['name']} {as_text(each['arguments'])}</call>" for each in functions]
            ids += _utf8(f"{message['role']}: ")
            start = len(ids)
            ids += _utf8("".join([reasoning, text_of(message), *calls])) + eos
            texts.append(range(start, len(ids) - 1))
            if is_answer(message) and not generate:
                answers.append((at, range(start, len(ids))))
        return Rendering("", [*ids, *(f"{ASSISTANT}: ".encode() if generate else ())], texts, answers, [])

    def encoder(self, renderings: list[Rendering]) -> Callable[[Rendering], Rendering]:
        return lambda rendering: rendering


def _utf8(text: str) -> bytes:
    return bytes(*encode_all(BytesChat().encode, [text]))


class TemplateFormat:
    """A transformers chat template, as it is. Each chat is rendered twice, whatever its length.

    `processor` is that of a model with pictures. With `needs_reasoning`, a last answer must keep its reasoning.
    """

    def __init__(self, tokenizer: Tokenizer | None, processor: Any, needs_reasoning: bool, where: str) -> None:
        template = getattr(processor, "chat_template", None)
        template = template.get("default") if isinstance(template, dict) else template
        if not (isinstance(tokenizer, Transformers) and (template or tokenizer.original.chat_template)):
            raise RecipeError(
                f"{where}: the tokenizer has no chat template. Use an instruction-tuned model's tokenizer, or set "
                "tokenizer.chat_template and pass the object as tokenizer="
            )
        if not tokenizer.has_offsets:
            raise RecipeError(f"{where}: needs a fast tokenizer, which can say where each token stands")
        require("jinja2", "text", where)
        self._tokenizer, self._needs_reasoning = tokenizer, needs_reasoning
        self._picture_token = processor and str(processor.image_token)
        self._apply = functools.partial(tokenizer.original.apply_chat_template, chat_template=template)
        self.source = str(template or tokenizer.original.chat_template)
        self._in_answers, self._elsewhere = self._turn_tokens(self._finder("{}", False).template)

    @memoized
    def _finder(self, options: str, has_tools: bool) -> TurnFinder:
        """`options` are JSON, so that they can be a key."""
        original, template = self._tokenizer.original, ChatTemplate(self._apply, json.loads(options), has_tools)
        return TurnFinder(template, original.get_added_vocab(), original.eos_token)

    def _turn_tokens(self, template: ChatTemplate) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The added tokens that the template writes around messages, which stay text in answers; and elsewhere.

        An assistant may write its calls out in the model's notation, whose tokens also stand before a result.
        """
        original = self._tokenizer.original
        added = {token.content: token.special for token in original.added_tokens_decoder.values()}
        controls = [name for name in added if (added[name] or re.fullmatch(TAG, name)) and not _REASONING.search(name)]
        turns = template.probe(QUESTION, ANSWER, QUESTION, generate=True) + template.probe(QUESTION, ANSWER)
        turns += template.probe({"role": SYSTEM, "content": FIRST}, QUESTION, ANSWER)
        result = template.probe(QUESTION, template.calling, {"role": TOOL, "content": FIRST}, ANSWER)
        result = result.partition(ANSWER["content"])[2]
        tokens = {name for name in controls if name in turns} | {original.bos_token or "", original.eos_token or ""}
        if getattr(original, "sanitize_control_tokens", False):  # the model asks for this of every special token
            tokens |= {name for name in added if added[name]} - {self._picture_token}
        return _any_of(tokens), _any_of(tokens | {name for name in controls if added[name] and name in result})

    def render(self, chat: Chat, generate: bool) -> Rendering:
        """With `generate`, the text ends in the generation prompt, and nothing is learned."""
        chat, escape = self._escaped(chat)
        finder = self._finder(as_text(chat.options), bool(chat.tools))
        messages, last = finder.template.adapt(chat.messages), len(chat.messages) - 1
        pictures: list[list[range]] = []  # those of each rendering, of which the first is the real one

        def render(messages: list[Message], tools: list[Json]) -> str:
            text, own = self._expanded(finder.template.render(messages, tools, generate), chat.pictures)
            pictures.append(own)
            return text

        reasoned = last if self._needs_reasoning and is_answer(chat.messages[last]) else None
        text, located = locate_texts(render, messages, chat.tools, reasoned)
        starts, ends = {own.message: own.start for own in reversed(located)}, {own.message: own.end for own in located}
        texts, end = [], 0
        for at in range(len(messages)):  # a message that left no text has an empty range after the one before
            texts.append(range(starts.get(at, end), end := ends.get(at, end)))
        system = tuple(map(text_of, takewhile(lambda message: message["role"] == SYSTEM, messages)))
        turns = [] if generate else finder.find(text, located, system)
        answers = [(at, own) for at, own in turns if is_answer(chat.messages[at])]
        return Rendering(text, [], texts, answers, pictures[0], escape)

    def _escaped(self, chat: Chat) -> tuple[Chat, str]:
        """The chat with digits behind the first character of each turn token that it spells, and those digits.

        It is tokenized in the pieces between them, so the tokenizer never sees such a token whole.
        """
        if not self._elsewhere.search(spelled := repr([*chat[:3], *map(text_of, chat.messages)])):
            return chat, ""
        escape, messages = unused(_ESCAPE, spelled), []
        for message in chat.messages:
            tokens = self._in_answers if message["role"] == ASSISTANT else self._elsewhere
            in_parts = isinstance(message.get("content"), list) and tokens.search(text_of(message))  # maybe across two
            messages.append(_escaped(merged(message) if in_parts else message, tokens, escape))
        tools, options = _escaped([chat.tools, chat.options], self._elsewhere, escape)
        return Chat(messages, tools, options, chat.pictures), escape

    def _expanded(self, text: str, pictures: list[str]) -> tuple[str, list[range]]:
        """The text with each picture's one token replaced by all of its tokens, and the characters of those."""
        whole, *between = text.split(self._picture_token) if self._picture_token else [text]
        if len(between) != len(pictures):
            raise SampleError(
                f"it has {len(pictures)} pictures, and its text has {self._picture_token} {len(between)} times. Give "
                "each picture one image part, in a message of a role whose pictures the template writes",
                "wrong_shape",
            )
        places = []
        for own, after in zip(pictures, between):
            # White space around the tokens may share a token with the text beside it.
            places.append(range(len(whole) + len(own) - len(own.lstrip()), len(whole) + len(own.rstrip())))
            whole += own + after
        return whole, places

    def encoder(self, renderings: list[Rendering]) -> Callable[[Rendering], Rendering]:
        """Tokenize these together. The result takes one of them, and gives it with its ids."""
        tokenizer = self._tokenizer
        encoded = Tokenized(tokenizer, [each.text for each in renderings if not each.escape], spans=True)

        def encode(rendering: Rendering) -> Rendering:
            text, _, messages, answers, pictures, escape = rendering
            ids, spans = _encode_escaped(tokenizer, text, escape) if escape else encoded[text]
            # Unlike a tokenizer, a processor adds the special tokens of a plain text unless the template wrote BOS.
            is_framed = self._picture_token and not text.startswith(tokenizer.original.bos_token or "\0")
            head, tail = (tokenizer.head, tokenizer.tail) if is_framed else ((), ())

            def tokens(own: range) -> range:
                """A token with only white space of `own`, and other text beside it, belongs to that text."""
                first, stop = tokens_between(spans, own.start, own.stop)
                if first < stop and text[spans[first, 0] : own.start].strip():
                    first += not text[own.start : spans[first, 1]].strip()
                if first < stop and text[own.stop : spans[stop - 1, 1]].strip():
                    stop -= not text[spans[stop - 1, 0] : own.stop].strip()
                return range(len(head) + min(first, stop), len(head) + stop)

            messages, pictures = list(map(tokens, messages)), list(map(tokens, pictures))
            return Rendering(text, [*head, *ids, *tail], messages, [(at, tokens(own)) for at, own in answers], pictures)

        return encode


def _encode_escaped(tokenizer: Tokenizer, text: str, escape: str) -> Encoding:
    """The ids of a text without its escapes, and their characters in the text as it is."""
    ids, spans, start = [], [], 0
    for piece in text.split(escape):
        own, characters = Tokenized(tokenizer, continued=start > 0, spans=True)[piece]
        ids += own
        spans.append(characters + start)
        start += len(piece) + len(escape)
    return ids, np.concatenate(spans)


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    """Matches the first character of each token."""
    starts = (f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens if len(token.strip()) > 1)
    return re.compile("|".join(starts) or "(?!)")


def _escaped(value: Any, tokens: re.Pattern[str], escape: str) -> Any:
    if isinstance(value, dict):
        return dict(_escaped(list(map(list, value.items())), tokens, escape))
    if isinstance(value, list):
        return [_escaped(item, tokens, escape) for item in value]
    return tokens.sub(rf"\g<0>{escape}", value) if isinstance(value, str) else value
