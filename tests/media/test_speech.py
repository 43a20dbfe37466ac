"""Segments, speeds, limits in seconds, CTC's window and repeated padding, through the collator and the loader."""

import pickle

import numpy as np
import pytest
import torch

import varlen
from tests.media.media import collated, collator, noise, refused, sound_file

FBANK = {"backend": "kaldi", "n_mels": 23}
SEGMENT = {"offset": "offset", "duration": "duration"}


def recipe(batching=None, **field):
    return {"fields": {"x": {"kind": "audio", **field}}, "batching": batching}


def test_a_row_with_an_offset_and_a_duration_is_that_stretch(tmp_path):
    path = sound_file(tmp_path / "long.wav", noise(64000), subtype="FLOAT")
    rows = [{"offset": 1.0, "duration": 2.0}, {"duration": "0.5"}, {"offset": 3, "duration": float("nan")}, {}]
    found = collator("audio", **SEGMENT)([{"x": path, **row} for row in rows]).unpad("x")
    for samples, (start, stop) in zip(found, [(16000, 48000), (0, 8000), (48000, 64000), (0, 64000)], strict=True):
        assert np.array_equal(samples, noise(64000)[start:stop])


def test_a_bad_segment_names_its_sample_or_is_counted(tmp_path):
    path = sound_file(tmp_path / "clip.wav", noise(16000))
    rows = [{"x": path, "offset": 0.5, "duration": duration} for duration in (0.25, 2, -1)]
    with pytest.raises(varlen.SampleError, match=r"sample 1 .*past the end.*clip\.wav"):
        collator("audio", **SEGMENT)(rows[:2])
    collate = varlen.build_collator({**recipe(mel=FBANK, **SEGMENT), "on_error": "reject", "warn_drop_rate": None})
    assert collate(rows).kept == [0]
    assert dict(collate.stats().reasons) == {"out_of_range": 2}


def test_file_makes_a_path_of_a_name(tmp_path):
    sound_file(tmp_path / "a-7.wav", noise(100))
    assert collator("audio", tmp_path, file="a-{}.wav")([{"x": "7"}, {"x": 7}])["x"].shape == (2, 100)
    refused("audio", noise(100), "wrong_type", "a name", file="a-{}.wav")


@pytest.mark.parametrize("features", [{}, {"mel": {}}, {"mel": FBANK}, {"mfcc": {"hop_length": 100}}])
def test_a_limit_in_seconds_admits_a_clip_of_just_that_duration(features):
    collate = collator("audio", length={"source": "outlier", "min": "0.5s", "max": "2s"}, **features)
    assert collate([noise(length) for length in (7800, 8000, 32000, 32200)]).kept == [1, 2]


@pytest.mark.parametrize(
    ("cfg", "words"),
    [
        ({"fields": {"x": {"kind": "array", "length": {"max": "3s"}}}}, "x.length.max.*steps"),
        (recipe(length={"max": "3 min"}), "x.length.max.*30s"),
        (recipe(length={"max": "0.01s"}, mel=FBANK), "x.length.max.*0 steps"),
        (recipe(length={"max": "3s"}, shape=[80]), "x.length.max.*clips"),
        (recipe({"max_seconds": 9, "max_tokens": 9}), "batching.max_tokens"),
        ({"fields": {"x": {"kind": "text"}}, "batching": {"max_seconds": 9}}, "batching.max_seconds.*audio"),
        (recipe(speed=[0.9, 1], length={"policy": "split", "max": 9}), "x.speed.*pieces"),
        (recipe(speed=[]), "x.speed"),
        (recipe({"pack": 100}, pad={"mode": "repeat"}), "x.pad.mode"),
        ({"fields": {"x": {"kind": "audio", "speed": [2]}, "y": {"kind": "array", "follows": "x"}}}, "x.speed.* y "),
    ],
)
def test_what_cannot_work_is_a_recipe_error(cfg, words):
    with pytest.raises(varlen.RecipeError, match=words):
        varlen.load_recipe(cfg)


@pytest.mark.parametrize("cfg", [recipe(length={"max": "3s"}), recipe({"max_seconds": 3}), recipe(speed=[0.9, 1])])
def test_ready_frames_have_no_duration(cfg):
    with pytest.raises(varlen.SampleError, match="needs a clip"):
        varlen.build_collator(cfg)([noise(50, 13)])


def test_speeds_are_drawn_anew_in_each_epoch_within_the_budget():
    cfg = recipe({"max_seconds": 4}, mel=FBANK, speed=[0.8, 1.0, 1.25])
    clips = [noise(length) for length in range(8000, 24000, 400)]
    loader, epochs = varlen.build_loader(cfg, clips), []
    for _ in range(2):
        speeds = {}
        for batch in loader:
            assert batch["x_mask"].numel() <= 400
            for index, frames in zip(batch.indices, batch.unpad("x")):
                speeds[index] = min((0.8, 1, 1.25), key=lambda s: abs(len(clips[index]) / s / 160 - len(frames)))
                played = (clips[index], 16000 * speeds[index])
                np.testing.assert_allclose(frames, collated("audio", played, mel=FBANK), atol=1e-4)
        assert len(speeds) == len(clips)
        assert set(speeds.values()) == {0.8, 1, 1.25}
        epochs.append(speeds)
    assert epochs[0] != epochs[1]
    evaluation = varlen.build_collator(cfg, train=False)(clips[:5])
    assert torch.equal(evaluation["x"], collator("audio", mel=FBANK)(clips[:5])["x"])


def test_no_rejection_depends_on_the_speed_that_is_drawn():
    length = {"source": "outlier", "min": 800, "max": 4000}
    cfg = {**recipe(speed=[0.5, 1, 2], length=length), "warn_drop_rate": None}
    cfg["fields"]["y"] = {"kind": "sequence_label", "ctc": {"input": "x", "subsampling": 100}}
    rows = [{"x": noise(size), "y": range(1, labels + 1)} for size, labels in [(1598, 1), (2001, 1), (1800, 10)]]
    collate = pickle.loads(pickle.dumps(varlen.build_collator(cfg)))
    batch = collate([*rows, {"x": noise(1800), "y": range(1, 10)}] * 20)
    assert batch.kept == list(range(3, 80, 4))
    assert set(batch["x_lengths"].tolist()) == {900, 1800, 3600}


def add_noise(array, rng):
    return array + rng.normal(0, 0.1, array.shape)


@pytest.mark.parametrize("length", [{}, {"policy": "split", "max": 20}])
def test_the_waveform_is_augmented_before_its_features(length):
    cfg, clips = recipe({"batch_size": 16, "shuffle": False}, mel=FBANK, length=length), [noise(8000)]
    [noisy] = varlen.build_loader(recipe({"batch_size": 1}), clips, augment={"x": add_noise})
    [batch] = varlen.build_loader(cfg, clips, augment={"x.waveform": add_noise})
    np.testing.assert_allclose(torch.cat(batch.unpad("x")), collated("audio", noisy["x"][0], mel=FBANK), atol=1e-4)
    [clean] = varlen.build_loader(cfg, clips, augment={"x.waveform": add_noise}, train=False)
    np.testing.assert_allclose(torch.cat(clean.unpad("x")), collated("audio", clips[0], mel=FBANK), atol=1e-4)
    with pytest.raises(varlen.SampleError, match=r"x\.waveform.*changed the shape"):
        varlen.build_collator(cfg, augment={"x.waveform": lambda array, rng: array[1:]})(clips)


@pytest.mark.parametrize(("window", "kept"), [(None, [1, 2]), (400, [2])])
def test_ctc_counts_the_steps_that_the_model_makes(window, kept):
    cfg = {**recipe(), "warn_drop_rate": None}
    cfg["fields"]["y"] = {"kind": "sequence_label", "ctc": {"input": "x", "subsampling": 320, "window": window}}
    assert varlen.build_collator(cfg)([{"x": noise(n), "y": range(1, 11)} for n in (3199, 3200, 3280)]).kept == kept


@pytest.mark.parametrize(("case", "ids"), [("lower", [1, 2]), ("upper", [3, 4])])
def test_a_transcript_changes_case(case, ids):
    assert collated("sequence_label", "aB", tokenizer={"alphabet": "abAB"}, case=case).tolist() == ids


@pytest.mark.parametrize(
    ("side", "expected"), [("right", [[1, 2, 3, 1, 2, 3, 1], [0] * 7]), ("left", [[3, 1, 2, 3, 1, 2, 3], [0] * 7])]
)
def test_repeated_padding_leaves_masks_and_lengths_true(side, expected):
    pad = {"mode": "repeat", "side": side, "to": "max"}
    batch = collator("array", length={"max": 7}, pad=pad)([[1, 2, 3], []])
    assert batch["x"].tolist() == expected
    assert (batch["x_lengths"].tolist(), batch["x_mask"].sum().item()) == ([3, 0], 3)
    frames = collator("audio", length={"max": 7}, pad=pad, out_axis=-1)([np.outer([1, 2, 3], [1, 10])])["x"]
    assert frames[0].tolist() == np.outer([1, 10], expected[0]).tolist()


@pytest.mark.parametrize(
    ("row", "field", "expected"),
    [
        ({"offset": 1.0, "duration": 2.0}, {}, [("error", "ignored_offset")]),
        ({"offset": 0, "duration": 2.0}, {}, [("error", "ignored_offset")]),
        ({"start": 1.0, "end": 3.0}, {}, [("error", "ignored_offset")]),
        ({"offset": 1.0, "duration": 2.0}, {"offset": "ofset", "duration": "duration"}, [("error", "ignored_offset")]),
        ({"start_sec": 1.0, "dur": 2.0}, {}, [("error", "ignored_offset")]),
        ({"startTime": 1.0, "endTime": 3.0}, {}, [("error", "ignored_offset")]),
        ({"onset": 1.0, "dur": 2.0}, {"offset": "onset", "duration": "dur"}, []),
        ({"speech_duration": 2.0, "duration": 4.0}, {}, []),
        ({"duration": 2.0}, {}, [("warning", "duration_mismatch")]),
        ({"duration": 2.0}, SEGMENT, [("warning", "duration_mismatch")]),
        ({"offset": 3.0, "duration": 2.0}, SEGMENT, [("error", "out_of_range")]),
        ({"offset": 1.0, "duration": 2.0}, SEGMENT, []),
        ({"offset": 0, "duration": 2.0}, SEGMENT, []),
        ({"offset": 1.0, "duration": 4.01}, {}, []),  # a file that was cut out of a longer one
        ({"offset": 0, "start": "Monday"}, {}, []),
    ],
)
def test_check_compares_a_manifests_times_with_the_clip(tmp_path, row, field, expected):
    path = sound_file(tmp_path / "long.wav", noise(64000))
    findings = varlen.check(recipe({"batch_size": 2}, **field), [{"x": str(path), **row}], spawn=False).findings
    assert [(each.level, each.kind) for each in findings] == expected
