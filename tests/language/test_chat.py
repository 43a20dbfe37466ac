import copy

import pytest

import varlen
from tests.helpers import crop, lists, one

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "yes {x} ${y}"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": " no \n"},
]
LOOP = "{% for m in messages %}BODY{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHATML = LOOP.replace("BODY", "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n") + PROMPT
MARKED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
MARKED += "{% else %}{{ m.content }}{% endif %}"
TEMPLATES = {
    "no markers": (CHATML, ["yes<|end|>", " no \n<|end|>"]),
    "markers that leave the closing out": (CHATML.replace("{{ m.content }}", MARKED), ["yes<|end|>", " no \n<|end|>"]),
    "trims, and closes the whole chat": (
        "{{ bos_token }}" + CHATML.replace("m.content", "m.content | trim") + "{{ eos_token }}",
        ["yes<|end|>", "no<|end|>"],
    ),
    "renders the last turn apart": (
        CHATML.replace("{{ m.content }}", "{{ '<think></think>\n' if loop.last }}{{ m.content }}"),
        ["yes<|end|>", "<think></think>\n no \n<|end|>"],
    ),
    "plain text": (LOOP.replace("BODY", "{{ m.role }}: {{ m.content | trim }}\n"), [" yes\n", " no\n"]),
}


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    return tokenizer


def chat(tokenizer, template=CHATML, **field):
    tokenizer.chat_template = template
    return one(chat=True, targets={}, options={"tokenizer": tokenizer}, **field)


def learned(tokenizer, batch):
    runs = "".join("|" * 3 if each == -100 else tokenizer.decode([each]) for each in batch["labels"][0].tolist())
    return [run for run in runs.split("|||") if run]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_are_learned_with_their_closing(tokenizer, name):
    template, expected = TEMPLATES[name]
    before = copy.deepcopy(CHAT)
    batch = chat(tokenizer, template)([CHAT])
    assert lists(batch) == [tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]]
    assert learned(tokenizer, batch) == expected
    assert before == CHAT


def test_a_real_chat_model():
    from transformers import AutoTokenizer

    batch = varlen.build_collator("chat")([{"messages": CHAT[1:]}])
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert learned(tokenizer, batch) == ["yes<|im_end|>", " no \n<|im_end|>"]


@pytest.mark.parametrize("messages", [CHAT, CHAT[:-1]])
def test_generation(tokenizer, messages):
    batch = chat(tokenizer, generate=True)([messages])
    assert tokenizer.decode(batch["x"][0]).endswith("And?<|end|>\n<|start|>assistant\n")
    assert "labels" not in batch


def test_eos_comes_once_and_survives_a_cut():
    def collate(most, **targets):
        field = {"chat": True, "tokenizer": "bytes_chat", "eos": True, "targets": targets}
        batch = one(**field, length=crop(most, anchor="head"))([[CHAT[3], CHAT[2]]])
        return bytes(lists(batch)[0]), bytes(each for each in lists(batch, "labels")[0] if each >= 0)

    assert collate(99) == (b"user: And?\xffassistant: yes\xff", b"yes\xff")
    assert collate(24) == (b"user: And?\xffassistant: y\xff", b"y\xff")
    assert collate(23, if_none="keep") == (b"user: And?\xffassistant: \xff", b"")


def test_a_bos_that_the_template_wrote_survives_a_cut(tokenizer):
    batch = chat(tokenizer, "{{ bos_token }}" + CHATML, length=crop(3, anchor="tail"))([CHAT])
    assert tokenizer.decode(batch["x"][0]) == "<|endoftext|><|end|>\n"


@pytest.mark.parametrize("messages", [CHAT[:2], [CHAT[1], {"role": "assistant", "content": ""}]])
def test_a_chat_without_an_answer_is_counted(tokenizer, messages):
    collate = chat(tokenizer)
    assert (collate([messages, CHAT]).kept, collate.stats().reasons) == ([1], {"no_targets": 1})


@pytest.mark.parametrize(
    ("messages", "words"),
    [("hello", "list of"), ([], "at least one"), ([{"from": "human"}], "message 0 .*no text"), (CHAT, "no system")],
)
def test_a_bad_chat_is_named(tokenizer, messages, words):
    collate = chat(tokenizer, "{{ raise_exception('no system turns') if messages[0].role == 'system' }}" + CHATML)
    with pytest.raises(varlen.SampleError, match=f"sample 1 .*{words}"):
        collate([CHAT[1:], messages])


def test_a_tokenizer_without_a_template(gpt2):
    with pytest.raises(varlen.RecipeError, match="no chat template"):
        one(chat=True, options={"tokenizer": gpt2})
