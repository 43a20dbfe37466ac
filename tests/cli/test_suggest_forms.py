"""For each form of file, `suggest` gives a recipe that reads the data's point, and that a model takes as it is."""

import json

import pytest
import torch
import transformers

from tests.cli import forms
from tests.helpers import pretrained
from varlen import DataFile, VarlenError, build_loader, check, load_recipe, show, suggest

CAUSAL, ENCODER, SEQ2SEQ = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased", "google-t5/t5-small"
BOTH = {"each": ["chosen", "rejected"]}
PREFERRED = {"each": ["preferred_output", "non_preferred_output"]}
ENDINGS = {"each": [f"ending{at}" for at in range(4)]}
PASSAGES = ["positive_passages", "negative_passages"]
SQUAD = {
    "question_passage": {"pair": ["question", "context"]},
    "start_positions": {"key": "answers", "edge": "start"},
    "end_positions": {"key": "answers", "edge": "end"},
}

# For each form: the options that must be in the recipe without a tokenizer, by field.
EXPECTED = {
    "sharegpt": {"conversations": {"chat": True}},
    "openai_tools": {"messages": {"chat": {"tools": "tools"}}},
    "message_lists": {"chat": {"chat": True, "parts": [{"key": "prompt", "learn": False}, {"key": "completion"}]}},
    "prompts_alone": {"prompt": {"chat": True, "generate": True, "targets": None}},
    "two_solutions": {
        "choices": {"parts": [{"key": "goal", "template": "{}\n"}, {"key": {"each": ["sol1", "sol2"]}}]},
        "label": {"kind": "label"},
    },
    "web_corpus": {"text": {"targets": {"objective": "causal"}}},
    "source_code": {"content": {"targets": {"objective": "causal"}}},
    "system_column": {
        "chat": {
            "parts": [{"key": "messages", "learn": False}, {"key": "response", "role": "assistant"}],
            "chat": {"system": "system"},
        }
    },
    "preference_text_prompt": {
        "answers": {"parts": [{"key": "prompt", "role": "user", "learn": False}, {"key": BOTH}]}
    },
    "alpaca": {
        "instruction_output": {
            "parts": [
                {"key": "instruction", "template": "{}\n", "learn": False},
                {"key": "input", "template": "{}\n", "learn": False, "optional": True},
                {"key": "output"},
            ]
        }
    },
    "preference_texts": {"answers": {"parts": [{"key": "prompt", "template": "{}\n", "learn": False}, {"key": BOTH}]}},
    "preference_chats": {"answers": {"key": BOTH, "chat": {"learn": "last"}}},
    "preference_answers": {"answers": {"chat": True, "parts": [{"key": "prompt", "learn": False}, {"key": BOTH}]}},
    "openai_preferences": {"answers": {"parts": [{"key": "input.messages", "learn": False}, {"key": PREFERRED}]}},
    "negatives": {"query": {}, "positive": {}, "negatives": {"key": {"each": "negatives"}}},
    "completion_mask": {"input_ids": {"targets": {"objective": "causal", "learn": "completion_mask"}}},
    "ready_labels": {"input_ids": {"targets": {"objective": "causal", "given": "labels"}}},
    "translation": {"en": {"key": "translation.en"}, "ro": {"kind": "sequence_label", "key": "translation.ro"}},
    "summaries": {"article": {"kind": "text"}, "highlights": {"kind": "sequence_label"}},
    "class_lists": {"text": {}, "genres": {"multi": True, "classes": ["art", "drama", "news", "war"]}},
    "sentence_pairs": {"premise": {}, "hypothesis": {}, "label": {"kind": "label"}},
    "multiple_choice": {"choices": {"kind": "text"}, "answer": {"kind": "label"}},
    "documents": {"text": {"targets": {"objective": "causal"}}},
    "squad_flat": SQUAD,
    "squad_nested": SQUAD,
    "entity_spans": {"text": {}, "entities": {"follows": "text"}},
    "conll": {"tokens": {}, "tags": {"follows": "tokens", "classes": ["B-LOC", "O"]}},
    "nemo": {"audio_filepath": {"offset": "offset", "duration": "duration"}, "text": {"kind": "sequence_label"}},
    "lhotse_cuts": {
        "audio": {"key": "recording.sources.0.source", "offset": "start", "duration": "duration"},
        "text": {"key": "supervisions.0.text", "ctc": {"input": "audio"}},
    },
    "common_voice": {"path": {"kind": "audio", "file": "clips/{}"}, "sentence": {"ctc": {"input": "path"}}},
    "ljspeech": {"id": {"kind": "audio", "file": "wavs/{}.wav"}, "normalized": {"kind": "sequence_label"}},
    "report_and_clip": {"recording": {"kind": "audio"}, "text": {"kind": "text"}, "diagnosis": {"kind": "label"}},
    "decathlon": {"image": {"kind": "image"}, "label": {"follows": "image", "dtype": "int64"}},
    "several_scans": {"image": {"key": ["t1", "t2"]}, "tumour": {"follows": "image"}},
    "sts_b": {"sentence1": {}, "sentence2": {}, "score": {"kind": "label", "dtype": "float32"}},
    "swag": {"choices": {"parts": [{"key": "startphrase", "template": "{}\n"}, {"key": ENDINGS}]}, "label": {}},
    "flag_embedding": {
        "query": {"parts": [{"key": "prompt", "template": "{}\n", "optional": True}, {"key": "query"}]},
        "pos": {"key": {"each": "pos"}},
        "neg": {"key": {"each": "neg"}},
    },
    "titled_passages": {"query": {}, **{name: {"key": {"each": f"{name}.*.text"}} for name in PASSAGES}},
    "alpaca_history": {"chat": {"chat": {"system": "system"}}},
    "swift_preferences": {"answers": {"chat": {"learn": "last"}}},
    "noisy_and_clean": {"noisy": {"kind": "audio"}, "clean": {"kind": "audio", "follows": "noisy"}},
    "photos": {"image": {"kind": "picture"}, "label": {}},
    "photo_masks": {"image": {"kind": "picture"}, "mask": {"kind": "picture", "follows": "image"}},
    "captions": {"image": {"size": {"area": 128 * 128, "multiple_of": 32}}, "text": {}},
    "videos": {"video": {"kind": "image", "length": {"source": "noise", "policy": "sample", "max": 16}}, "label": {}},
}


def opened(name, folder):
    path = forms.FORMS[name](folder)
    return DataFile(path, columns=["id", "text", "normalized"]) if name == "ljspeech" else path


@pytest.mark.parametrize("name", forms.FORMS)
def test_each_form_gets_a_recipe_that_reads_its_point(tmp_path, name):
    data = opened(name, tmp_path)
    suggestion = suggest(data)
    fields = {key: field for key, field in suggestion.recipe.to_dict()["fields"].items() if field["kind"] != "meta"}
    assert set(fields) == set(EXPECTED[name])
    for key, options in EXPECTED[name].items():
        assert {option: fields[key].get(option) for option in options} == options
    report = check(suggestion.recipe, data, spawn=False)
    assert (suggestion.doubts, suggestion.warning, report.ok, report.rejected) == ((), "", True, 0), report.findings
    assert "uneven_weights" not in [finding.kind for finding in report.findings]
    assert show(suggestion.recipe, data).batch.size


@pytest.mark.parametrize(("name", "recipe"), [("completion_mask", "token_ids"), ("entity_spans", "labelled_spans")])
def test_a_suggestion_has_the_targets_of_the_shipped_recipe_that_it_names(tmp_path, name, recipe):
    path = opened(name, tmp_path)
    suggestion = suggest(path, tokenizer="google-bert/bert-base-cased")
    assert f"varlen recipes {recipe}" in suggestion.text
    shipped, ours = (show(each, path).batch["labels"] for each in (recipe, suggestion.recipe))
    assert torch.equal(shipped.sign(), ours.sign())  # the data has fewer classes


def tiny(kind, tokenizer, **options):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        CAUSAL: lambda: transformers.LlamaConfig(vocab_size=49152, **small, **options),
        ENCODER: lambda: transformers.BertConfig(**small, **options),
        SEQ2SEQ: lambda: transformers.T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0),
    }[tokenizer]()
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config)


@pytest.mark.parametrize(
    ("name", "tokenizer", "kind", "options"),
    [
        ("sharegpt", CAUSAL, "CausalLM", {}),
        ("alpaca", CAUSAL, "CausalLM", {}),
        ("preference_texts", CAUSAL, "CausalLM", {}),
        ("preference_chats", CAUSAL, "CausalLM", {}),
        ("completion_mask", CAUSAL, "CausalLM", {}),
        ("translation", CAUSAL, "CausalLM", {}),
        ("alpaca", SEQ2SEQ, "Seq2SeqLM", {}),
        ("translation", SEQ2SEQ, "Seq2SeqLM", {}),
        ("documents", ENCODER, "MaskedLM", {}),
        ("class_lists", ENCODER, "SequenceClassification", {"num_labels": 4}),
        ("sentence_pairs", ENCODER, "SequenceClassification", {"num_labels": 3}),
        ("conll", ENCODER, "TokenClassification", {}),
        ("squad_nested", ENCODER, "QuestionAnswering", {}),
    ],
)
def test_with_a_tokenizer_the_model_takes_the_batch_as_it_is(tmp_path, name, tokenizer, kind, options):
    path = opened(name, tmp_path)
    suggestion = suggest(path, tokenizer=tokenizer)
    assert not suggestion.doubts and suggestion.fields["input_ids"].unit in ("tokens", "ids")
    recipe = suggestion.recipe.to_dict()
    recipe["batching"]["batch_size"] = 2
    batch = next(iter(build_loader(recipe, DataFile(path, recipe))))
    assert all(isinstance(value, torch.Tensor) for value in batch.values())
    with torch.no_grad():
        assert tiny(kind, tokenizer, **options)(**batch).loss.isfinite()


@pytest.mark.parametrize("name", ["lhotse_cuts", "ljspeech"])
def test_a_speech_model_takes_the_batch_as_it_is(tmp_path, name):
    data = opened(name, tmp_path)
    recipe = suggest(data, tokenizer="facebook/wav2vec2-base-960h").recipe.to_dict()
    recipe["batching"]["batch_size"] = 2
    assert check(recipe, data, spawn=False).ok
    small = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[4] * 7, **small))
    batch = next(iter(build_loader(recipe, data if isinstance(data, DataFile) else DataFile(data))))
    with torch.no_grad():
        assert model(**batch).loss.isfinite()


def test_a_segmentation_network_takes_a_decathlon_batch(tmp_path):
    path = opened("decathlon", tmp_path)
    batch = next(iter(build_loader(suggest(path).recipe, DataFile(path))))
    logits = torch.nn.Conv3d(1, 3, 1)(batch["image"][:, None])
    assert torch.nn.functional.cross_entropy(logits, batch["label"]).isfinite()


@pytest.mark.parametrize(
    ("model", "key"), [("openai/whisper-tiny", "input_features"), ("facebook/wav2vec2-base-960h", "input_values")]
)
def test_a_speech_models_name_gives_its_own_features(tmp_path, model, key):
    path = opened("nemo", tmp_path)
    batch = next(iter(build_loader(suggest(path, tokenizer=model).recipe, DataFile(path))))
    assert {key, "labels"} <= set(batch) <= {key, "labels", "attention_mask"}
    tokenizer, labels = pretrained(model), batch["labels"][0]
    said = tokenizer.decode(labels[labels >= 0], skip_special_tokens=True, group_tokens=False)
    assert said.lower() == DataFile(path)[batch.indices[0]]["text"]


def test_what_a_cut_would_lose_much_of_is_split_at_the_models_limit(tmp_path):
    def length(row, tokenizer=ENCODER):
        return suggest([row(at) for at in range(40)], tokenizer=tokenizer).recipe.fields["input_ids"].length

    many = length(lambda at: {"text": "word " * (2000 if at % 4 else 20), "label": at % 2})
    few = length(lambda at: {"text": "word " * (400 if at else 600), "label": at % 2})
    assert [(each.chosen, each.max) for each in (many, few)] == [("split", 512), ("crop", 512)]
    assert length(lambda at: {"text": "word " * 20, "label": at % 2}).max is None
    assert length(lambda at: {"text": "word " * 1100}, "openai-community/gpt2").max == 1024


def test_the_batch_size_suits_the_samples_bytes():
    def batch_size(side):
        scan = torch.zeros(1).expand(32, side, side)
        return suggest([{"image": scan, "label": at % 2} for at in range(4)]).recipe.batching.batch_size

    assert [batch_size(side) for side in (64, 512, 1024)] == [32, 8, 2]
    short_and_wide = [torch.zeros(1).expand(*shape) for shape in [(32, 8, 8)] * 3 + [(4, 512, 512)]]
    assert suggest([{"image": scan} for scan in short_and_wide]).recipe.batching.batch_size == 8


def test_columns_that_are_left_out_are_named_with_the_reason(varlen, tmp_path):
    result = varlen("suggest", opened("alpaca", tmp_path), "-o", "r.yaml")
    assert (result.code, "Left out, text: its text is in" in result.out) == (0, True)
    assert "Left out, text" in (tmp_path / "r.yaml").read_text()
    assert "own mask" in suggest(opened("completion_mask", tmp_path)).left_out["attention_mask"]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (lambda at: {"question": forms.text(), "ctxs": [{"body": forms.text(40, 50)}] * 3}, "ctxs"),
        (lambda at: {"left": forms.text(), "right": forms.text()}, "'left' and 'right'"),
        (lambda at: {"video": f"{at}.mp4", "caption": forms.text()}, "video"),
        (lambda at: {"id": at, "shapes": [{"box": [1, 2, 3, 4]}]}, "not understood"),
        (lambda at: {"dialog": [forms.text()] * (2 + at % 3), "emotion": [at % 4] * (2 + at % 3)}, "emotion"),
        (lambda at: {"messages": [forms.user()]}, "rejects 100%"),
        (lambda at: {"input_ids": [5 + at, 6, 0, 0], "attention_mask": [1, 1, 0, 0]}, "padding=False"),
        (lambda at: {"id": at, "data": [forms.text()] * (2 + at % 3)}, "conversation"),
        (lambda at: {"role": ["prompter", "assistant"][at % 2], "text": forms.text()}, "one message"),
        (lambda at: {"question": forms.text(), "answers": [f"name{at}", f"alias{at}"]}, "several answers"),
        (lambda at: {key: [forms.user(), forms.assistant()] for key in ("chosen", "rejected", "messages")}, "messages"),
    ],
)
def test_a_file_that_is_not_understood_exits_with_1(varlen, tmp_path, row, said):
    result = varlen("suggest", forms.lines(tmp_path, row))
    assert (result.code, said in result.err) == (1, True), result


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (lambda at: {"document": forms.text(40, 50), "summary": forms.text()}, "an encoder's, which writes none"),
        (
            lambda at: {"claim": forms.text(), "pro": forms.text(60, 70), "con": forms.text(60, 70), "label": at % 2},
            "claim",
        ),
    ],
)
def test_what_an_encoder_cannot_take_exits_with_1(varlen, tmp_path, row, said):
    result = varlen("suggest", forms.lines(tmp_path, row), "--tokenizer", ENCODER)
    assert (result.code, said in result.err) == (1, True), result


def test_a_table_without_a_header_asks_for_its_columns(varlen, tmp_path):
    path = forms.FORMS["ljspeech"](tmp_path)
    with pytest.raises(VarlenError, match="--columns"):
        suggest(path)
    assert varlen("suggest", path, "--columns", "a,b,c", "-o", "r.yaml").code == 0
    report = json.loads(varlen("check", "r.yaml", path, "--columns", "a,b,c", "--json", "--no-spawn").out)
    assert (report["ok"], report["samples"], report["fields"]["a"]["kind"]) == (True, forms.COUNT, "audio")


def test_a_clip_that_whisper_cannot_take_is_dropped_with_a_transcript_and_split_without(tmp_path):
    clips = [forms.clip(tmp_path, f"{seconds}.wav", seconds) for seconds in (40, 2)]
    for other, policy in ({"text": "a cat runs"}, "reject"), ({"label": 1}, "split"):
        rows = [{"audio": clips[at > 0], **other} for at in range(8)]
        suggestion = suggest(rows, tokenizer="openai/whisper-tiny", root=tmp_path)
        profile = suggestion.fields["input_features"]
        assert (profile.policy, profile.quantiles["max"], suggestion.doubts) == (policy, 4000, ())
    short = suggest(rows[1:], tokenizer="openai/whisper-tiny", root=tmp_path).fields["input_features"]
    assert all(cost.max is None or cost.max <= 3000 for cost in short.costs)


@pytest.mark.parametrize("tokenizer", [[], ["--tokenizer", ENCODER]], ids=["bytes", "encoder"])
def test_where_several_columns_could_be_the_label_it_asks(varlen, tmp_path, tokenizer):
    path = forms.lines(tmp_path, lambda at: {"text": forms.text(), "topic": "ab"[at % 2], "sentiment": at % 3})
    asked = varlen("suggest", path, *tokenizer)
    assert (asked.code, "'topic' or 'sentiment'" in asked.err) == (1, True)
    assert varlen("suggest", path, *tokenizer, "--ignore", "topic").code == 0
    scored = suggest(forms.FORMS["sts_b"](tmp_path), tokenizer=ENCODER)
    assert (scored.recipe.fields["labels"].key, scored.doubts) == ("score", ())


def test_a_labelled_text_and_its_title_are_one_input():
    rows = [{"title": forms.text(), "text": forms.text(30, 40), "label": at % 2} for at in range(8)]
    fields = suggest(rows, tokenizer=ENCODER).recipe.to_dict()["fields"]
    assert (list(fields), fields["input_ids"]["pair"]) == (["input_ids", "labels"], ["title", "text"])


@pytest.mark.parametrize(
    "row",
    [
        {"history": [["Who is it?", "It is Ada."]], "messages": [forms.user(), forms.assistant()]},
        {"prompt": "Who is Ada?", "messages": [forms.assistant()]},
        {"messages": [forms.user()], "response": "I do not know.", "rejected_response": "It is Ada."},
    ],
    ids=["history", "prompt", "two responses"],
)
def test_what_stands_beside_a_chat_is_read_with_it(row):
    suggestion = suggest([row] * 4)
    ids = show(suggestion.recipe, [row]).batch[next(iter(suggestion.fields))]
    assert not suggestion.doubts and b"Ada" in bytes(ids.flatten().tolist())


def test_a_chats_pictures_ask_for_a_processor(tmp_path):
    row = {"messages": [forms.user(), forms.assistant()], "images": [forms.picture(tmp_path, "a.png", 0)]}
    [doubt] = suggest([row] * 4, root=tmp_path).doubts
    assert "--tokenizer" in doubt


def test_what_a_loader_would_refuse_is_a_doubt_until_it_is_ignored():
    rows = [{"prompt": forms.text(), "completion": forms.text(), "label": at != 700} for at in range(800)]
    assert "sample 700, the column 'label' is false" in suggest(rows).doubts[0]
    waived = suggest(rows, ignore=["label"])
    assert not waived.doubts and len(build_loader(waived.recipe, rows))


def test_no_query_meets_its_own_positive_as_a_negative():
    rows = [{"query": f"what is {at}?", "positive": f"passage {at // 5} " * (1 + at // 5)} for at in range(400)]
    for batch in build_loader(suggest(rows).recipe, rows):
        assert len({rows[index]["positive"] for index in batch.indices}) == batch.size


def test_noisy_and_clean_clips_are_cut_at_one_place(tmp_path):
    path = forms.FORMS["noisy_and_clean"](tmp_path)
    recipe = load_recipe(suggest(path).recipe, ["fields.noisy.length.max=4000"])
    assert all(torch.equal(batch["noisy"], batch["clean"]) for batch in build_loader(recipe, DataFile(path)))


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"question": "Who?", "context": "It was Ada.", "answer": "She did."}, "context"),
        ({"prompt": "Who?", "input": "It was Ada.", "completion": "She did."}, "input"),
        ({"instruction": "Who?", "input": "It was Ada.", "answer": "She did."}, "input"),
        ({"systemPrompt": "You are Ada.", "userPrompt": "Who did?", "response": "I did."}, "systemPrompt"),
        ({"system_message": "You are Ada.", "question": "Who?", "answer": "I did."}, "system_message"),
        ({"question": "Who?", "context": "It was Ada.", "chosen": "She did.", "rejected": "He did."}, "context"),
    ],
)
def test_every_part_of_a_prompt_is_read_and_check_misses_it_once(row, column):
    rows = [row | {"input_type": "plain"}] * 4
    suggestion = suggest(rows)
    recipe = suggestion.recipe.to_dict()
    [parts] = (field["parts"] for field in recipe["fields"].values() if "parts" in field)
    assert not suggestion.doubts and len(parts) == 3 and not check(recipe, rows, spawn=False).findings
    parts[:] = [part for part in parts if part["key"] != column]
    findings = check(recipe, rows[:1], spawn=False).findings
    assert [(each.level, each.kind, column in each.message) for each in findings] == [("error", "unused_column", True)]


def test_earlier_answers_are_learned_except_in_a_preference_pair():
    def learned(**answers):
        row = {"query": "Why?", "history": [["Who?", "Ada."]], **answers}
        labels = show(suggest([row] * 4).recipe, [row]).batch["labels"]
        return bytes(labels[(labels >= 0) & (labels < 256)].tolist())

    assert b"Ada" in learned(response="For fun.") and b"Ada" not in learned(chosen="For fun.", rejected="No idea.")


IDS = [1001, 1002, 1003]
SEGMENT = {"audio": "long.wav", "text": "a cat"}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {}}}


@pytest.mark.parametrize(
    ("row", "field", "expected"),
    [
        (SEGMENT | {"segment_start": 1.5, "segment_duration": 1}, "audio", {"offset": "segment_start"}),
        (SEGMENT | {"start_time": 1.5, "dur": 1, "num_channels": 1}, "audio", {"duration": "dur", "channel": None}),
        (SEGMENT | {"emotion": "calm"}, "emotion", {"kind": "label"}),
        ({"image": ["a.nii", "a.nii"], "label": "mask.nii"}, "label", {"follows": "image", "dtype": "int64"}),
        ({"input": "a.png", "target": "a.png"}, "target", {"follows": "input", "dtype": None}),
        ({"input_ids": IDS, "target_mask": [0, 1, 1]}, "input_ids",
         {"targets": {"objective": "causal", "learn": "target_mask"}}),
        ({"src": IDS, "src_mask": [1, 1, 1], "label": 1}, "src_mask_column", {"kind": None}),
        ({"tgt_ids": [*IDS, 1001], "src_ids": IDS}, "tgt_ids", {"kind": "sequence_label"}),
        ({"messages": [forms.user(), forms.assistant()], "available_tools": [TOOL]}, "messages",
         {"chat": {"tools": "available_tools"}}),
        ({"query": "Who?", "positive_text": "Ada did.", "negative_text": "No one."}, "negative_text", {"kind": "text"}),
        ({"sentence_eng_Latn": "A cat.", "sentence_fra_Latn": "Un chat."}, "sentence_fra_Latn",
         {"kind": "sequence_label"}),
        ({"text": "A cat sits.", "source": "web"}, "text", {"targets": {"objective": "causal"}}),
    ],
)  # fmt: skip
def test_columns_under_other_usual_names(tmp_path, row, field, expected):
    forms.clip(tmp_path, "long.wav", 4), forms.picture(tmp_path, "a.png", 0)
    forms.volume(tmp_path, "a.nii", 4), forms.volume(tmp_path, "mask.nii", 4, 3)
    other = {"source": "books"} if "source" in row else {}
    suggestion = suggest([row, row | other] * 2, root=tmp_path)
    options = suggestion.recipe.to_dict()["fields"].get(field, {})
    assert ({key: options.get(key) for key in expected}, suggestion.doubts, suggestion.warning) == (expected, (), "")
