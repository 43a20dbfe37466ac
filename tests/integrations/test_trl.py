"""TRL's trainers with a recipe, beside TRL's own pipeline on the same raw rows. `-s` prints the losses."""

import json

import datasets
import numpy as np
import peft
import pytest
import transformers
import trl

import varlen
from tests.chat import test_pictures as pictures
from tests.chat.models import llava
from tests.chat.templates import source
from tests.integrations.conftest import byte_tokenizer
from tests.integrations.helpers import DPOTrainer, RewardTrainer, SFTTrainer, arguments, tiny_llama
from tests.sampling.helpers import Stream
from varlen.integrations.transformers import RecipeMixin


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


QUESTIONS = [(f"What follows {'1 ' * count}?", f" Just {'1 ' * (7 - count)}.") for count in range(6)]
ROWS = {
    "text": [{"text": question + answer} for question, answer in QUESTIONS],
    "completion": [{"prompt": question, "completion": answer} for question, answer in QUESTIONS],
    "chat": [{"messages": [user(q), assistant(a), user("Sure?"), assistant("Yes.")]} for q, a in QUESTIONS],
}
PROMPT = {"key": "prompt", "learn": False}
FIELDS = {
    "text": {"key": "text", "eos": True},
    "completion": {"parts": [PROMPT, {"key": "completion"}], "eos": True},
    "chat": {"key": "messages", "chat": True},
}
TRL_OPTIONS = {"chat": {"assistant_only_loss": True}}


def sft_recipe(form, **batching):
    field = {"kind": "text", "targets": {}, "outputs": "huggingface", **FIELDS[form]}
    return {"fields": {"input_ids": field}, "batching": batching or {"batch_size": 6}}


def build(kind, folder, tokenizer, rows, args=None, **options):
    """A trainer of a tiny model with LoRA. Its one batch holds all the rows, so their order does not matter."""
    reward = issubclass(kind, trl.RewardTrainer)
    config = trl.RewardConfig if reward else trl.DPOConfig if issubclass(kind, trl.DPOTrainer) else trl.SFTConfig
    model = tiny_llama(tokenizer, *[transformers.LlamaForSequenceClassification] * reward, num_labels=1)
    settings = {"max_steps": 2, "per_device_eval_batch_size": 6, "bf16": False, "gradient_checkpointing": False}
    settings |= {"logging_strategy": "steps", "logging_steps": 1, "learning_rate": 1.0, **(args or {})}
    lora = peft.LoraConfig(r=2, task_type="SEQ_CLS" if reward else "CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    dataset = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    return kind(
        model,
        args=arguments(folder, config, **settings),
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tokenizer,
        peft_config=lora,
        **options,
    )


def losses(trainer):
    """The loss of each training step, and then that of the evaluation."""
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each] + [trainer.evaluate()["eval_loss"]]


def assert_same_losses(name, ours, theirs):
    ours, theirs = losses(ours), losses(theirs)
    print(f"\n{name}: varlen {[round(each, 6) for each in ours]}, TRL {[round(each, 6) for each in theirs]}")
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert abs(ours[1] - ours[0]) > 1e-4


@pytest.mark.parametrize(
    ("form", "batching"),
    [
        *((form, {}) for form in ROWS),
        ("chat", {"pack": 512, "batch_size": 2}),
        ("text", {"pack": "flat", "max_tokens": 999}),
    ],
)
def test_sft_has_the_losses_of_trls_own_pipeline(tmp_path, tokenizer, form, batching):
    ours = build(SFTTrainer, tmp_path, tokenizer, ROWS[form], recipe=sft_recipe(form, **batching))
    theirs = build(trl.SFTTrainer, tmp_path, tokenizer, ROWS[form], TRL_OPTIONS.get(form))
    assert_same_losses(f"SFT, {form} {batching}", ours, theirs)


def test_accumulated_batches_of_different_sizes_have_the_loss_of_one_batch(tmp_path, tokenizer):
    rows, cfg = ROWS["completion"], sft_recipe("completion", batch_size=4)
    ours = build(SFTTrainer, tmp_path, tokenizer, rows, {"gradient_accumulation_steps": 2}, recipe=cfg)
    assert_same_losses("SFT, accumulated", ours, build(trl.SFTTrainer, tmp_path, tokenizer, rows))


@pytest.mark.parametrize("key", ["text", "input_ids"])
def test_one_eos_whether_the_recipe_reads_the_text_or_the_ids_that_trl_makes(tmp_path, tokenizer, key):
    cfg = varlen.load_recipe(sft_recipe("text"), [f"fields.input_ids.key={key}"])
    trainer = build(SFTTrainer, tmp_path, tokenizer, ROWS["text"], recipe=cfg)
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        assert set((next(iter(loader))["labels"] == tokenizer.eos_token_id).sum(1).tolist()) == {1}


@pytest.mark.parametrize("source", [tuple, Stream, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()])
def test_sft_takes_any_data_set_that_the_loader_takes(tmp_path, tokenizer, source):
    expected = losses(build(SFTTrainer, tmp_path, tokenizer, ROWS["chat"], recipe=sft_recipe("chat")))
    found = losses(build(SFTTrainer, tmp_path, tokenizer, source(ROWS["chat"]), recipe=sft_recipe("chat")))
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("form", ["completion", "labels", "completion_mask", "assistant_masks"])
def test_a_recipe_on_ids_learns_what_trl_would(tmp_path, tokenizer, form):
    rows, ids = ROWS["completion"], list(range(5, 11))
    if form != "completion":
        rows = [{"input_ids": ids, form: [-100] * 4 + ids[4:] if form == "labels" else [0] * 4 + [1, 1]}]
    cfg = varlen.load_recipe(sft_recipe("text"), ["fields.input_ids.key=input_ids", "fields.input_ids.eos=null"])
    settings = {"completion_only_loss": form == "completion_mask"} if "mask" in form else {}
    ours = build(SFTTrainer, tmp_path, tokenizer, rows, settings, recipe=cfg)
    theirs = build(trl.SFTTrainer, tmp_path, tokenizer, rows, settings)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], abs=1e-5)


def test_arguments_that_agree_with_the_recipe_are_taken_and_the_opposite_is_not(tmp_path, tokenizer):
    for form, name in (("chat", "assistant_only_loss"), ("completion", "completion_only_loss")):
        trainer = build(SFTTrainer, tmp_path, tokenizer, ROWS[form], {name: True}, recipe=sft_recipe(form))
        assert getattr(trainer.args, name) is True
    with pytest.raises(varlen.RecipeError, match=r"completion_only_loss=False contradicts.*parts"):
        build(SFTTrainer, tmp_path, tokenizer, ROWS[form], {name: False}, recipe=sft_recipe(form))


def test_the_eos_token_and_the_chat_template_of_trls_arguments_are_used(tmp_path, tokenizer):
    trainer = build(SFTTrainer, tmp_path, tokenizer, ROWS["text"], {"eos_token": "<pad>"}, recipe=sft_recipe("text"))
    assert trainer.data_collator([{"text": "a"}])["labels"][0, -1] == tokenizer.pad_token_id
    (tmp_path / "own.jinja").write_text("!" + tokenizer.chat_template)
    settings = {"chat_template_path": str(tmp_path / "own.jinja")}
    trainer = build(SFTTrainer, tmp_path, byte_tokenizer(), ROWS["chat"], settings, recipe=sft_recipe("chat"))
    assert tokenizer.decode(trainer.data_collator(ROWS["chat"][:1])["input_ids"][0, 0]) == "!"


@pytest.mark.parametrize("name", ["KTOTrainer", "GRPOTrainer"])
def test_trls_other_trainers_are_refused_when_they_are_built(name):
    with pytest.raises(varlen.VarlenError, match=f"SFTTrainer.*not with {name}"):
        type("Mine", (RecipeMixin, getattr(trl, name)), {})(None, recipe=sft_recipe("text"))


def test_sft_takes_documents_laid_end_to_end(tmp_path, tokenizer):
    cfg = sft_recipe("text", pack=16, packing="concat", isolate=False, batch_size=4)
    trainer = build(SFTTrainer, tmp_path, tokenizer, ROWS["text"], recipe=cfg)
    trainer.train()
    assert trainer.state.log_history[1]["num_tokens"] == 2 * 4 * 16


def test_a_stream_without_margins_has_none(tmp_path, tokenizer):
    cfg, rows = pair_recipe(RewardTrainer, "text"), PAIRS["text"]
    own, listed = (build(RewardTrainer, tmp_path, tokenizer, each, recipe=cfg) for each in (Stream(rows), rows))
    assert own.evaluate()["eval_loss"] == pytest.approx(listed.evaluate()["eval_loss"])


def test_sft_needs_targets(tmp_path, tokenizer):
    cfg = varlen.load_recipe(sft_recipe("text"), ["fields.input_ids.targets=null"])
    with pytest.raises(varlen.RecipeError, match=r"SFTTrainer needs labels.*targets"):
        build(SFTTrainer, tmp_path, tokenizer, ROWS["text"], recipe=cfg)


PAIRS = {
    "text": [{"prompt": question, "chosen": answer, "rejected": "No idea."} for question, answer in QUESTIONS],
    "chat": [
        {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant("No idea.")]} for q, a in QUESTIONS
    ],
}
PREFERENCE_TRAINERS = pytest.mark.parametrize("kind", [DPOTrainer, RewardTrainer])


def pair_recipe(kind, form, prompt="prompt", **batching):
    field = {"kind": "text", "parts": [{"key": prompt, "learn": False}, {"key": {"each": ["chosen", "rejected"]}}]}
    field["eos" if form == "text" else "chat"] = True
    field["outputs"] = {"preset": "huggingface", "learned": "completion_mask"} if kind is DPOTrainer else "huggingface"
    if kind is RewardTrainer:
        del field["parts"][0]["learn"]
    return {"fields": {"input_ids": field}, "batching": batching or {"batch_size": 12}}


@pytest.fixture
def without_newlines(tokenizer):
    """TRL's DPO also learns the newline after a turn's stop token, which varlen does not. This template has none."""
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ '\\n' }}", "")
    return tokenizer


@PREFERENCE_TRAINERS
@pytest.mark.parametrize("form", PAIRS)
def test_preferences_have_the_losses_of_trls_own_pipeline(tmp_path, without_newlines, kind, form):
    ours = build(kind, tmp_path, without_newlines, PAIRS[form], recipe=pair_recipe(kind, form))
    theirs = build(kind.__bases__[1], tmp_path, without_newlines, PAIRS[form])
    assert_same_losses(f"{kind.__name__}, {form}", ours, theirs)


def test_dpo_on_whole_chats_of_one_exchange_has_trls_losses(tmp_path, without_newlines):
    rows = [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in PAIRS["chat"]]
    field = {"kind": "text", "chat": True, "key": {"each": ["chosen", "rejected"]}, "outputs": "huggingface"}
    cfg = {"fields": {"input_ids": field}, "batching": {"batch_size": 12}}
    ours = build(DPOTrainer, tmp_path, without_newlines, rows, recipe=cfg)
    assert_same_losses("DPOTrainer, whole chats", ours, build(trl.DPOTrainer, tmp_path, without_newlines, rows))


@PREFERENCE_TRAINERS
@pytest.mark.parametrize(("form", "shipped"), [("text", "preferences"), ("chat", "chat_preferences")])
def test_the_shipped_recipes_serve_both_trainers(tmp_path, tokenizer, kind, form, shipped):
    cfg = varlen.load_recipe(shipped, ["fields.input_ids.tokenizer=null", "fields.input_ids.parts.0.key=prompt"])
    cfg = varlen.load_recipe(cfg, ["batching.batch_size=12"])
    found = losses(build(kind, tmp_path, tokenizer, PAIRS[form], recipe=cfg))
    expected = losses(build(kind, tmp_path, tokenizer, PAIRS[form], recipe=pair_recipe(kind, form)))
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_margin_reaches_the_reward_loss(tmp_path, tokenizer):
    rows, cfg = [{**row, "margin": at / 2} for at, row in enumerate(PAIRS["text"])], pair_recipe(RewardTrainer, "text")
    ours = build(RewardTrainer, tmp_path, tokenizer, Stream(rows), recipe=cfg)
    assert_same_losses("RewardTrainer, margin", ours, build(trl.RewardTrainer, tmp_path, tokenizer, rows))


def test_a_run_with_lora_on_shards_resumes_to_where_the_unbroken_one_ends(tmp_path, tokenizer):
    rows = datasets.Dataset.from_list(PAIRS["text"]).to_iterable_dataset(num_shards=2)
    kind, cfg = DPOTrainer, pair_recipe(DPOTrainer, "text", max_tokens=200)
    args = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}
    options = {"recipe": cfg, "loader_options": {"sharded": True}}
    unbroken = losses(build(kind, tmp_path, tokenizer, rows, args, **options))
    resumed = build(kind, tmp_path, tokenizer, rows, args, **options)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.evaluate()["eval_loss"] == unbroken[-1]


def test_rewards_are_predicted_pair_by_pair(tmp_path, tokenizer):
    trainer = build(RewardTrainer, tmp_path, tokenizer, PAIRS["text"], recipe=pair_recipe(RewardTrainer, "text"))
    alone = np.concatenate([trainer.predict([pair]).predictions for pair in PAIRS["text"]])
    np.testing.assert_allclose(trainer.predict(PAIRS["text"]).predictions, alone, atol=1e-5)
    assert alone.shape == (12, 1)


@pytest.mark.parametrize(
    ("kind", "cfg", "message"),
    [
        (DPOTrainer, sft_recipe("text"), r"each: \[chosen, rejected\]"),
        (RewardTrainer, sft_recipe("text"), r"each: \[chosen, rejected\]"),
        (DPOTrainer, pair_recipe(DPOTrainer, "text", pack="flat", max_tokens=999), "do not pack"),
    ],
)
def test_a_recipe_that_does_not_fit_the_trainer_is_refused(tmp_path, tokenizer, kind, cfg, message):
    with pytest.raises(varlen.RecipeError, match=message):
        build(kind, tmp_path, tokenizer, PAIRS["text"], recipe=cfg)


def test_precomputed_reference_scores_are_refused(tmp_path, tokenizer):
    args, cfg = {"precompute_ref_log_probs": True}, pair_recipe(DPOTrainer, "text")
    with pytest.raises(varlen.VarlenError, match="precompute_ref_log_probs"):
        build(DPOTrainer, tmp_path, tokenizer, PAIRS["text"], args, recipe=cfg)


@PREFERENCE_TRAINERS
def test_real_preferences_train_from_the_file_as_trl_does_after_a_map(tmp_path, without_newlines, data, kind):
    def turn(message):
        return {
            "role": {"human": "user", "gpt": "assistant"}.get(message["from"], "system"),
            "content": message["value"],
        }

    rows = json.loads((data / "chats/preferences.json").read_text(encoding="utf-8"))
    rows = sorted(rows, key=lambda row: len(str(row)))[:6]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    mapped = [
        {"prompt": list(map(turn, row["conversations"])), **{key: [turn(row[key])] for key in ("chosen", "rejected")}}
        for row in rows
    ]
    cfg = pair_recipe(kind, "chat", prompt="conversations")
    ours = build(kind, tmp_path, without_newlines, varlen.DataFile(tmp_path / "pairs.json"), recipe=cfg)
    theirs = build(kind.__bases__[1], tmp_path, without_newlines, mapped, {"max_length": None})
    assert_same_losses(f"{kind.__name__}, preferences.json", ours, theirs)


@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"pack": 160, "batch_size": 3}])
def test_the_trainers_processor_serves_a_chat_with_pictures(tmp_path, batching):
    processor, model = llava()
    batch = varlen.build_collator(pictures.recipe(), processor=processor)(pictures.SAMPLES)
    expected = model(**batch).loss.item()
    args = arguments(tmp_path, trl.SFTConfig, max_steps=1, bf16=False)
    options = {"train_dataset": pictures.SAMPLES, "processing_class": processor, "recipe": pictures.recipe(batching)}
    trainer = SFTTrainer(model, args, **options)
    assert trainer.evaluate(pictures.SAMPLES)["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)


def test_real_chats_with_tools_train_from_the_file_as_trl_does_after_a_map(tmp_path, data):
    """The template's twin with generation markers, which TRL ships and uses here, says what TRL learns."""

    def turn(message):
        if message["from"] == "function_call":
            call = {"type": "function", "function": json.loads(message["value"])}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        role = {"human": "user", "gpt": "assistant", "observation": "tool"}[message["from"]]
        return {"role": role, "content": message["value"]}

    rows = json.loads((data / "chats/tools.json").read_text(encoding="utf-8"))
    rows = sorted((row for row in rows if "function_call" in str(row["conversations"])), key=lambda row: len(str(row)))
    (tmp_path / "tools.json").write_text(json.dumps(rows[:6]))
    # Without the line break after a turn, which the twin marks as learned.
    template = source("qwen2_5_training").replace("<|im_end|>\\n", "<|im_end|>")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    marked = [
        tokenizer.apply_chat_template(
            list(map(turn, row["conversations"])),
            [{"type": "function", "function": tool} for tool in json.loads(row["tools"])],
            return_assistant_tokens_mask=True,
        ).data
        for row in rows[:6]
    ]
    cfg = varlen.load_recipe(sft_recipe("chat"), ["fields.input_ids.key=conversations"])
    ours = build(SFTTrainer, tmp_path, tokenizer, varlen.DataFile(tmp_path / "tools.json"), recipe=cfg)
    assert_same_losses(
        "SFT, tools.json", ours, build(trl.SFTTrainer, tmp_path, tokenizer, marked, {"max_length": None})
    )
