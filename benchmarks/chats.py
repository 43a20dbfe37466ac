"""Cases that collate a chat, loss mask included, against rendering and tokenizing it with no mask."""

import functools
import importlib.util
from pathlib import Path

import varlen
from benchmarks.harness import Case, Skip

PEER = "apply_chat_template, which gives no mask"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "The ship left harbour before dawn with 42 crates of tea. Where is it bound, and when will it arrive?"
ANSWER = "It is bound for the north, and with a fair wind it should arrive within nine days. " * 3


def chat_case(exchanges, template=None):
    """`template` names one of those that TRL ships, to use with SmolLM2's vocabulary."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if template:
        if (trl := importlib.util.find_spec("trl")) is None:
            raise Skip("needs trl")
        tokenizer.chat_template = (Path(trl.origin).parent / f"chat_templates/{template}.jinja").read_text("utf-8")
    field = {"kind": "text", "chat": True, "targets": {}}
    collate = varlen.build_collator({"fields": {"messages": field}}, tokenizer=tokenizer)
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}] * exchanges
    return Case(
        lambda each: (collate([each])["messages"][0],),
        {PEER: lambda each: (tokenizer.apply_chat_template(each)["input_ids"],)},
        [chat] * max(20 // exchanges, 1),
        floors={PEER: 0.25},
    )


CASES = {
    "a chat of 1 exchange": functools.partial(chat_case, 1),
    "a chat of 200 exchanges": functools.partial(chat_case, 200),
    "a chat of 200 exchanges, Qwen3's template": functools.partial(chat_case, 200, "qwen3"),
}
