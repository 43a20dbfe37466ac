"""An audio field takes a video file's sound, as a plain PyAV decode gives it."""

from fractions import Fraction

import av
import numpy as np
import pytest

import varlen
from tests.media.media import collated, collator, cut, refused
from tests.media.videos import video

RATE = 48000
CODECS = [("mp4", "libx264", "aac"), ("mov", "libx264", "pcm_s16le"), ("mkv", "libx264", "aac")]
CODECS += [("webm", "libvpx-vp9", "libopus"), ("avi", "mpeg4", "pcm_s16le"), ("m4a", None, "aac")]


def tones(seconds, rate=RATE):
    """A rising tone on the left, and a steady one on the right."""
    time = np.arange(int(seconds * rate)) / rate
    return np.stack([np.sin(900 * time * (1 + time % 2)), np.sin(3000 * time)]).astype(np.float32) / 3


def film(path, pictures, sound, seconds=2, delay=0.0, rate=RATE):
    with av.open(str(path), "w") as file:
        audio = file.add_stream(sound, rate=rate, layout="stereo")
        if pictures:
            stream = file.add_stream(pictures, rate=5)
            stream.codec_context.height, stream.codec_context.width, stream.codec_context.pix_fmt = 16, 16, "yuv420p"
            for number in range(5 * seconds):
                frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), number, np.uint8), "rgb24")
                frame.pts, frame.time_base = number, Fraction(1, 5)
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        frame = av.AudioFrame.from_ndarray(tones(seconds - delay, rate), "fltp", "stereo")
        frame.rate, frame.pts, frame.time_base = rate, int(delay * rate), Fraction(1, rate)
        file.mux([*audio.encode(frame), *audio.encode()])
    return path


def plain_decode(path):
    """`[T, 2]`, and the time of its first sample after that of the first picture."""
    with av.open(str(path)) as file:
        start = next(file.decode(video=0)).time if file.streams.video else 0
    with av.open(str(path)) as file:
        frames = list(file.decode(audio=0))
    arrays = [each.to_ndarray().T if each.format.is_planar else each.to_ndarray().reshape(-1, 2) for each in frames]
    samples = np.concatenate(arrays)
    return samples / (32768 if samples.dtype == np.int16 else 1), frames[0].time - start


@pytest.mark.parametrize(("suffix", "pictures", "sound"), CODECS)
def test_the_sound_is_that_of_a_plain_decode(tmp_path, suffix, pictures, sound):
    path = film(tmp_path / f"clip.{suffix}", pictures, sound)
    expected, start = plain_decode(path)
    found = collated("audio", path, sample_rate=RATE, channel="all")
    assert abs(len(found) - 2 * RATE) < 0.05 * RATE
    shift = round(start * RATE)
    aligned, expected = found[max(shift, 0) :][: 2 * RATE - 2000], expected[max(-shift, 0) :]
    np.testing.assert_allclose(aligned, expected[: len(aligned)], atol=1e-6)
    np.testing.assert_allclose(collated("audio", path.read_bytes(), sample_rate=RATE), found.mean(1), atol=1e-6)
    segment = collator("audio", sample_rate=RATE, channel=1, offset="at", duration="seconds")
    assert np.array_equal(segment([{"x": path, "at": 1, "seconds": 0.5}])["x"][0], found[RATE:, 1][: RATE // 2])
    refused("audio", cut(path), "corrupt_file", "clip")


def test_sound_that_starts_late_stays_under_its_frames(tmp_path):
    path = film(tmp_path / "late.mkv", "libx264", "pcm_s16le", delay=0.5)
    frames = {"kind": "image", "key": "video", "fps": 5, "offset": "at", "duration": "seconds"}
    sound = {"kind": "audio", "key": "video", "sample_rate": RATE, "channel": 0, "offset": "at", "duration": "seconds"}
    batch = varlen.build_collator({"fields": {"frames": frames, "sound": sound}})(
        [{"video": path, "at": 0.4, "seconds": 1}]
    )
    assert batch["frames_lengths"].tolist() == [5]
    np.testing.assert_allclose(batch["sound"][0], np.pad(tones(0.9)[0], (RATE // 10, 0)), atol=1e-4)


def test_a_late_segment_is_found_by_seeking(tmp_path):
    path = film(tmp_path / "long.mov", None, "pcm_s16le", seconds=70, rate=8000)
    segment = collator("audio", sample_rate=8000, channel=0, offset="at", duration="seconds")
    expected = plain_decode(path)[0][65 * 8000 : 66 * 8000, 0]
    assert np.array_equal(segment([{"x": path, "at": 65, "seconds": 1}])["x"][0], expected)


def test_a_video_without_sound_is_refused(tmp_path):
    refused("audio", video(tmp_path / "silent.mp4", 3), "wrong_type", "has no sound")
