"""Each script in examples/ learns when it is run small: on its generated data, and some on real files too."""

import re
import runpy
import sys

import datasets
import pytest
import torch
import transformers

import varlen
from tests.chat.templates import source
from tests.helpers import import_monai, pretrained
from tests.integrations.helpers import tiny_llama
from tests.sampling.helpers import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def chat_model(tmp_path, tokenizer):
    tokenizer.chat_template = source("qwen2_5")
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_llama(tokenizer).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def encoder(tmp_path):
    name = varlen.load_recipe("question_answering").to_dict()["fields"]["input_ids"]["tokenizer"]
    tokenizer = pretrained(name)
    tokenizer.save_pretrained(tmp_path / "encoder")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path / "encoder"
    )
    return tmp_path / "encoder"


def numbers(pattern, printed):
    return [float(number) for number in re.findall(pattern, printed)]


def held_out_loss_falls(printed):
    before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", printed).groups()
    return float(after) < float(before)


def test_every_example_is_run_by_a_test():
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/*/test_*.py"))
    assert [script.name for script in ROOT.glob("examples/*.py") if f'{script.name}"' not in tests] == []


@pytest.mark.parametrize("script", ["chat_finetuning.py", "preferences.py"])
def test_fine_tuning(run, chat_model, script):
    assert held_out_loss_falls(run(script, "--steps", 6, "--model", chat_model))


def test_fine_tuning_on_real_chats(run, chat_model, data):
    flags = ["--data", data / "chats/tools.json", "--key", "conversations", "--max-length", 1536]
    assert held_out_loss_falls(run("chat_finetuning.py", "--steps", 2, "--model", chat_model, *flags))


def test_pretraining(run):
    assert held_out_loss_falls(run("pretraining_stream.py", "--steps", 6))


def test_pretraining_on_real_shards(run, data, tmp_path):
    reviews = datasets.Dataset.from_json(str(data / "reviews/data.jsonl"), cache_dir=str(tmp_path / "cache")).take(300)
    for shard in range(3):
        reviews.shard(3, shard).to_parquet(tmp_path / f"{shard}.parquet")
    assert held_out_loss_falls(run("pretraining_stream.py", "--steps", 6, "--data", tmp_path / "*.parquet"))


@pytest.mark.parametrize("task", ["corpus", "pairs"])
def test_tiny_gpt(run, task):
    first, *_, last = numbers(r"held-out loss (\S+)", run("tiny_gpt.py", task, "--steps", 12))
    assert last < first - 1


@pytest.mark.parametrize(("task", "path"), [("corpus", "shakespeare/input.txt"), ("pairs", "instruct/chinese.jsonl")])
def test_tiny_gpt_on_real_text(run, data, task, path):
    first, *_, last = numbers(r"held-out loss (\S+)", run("tiny_gpt.py", task, data / path, "--steps", 24))
    assert last < first - 1


def test_question_answering(run, encoder):
    printed = run("question_answering.py", "--model", encoder, "--steps", 40, "--learning-rate", 0.03)
    before, after = map(int, re.search(r"40 held-out questions: (\d+) before, (\d+) after", printed).groups())
    assert after > before + 10  # a model that picks one of a passage's two cities gets about half


def test_speech_recognition(run):
    printed = run("speech_recognition.py", "--utterances", 100, "--epochs", 4, "--seconds", 10)
    first, *_, last = numbers(r"loss (\S+)", printed)
    assert last < first / 2
    assert "of 10 held-out" in printed


def test_spoken_digits(run):
    [accuracy] = numbers(r"accuracy (\S+)% on 40 clips", run("spoken_digits.py", "--clips", 200, "--epochs", 5))
    assert accuracy > 50


def test_segmentation(run, tmp_path):
    import_monai()
    first, *_, last = numbers(r"loss (\S+)", run("segmentation.py", "--epochs", 3, "--out", tmp_path))
    assert last < 0.7 * first
    assert len(list(tmp_path.glob("predicted_*.nii"))) == 4


def test_photo_segmentation(run):
    [accuracy] = numbers(r"accuracy (\S+)%", run("photo_segmentation.py", "--pictures", 60, "--epochs", 5))
    assert accuracy > 93  # the background alone is about 83


def test_text_speech_and_scans(run):
    printed = run("text_speech_and_scans.py", "--patients", 150, "--epochs", 8)
    [accuracy] = numbers(r"accuracy (\S+)% on 30 patients", printed)
    assert accuracy > 80  # a model that misses one of the three fields gets under two thirds
