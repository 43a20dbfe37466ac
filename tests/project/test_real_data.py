"""Each shipped recipe over its whole real data set, through workers, against `check_batch`."""

import numpy as np
import pytest

import varlen
from tests.helpers import rows
from tests.pieces import jobs
from varlen.recipe.shipped import shipped_names
from varlen.testing import check_batch


def chats(data):
    turns = [("user", "prompt"), ("assistant", "completion")]
    pairs = rows(data / "instruct/data.jsonl")
    return [
        {"messages": [{"role": role, "content": row[key]} for row in pairs[at : at + 2] for role, key in turns]}
        for at in range(0, len(pairs), 2)
    ]


def clinic(data):
    """No real set has all three, so real clips, texts and scans are paired at will."""
    scans = [data / "volumes" / row["image"] for row in rows(data / "volumes/manifest.jsonl")[:24]] + [None] * 8
    clips, texts = rows(data / "digits/manifest.jsonl"), rows(data / "reviews/data.jsonl")
    return [
        {"wav": data / "digits" / clip["audio"], "report": text["text"], "scan": scan, "diagnosis": text["label"]}
        for clip, text, scan in zip(clips, texts, scans)
    ]


def text_pairs(data, label):
    """A sentence with its translation, or with the next one's."""
    pairs = rows(data / "translation/data.jsonl")
    return [
        {"sentence1": pairs[at]["source"], "sentence2": pairs[at + at % 2]["target"], label: 1 - at % 2}
        for at in range(99)
    ]


def strokes(data):
    """Generated: there are no real pen strokes in the collection."""
    rng = np.random.default_rng(0)
    return [{"strokes": rng.normal(size=(n, 3)), "label": n % 10} for n in rng.integers(20, 300, 500)]


def shakespeare(data):
    return (data / "shakespeare/input.txt").read_text()


SETS = {
    "spoken_digits": "digits/manifest.jsonl",
    "speech_ctc": "speech/manifest.jsonl",
    **dict.fromkeys(["whisper", "whisper_generate", "wav2vec2_ctc", "vocoder", "hifigan"], "speech/manifest.jsonl"),
    "long_recordings": "speech/manifest.jsonl",
    "nemo_fbank": lambda data: [
        {"audio_filepath": data / "speech" / row["audio"], "offset": 0.25, "duration": 1.5, "text": row["text"][:20]}
        for row in rows(data / "speech/manifest.jsonl")
    ],
    "ct_series": "volumes/manifest.jsonl",
    "mri_segmentation": lambda data: [
        {key: data / "volumes" / row[key] for key in ("image", "mask")}
        for row in rows(data / "volumes/manifest.jsonl")[:24]
    ],
    "tagging": "tagging/data.jsonl",
    "long_reviews": "reviews/data.jsonl",
    "masked_tokens": "reviews/data.jsonl",
    "instruct": "instruct/data.jsonl",
    "packed_finetuning": "instruct/data.jsonl",
    "instruct_chinese": "instruct/chinese.jsonl",
    "translation": "translation/data.jsonl",
    "logs": lambda data: shakespeare(data).strip().split("\n\n"),
    "corpus_windows": lambda data: varlen.TokenWindows(shakespeare(data).encode(), 256, stride=256),
    "chat": chats,
    "clinic": clinic,
    "pen_strokes": strokes,
    "pretraining": "reviews/data.jsonl",
    "perplexity": lambda data: [shakespeare(data)[at : at + 20_000] for at in range(0, 200_000, 20_000)],
    "question_answering": "qa/data.jsonl",
    "long_tagging": lambda data: jobs.long_texts(data, "long_tagging"),
    "long_classification": "reviews/data.jsonl",
    "preferences": jobs.preference_pairs,
    "retrieval": jobs.questions_with_passages,
    "multiple_choice": jobs.questions_with_choices,
    "summaries": "translation/data.jsonl",
    "text_pairs": lambda data: text_pairs(data, "label"),
    "text_similarity": lambda data: text_pairs(data, "score"),
}
TESTED_ELSEWHERE = {"alpaca", "chat_tools", "chat_preferences", "chat_pictures"}  # in tests/chat/test_shipped.py
TESTED_ELSEWHERE |= {"lhotse_fbank"}  # in tests/media/test_speech_recipes.py
TESTED_ELSEWHERE |= {"mixed_corpora"}  # in tests/loading/test_mix.py
TESTED_ELSEWHERE |= {"scan_patches", "scan_slabs", "mri_channels", "text_lines"}  # in tests/media
TESTED_ELSEWHERE |= {"chat_alpaca", "chat_completion", "rollouts"}  # in tests/chat and tests/language
TESTED_ELSEWHERE |= {"token_ids", "labelled_spans"}  # in tests/cli/test_suggest_forms.py
TESTED_ELSEWHERE |= {"token_files"}  # in tests/pretraining
# The collection has no photos or videos. Generated ones are in tests/media/test_picture_loading.py.
TESTED_ELSEWHERE |= {"native_resolution", "photo_segmentation", "diffusion_buckets", "video_classification"}


@pytest.mark.filterwarnings("ignore:varlen has rejected")
@pytest.mark.parametrize("name", [name for name in shipped_names() if name not in TESTED_ELSEWHERE])
def test_a_shipped_recipe(data, name):
    source = SETS[name]
    samples, root = (source(data), None) if callable(source) else (rows(data / source), (data / source).parent)
    recipe = varlen.load_recipe(name)
    loader, seen = varlen.build_loader(recipe, samples, root=root, num_workers=2), []
    splits = any(field.length.splits for field in recipe.fields.values())
    needs_batch = splits or any(getattr(field.options, "speed", None) for field in recipe.fields.values())
    for step, batch in enumerate(loader):
        seen += batch.indices
        if step % 4 == 0:
            check_batch(
                recipe, [samples[index] for index in batch.indices], batch if needs_batch else dict(batch), root=root
            )
    stats = loader.stats()
    print(f"\n{name}: {stats}")
    assert (len(set(seen)), len(seen)) == (stats.samples - stats.rejected, stats.pieces)
    assert splits or stats.pieces == len(set(seen))
    assert stats.samples == len(samples)
    assert stats.drop_rate < 0.06
