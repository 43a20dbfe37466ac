"""Stretches of long recordings: segments, windows and speeds."""

import tracemalloc

import librosa
import numpy as np
import pytest
import soundfile

import varlen
from tests.media.media import noise, sound_file
from varlen.io.audio import clips, files
from varlen.io.audio.clips import Clip, open_recording
from varlen.io.audio.segments import Segment


def clip(value, offset=None, duration=None, speed=1.0):
    return Clip(lambda: open_recording(value, None, 16000), 16000, Segment.parse(offset, duration), speed=speed)


@pytest.fixture
def decoded(monkeypatch):
    """The number of samples in each read of a file."""
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda f, frames, **how: counts.append(frames) or read(f, frames, **how)
    )
    return counts


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_a_segment_is_librosas_and_only_it_is_decoded(tmp_path, decoded, rate, suffix):
    path = sound_file(tmp_path / f"long{suffix}", noise(4 * rate, 2), rate)
    samples, rest = clip(path, 1.0, 2.0).read(), clip(path, 3.5).read()
    assert (len(samples), decoded) == (32000, [2 * rate, rate // 2])
    assert np.array_equal(samples, librosa.load(path, sr=16000, offset=1.0, duration=2.0)[0])
    assert np.array_equal(rest, librosa.load(path, sr=16000, offset=3.5)[0])


def test_with_a_duration_the_file_is_opened_only_when_it_is_read():
    segment = clip("gone.wav", 1, 0.29)
    assert len(segment) == 4640
    with pytest.raises(varlen.SampleError, match=r"gone\.wav"):
        segment.read()


def test_a_duration_that_was_rounded_up_ends_in_silence():
    samples = clip(noise(15950), 0, 1.0).read()
    assert np.array_equal(samples, np.concatenate([noise(15950), np.zeros(50)]))


@pytest.mark.parametrize(
    ("offset", "duration", "reason", "words"),
    [
        (0.5, 0.6, "out_of_range", "0.5 s to 1.1 s is past the end.*lasts 1 s"),
        (1.01, None, "out_of_range", "past the end"),
        (0, -1, "out_of_range", "duration is -1 s, which is negative"),
        (-0.5, 1, "out_of_range", "offset is -0.5 s, which is negative"),
        (0, float("inf"), "out_of_range", "duration is inf"),
        ("0:01", 1, "wrong_type", "offset is '0:01'"),
        (0, True, "wrong_type", "duration is True"),
        (0, 1e6, "too_large", "VARLEN_MAX_CLIP_BYTES"),
    ],
)
def test_a_segment_that_cannot_be(offset, duration, reason, words):
    with pytest.raises(varlen.SampleError, match=words) as caught:
        clip(noise(16000), offset, duration).read()
    assert caught.value.reason == reason


def test_the_size_limit_is_the_segments_and_not_the_recordings(tmp_path, monkeypatch):
    monkeypatch.setenv("VARLEN_MAX_CLIP_BYTES", "8000")
    assert len(clip(sound_file(tmp_path / "long.wav", noise(64000)), 2, 0.1).read()) == 1600


@pytest.mark.parametrize(("rate", "speed"), [(44100, 1), (8000, 1), (22050, 1.1), (16000, 0.9), (48000, 0.95)])
def test_a_window_is_resampled_from_its_surroundings_alone(tmp_path, decoded, rate, speed):
    source = clip(sound_file(tmp_path / "long.wav", noise(20 * rate), rate), speed=speed)
    whole = source.read()
    assert abs(len(whole) - 320000 / speed) <= 1
    for start in (0, 777, 150_001, len(whole) - 4000):
        np.testing.assert_allclose(source.take(slice(start, start + 4000)), whole[start : start + 4000], atol=1e-4)
    assert max(decoded[1:]) < 1.5 * rate


@pytest.mark.parametrize("suffix", [".ogg", ".mp3"])
def test_a_late_window_of_a_lossy_file_is_found_by_seeking(tmp_path, monkeypatch, decoded, suffix):
    monkeypatch.setattr(files, "_SEEK_FROM", 50000)
    source = clip(sound_file(tmp_path / f"long{suffix}", noise(200_000), 44100))
    np.testing.assert_allclose(source.take(slice(60000, 61000)), source.read()[60000:61000], atol=1e-5)
    assert decoded[0] < 45000


def test_a_long_recording_is_never_whole_at_its_own_rate(tmp_path, monkeypatch):
    path = sound_file(tmp_path / "long.wav", noise(30 * 44100, 2), 44100)
    expected = librosa.load(path, sr=16000)[0]
    monkeypatch.setattr(clips, "_BLOCK", 1 << 15)
    tracemalloc.start()
    samples = clip(path).read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(samples, expected, atol=1e-5)
    assert peak < 2 * samples.nbytes


def test_a_speed_changes_length_and_pitch_together():
    tone = np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000).astype(np.float32)
    faster = clip(tone, speed=1.25).read()
    assert len(faster) == 12800
    assert np.abs(np.fft.rfft(faster)).argmax() / 0.8 == 1250
