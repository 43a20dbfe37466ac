"""Finding where each text of a chat stands in its rendering, and noticing what the template left out or changed.

The chat is rendered a second time with a numbered marker beside each text. Without its markers that rendering is
the real one, so the markers' positions are the texts' positions, whatever the texts themselves spell.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from varlen.errors import SampleError, brief
from varlen.features.chat.messages import (
    ASSISTANT,
    REASONING_KEYS,
    SYSTEM,
    USER,
    Json,
    Message,
    text_of,
    text_part,
    with_function,
)
from varlen.features.chat.template import TAG
from varlen.features.tokenizers.base import shared_start

# A marker is this stem and a number. Digits survive JSON encoding and every change of case, and since the stem's
# first digit does not recur in it, no text before a marker can be taken for its start.
_STEM = "9081726354"
_DIGITS = 7
_LOOKAHEADS = (64, 16, 4)  # characters by which to find the way back after a difference, the surest first
_LONGEST_DIFFERENCE = 4096
_LOST_REASONING = (
    "the chat template drops the reasoning of the last answer, so it would not be learned. Use a template that writes "
    "it (some need chat.options such as enable_thinking: true), or set chat.reasoning: optional to train without it"
)
OWN_MASK = "Use another template, or tokenize the chat yourself and name its loss mask in targets.learn"


class ChatText(NamedTuple):
    """One text of a chat, and the characters of the rendering that it became."""

    message: int  # its message's position, or -1 for a tool's schema
    role: str
    kind: str  # content, reasoning, call or schema
    text: str
    start: int = 0
    end: int = 0

    @property
    def is_enclosed(self) -> bool:
        """An assistant's text has a marker at its end only: templates cut reasoning out of its start."""
        return self.role != ASSISTANT and self.kind == "content"


def unused(digits: str, text: str) -> str:
    """The digits, with as many zeros behind them as it takes for `text` not to hold them."""
    while digits in text:
        digits += "0"
    return digits


def locate_texts(
    render: Callable[[list[Message], list[Json]], str], messages: list[Message], tools: list[Json], reasoned: int | None
) -> tuple[str, list[ChatText]]:
    """The chat's rendering, and its texts in the order in which the template wrote them.

    Templates drop the reasoning of earlier turns by design, so only that of the message `reasoned` must be there.
    """
    text = render(messages, tools)
    markers = _Markers(unused(_STEM, text))
    marked = render([markers.message(*each) for each in enumerate(messages)], list(map(markers.tool, tools)))
    split = re.split(f"{markers.stem}([0-9]{{{_DIGITS}}})", marked)
    located: list[ChatText] = []
    starts: dict[int, int] = {}
    lost = dict(enumerate(markers.texts))
    for code, position in zip(map(int, split[1::2]), _boundaries(split[::2], text)):
        number, is_end = divmod(code, 2)
        own = markers.texts[number]
        if not is_end:
            starts[number] = position
        elif number in (starts if own.is_enclosed else lost):  # a call's name may come again, before its result
            lost.pop(number, None)
            located.append(own._replace(start=starts.pop(number, position), end=position))
    for own in lost.values():
        _check_lost(own, messages, reasoned)
    floors = [0, *(own.end for own in located)]
    return text, [_with_start(own, text, floor, own.message == reasoned) for own, floor in zip(located, floors)]


class _Markers:
    """Marks the texts of one chat. The markers of `texts[n]` have the numbers `2 * n` and `2 * n + 1`."""

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.texts: list[ChatText] = []

    def _mark(self, at: int, role: str, kind: str, text: str) -> str:
        """The text with its markers, which go inside the white space that a template may trim."""
        code, end = 2 * len(self.texts), len(text.rstrip())
        self.texts.append(own := ChatText(at, role, kind, text))
        start = min(len(text) - len(text.lstrip()), end)
        opening = f"{self.stem}{code:0{_DIGITS}}" if own.is_enclosed else ""
        return f"{text[:start]}{opening}{text[start:end]}{self.stem}{code + 1:0{_DIGITS}}{text[end:]}"

    def tool(self, tool: Json) -> Json:
        if isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str):
            return with_function(tool, name=self._mark(-1, SYSTEM, "schema", function["name"]))
        return tool

    def message(self, at: int, message: Message) -> Message:
        role, content, marked = message["role"], message.get("content"), dict(message)

        def mark(text: str, kind: str = "content") -> str:
            return self._mark(at, role, kind, text)

        if has_reasoning := message.get("reasoning", "").strip():
            marked |= dict.fromkeys(REASONING_KEYS, mark(message["reasoning"], "reasoning"))
        # An empty text is marked only where nothing else shows the message's place: templates test for emptiness.
        needs_place = not (has_reasoning or "tool_calls" in message or role == SYSTEM)
        if isinstance(content, str) and (needs_place or content.strip()):
            marked["content"] = mark(content)
        elif isinstance(content, dict):
            *others, (key, value) = content.items()
            marked["content"] = dict([*others, (mark(str(key)), value)])
        elif isinstance(content, list):
            marked["content"] = parts = [
                {**part, "text": mark(part["text"])} if part["type"] == "text" and part["text"].strip() else part
                for part in content
            ]
            if content[0]["type"] != "text" and role == USER:  # the start of a question is where a cut may go
                parts.insert(0, text_part(mark("")))
            if needs_place and not text_of(message).strip():
                parts.append(text_part(mark("")))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [with_function(call, name=mark(call["function"]["name"], "call")) for call in calls]
        return marked


def _boundaries(stretches: list[str], text: str) -> list[int]:
    """Where in `text` each of the stretches between markers ends."""
    ends = [0]
    for at, stretch in enumerate(stretches[:-1]):
        start = ends[-1]
        is_same = text.startswith(stretch, start)
        ends.append(start + len(stretch) if is_same else _end_of_changed(stretches[at : at + 9], text, start))
    return ends[1:]


def _end_of_changed(stretches: list[str], text: str, start: int) -> int:
    """A marker can change the first stretch, if the template looks at how a text starts or ends. Find what follows."""
    stretch, ahead = stretches[0], "".join(each[: _LOOKAHEADS[0]] for each in stretches[1:])
    if not ahead:
        return len(text)
    same = shared_start([stretch, text[start : start + len(stretch)]])
    for wanted in (ahead[:size] for size in _LOOKAHEADS):
        found = text.find(wanted, start + max(same - len(wanted) + 1, 0), start + len(stretch) + _LONGEST_DIFFERENCE)
        if found >= 0:
            return found
    cause = "the chat template rewrites these messages so much that the assistant's turns cannot be found"
    raise SampleError(f"{cause}. {OWN_MASK}")


def _check_lost(own: ChatText, messages: list[Message], reasoned: int | None) -> None:
    """Refuse the loss of a text that the template did not write, unless that does no harm."""
    if own.kind == "reasoning" and own.message == reasoned:
        raise SampleError(_LOST_REASONING)
    if own.kind in ("content", "call") and own.text.strip():
        what = f"call of {own.text!r}" if own.kind == "call" else f"text {brief(own.text)}"
        raise SampleError(
            f"the chat template drops the {what} of message {own.message} ({own.role}). Remove it or move "
            "it to another message, or use a model whose template takes it"
        )
    if own.kind == "schema" and not any(own.text in text_of(each) for each in messages if each["role"] == SYSTEM):
        raise SampleError(
            f"it has the tool {own.text!r}, and the chat template drops tools. Describe them in the system "
            "message, use a model whose template has tools, or set chat.tools: false to train without them"
        )


def _with_start(own: ChatText, text: str, floor: int, needs_reasoning: bool) -> ChatText:
    """An assistant's text with its start moved back to its first word, which lies after `floor`."""
    if own.role != ASSISTANT:
        return own
    start, written = own.start, own.text.strip()
    # A leading <think> may be the end of the generation prompt.
    if text.endswith(written, floor, own.end) and not written.startswith(("<", "[")):
        return own._replace(start=own.end - len(written))
    # Templates take a text apart at tags, and change white space. Each line between tags must still be there.
    for number, section in enumerate(reversed(re.split(TAG, written))):
        for line in filter(None, map(str.strip, reversed(section.splitlines()))):
            as_json = (json.dumps(line, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
            found = max(text.rfind(spelling, floor, start) for spelling in {line, *as_json})
            if found >= 0:
                start = found
            elif number == 0:
                raise SampleError(
                    f"the chat template changes the text {brief(line)} of message {own.message} (assistant). "
                    "Fix the message, or use another template"
                )
            elif needs_reasoning:  # what stands before a tag is reasoning
                raise SampleError(_LOST_REASONING)
            else:
                return own._replace(start=start)
    return own._replace(start=start)
