"""Video files as stacks, against a plain PyAV decode from the start."""

import av
import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, many, one, window
from tests.media.media import collated, refused, voxels
from tests.media.videos import B_FRAMES, RATE, plain_decode, video
from varlen.io.images import video as reader
from varlen.io.images.volumes import open_volume

UNEVEN = np.cumsum(np.random.default_rng(1).integers(1, 5, 60))
CLIPS = {
    "b_frames.mp4": {},
    "open_groups.mp4": {"options": B_FRAMES | {"x264-params": "open-gop=1"}},
    "gradual_refresh.mp4": {"options": {"g": "12", "x264-params": "intra-refresh=1"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8", "deadline": "realtime"}},
    "variable_rate.mp4": {"times": UNEVEN},
    "variable_rate.mkv": {"times": UNEVEN},
    "late_start.mp4": {"times": range(90, 150)},
    "late_start.mkv": {"times": range(90, 150)},
    "edit_list.mp4": {"times": range(-15, 45)},
    "no_frame_count.mkv": {},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "index_first.mov": {"movflags": "faststart"},
    "reordered.avi": {},
    "plain.avi": {"codec": "mpeg4", "options": {"g": "12"}},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return {name: video(folder / name, **options) for name, options in CLIPS.items()}


def test_a_tag_that_is_not_utf_8_is_no_damage(tmp_path):
    path = video(tmp_path / "a.mp4", 5, prepare=lambda stream: stream.metadata.update(handler_name="Kamera"))
    assert b"Kamera" in (content := path.read_bytes())
    assert np.array_equal(collated("image", content.replace(b"Kamera", b"Kam\xe9ra")), plain_decode(path)[0])


@pytest.mark.parametrize("name", CLIPS)
def test_any_frames_equal_those_of_a_plain_decode(clips, name):
    frames, times = plain_decode(clips[name])
    for value in (clips[name], clips[name].read_bytes()):
        assert np.array_equal(collated("image", value), frames)
    stack = open_volume(clips[name], None)
    for steps in (*(slice(start, start + 3) for start in range(0, 42, 2)), np.arange(0, len(frames), 17), slice(0, 0)):
        assert np.array_equal(stack.take(steps), frames[steps])
    for fps in (4, 60):
        on_screen = [np.flatnonzero(times <= at / fps + 1e-3)[-1] for at in range(int(times[-1] * fps) + 1)]
        found = collated("image", clips[name], fps=fps)
        assert np.array_equal(found[: len(on_screen)], frames[on_screen])
        assert (found[len(on_screen) :] == frames[-1]).all()


@pytest.mark.parametrize("name", CLIPS)
def test_a_truncated_video_is_refused_while_measuring(clips, name):
    content = clips[name].read_bytes()
    samples = [{"x": content[: int(len(content) * share)]} for share in (0.1, 0.5, 0.9)]
    lengths = varlen.measure({"fields": {"x": {"kind": "image"}}, "on_error": "reject"}, samples)
    assert lengths.reasons == {"corrupt_file": 3}


@pytest.mark.parametrize(("box", "into"), [(b"moof", 3), (b"mdat", 0), (b"mdat", 5)])
def test_a_fragment_that_is_cut_off_at_its_start_is_refused(clips, box, into):
    content = clips["fragments.mp4"].read_bytes()
    refused("image", content[: content.rindex(box) - 4 + into], "corrupt_file", "truncated")


@pytest.mark.parametrize(("at", "damage"), [(4, b"\x0c"), (5, b"\0\0\0")])
def test_no_frame_is_built_on_a_lost_key_frame(clips, at, damage):
    with av.open(str(clips["b_frames.mp4"])) as file:
        start = at + [packet.pos for packet in file.demux(video=0) if packet.is_keyframe][1]
    content = clips["b_frames.mp4"].read_bytes()
    stack = open_volume(content[:start] + damage + content[start + len(damage) :], None)
    for number in range(12, 24):
        with pytest.raises(varlen.SampleError, match=r"cannot be (decoded|read)"):
            stack.take(slice(number, number + 1))


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write a rotation")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True)])
def test_frames_come_upright(tmp_path, suffix, degrees, mirrored):
    path = video(
        tmp_path / f"a{suffix}", 5, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    shown = np.rot90(plain_decode(path)[0], degrees // 90, (2, 3))  # PyAV's degrees are counterclockwise
    assert np.array_equal(collated("image", path), shown[..., ::-1] if mirrored else shown)


def test_segments_and_limits_in_seconds(clips):
    path = clips["late_start.mkv"]
    frames, _ = plain_decode(path)
    field = {"offset": "start", "duration": "seconds"}
    batch = one("image", **field)([{"x": path, "start": 0.4, "seconds": 1}, {"x": path, "start": "2"}, {"x": path}])
    for found, expected in zip(batch.unpad("x"), (frames[10:35], frames[50:], frames)):
        assert np.array_equal(found, expected)
    batch = one("image", fps=5, length=crop("0.6s", anchor="head"), **field)([{"x": path, "start": 0.4, "seconds": 1}])
    assert np.array_equal(batch["x"][0], frames[10:25:5])
    with pytest.raises(varlen.SampleError, match=r"past the end.*2\.4 s"):
        one("image", **field)([{"x": path, "start": 2, "seconds": 1}])
    refused("image", voxels(4, 3, 8, 8), "wrong_type", "need a video", fps=5)


def test_a_batch_decodes_only_from_the_key_frame_before_what_it_keeps(clips, monkeypatch):
    decoded, frames = [], reader._frames

    def watched(*arguments):
        for number, frame in frames(*arguments):
            decoded.append(number)
            yield number, frame

    monkeypatch.setattr(reader, "_frames", watched)
    for name in ("b_frames.mp4", "no_frame_count.mkv"):
        assert varlen.measure({"fields": {"x": {"kind": "image"}}}, [{"x": clips[name]}])["x"].tolist() == [60]
    assert decoded == []
    collated("image", clips["no_frame_count.mkv"], length=crop(4))
    assert (min(decoded), max(decoded)) == (24, 31)


def test_the_size_limit_counts_what_is_kept(clips, monkeypatch):
    monkeypatch.setenv("VARLEN_MAX_VOLUME_BYTES", str(10 * 3 * 48 * 64))
    recipe, samples = {"fields": {"x": {"kind": "image"}}, "on_error": "reject"}, [{"x": clips["b_frames.mp4"]}]
    assert varlen.measure(recipe, samples).reasons == {"too_large": 1}
    assert len(collated("image", clips["b_frames.mp4"], length=window(10))) == 10
    monkeypatch.setenv("VARLEN_MAX_VOLUME_BYTES", "1000")
    refused("image", clips["b_frames.mp4"], "too_large", "b_frames.mp4", length=window(1))


def test_size_scales_every_frame_and_a_follower_takes_the_same_ones(clips):
    path = clips["vp9.webm"]
    frames = torch.from_numpy(plain_decode(path)[0])[:: RATE // 5]
    leader = {"kind": "image", "fps": 5, "size": {"buckets": [[24, 24]]}, "out_axis": 2}
    batch = many(x=leader, y={"kind": "image", "follows": "x"})([{"x": path, "y": path}])
    expected = torch.nn.functional.interpolate(frames, (24, 32), mode="bilinear", antialias=True)[..., 4:28]
    assert torch.equal(batch["y"][0], expected.float())
    assert torch.equal(batch["x"][0], expected.float().swapaxes(0, 1))
    assert (batch["x_original_sizes"].tolist(), batch["x_offsets"].tolist()) == ([[48, 64]], [[0, 4]])


def test_what_is_no_video(tmp_path):
    with av.open(str(tmp_path / "sound.mp4"), "w") as file:
        stream = file.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    refused("image", tmp_path / "sound.mp4", "wrong_type", "kind: audio")
    video(tmp_path / "real.mp4", 3)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    refused("image", tmp_path / "list.mp4", "corrupt_file", "not an MP4")
    refused("picture", tmp_path / "real.mp4", "wrong_shape", "kind: image")
