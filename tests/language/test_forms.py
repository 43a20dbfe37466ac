"""The shipped recipes for plain texts, on each published form of data."""

import pytest
import transformers as hf

import varlen
from tests.helpers import lists

EOS = "<|endoftext|>"


def batch_of(recipe, samples, *overrides, **options):
    [batch] = varlen.build_loader(varlen.load_recipe(recipe, list(overrides)), samples, train=False, **options)
    return batch


def read(tokenizer, batch, mask):
    """Each row's text, and what is learned of it."""
    pairs = zip(batch.unpad("input_ids"), batch.unpad(mask, like="input_ids"))
    return [(tokenizer.decode(ids), tokenizer.decode(ids[learned.bool()])) for ids, learned in pairs]


def test_alpaca_with_a_system_prompt_and_history(gpt2):
    sample = {"system": "Be brief.", "history": [["1+1?", "2"], ["{}?", "No"]], "instruction": "2+2?", "output": "4"}
    batch = batch_of("alpaca", [sample, {**sample, "system": "", "history": []}])
    turn = "### Instruction:\n{}\n\n### Response:\n{}" + EOS
    turns = [turn.format(*pair) for pair in (*sample["history"], ("2+2?", "4"))]
    assert read(gpt2, batch, batch["labels"] != -100) == [
        ("Be brief.\n\n" + "\n\n".join(turns), f"2{EOS}No{EOS}4{EOS}"),
        (turns[-1], f"4{EOS}"),
    ]
    with pytest.raises(varlen.SampleError, match="pairs"):
        batch_of("alpaca", [{**sample, "history": ["1+1?", "2"]}])


@pytest.mark.parametrize(
    "sample",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"prompt": "The sky is", "chosen": "The sky is blue.", "rejected": "The sky is black."},
    ],
)
def test_a_pair_has_its_prompt_once_and_does_not_learn_it(gpt2, sample):
    batch = batch_of("preferences", [sample])
    expected = [(f"The sky is {colour}.{EOS}", f" {colour}.{EOS}") for colour in ("blue", "black")]
    assert read(gpt2, batch, batch["completion_mask"]) == expected
    batch = batch_of("preferences", [sample], "fields.input_ids.length.max=5")
    assert read(gpt2, batch, batch["completion_mask"]) == [(text[3:], learned) for text, learned in expected]


def test_the_shared_start_of_one_key_with_alternatives_is_not_learned():
    field = {"kind": "text", "key": {"each": ["chosen", "rejected"]}, "targets": {}}
    batch = varlen.build_collator({"fields": {"x": field}})([{"chosen": [5, 6, 7, 8], "rejected": [5, 6, 9]}])
    assert lists(batch, "labels") == [[-100, -100, 7, 8], [-100, -100, 9]]


def test_answers_that_begin_alike_after_their_prompt_are_learned_whole(gpt2):
    batch = batch_of("preferences", [{"prompt": "2+2?", "chosen": " It is 4", "rejected": " It is 5"}])
    assert [learned for _, learned in read(gpt2, batch, batch["completion_mask"])] == [f" It is {n}{EOS}" for n in "45"]


def test_a_prompt_may_be_empty_but_not_under_another_name():
    with pytest.raises(varlen.VarlenError, match="prompt"):
        batch_of("preferences", [{"asked": "2+2?", "chosen": "4", "rejected": "5"}])
    assert batch_of("preferences", [{"prompt": "", "chosen": "4", "rejected": "5"}])["completion_mask"].all()


@pytest.mark.parametrize("recipe", ["instruct", "preferences"])
def test_messages_under_a_recipe_for_plain_texts(recipe):
    sample = dict.fromkeys(["prompt", "completion", "chosen", "rejected"], ({"role": "user", "content": "Hi"},))
    with pytest.raises(varlen.SampleError, match="chat: true"):
        varlen.build_collator(recipe)([sample])


def test_negatives_under_either_name(bert):
    pair = {"query": "q", "positive": "p"}
    samples = [{"negative": "a b"}, {"negatives": ["c", "d"]}, {"negative": ["e"], "negatives": None}, {}]
    batch = varlen.build_collator("retrieval", tokenizer=bert)([pair | each for each in samples])
    assert batch["negatives_counts"].tolist() == [1, 2, 1, 0]
    assert [bert.decode(ids[1:-1]) for ids in batch.unpad("negatives")] == ["a b", "c", "d", "e"]


@pytest.mark.parametrize("passages", [["One passage.", "And another."], ["A single one."], ["天气很好。", "下雨了。"]])
def test_a_list_of_passages_is_not_joined(bert, passages):
    with pytest.raises(varlen.SampleError, match="each: positive"):
        varlen.build_collator("retrieval", tokenizer=bert)([{"query": "q", "positive": passages}])


def test_tagging_trains_bert_with_the_trainer(tmp_path):
    from varlen.integrations.transformers import Trainer

    samples = [{"tokens": ["From", "New York"], "tags": [1, 2]}, {"tokens": ["Unbelievably"], "tags": [0]}]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.BertForTokenClassification(hf.BertConfig(**sizes, num_labels=3))
    arguments = hf.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], max_steps=1, save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=samples, recipe="tagging")
    trainer.train()
    batch = varlen.build_collator("tagging")(samples)
    loss = model.eval()(batch["tokens"], batch["tokens_mask"], labels=batch["tags"]).loss.item()
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss)


def test_an_answer_that_is_a_number_is_named():
    with pytest.raises(varlen.SampleError, match=r"the single value 4.*as a string"):
        varlen.build_collator("instruct")([{"prompt": "2+2?", "completion": 4}])
