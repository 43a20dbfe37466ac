"""Choosing, keeping and stacking the channels of a clip."""

import lhotse
import numpy as np
import pytest
import torch

import varlen
from tests.media.media import collated, collator, noise, refused, sound_file

STEREO = noise(9000, 2)
MEL = {"backend": "kaldi", "n_mels": 8}


@pytest.fixture
def call(tmp_path):
    return sound_file(tmp_path / "call.wav", STEREO, subtype="FLOAT")


def test_a_channel_by_number_or_all_of_them(call):
    for value in (call, call.read_bytes(), (STEREO, 16000), STEREO, torch.tensor(STEREO.T)):
        assert np.array_equal(collated("audio", value, channel=1), STEREO[:, 1])
        assert np.array_equal(collated("audio", value, channel="all"), STEREO)
    assert collated("audio", STEREO[:, 0], channel="all").shape == (9000, 1)
    refused("audio", call, "out_of_range", "channel 2 .*call.wav.* 0 to 1", channel=2)


@pytest.mark.parametrize(
    ("channel", "expected"),
    [(0, STEREO[:, 0]), ("1", STEREO[:, 1]), (1.0, STEREO[:, 1]), ([1], STEREO[:, 1])]
    + [(each, STEREO.mean(1)) for each in (None, "", [0, 1])],
)
def test_a_channel_from_each_sample(call, channel, expected):
    batch = collator("audio", channel={"key": "side"})([{"x": call, "side": channel}])
    assert np.array_equal(batch["x"][0], expected)


@pytest.mark.parametrize("channel", ["left", -1, 0.5, True, []])
def test_what_is_no_channel_is_refused(call, channel):
    with pytest.raises(varlen.SampleError, match="counted from 0"):
        collator("audio", channel={"key": "side"})([{"x": call, "side": channel}])


@pytest.mark.parametrize("options", [{"mel": MEL}, {"sample_rate": 8000}, {"speed": [0.9]}])
def test_each_of_all_channels_is_what_it_is_alone(call, options):
    options["length"] = {"source": "noise", "max": 20, "anchor": "tail"}
    alone = [collated("audio", call, channel=number, **options) for number in (0, 1)]
    assert np.array_equal(collated("audio", call, channel="all", **options), np.stack(alone, 1))


def test_sources_follow_their_mixture_as_channels():
    mixture = {"kind": "audio", "length": {"source": "noise", "policy": "window", "max": 100}, "speed": [1, 2]}
    fields = {"mixture": mixture, "sources": {"kind": "audio", "key": ["a", "b"], "follows": "mixture"}}
    collate = varlen.build_collator({"fields": fields})
    batch = collate([{"mixture": STEREO[:n].sum(1), "a": STEREO[:n, 0], "b": STEREO[:n, 1]} for n in (9000, 40)] * 3)
    assert batch["sources"].shape == (6, 100, 2)
    torch.testing.assert_close(batch["sources"].sum(2), batch["mixture"], rtol=0, atol=1e-5)
    with pytest.raises(varlen.SampleError, match=r"equally long"):
        collate([{"mixture": STEREO[:, 0], "a": STEREO[:, 0], "b": STEREO[9:, 1]}])


def test_a_follower_of_the_same_clip_hears_the_same_channel(call):
    fields = {"x": {"kind": "audio", "mel": MEL, "channel": 1}, "wave": {"kind": "audio", "key": "x", "follows": "x"}}
    wave = varlen.build_collator({"fields": fields})([{"x": call}])["wave"][0]
    assert np.array_equal(wave, STEREO[: len(wave), 1])


@pytest.mark.parametrize(("rate", "other_rate"), [(16000, None), (8000, None), (8000, 16000), (16000, 8000)])
def test_a_waveform_that_follows_a_waveform_shares_its_segment_and_channel(call, rate, other_rate):
    own = {"kind": "audio", "channel": 1, "offset": "at", "duration": "seconds"}
    follower = {"kind": "audio", "key": "x", "follows": "x", "sample_rate": other_rate}
    alone = {**own, "key": "x", "sample_rate": other_rate or rate}
    fields = {"x": {**own, "sample_rate": rate}, "follower": follower, "alone": alone}
    batch = varlen.build_collator({"fields": fields})([{"x": call, "at": 0.1, "seconds": 0.25}])
    assert torch.equal(batch["follower"], batch["alone"])


def test_a_lhotse_cut_gives_its_own_channel(call):
    recording = lhotse.Recording.from_file(call)
    overrides = ["fields.text=null", "fields.speech.mel=null", "fields.speech.speed=null"]
    collate = varlen.build_collator(varlen.load_recipe("lhotse_fbank", overrides))
    for channel in (0, 1):
        cut = lhotse.MonoCut("cut", start=0.1, duration=0.3, channel=channel, recording=recording)
        assert np.array_equal(collate([cut.to_dict()])["speech"], cut.load_audio())


def test_a_waveform_as_torchaudio_loads_it_is_a_clip():
    mono, crop = torch.tensor(noise(1, 8000)), {"source": "noise", "max": 3000}
    for options in ({"input_rate": 8000}, {"sample_rate": 8000}, {}):
        expected = collated("audio", mono[0], length=crop, **options)
        assert np.array_equal(collated("audio", mono, length=crop, **options), expected)
    assert collated("audio", noise(1, 768)).shape == (1, 768)
    assert collated("audio", noise(300, 39), sample_rate=8000).shape == (300, 39)
    assert collated("audio", noise(1, 8000), shape=[8000]).shape == (1, 8000)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"key": ["a", "b"], "channel": "all"}, "one channel"), ({"channel": "all", "processor": "x"}, "extractor")],
)
def test_channels_that_cannot_be_given_are_refused(options, words):
    with pytest.raises(varlen.RecipeError, match=words):
        varlen.load_recipe({"fields": {"x": {"kind": "audio", **options}}})
