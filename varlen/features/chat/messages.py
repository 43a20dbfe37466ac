"""Messages and tool schemas as people store them, read into the one form that templates take."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from varlen.errors import SampleError, brief

Json = dict[str, Any]
Message = dict[str, Any]
"""A message in OpenAI's form. It has a `role`, and may have:

- `content`: a text, a list of parts, or a tool's result as a mapping;
- `tool_calls`, each with a `function` that has a `name` and `arguments`;
- one reasoning under all of `REASONING_KEYS`, since templates differ in the key that they read;
- a `weight`, which is false if it is not learned;
- any other key, such as `name`, which goes to the template as it is.
"""

ASSISTANT, SYSTEM, TOOL, USER = "assistant", "system", "tool", "user"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's and ms-swift's: the content is a call, as JSON
_WEIGHT_KEYS = ("weight", "loss", "loss_scale")  # OpenAI's, and ms-swift's two
_ROLES = {
    SYSTEM: SYSTEM,
    **dict.fromkeys([USER, "human"], USER),
    **dict.fromkeys([ASSISTANT, "gpt", "chatgpt", "bot", "model", *_CALL_ROLES], ASSISTANT),
    **dict.fromkeys([TOOL, "observation", "function", "function_response", "tool_response"], TOOL),
}
_PART_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "input_image": "image"}
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_WEIGHT_KEYS, *REASONING_KEYS}


def as_text(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def parts_of(message: Message) -> list[Json]:
    content = message.get("content", [])
    return content if isinstance(content, list) else [text_part(as_text(content))]


def text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    return "".join([part["text"] for part in parts_of(message) if part["type"] == "text"])


def is_answer(message: Message) -> bool:
    """Whether this is an assistant's message with something in it to learn."""
    is_learned = message["role"] == ASSISTANT and message.get("weight", True)
    return is_learned and bool(message.get("tool_calls") or message.get("reasoning") or text_of(message))


def with_function(call: Json, **changes: object) -> Json:
    """A copy of a tool call or a tool's schema, with another `name` or other `arguments`."""
    return {**call, "function": {**call["function"], **changes}}


def parsed(value: object) -> Any:
    """The value that a JSON string holds. Any other value comes back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def read_messages(value: object, learn: bool = True) -> list[Message]:
    """A list of messages, or a single one, in OpenAI's, ShareGPT's or ms-swift's form. The value is not changed."""
    stored = _plain(value)
    if not isinstance(stored, list | dict):
        remedy = "If it is one message's text, read it as one of `parts` and give that part a `role`"
        raise SampleError(f"found {brief(value)}; expected a list of messages. {remedy}", "wrong_type")
    messages: list[Message] = []
    for at, item in enumerate(_listed(stored)):
        try:
            for each in _exchange(item) or [item]:
                _add_message(messages, each, learn)
        except SampleError as error:
            raise SampleError(f"message {at} {error.cause}", "wrong_type") from None
    return messages


def read_tools(value: object) -> list[Json]:
    """Tool schemas from a list or a JSON string, each in OpenAI's form: {"type": "function", "function": ...}."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    tools = list(map(parsed, _listed(parsed(_plain(value)))))
    if not all(isinstance(tool, dict) for tool in tools):
        raise SampleError(
            f"its tools are {brief(value)}; expected a list of JSON schemas, or that list as a JSON string. "
            "If they are something else, set chat.tools to another key or to false",
            "wrong_type",
        )
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def read_options(value: object) -> Json:
    """A sample's own arguments for the template, from a mapping or a JSON string."""
    options = {} if value is None or value == "" else _plain(parsed(value))
    if not isinstance(options, dict):
        raise SampleError(f"its chat_template_kwargs are {brief(value)}; expected a mapping", "wrong_type")
    return options


def _plain(value: Any) -> Any:
    """A copy in dicts and lists, without the keys that hold None: Arrow gives every row the keys of all rows."""
    if isinstance(value, Mapping):
        return {key: own if type(own) is str else _plain(own) for key, own in value.items() if own is not None}
    if isinstance(value, np.ndarray) and value.ndim == 1:  # pandas holds Arrow's lists as arrays
        value = value.tolist()
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)
    return list(map(_plain, value)) if is_list else value


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _exchange(item: object) -> list[Json] | None:
    """The two messages of `[question, answer]`, as in Alpaca's history, or of `{"human": ..., "assistant": ...}`."""
    pair = [item.get("human"), item.get(ASSISTANT)] if isinstance(item, dict) else _listed(item)
    if len(pair) == 2 and isinstance(pair[0], str):
        return [{"role": role, "content": text} for role, text in zip((USER, ASSISTANT), pair) if text is not None]
    return None


def _add_message(messages: list[Message], stored: object, learn: bool) -> None:
    if not isinstance(stored, dict) or not isinstance(written := stored.get("role", stored.get("from")), str):
        raise SampleError(f"is {brief(stored)}; expected a mapping with 'role' and 'content', or 'from' and 'value'")
    content, calls = stored.get("content", stored.get("value")), stored.get("tool_calls") or stored.get("function_call")
    if written in _CALL_ROLES and not calls:
        calls, content = content, None
    reasoning = next((stored[key] for key in REASONING_KEYS if key in stored), None)
    if content is None and not calls and not reasoning:
        raise SampleError(f"is {brief(stored)}, which has no text. Give it a 'content' or a 'value', or remove it")
    if not isinstance(reasoning, str | None):
        raise SampleError(f"has the reasoning {brief(reasoning)}; expected a text")
    for key in stored.keys() & _WEIGHT_KEYS:
        if stored[key] not in (0, 1):
            raise SampleError(f"has the {key} {brief(stored[key])}; expected 0 (false) or 1 (true)")
        learn = learn and bool(stored[key])
    role = _ROLES.get(written.lower(), written)
    message = {"role": role, "weight": learn, **{key: item for key, item in stored.items() if key not in _READ}}
    if content is not None:
        message["content"], thoughts = _read_content(role, content)
        reasoning = "".join([reasoning or "", *thoughts]) if thoughts else reasoning
    if reasoning is not None:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls and (calls := _listed(parsed(calls))):
        message["tool_calls"] = list(map(_read_call, calls))
    before = messages[-1] if messages else {}
    if written == "tool_call" and before.get("role") == ASSISTANT:  # ms-swift stores each call of a turn as a message
        before["tool_calls"] = [*before.get("tool_calls", ()), *message.get("tool_calls", ())]
        before["weight"] &= learn
    else:
        messages += _observations(message, before.get("tool_calls", ())) if written == "observation" else [message]


def _read_content(role: str, content: object) -> tuple[str | list[Json] | Json, list[str]]:
    """The content without its parts of reasoning, and the texts of those."""
    if isinstance(content, str):
        return content, []
    if role == TOOL and not (isinstance(content, list) and content and all(map(_is_part, content))):
        return content if isinstance(content, dict) and content else as_text(content), []
    if not isinstance(content, list):
        raise SampleError(f"has the content {brief(content)}; expected a text or a list of parts")
    parts = list(map(_read_part, content))
    thoughts = [str(part.get(part["type"], part.get("text", ""))) for part in parts if part["type"] in REASONING_KEYS]
    return [part for part in parts if part["type"] not in REASONING_KEYS] or "", thoughts


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", *_PART_TYPES)


def _read_part(part: object) -> Json:
    if isinstance(part, str):
        return text_part(part)
    if isinstance(part, dict) and isinstance(written := part.get("type", "text"), str):
        kind = _PART_TYPES.get(written, written)
        if kind != "text" or isinstance(part.get("text"), str):
            return {**part, "type": kind}
    raise SampleError(f"has the part {brief(part)}; expected one like {{'type': 'text', 'text': '...'}}")


def _read_call(stored: object) -> Json:
    call = parsed(stored)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
        raise SampleError(f"has the tool call {brief(stored)}; expected JSON with a 'name' and 'arguments'")
    arguments = function.get("arguments", function.get("parameters", {}))
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else as_text(arguments)}
    other = {key: item for key, item in call.items() if key not in ("function", "name", "arguments", "parameters")}
    return {"type": "function", **other, "function": function}


def _observations(message: Message, calls: Sequence[Json]) -> list[Message]:
    """ShareGPT's observation as a tool message for each call that it answers, named after that call."""
    names = [call["function"]["name"] for call in calls]
    if len(names) == 1:
        return [{"role": TOOL, "name": names[0], **message}]
    results = parsed(message.get("content"))
    if names and isinstance(results, list) and len(results) == len(names):
        return [{**message, "name": name, "content": as_text(result)} for name, result in zip(names, results)]
    return [message]
