"""The chat templates of the installed TRL, a tokenizer for each, and chats whose every text can be told apart."""

import functools
import importlib.util
import re
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers import one

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
CONTROL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|</?(?:think|s|assistant|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]")
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]  # some templates put these together from parts


def source(name):
    if not (FOLDER / f"{name}.jinja").exists():
        pytest.skip(f"this version of TRL lacks the template {name}")
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(template, *control):
    """A token for each byte and for each control token that the template spells."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*CONTROL.findall(template), *ROLE_TOKENS, *control}))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", chat_template=template
    )


@functools.cache
def tokenizer_for(name):
    return byte_tokenizer(source(name))


def stretches(tokenizer, ids, learned):
    """The text of each run of learned ids."""
    runs = groupby(zip(ids, learned), lambda pair: bool(pair[1]))
    return [tokenizer.decode([each for each, _ in run]) for is_learned, run in runs if is_learned]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(number, arguments=None):
    function = {"name": f"lookup{number}", "arguments": {"city": f"ARG{number}"} if arguments is None else arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return {
        "role": "tool",
        "name": f"lookup{number}",
        "tool_call_id": f"call0000{number}",
        "content": f"RESULT{number}",
    }


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def schema(number):
    properties = {"city": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return {
        "type": "function",
        "function": {"name": f"lookup{number}", "description": f"SCHEMA{number}", "parameters": parameters},
    }


SYSTEM = {"role": "system", "content": "SYSTEM1"}
ONE = [user("USER1"), assistant("ANSWER1")]
TWO = [user("USER2"), assistant("ANSWER2")]
CALLING = [user("USER1"), assistant("", tool_calls=[call(1)])]
TOOLS = [schema(1), schema(2)]
CHATS = {
    "one exchange": {"messages": ONE},
    "system": {"messages": [SYSTEM, *ONE]},
    "three exchanges": {"messages": [*ONE, *TWO, user("USER3"), assistant("ANSWER3")]},
    "reasoning": {"messages": [user("USER1"), assistant("ANSWER1", reasoning_content="THOUGHT1")]},
    "reasoning twice": {
        "messages": [
            user("USER1"),
            assistant("ANSWER1", reasoning_content="THOUGHT1"),
            user("USER2"),
            assistant("ANSWER2", reasoning_content="THOUGHT2"),
        ]
    },
    "reasoning in the content": {"messages": [user("USER1"), assistant("<think>\nTHOUGHT1\n</think>\n\nANSWER1")]},
    "parts": {"messages": [user(parts("USER1")), assistant(parts("ANSWER1"))]},
    "two parts": {"messages": [user(parts("USER1", "USER2")), assistant(parts("ANSWER1", "ANSWER2"))]},
    "white space": {"messages": [user(" USER1 \n"), assistant("\nANSWER1\n\n"), *TWO]},
    "ends with the user": {"messages": [*ONE, user("USER2")]},
    "two answers in a row": {"messages": [*ONE, assistant("ANSWER2")]},
    "a call": {"messages": CALLING, "tools": TOOLS},
    "a call and its result": {"messages": [*CALLING, result(1), assistant("ANSWER1")], "tools": TOOLS},
    "a call, then an exchange": {"messages": [SYSTEM, *CALLING, result(1), assistant("ANSWER1"), *TWO], "tools": TOOLS},
    "a text beside a call": {
        "messages": [user("USER1"), assistant("ANSWER1", tool_calls=[call(1)]), result(1), assistant("ANSWER2")],
        "tools": TOOLS,
    },
    "two calls at once": {
        "messages": [user("USER1"), assistant("", tool_calls=[call(1), call(2)]), result(1), result(2), ONE[1]],
        "tools": TOOLS,
    },
    "two calls in turn": {
        "messages": [*CALLING, result(1), assistant("", tool_calls=[call(2)]), result(2), assistant("ANSWER1")],
        "tools": TOOLS,
    },
}


class Read(NamedTuple):
    text: str
    turns: list[str]


def collator(tokenizer, top=None, **field):
    """A collator of chats under the key "messages". `tokenizer` may be the name of one of TRL's templates."""
    tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
    field = {"key": "messages", "chat": True, "targets": {}, **field}
    if "parts" in field:
        del field["key"]
    return one(top=top, options={"tokenizer": tokenizer}, **field)


def rows_read(tokenizer, batch):
    """Each row's text, and the stretches of it that are learned."""
    tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
    ids = [row.tolist() for row in batch.unpad("x")]
    masks = [row != -100 for row in batch.unpad("labels")] if "labels" in batch else [()] * len(ids)
    return [Read(tokenizer.decode(own), stretches(tokenizer, own, mask)) for own, mask in zip(ids, masks)]


def read(tokenizer, sample, **field):
    [row] = rows_read(tokenizer, collator(tokenizer, **field)([sample]))
    return row
