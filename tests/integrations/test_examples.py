"""The examples that use a trainer, run small: on their generated data, and on real files."""

import re
import runpy
import sys

import datasets
import pytest

from tests.chat.templates import source
from tests.integrations.helpers import tiny_llama
from tests.sampling.helpers import ROOT


@pytest.fixture
def learns(tmp_path, monkeypatch, capsys):
    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [script, "--steps", "6", "--output", str(tmp_path / "run"), *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", capsys.readouterr().out).groups()
        return float(after) < float(before)

    return run


@pytest.fixture
def model(tmp_path, tokenizer):
    tokenizer.chat_template = source("qwen2_5")
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_llama(tokenizer).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("script", ["chat_finetuning.py", "preferences.py"])
def test_fine_tuning_on_generated_data(learns, model, script):
    assert learns(script, "--model", model)


def test_pretraining_on_generated_shards(learns):
    assert learns("pretraining.py")


def test_pretraining_on_real_shards(learns, data, tmp_path):
    reviews = datasets.Dataset.from_json(str(data / "reviews/data.jsonl"), cache_dir=str(tmp_path / "cache"))
    for shard in range(3):
        reviews.shard(3, shard).to_parquet(tmp_path / f"{shard}.parquet")
    assert learns("pretraining.py", "--data", tmp_path / "*.parquet")


def test_fine_tuning_on_real_chats(learns, model, data):
    flags = ["--data", data / "chats/tools.json", "--key", "conversations", "--max-length", 1536]
    assert learns("chat_finetuning.py", "--model", model, *flags)
