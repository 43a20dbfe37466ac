"""The checker and the sample strategy know what speech needs, and the checker sees when it is wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

import varlen
from tests.media.media import noise
from varlen.testing import check_batch, samples

MEL = {"backend": "kaldi", "n_mels": 6, "n_fft": 64, "hop_length": 16}
WINDOW = {"source": "noise", "policy": "window", "max": 8}
WAVE = {"kind": "audio", "key": "x", "follows": "x", "outputs": {"lengths": "n"}}
TAGS = {"kind": "sequence_label", "follows": "x", "follow_rate": 0.5, "optional": True, "outputs": {"mask": "m"}}
PRESET = {"outputs": "huggingface"}
SHORT_WHISPER = {"processor": WhisperFeatureExtractor(chunk_length=1)}


def jitter(array, rng):
    return array + rng.normal(size=array.shape)


CASES = {
    "segments": ({"mel": MEL, "offset": "o", "duration": "d"}, None, {}),
    "speeds": ({"mel": MEL, "speed": [0.5, 1.1], "length": {**WINDOW, "min": 2}}, WAVE, {}),
    "speeds for ctc": ({"speed": [0.9, 2]}, {"kind": "sequence_label", "ctc": {"input": "x", "window": 3}}, {}),
    "augments": ({"mel": MEL, "length": WINDOW}, WAVE, {"augment": dict.fromkeys(["x.waveform", "x", "y"], jitter)}),
    "pieces": ({"mel": MEL, "length": {"policy": "split", "max": 6, "overlap": 2}}, TAGS, {}),
    "slower": ({"mel": MEL, "length": WINDOW}, TAGS, {}),
    "loudest": ({"mel": MEL, "length": {"source": "noise", "max": 5, "anchor": "energy"}}, TAGS, {}),
    "scattered": ({"mel": MEL, "length": {**WINDOW, "policy": "subsample"}, "pad": {"side": "left"}}, WAVE, {}),
    "repeats": ({"length": {"max": "0.001s"}, "pad": {"mode": "repeat", "side": "left", "to": "max"}}, None, {}),
    "whisper": ({"length": WINDOW, **PRESET}, WAVE, {**SHORT_WHISPER, "augment": {"x": jitter}}),
    "whisper's pieces": ({"length": {"policy": "split"}, **PRESET}, None, SHORT_WHISPER),
    "wav2vec2": ({"length": WINDOW, **PRESET}, None, {"processor": Wav2Vec2FeatureExtractor()}),
    "another extractor": ({"length": WINDOW}, None, {"processor": SeamlessM4TFeatureExtractor()}),
}


def case(name):
    field, other, options = CASES[name]
    cfg = {"fields": {"x": {"kind": "audio", **field}, **({"y": other} if other else {})}, "warn_drop_rate": None}
    return cfg, options, varlen.build_collator(cfg, **options)


@pytest.mark.filterwarnings("ignore:varlen. no sample")
@pytest.mark.parametrize("name", CASES)
def test_batches_of_made_up_samples_pass(name):
    cfg, options, collate = case(name)

    @settings(max_examples=15)
    @given(st.lists(samples(cfg, **options), min_size=1, max_size=3))
    def holds(some):
        check_batch(cfg, some, collate(some), **options)

    holds()


@pytest.mark.parametrize(
    ("name", "key"),
    [("speeds", "x"), ("speeds", "y"), ("augments", "x"), ("slower", "y"), ("whisper", "x"), ("repeats", "x")],
)
def test_steps_that_are_one_place_off_fail(name, key):
    cfg, options, collate = case(name)
    size = 7 if name == "repeats" else 4000
    some = [{"x": noise(size), "y": np.arange(124)}]
    batch = collate(some)
    check_batch(cfg, some, batch, **options)
    batch[key] = batch[key].roll(1, -1 if name == "whisper" else 1)
    with pytest.raises(AssertionError, match=f"field '{key}'"):
        check_batch(cfg, some, batch, **options)


@pytest.mark.parametrize("with_rate", [False, True])
def test_a_sample_past_float32_is_an_error_only_where_it_is_read(with_rate):
    def recipe(most):
        length = {"source": "noise", "anchor": "head", "max": most}
        return {"on_error": "reject", "fields": {"x": {"kind": "audio", "length": length}}}

    wave = np.array([0.5, 0.25, 1e300])
    some = [{"x": np.ones(1)}, {"x": (wave, 16000) if with_rate else wave}]
    for most, kept in (2, [0, 1]), (3, [0]):
        batch = varlen.build_collator(recipe(most))(some)
        assert batch.kept == kept
        check_batch(recipe(most), some, batch)
    some[1]["x"] = np.array([0.5, 0.25, np.nan])
    with pytest.raises(AssertionError, match="past float32"):
        check_batch(recipe(3), [some[0], {"x": wave}], varlen.build_collator(recipe(3))(some))
