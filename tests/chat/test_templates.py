"""Every chat template of the installed TRL, as it is, against its own rendering and its twin with markers."""

import functools
import json
import re

import pytest

from tests.chat.templates import CHATS, FOLDER, NAMES, collator, source, stretches, tokenizer_for
from varlen import SampleError

pytestmark = pytest.mark.filterwarnings("ignore:.*the chat template (leaves out|writes tool calls)")
MESSAGE_TEXTS = re.compile(r"(?:USER|SYSTEM|ANSWER|RESULT|ARG)\d")


def reference(name, sample, **options):
    """What transformers makes of the sample as it is stored; None if that fails, loses a text or prints code."""
    tokenizer = tokenizer_for(name)
    try:
        result = tokenizer.apply_chat_template(sample["messages"], tools=sample.get("tools"), **options)
    except Exception:
        return None
    text = tokenizer.decode(result["input_ids"])
    is_whole = all(each in text for each in MESSAGE_TEXTS.findall(json.dumps(sample["messages"])))
    return result if is_whole and not re.search(r"""['"]text['"]: ['"](USER|ANSWER)""", text) else None


@functools.cache
def encoded(name):
    """Each shape's ids and loss mask; None where the chat is refused."""
    collate, results = collator(name), {}
    for shape, sample in CHATS.items():
        try:
            batch = collate([sample])
            results[shape] = batch["x"][0].tolist(), (batch["labels"][0] != -100).tolist()
        except SampleError:
            results[shape] = None
    return results


@pytest.mark.parametrize("name", NAMES)
def test_every_answer_is_learned_with_its_stop_and_nothing_else(name):
    tokenizer = tokenizer_for(name)
    for shape, sample in CHATS.items():
        expected, result = reference(name, sample), encoded(name)[shape]
        if result is None:
            assert expected is None, f"{shape}: a valid chat is refused"
            continue
        ids, learned = result
        assert expected is None or ids == expected["input_ids"], shape
        text, turns = tokenizer.decode(ids), stretches(tokenizer, ids, learned)
        assert set(MESSAGE_TEXTS.findall(text)) == set(MESSAGE_TEXTS.findall(json.dumps(sample["messages"]))), shape
        assert not re.search(r"USER\d|SYSTEM\d|RESULT\d|SCHEMA\d", "".join(turns)), shape
        assert set(re.findall(r"(?:ANSWER|ARG|THOUGHT)\d", "".join(turns))) == set(
            re.findall(r"(?:ANSWER|ARG|THOUGHT)\d", text)
        ), shape
        for turn in turns:
            # Only where the template itself writes no stop: at the very end, or between two answers that it joins.
            is_open = text.endswith(turn) or re.match(r"[^A-Z]*ANSWER", text.partition(turn)[2])
            assert turn.endswith((">", "]")) or is_open, (shape, turn)


@pytest.mark.skipif(not NAMES, reason="this version of TRL ships no templates")
def test_agreement_with_the_twins_that_have_generation_markers():
    agree = []
    for name in NAMES:
        if not (FOLDER / f"{name}_training.jinja").exists():
            continue
        tokenizer = tokenizer_for(name)
        for shape, sample in CHATS.items():
            twin = reference(name, sample, chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True)
            if twin and encoded(name)[shape] and twin["input_ids"] == encoded(name)[shape][0]:
                masks = (encoded(name)[shape][1], twin["assistant_masks"])
                ours, theirs = ([each.rstrip() for each in stretches(tokenizer, twin["input_ids"], m)] for m in masks)
                agree.append(ours == theirs)
    print(f"{sum(agree)} of {len(agree)} masks agree")
    assert len(agree) > 400
    assert sum(agree) >= 0.9 * len(agree)
