"""A chat template, and the forms of messages that it takes, which small probe chats find out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import groupby, product

from varlen._util.extras import raise_if_import_failed
from varlen._util.memo import memoized
from varlen.errors import SampleError, brief
from varlen.features.chat.messages import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Json,
    Message,
    as_text,
    parsed,
    parts_of,
    text_of,
    text_part,
    with_function,
)

# What looks like a control token, whether or not the tokenizer has it as one: <|end|>, </think>, [INST].
TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"

# The texts of probe chats are digits, which no filter changes. A probe looks at what stands around FIRST and SECOND.
FIRST, SECOND = "7310541", "7310542"
QUESTION: Message = {"role": USER, "content": "7310543"}
ANSWER: Message = {"role": ASSISTANT, "content": "7310544"}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": ANSWER["content"]}}}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A value."}},
    "required": ["key"],
}
_SCHEMA = {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}
_DEVELOPER = "developer"
_CONTENTS = {
    "text": FIRST + SECOND,
    "part": [text_part(FIRST + SECOND)],
    "parts": [text_part(FIRST), text_part(SECOND)],
    "mapping": {FIRST: SECOND},
}


class ChatTemplate:
    """`apply_chat_template` with one set of options, for chats that all have tools or all have none."""

    def __init__(self, apply: Callable[..., str], options: Json, has_tools: bool) -> None:
        # Arguments of apply_chat_template itself would replace the template, the chat or the ids.
        for name in sorted(options.keys() & inspect.signature(apply).parameters.keys() - {"documents"}):
            raise SampleError(
                f"{name!r} is not a template's option. Remove it from chat.options or chat_template_kwargs"
            )
        self._apply = functools.partial(apply, tokenize=False, **options)
        self._probe_tools = [_SCHEMA] if has_tools else []

    def render(self, messages: list[Message], tools: list[Json], generate: bool) -> str:
        """The text of messages that `adapt` gave."""
        try:
            return self._apply(messages, tools=tools or None, add_generation_prompt=generate)
        except Exception as error:  # a template is a program, and raises what it likes
            raise_if_import_failed(error, "A chat template")
            raise SampleError(f"the chat template raised an error on these messages: {error}") from error

    def probe(self, *messages: Message, generate: bool = False, adapt: bool = True) -> str:
        """What the template writes for a made-up chat; nothing, if it refuses the chat."""
        try:
            return self.render(self.adapt(messages) if adapt else list(messages), self._probe_tools, generate)
        except SampleError:
            return ""

    @functools.cached_property
    def calling(self) -> Message:
        """`ANSWER` as a tool call, whose argument is its text. It stays as it is if the template writes no calls."""
        return {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]} if self._call_form(False, True) else ANSWER

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with each role, content and tool call as it was stored, or else as the template takes it."""
        adapted = []
        unanswered: list[Json] = []  # calls that were given ids here, whose results need them too
        for at, stored in enumerate(messages):
            message = {key: value for key, value in stored.items() if key != "weight"}
            if message["role"] == _DEVELOPER and not self._takes(_DEVELOPER, "text"):
                message["role"] = SYSTEM
            if calls := message.get("tool_calls"):
                form = self._call_form(isinstance(calls[0]["function"]["arguments"], str), "content" in message)
                if form is None:
                    name = calls[0]["function"]["name"]
                    raise SampleError(
                        f"message {at} calls the tool {name!r}, and the chat template does not write tool calls. "
                        "Use a model whose template has tools, or write the call into the message's content"
                    )
                message = _in_form(message, at, *form)
                unanswered = list(message["tool_calls"]) if form[0] else []
            else:
                message.setdefault("content", "")
                if message["role"] == TOOL and unanswered:
                    call = unanswered.pop(0)
                    message = {"role": TOOL, "tool_call_id": call["id"], "name": call["function"]["name"], **message}
            adapted.append(self._with_content(message, at))
        return adapted

    def _with_content(self, message: Message, at: int) -> Message:
        role, content = message["role"], message.get("content")
        if content is None or (isinstance(content, dict) and self._takes(role, "mapping")):
            return message
        if not isinstance(content, list):
            is_text = self._takes(role, "text") or not self._takes(role, "part")
            return {**message, "content": as_text(content) if is_text else parts_of(message)}
        kinds = {part["type"] for part in content} - {"text"}
        for kind in kinds:
            if not self._writes_part(role, kind):
                raise SampleError(
                    f"message {at} ({role}) has a part of the type {kind!r}, which the chat template would drop or "
                    "print as code. Remove the part, or use a model whose template takes it"
                )
        if self._takes(role, "parts"):
            return message
        return {**message, "content": text_of(message)} if not kinds and self._takes(role, "text") else merged(message)

    @memoized
    def _takes(self, role: str, form: str) -> bool:
        """Whether the template writes out content of this form, and not the code of its container."""
        text = self._probe_content(role, _CONTENTS[form])
        as_code = (f"'{FIRST}", f'"text": "{FIRST}', f'"text":"{FIRST}')
        return FIRST in text and SECOND in text and not any(code in text for code in as_code)

    @memoized
    def _writes_part(self, role: str, kind: str) -> bool:
        text = self._probe_content(role, [{"type": kind}, text_part(FIRST)])
        return self._takes(role, "part") and text not in ("", self._probe_content(role, [text_part(FIRST)]))

    def _probe_content(self, role: str, content: object) -> str:
        """Render a short, valid chat around one message, whose content is passed as it is."""
        probed = {"role": role, "content": content}
        if role == TOOL:
            probed |= {"name": "probe", "tool_call_id": _call_id(1, 0)}
        others = [] if role == USER else self.adapt([QUESTION, self.calling] if role == TOOL else [QUESTION])
        return self.probe(*([probed, *others] if role in (SYSTEM, _DEVELOPER) else [*others, probed]), adapt=False)

    @memoized
    def _call_form(self, is_text: bool, has_content: bool) -> tuple[bool, ...] | None:
        """Of the forms for `_in_form` that work, the nearest to the stored one."""
        forms = product((False, True), (is_text, not is_text), (has_content, not has_content))
        return next((form for form in forms if self._probe_call(*form)), None)

    def _probe_call(self, has_ids: bool, is_text: bool, has_content: bool) -> str:
        """What the template writes for a call in this form; nothing, if it writes it wrongly."""
        call = _in_form({"role": ASSISTANT, "tool_calls": [_CALL]}, 0, has_ids, is_text, has_content)
        text = self.probe(*self.adapt([QUESTION]), self._with_content(call, 0), adapt=False)
        _, argument, closing = text.partition(ANSWER["content"])
        if not argument or "{'key'" in text or '\\"key\\"' in text:  # dropped, as code, or encoded twice
            return ""
        if not has_content and not (self._probe_call(has_ids, is_text, True) or closing).endswith(closing):
            return ""  # the template closes a turn only where it has content
        # A template with a notation of its own for arguments may let a string through without that notation.
        return text if not is_text or self._probe_call(has_ids, False, has_content) in ("", text) else ""


def merged(message: Message) -> Message:
    """The message with its parts of text joined, where they follow one another."""
    content: list[Json] = []
    for is_text, run in groupby(message["content"], lambda part: part["type"] == "text"):
        parts = list(run)
        content += [text_part(text_of({"content": parts}))] if is_text else parts
    return {**message, "content": content}


def _in_form(message: Message, at: int, has_ids: bool, is_text: bool, has_content: bool) -> Message:
    """A message that calls tools: with ids for them, with arguments as JSON strings, with "" for a lacking content."""
    calls = []
    for number, call in enumerate(message["tool_calls"]):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, str) and not is_text:
            arguments = parsed(arguments.strip() or "{}")
            if not isinstance(arguments, dict):
                cause = f"message {at} calls {name!r} with the arguments {brief(call['function']['arguments'])}"
                raise SampleError(f"{cause}; the chat template needs a JSON object there", "wrong_type")
        call = with_function(call, arguments=as_text(arguments) if is_text else arguments)
        calls.append({"type": "function", "id": _call_id(at, number), **call} if has_ids else call)
    message = {"role": message["role"], "content": "", **message, "tool_calls": calls}
    if not (has_content or message["content"]):
        del message["content"]
    return message


def _call_id(message: int, number: int) -> str:
    return f"c{message:05}{number:03}"  # some templates want nine characters
