import pickle
import struct
import subprocess
import sys
import unicodedata
from types import SimpleNamespace

import librosa
import numpy as np
import pytest
import soundfile
import torch

import varlen
from tests.media.media import collated, cut, noise, refused, sound_file
from varlen.errors import MissingExtraError
from varlen.io.audio.clips import Clip, open_recording
from varlen.io.audio.segments import Segment

MONO = noise(900)
PCM = (MONO * 32768).astype(np.int16)
STEREO = noise(900, 2)
SUFFIXES = [".wav", ".flac", ".ogg", ".mp3"]


def clip(value, sample_rate=16000):
    return Clip(lambda: open_recording(value, None, sample_rate), sample_rate, Segment())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (MONO, MONO),
        (MONO.tolist(), MONO),
        (MONO.astype(">f8"), MONO),
        (MONO[::-3], MONO[::-3]),
        (torch.tensor(MONO, requires_grad=True), MONO),
        (torch.tensor(MONO).bfloat16(), torch.tensor(MONO).bfloat16().float().numpy()),
        (PCM, PCM / 32768),
        (PCM.astype(">i2"), PCM / 32768),
        (torch.tensor(PCM), PCM / 32768),
        (PCM.astype(np.int32) << 16, PCM / 32768),
        (PCM.astype(np.int64) << 48, PCM / 32768),
        (np.array([0, 128, 192], np.uint8), [-1, 0, 0.5]),
        ([0, 0, 0], [0, 0, 0]),
        ([], []),
        ((STEREO, 16000), STEREO.mean(1)),
        ((STEREO.T, 16000.0), STEREO.mean(1)),
        ([STEREO.T.tolist(), 16000], STEREO.mean(1)),
        ((torch.tensor(MONO)[None], torch.tensor(16000)), MONO),
        ((noise(12, 900), 16000), noise(12, 900).mean(0)),
        ((np.zeros((2, 0)), 8000), []),
        ({"array": MONO, "sampling_rate": 16000, "path": "gone.wav"}, MONO),
    ],
)
def test_forms_of_a_waveform(value, expected):
    before = pickle.dumps(value) if isinstance(value, np.ndarray) else None
    np.testing.assert_allclose(collated("audio", value), expected, atol=1e-7)
    assert before is None or pickle.dumps(value) == before


@pytest.mark.parametrize("value", [STEREO, STEREO.T, list(torch.tensor(STEREO.T))])
def test_channels_are_averaged_on_either_axis(value):
    assert np.array_equal(collated("audio", value, mfcc={}), collated("audio", STEREO.mean(1), mfcc={}))


@pytest.mark.parametrize(
    ("value", "reason", "words"),
    [
        (noise(200, 13), "wrong_shape", "looks like frames"),
        (noise(5, 39), "wrong_shape", "looks like frames"),
        (noise(2, 2, 50), "wrong_shape", r"\(2, 2, 50\)"),
        ([[0.1, 0.2], [0.1]], "wrong_shape", "differ in size"),
        (np.fromiter(noise(200, 13), object), "wrong_shape", "looks like frames"),
        (MONO > 0, "wrong_type", "booleans"),
        (PCM.tolist(), "wrong_type", "np.int16"),
        (PCM.astype(np.int64), "wrong_type", "scale"),
        (MONO.astype(complex), "wrong_type", "real numbers"),
        (["a", "b"], "wrong_type", "real numbers"),
        (3.5, "wrong_type", "3.5"),
        ({"samples": MONO}, "wrong_type", "datasets"),
        ((MONO, 0), "wrong_type", "sample rate"),
        ((MONO, None), "wrong_type", "sample rate"),
        ((MONO, float("nan")), "wrong_type", "sample rate"),
        ((MONO, 8), "too_large", "8 Hz"),
        (np.array([1e300]), "lossy_cast", "float32"),
        ("", "missing_file", "empty"),
        ("gone.wav", "missing_file", "gone.wav.*root="),
        ("nul\0.wav", "missing_file", "nul"),
        (".", "missing_file", "directory"),
        (b"not audio", "corrupt_file", "9 bytes"),
    ],
)
def test_what_is_no_clip_is_refused(value, reason, words):
    refused("audio", value, reason, words, mfcc={})


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000])
def test_resampling_is_librosas(rate):
    for length in (1, 2, 441, 900):
        expected = librosa.resample(MONO[:length], orig_sr=rate, target_sr=16000)
        assert np.array_equal(collated("audio", (MONO[:length], rate)), expected)
        assert np.array_equal(collated("audio", MONO[:length], input_rate=rate), expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("rate", [16000, 22050])
def test_files_are_as_librosa_loads_them(tmp_path, suffix, rate):
    path = sound_file(tmp_path / f"clip{suffix}", noise(9000, 2), rate)
    expected = librosa.load(path, sr=16000)[0]
    forms = [path, path.name, {"path": path.name, "bytes": None}, {"path": "x", "bytes": path.read_bytes()}]
    for value in forms:
        np.testing.assert_allclose(collated("audio", value, tmp_path), expected, atol=1e-6)
    start = (len(expected) - 100) // 2
    cropped = collated("audio", path, length={"source": "noise", "max": 100})
    np.testing.assert_allclose(cropped, expected[start : start + 100], atol=1e-6)
    source = clip(path)
    for steps in (np.array([3, 4, 5000]), np.array([], int), slice(len(source), len(source))):
        np.testing.assert_allclose(source.take(steps), expected[steps], atol=1e-6)


def test_a_decoder_object_gives_its_samples_and_rate():
    samples = SimpleNamespace(data=torch.tensor(STEREO.T), sample_rate=8000)
    decoder = SimpleNamespace(get_all_samples=lambda: samples)
    assert np.array_equal(collated("audio", decoder), collated("audio", (STEREO, 8000)))


@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_only_what_is_kept_is_decoded(tmp_path, monkeypatch, suffix):
    path = sound_file(tmp_path / f"clip{suffix}", noise(50000))
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda f, n, **how: counts.append(n) or read(f, n, **how))
    assert len(clip(path, 8000)) == 25000
    collated("audio", path, length={"source": "noise", "max": 100})
    assert counts == [100]


def test_wav_sizes_that_a_writer_never_filled_in(tmp_path):
    content = sound_file(tmp_path / "clip.wav", PCM).read_bytes()
    streamed = content[:40] + struct.pack("<I", 0xFFFFFFFF) + content[44:]
    assert np.array_equal(collated("audio", {"bytes": streamed}), PCM / 32768)
    refused("audio", {"bytes": content[:40] + bytes(4) + content[44:]}, "corrupt_file", "never finished")
    assert collated("audio", sound_file(tmp_path / "empty.wav", PCM[:0])).shape == (0,)


def test_a_file_that_shrinks_after_its_header_was_read(tmp_path):
    source = clip(sound_file(tmp_path / "clip.wav", MONO))
    sound_file(tmp_path / "clip.wav", MONO[:100])
    with pytest.raises(ValueError, match="100 samples"):
        source.read()


@pytest.mark.parametrize(
    ("stored", "written"),
    [
        ("录音/第 一.wav", "录音\\第 一.wav"),
        (unicodedata.normalize("NFD", "a/café.wav"), "a/café.wav"),
        ("a/café.wav", unicodedata.normalize("NFD", ".\\a\\café.wav")),
        ("a/b.wav", " a/b.wav\r"),
        ("a/back\\slash.wav", "a/back\\slash.wav"),
    ],
)
def test_paths_as_other_systems_write_them(tmp_path, stored, written):
    (tmp_path / stored).parent.mkdir()
    sound_file(tmp_path / stored, MONO)
    assert len(collated("audio", written, tmp_path)) == len(MONO)


def test_bad_files_are_counted_but_a_missing_package_is_not(tmp_path, monkeypatch):
    sound_file(tmp_path / "good.wav", MONO)
    cut(sound_file(tmp_path / "cut.flac", noise(60000)))
    collate = varlen.build_collator({"on_error": "reject", "fields": {"x": {"kind": "audio"}}}, root=tmp_path)
    batch = collate(["gone.wav", "good.wav", "cut.flac"])
    assert (list(batch.kept), batch["x"].shape) == ([1], (1, 900))
    assert dict(collate.stats().reasons) == {"missing_file": 1, "corrupt_file": 1}
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingExtraError, match=r"varlen\[audio\]"):
        collate(["good.wav"])


def test_the_limit_holds_for_decoded_resampled_and_framed_clips(tmp_path, monkeypatch):
    path = sound_file(tmp_path / "clip.wav", MONO, 8000)
    monkeypatch.setenv("VARLEN_MAX_CLIP_BYTES", "3599")
    refused("audio", path, "too_large", "decoded.*VARLEN_MAX_CLIP_BYTES", sample_rate=8000)
    monkeypatch.setenv("VARLEN_MAX_CLIP_BYTES", "3600")
    assert len(collated("audio", path, sample_rate=8000)) == 900
    refused("audio", path, "too_large", "resampled")
    refused("audio", MONO, "too_large", "MFCC", mfcc={"hop_length": 1})


def test_a_waveform_needs_no_extra():
    script = """
import sys, numpy, varlen
sys.modules.update(dict.fromkeys(["librosa", "soundfile", "soxr", "scipy", "torchaudio"]))
collate = varlen.build_collator({"fields": {"x": {"kind": "audio"}}})
print(collate([{"x": (numpy.full((2, 3), 16384, "int16"), 16000)}])["x"].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[[0.5, 0.5, 0.5]]"


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_U8", "FLOAT", "ULAW"])
def test_the_short_cut_for_plain_wav_files_changes_nothing(tmp_path, subtype):
    path = sound_file(tmp_path / "clip.wav", MONO, subtype=subtype)
    expected = soundfile.read(path, dtype="float32")[0]
    assert np.array_equal(collated("audio", path), expected)
    path.write_bytes(path.read_bytes() + b"LIST\4\0\0\0INFO")  # a chunk after the sound is not sound
    assert np.array_equal(collated("audio", path), expected)
