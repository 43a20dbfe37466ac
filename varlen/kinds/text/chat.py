"""A text that is a chat, rendered by the model's own template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from varlen.errors import RecipeError, SampleError, brief
from varlen.features.chat.formats import BytesFormat, Chat, Rendering, TemplateFormat
from varlen.features.chat.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Message,
    read_messages,
    read_options,
    read_tools,
    text_of,
)
from varlen.features.tokenizers.base import shared_start
from varlen.features.tokenizers.simple import BytesChat
from varlen.io.images.photos import Photo
from varlen.kinds.special_tokens import SpecialTokens
from varlen.kinds.text.options import TURNS, Part, TextOptions, is_empty, lacks_prompt
from varlen.kinds.text.pictures import Pictures, place_pictures
from varlen.kinds.tokens import MarkedIds, Tokens, column_of
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import Attachment, TextMarks
from varlen.recipe.registry import POLICIES


class _Sample(NamedTuple):
    rendering: Rendering
    roles: list[str]  # of each message
    photos: list[tuple[int, Photo]]  # each picture, and its message
    cut_first: range  # the messages of the part that `length.cut_first` names
    alternative: range | None  # the messages that the sample's other rows do not share


class ChatReader:
    """Reads tuples with a value for each part, each of `ChatOptions.inputs` and each of `TextOptions.answer_keys`."""

    def __init__(self, kind: Tokens, options: TextOptions, pictures: Pictures | None) -> None:
        self._kind, self._options, self._chat, self._pictures = kind, options, options.chat_options, pictures
        self._inputs = list(self._chat.inputs)
        self._parts = options.parts or (Part(kind.field.sole_key),)  # a whole chat is one part
        self._cuts_alike = not POLICIES[kind.field.length.chosen].random
        where, needs_reasoning = f"{kind.where}.chat", self._chat.reasoning == "required"
        self._format: BytesFormat | TemplateFormat = BytesFormat()
        if not isinstance(kind.tokenizer, BytesChat):
            self._format = TemplateFormat(kind.tokenizer, pictures and kind.processor, needs_reasoning, where)
        for name in self._chat.options:
            if name not in self._format.source:
                raise RecipeError(f"{where}.options.{name}: the chat template has no such option. Correct or remove it")

    def read(self, values: Sequence[tuple[object, ...]]) -> Column:
        faults: Faults = {}
        samples = try_each(self._render, values, faults, None)
        encode = self._format.encoder([sample.rendering for sample in samples if sample])
        return column_of(lambda sample: self._marked(sample, encode(sample.rendering)), samples, faults)

    def _render(self, values: tuple[object, ...]) -> _Sample:
        given = iter(values)
        own = [part.template if part.key is None else next(given) for part in self._parts]
        named = dict(zip(self._inputs, given))
        answers = [each for each in given if each is not None]
        messages, cut_first, alternative = self._joined(own, answers, named.get("system"))
        listed = next((named[key] for key in ("images", "image") if not is_empty(named.get(key))), None)
        if listed is not None and not (self._pictures or self._options.shares_pictures):
            raise SampleError(
                "it has pictures, and the field has no processor for them. Use the recipe chat_pictures or pass "
                "processor=; to train without them, set chat.images: false"
            )
        photos = place_pictures(messages, listed, self._kind.root) if self._pictures else []
        # With parts, the recipe has left the answer out already.
        if self._options.generate and not self._options.parts and messages[-1]["role"] == ASSISTANT:
            messages, photos = messages[:-1], [(at, photo) for at, photo in photos if at < len(messages) - 1]
            if not messages:
                raise SampleError("its only message is the assistant's, which leaves no prompt to generate from")
        if self._chat.learn == "last":
            for message in [each for each in messages if each["role"] == ASSISTANT][:-1]:
                message["weight"] = False
        pictures = [self._pictures.expansion(photo.size, len(photos) > 1) for _, photo in photos if self._pictures]
        options = {**self._chat.options, **read_options(named["options"])}
        chat = Chat(messages, read_tools(named.get("tools")), options, pictures)
        rendering = self._format.render(chat, self._options.generate)
        return _Sample(rendering, [message["role"] for message in messages], photos, cut_first, alternative)

    def _joined(
        self, values: list[object], answers: list[object], system: object
    ) -> tuple[list[Message], range, range | None]:
        """The messages of all parts, behind the sample's `system` prompt unless they begin with their own.

        The two ranges are `_Sample.cut_first` and `_Sample.alternative`.
        """
        if not isinstance(system, str | None):
            remedy = "If it is not a system prompt, set chat.system to another key or to false"
            raise SampleError(f"{self._chat.system!r} is {brief(system)}; expected a text. {remedy}", "wrong_type")
        default = [{"role": SYSTEM, "content": system}] if system and system.strip() else []
        messages, cut_first, alternative = list(default), None, None
        speaker: object = None  # of the last part, if that was a plain text
        for part, value in zip(self._parts, values):
            own = _messages(part, value)
            if messages == default and own and own[0]["role"] == SYSTEM:
                messages = []
            if own:  # plain texts of one role that follow one another are one message
                before, speaker = speaker, isinstance(value, str) and (part.role, part.learn)
                if speaker and speaker == before and messages and not part.is_each:
                    own[0]["content"] = text_of(messages.pop()) + own[0]["content"]
            if messages or part.is_each:
                alternatives = [_messages(part, each) for each in answers if part.is_each]
                messages, own = _split_prompt(messages, own, alternatives)
            steps, roles = range(len(messages), len(messages) + len(own)), [each["role"] for each in messages + own]
            if part.is_each and (self._options.parts or (USER in roles[: steps.start] and self._cuts_alike)):
                alternative = steps
                if cut_first is not None:  # the answers may have brought the prompt
                    cut_first = cut_first or range(steps.start)
                if values[0] is None and USER not in roles:
                    raise lacks_prompt(self._parts[0])
            if cut_first is None and part.is_named(self._kind.field.length.cut_first):
                cut_first = steps
            messages = messages + own
        if messages == default:
            raise SampleError("found no message; expected a list of at least one message", "wrong_type")
        return messages, cut_first or range(0), alternative

    def _marked(self, sample: _Sample, encoded: Rendering) -> MarkedIds:
        # A BOS or EOS that the template wrote is not added again, and survives a cut like an added one.
        kind, ids, head, tail = self._kind, encoded.ids, self._kind.around_text.head, self._kind.around_text.tail
        start = int(ids[:1] == [head[0] if head else getattr(kind.tokenizer, "bos", None)])
        special = SpecialTokens((ids[0],) if start and kind.options.bos is not False else head, tail, None, None)
        content, shift = slice(start, self._own_eos(ids, tail[0]) if tail else len(ids)), len(special.head) - start
        end = content.stop + shift

        def moved(steps: range) -> range:
            return range(max(steps.start + shift, 0), max(steps.stop + shift, 0)) if shift else steps

        learned, texts = np.zeros(end + len(tail), dtype=bool), list(map(moved, encoded.messages))
        marks = TextMarks(len(special.head), learned=learned)
        for at, own in encoded.answers:
            steps = moved(own)
            learned[steps.start : steps.stop] = True
            marks.answer = steps if at == len(texts) - 1 else None
        for (at, photo), steps in zip(sample.photos, map(moved, encoded.pictures)):
            learned[steps.start : steps.stop] = False
            texts[at] = range(min(steps.start, texts[at].start), max(steps.stop, texts[at].stop))
            marks.attachments = (*(marks.attachments or ()), Attachment(steps, photo))
        learned[end:] = marks.answer is not None
        if self._options.generate:
            marks.keep_last = end - max(steps.stop for steps in texts)
        self._mark_cuts(marks, sample, texts, end)
        return kind.enclosed(ids, special, marks, content)

    def _own_eos(self, ids: list[int], eos: int) -> int:
        """The place of the EOS that ends the ids, with only white space after it; their length if there is none."""
        for at in range(len(ids) - 1, 0, -1):
            if ids[at] == eos:
                return at
            if not self._kind.tokenizer or self._kind.tokenizer.pieces(ids[at : at + 1])[0].strip():
                break
        return len(ids)

    def _mark_cuts(self, marks: TextMarks, sample: _Sample, texts: list[range], end: int) -> None:
        """Mark what is cut first and what alternatives do not share. `texts` are the steps of each message's text."""
        roles, cut_first = sample.roles, self._kind.field.length.cut_first
        if spoken := [texts[at] for at, role in enumerate(roles) if at in sample.cut_first and role != SYSTEM]:
            marks.cut_first = range(spoken[0].start, spoken[-1].stop)
        # A cut from the first question's text to a later one's keeps what comes before it, such as a system prompt
        # that the template has folded into the first user turn, and leaves the later question under that header.
        starts = [texts[at].start for at, role in enumerate(roles) if role == USER and roles[at - 1 : at] != [USER]]
        if (own := sample.alternative) is not None:
            opening = texts[own.start - 1].stop if own.start else marks.head
            marks.alternative = range(opening, texts[own.stop].start if own.stop < len(texts) else end)
            starts = [step for step in starts if step < opening]
        if cut_first in (None, TURNS):
            marks.exchanges = np.array(starts, dtype=np.int64)
        if cut_first == TURNS and len(starts) > 1:
            marks.cut_first = range(starts[0], starts[-1])


def _messages(part: Part, value: object) -> list[Message]:
    if part.optional and is_empty(value):
        return []
    if part.role and isinstance(value, str):
        return [{"role": part.role, "weight": part.learn, "content": value if part.key is None else part.fill(value)}]
    return read_messages(value, part.learn)


def _split_prompt(
    prompt: list[Message], answer: list[Message], alternatives: list[list[Message]]
) -> tuple[list[Message], list[Message]]:
    """The prompt and the answer, with the prompt once, also where the answer is a whole chat that begins with it.

    `alternatives` are all the sample's answers, if it has several. The start that they share is their prompt, and is
    not learned. Where one is a whole chat and the others are only answers, its start is the prompt of all.
    """
    wholes = [each for each in (answer, *alternatives) if each and each[0]["role"] in (SYSTEM, USER)]
    said = [each for each in _contents(prompt) if each[0] != SYSTEM]
    chats = [_contents(each) for each in alternatives or [answer] if each in wholes]
    if not chats or not (said or alternatives):
        return prompt, answer
    if len(chats) > 1:
        shared = shared_start(each[:-1] for each in chats)
    else:
        ends = [at + 1 for at, each in enumerate(chats[0]) if (each[0] == USER if alternatives else each == said[-1])]
        shared = max(ends, default=0)
    if any(each not in chats[0][:shared] for each in said):
        if len(chats) > 1 and shared and said[-1][0] == USER:
            raise SampleError(
                "its answers are whole chats, and begin with another prompt than the one beside them. Make the two "
                "agree, or remove the prompt's entry from `parts`"
            )
        return prompt, answer
    system = [each for each in prompt if each["role"] == SYSTEM and wholes[0][0]["role"] != SYSTEM]
    start = [{**each, "weight": False} for each in wholes[0][:shared]]
    return system + start, answer[shared:] if wholes[0] is answer else answer


def _contents(messages: list[Message]) -> list[tuple[str, str, str]]:
    return [
        (own["role"], text_of(own).strip(), repr([own.get("reasoning"), own.get("tool_calls")])) for own in messages
    ]
