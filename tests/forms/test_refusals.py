"""A loader refuses a recipe that passes over a column that matters, and no other."""

import json
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
from torch.utils.data import IterableDataset

from tests.helpers import pretrained
from varlen import DataFile, RecipeError, build_loader, check, load_recipe, measure
from varlen.forms import FORMS
from varlen.recipe.shipped import shipped_names

ASKED, ANSWERED = {"role": "user", "content": "Is it raining?"}, {"role": "assistant", "content": "Not yet."}
TEXT = {"kind": "text", "tokenizer": "bytes"}
CHAT = {"x": {"kind": "text", "key": "messages", "tokenizer": "bytes_chat", "chat": True, "targets": {}}}
IDS = {"input_ids": {"kind": "text", "targets": {}}}
LABEL = {"label": {"kind": "label"}}
CHATS, TOKENS = {"messages": [ASKED, ANSWERED]}, {"input_ids": [5, 6, 7]}
COMPLETION = {"prompt": "Is it raining?", "completion": "Not yet."}
ALPACA = {"instruction": "Translate it.", "output": "Bonjour."}
PASSAGES = {"query": "weather today", "positive": "It is dry."}
PAIRS = {"x": TEXT | {"key": {"each": ["chosen", "rejected"]}}}
ENDINGS = {"sent1": "A man sits.", "ending0": "eats.", "ending1": "flies.", "label": 0}
SWAG = {"x": TEXT | {"parts": [{"key": "sent1"}, {"key": {"each": ["ending0", "ending1"]}}]}, **LABEL}


def learned(*keys):
    parts = [*({"key": key, "learn": False} for key in keys[:-1]), {"key": keys[-1]}]
    return {"x": TEXT | {"parts": parts, "targets": {}}}


def recipe(fields, **keys):
    return {"fields": fields, "batching": {"batch_size": 4}, **keys}


INSTRUCT, RETRIEVAL = learned("prompt", "completion"), {"query": TEXT, "positive": TEXT}

# The fields, a sample, a column, a value that changes nothing, and one that matters.
CASES = [
    (CHAT, CHATS, "label", True, False),
    (CHAT, CHATS, "label", 1, 0),
    (CHAT, CHATS, "kto_tag", True, False),
    (CHAT, CHATS, "rejected_response", None, "No idea."),
    (CHAT, CHATS, "audios", [], ["a.wav"]),
    (CHAT, CHATS, "videos", [], ["a.mp4"]),
    (CHAT, CHATS, "system_prompt", "", "Be brief."),
    (CHAT, CHATS, "functions", "[]", '[{"name": "weather"}]'),
    (CHAT, CHATS, "history", [], [["Hello there", "Good morning"]]),
    (CHAT, {"messages": [ASKED, ANSWERED, ASKED]}, "response", "", "Now it is."),
    (CHAT, {"messages": [ANSWERED]}, "prompt", [], [ASKED]),
    (CHAT, {"messages": [ASKED | {"content": "<bbox>?"}, ANSWERED]}, "objects", None, {"bbox": [[1, 2]]}),
    (INSTRUCT, COMPLETION, "label", True, False),
    (INSTRUCT, COMPLETION, "system", "Is it", "Be brief."),
    (INSTRUCT, COMPLETION, "images", [], ["a.png"]),
    (learned("instruction", "output"), ALPACA, "input", " ", "Hello."),
    (learned("instruction", "output"), ALPACA, "history", [], [["Hello there", "Good morning"]]),
    (learned("instruction", "output"), ALPACA, "tools", "", '[{"name": "weather"}]'),
    (learned("instruction", "response"), {"instruction": "Who?", "response": "Ann."}, "context", "", "Ann came."),
    (PAIRS, {"chosen": "Hi? Yes", "rejected": "Hi? No"}, "prompt", "Hi?", "Why?"),
    (RETRIEVAL, PASSAGES, "negative", None, "Cats purr."),
    (RETRIEVAL, PASSAGES, "neg", [], ["Cats purr."]),
    (RETRIEVAL, PASSAGES, "negative_2", "", "Cats purr."),
    (RETRIEVAL, PASSAGES, "prompt", "", "Represent this query:"),
    (RETRIEVAL, PASSAGES, "label", 1, 0),
    ({"premise": TEXT, **LABEL}, {"premise": "It rains.", "label": 1}, "hypothesis", "", "It is wet."),
    (SWAG, ENDINGS, "sent2", "", "He"),
    (SWAG, ENDINGS, "ending2", "", "sings."),
    (IDS, TOKENS, "labels", [5, 6, 7], [-100, -100, 7]),
    (IDS, TOKENS, "completion_mask", [1, 1, 1], [0, 0, 1]),
    (IDS, TOKENS, "assistant_masks", [1, 1, 1], [1, 0, 1]),
    (IDS, TOKENS, "attention_mask", [1, 1, 1], [1, 1, 0]),
]  # fmt: skip


@pytest.mark.parametrize("stored", [list, datasets.Dataset.from_list], ids=["list", "arrow"])
@pytest.mark.parametrize(("fields", "sample", "column", "harmless", "matters"), CASES, ids=[each[2] for each in CASES])
def test_a_column_is_refused_only_where_its_value_matters(stored, fields, sample, column, harmless, matters):
    rows = [sample | {"id": at, "source": "web", column: harmless} for at in range(6)]
    assert sum(batch.size for batch in build_loader(recipe(fields), stored(rows))) == 6
    rows[4][column] = matters
    with pytest.raises(RecipeError, match=rf"sample 4, the column '{column}'.*ignore_columns: \[{column}\]"):
        build_loader(recipe(fields, on_error="reject"), stored(rows))
    assert [
        each.index for each in check(recipe(fields), stored(rows), spawn=False).findings if column in each.message
    ] == [4]
    assert sum(batch.size for batch in build_loader(recipe(fields, ignore_columns=[column]), stored(rows))) == 6


SYSTEM = {"role": "system", "content": "Be kind."}
GENERATE = {"x": CHAT["x"] | {"generate": True}}


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        (CHAT, [CHATS | {"label": topic} for topic in range(4)]),
        (CHAT, [CHATS | {"label": "weather", "prompt": "Write a chat.", "video": "xyz", "channel": "web"}]),
        (CHAT, [CHATS | {"prompt": ASKED["content"], "chosen": [ASKED, ANSWERED], "rejected": [ASKED, ASKED]}]),
        (CHAT, [{"messages": [SYSTEM, ASKED, ANSWERED], "system_prompt": "Be brief."}]),
        (CHAT | LABEL, [CHATS | {"label": False}]),
        (CHAT | {"label": {"kind": "meta"}}, [CHATS | {"label": False}]),
        ({"x": CHAT["x"] | {"chat": {"tools": False}}}, [CHATS | {"tools": '[{"name": "weather"}]'}]),
        (GENERATE, [CHATS | {"label": False, "rejected_response": "No."}]),
        (learned("prompt", "chosen"), [{"prompt": "Hi?", "chosen": "Yes.", "rejected": "No.", "margin": 2.0}]),
        ({"text": TEXT | {"targets": {}}}, [{"text": "A film.", "label": False, "system": "Linux", "image": "a.png"}]),
        ({"text": TEXT | {"targets": {}}}, [ALPACA | {"input": "Hello.", "text": "Translate it. Hello. Bonjour."}]),
        ({"prompt": TEXT, "topic": {"kind": "label"}}, [COMPLETION | {"topic": 1, "label": False}]),
        (RETRIEVAL, [PASSAGES | {"pos_scores": [0.5], "type": "normal"}]),
        ({"input_ids": {"kind": "text"}}, [TOKENS | {"labels": [-100, -100, 7]}]),
        (
            {"input_ids": {"kind": "text", "targets": {"learn": "completion_mask"}}},
            [TOKENS | {"completion_mask": [0, 0, 1], "labels": [-100, -100, 7]}],
        ),
    ],
)
def test_no_needless_refusal(fields, rows):
    assert sum(batch.size for batch in build_loader(recipe(fields), rows)) == len(rows)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


LATE = [COMPLETION | {"label": at != 2900} for at in range(3000)]
SPARSE = [COMPLETION] * 2900 + [COMPLETION | {"label": False}]


def saved(folder, name):
    frame = pd.DataFrame(LATE)
    frame.to_csv(folder / name, index=False) if name.endswith("csv") else frame.to_parquet(folder / name)
    return DataFile(folder / name)


WAYS = {
    "a column that one row has": lambda cfg, folder: build_loader(cfg, SPARSE),
    "measure": lambda cfg, folder: measure(cfg, LATE),
    "workers": lambda cfg, folder: build_loader(cfg, LATE, num_workers=1),
    "evaluation": lambda cfg, folder: build_loader(cfg, LATE, train=False),
    "pandas": lambda cfg, folder: build_loader(cfg, pd.DataFrame(LATE)),
    "csv": lambda cfg, folder: build_loader(cfg, saved(folder, "a.csv")),
    "parquet": lambda cfg, folder: build_loader(cfg, saved(folder, "a.parquet")),
    "given lengths": lambda cfg, folder: list(build_loader(cfg, LATE, lengths=np.full(3000, 22))),
    "stream": lambda cfg, folder: list(build_loader(cfg, Stream(LATE), buffer_size=1000)),
    "sharded stream": lambda cfg, folder: list(build_loader(cfg, Stream(LATE), buffer_size=1000, sharded=True)),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_unwanted_answer_far_into_the_data(tmp_path, way):
    with pytest.raises(RecipeError, match="'label' is false"):
        WAYS[way](recipe(INSTRUCT) | {"batching": {"batch_size": 500}}, tmp_path)


def test_a_mix_names_the_data_set():
    mixed = recipe(INSTRUCT) | {"batching": {"batch_size": 4, "mix": {"shares": "equal"}}}
    with pytest.raises(RecipeError, match="sample 2900 of the data set 'feedback'"):
        build_loader(mixed, {"plain": [COMPLETION] * 8, "feedback": LATE})


def test_a_cache_that_was_filled_under_a_waiver_waives_nothing(tmp_path):
    waived = recipe(INSTRUCT, ignore_columns=["label"])
    assert pickle.loads(pickle.dumps(load_recipe(waived))).ignore_columns == ("label",)
    build_loader(waived, LATE, cache=tmp_path)
    with pytest.raises(RecipeError, match="'label' is false"):
        list(build_loader(recipe(INSTRUCT), LATE, cache=tmp_path))


def test_every_form_names_a_shipped_recipe():
    assert {form.recipe for form in FORMS} <= set(shipped_names())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    soundfile.write(folder / "mono.wav", np.zeros(64000), 16000)
    soundfile.write(folder / "stereo.wav", np.zeros((64000, 2)), 16000)
    return folder


@pytest.mark.parametrize(("locale", "token"), [("en-US", None), ("de", "<|de|>")])
def test_a_language_that_whisper_would_misname_is_refused_with_a_remedy(folder, locale, token):
    rows = [{"audio": "mono.wav", "text": "Hallo", "locale": locale}]
    if token is None:
        assert len(build_loader("whisper", rows, root=folder)) == 1
        return
    with pytest.raises(RecipeError, match=r"fields.labels.tokenizer.options.language: \{key: locale\}"):
        build_loader("whisper", rows, root=folder)
    fixed = load_recipe("whisper", ["fields.labels.tokenizer.options.language={key: locale}"])
    labels = next(iter(build_loader(fixed, rows, root=folder)))["labels"][0]
    assert token in pretrained("openai/whisper-tiny").decode(labels)


@pytest.mark.parametrize(
    ("key", "row", "refused"),
    [
        ("audio_filepath", {"offset": 1.0, "duration": 2.0}, "offset"),
        ("audio_filepath", {"offset": 0, "duration": 2.0}, "duration"),
        ("audio_filepath", {"duration": 2.0}, "duration"),
        ("audio_filepath", {"offset": 0, "duration": 3.96}, None),
        ("audio_filepath", {"offset": 1.5, "duration": 4.0}, None),  # it was cut from a longer recording
        ("audio", {"start": 1.0, "end": 2.0}, "start"),
        ("audio", {"start": 700.0, "end": 704.0, "channel": 1}, None),
        ("audio", {"duration": 2.0}, None),
        ("wav", {"start": 16000, "stop": 32000, "duration": 4.0}, "stop"),
        ("wav", {"start": 0, "stop": 64000, "duration": 4.0}, None),
        ("wav.file", {"wav": {"file": "mono.wav", "start": 8000, "stop": 16000}}, "wav.stop"),
        ("audio", {"audio": "stereo.wav", "channel": 0}, "channel"),
        ("audio", {"audio": "stereo.wav", "channel": [0, 1]}, None),
        ("audio", {"audio": "stereo.wav", "channel": "BBC"}, None),
    ],
)
def test_manifests(folder, tmp_path, key, row, refused):
    (tmp_path / "rows.jsonl").write_text(json.dumps({key: "mono.wav", **row}) + "\n")
    given = recipe({"x": {"kind": "audio", "key": key}}), DataFile(tmp_path / "rows.jsonl")
    if refused:
        with pytest.raises(RecipeError, match=f"the column '{refused}'"):
            build_loader(*given, root=folder)
    else:
        assert next(iter(build_loader(*given, root=folder)))["x"].shape == (1, 64000)
