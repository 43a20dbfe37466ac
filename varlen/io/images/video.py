"""Video files as stacks of RGB frames, by PyAV. A read decodes only from the key frame before what it keeps."""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from varlen._util.extras import require
from varlen.io.audio.segments import Segment
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, unsupported
from varlen.io.images.files import File, video_container
from varlen.io.images.geometry import NO_TURN, AxisTurn
from varlen.io.images.stack import Stack

_BOXES = (b"ftyp", b"moov", b"moof", b"mdat", b"free", b"wide", b"sidx", b"uuid")  # of MP4 and MOV
_UINT8 = np.dtype(np.uint8)


class _Timeline(NamedTuple):
    """A video's frames in the order in which they are shown. Times are in ticks."""

    times: np.ndarray
    end: int  # of the last frame
    tick: float  # in seconds
    keys: list[int]  # the key frames' numbers; none where frames are found only by counting from the start
    size: tuple[int, int]
    turn: AxisTurn


def _chosen(file: File, timeline: _Timeline, segment: Segment, fps: float | None) -> np.ndarray:
    """The numbers of the frames to take. With `fps`, each is the one that is on the screen at its time."""
    starts = (timeline.times - timeline.times[0]) * timeline.tick
    total = (timeline.end - timeline.times[0]) * timeline.tick
    segment.check_within(file, total)
    offset, end = segment.offset, total if segment.duration is None else segment.offset + segment.duration
    rounding = min(timeline.tick, 1e-3) + 1e-9  # Matroska counts in milliseconds
    if fps is None:
        return np.arange(*np.searchsorted(starts, [offset - rounding, end - rounding]))
    count = max(math.ceil((end - offset - rounding) * fps), 0)
    check_volume(file, (count,), np.dtype(np.int64))
    return np.searchsorted(starts, offset + np.arange(count) / fps + rounding, side="right") - 1


def open_video(file: File, segment: Segment, fps: float | None) -> Stack:
    """`[T, 3, H, W]`, as a player shows it. The `segment` counts from the first frame."""
    with decoding(file, "a video"):
        status = file.stat() if isinstance(file, Path) else None
        timeline = _timeline_on_disk(file, status.st_size, status.st_ctime_ns) if status else _timeline(file)
    check_volume(file, (3, *timeline.size), _UINT8)  # the limit may have changed since the timeline was cached
    chosen, (height, width) = _chosen(file, timeline, segment, fps), timeline.size

    def decode(places: list[int]) -> list[np.ndarray]:
        numbers = chosen[places].tolist()
        found: dict[int, Any] = dict.fromkeys(numbers)
        with decoding(file, "a video"), _opened(file) as (container, stream):
            to_rgb = require("av.video.reformatter", "video", "Reading a video").VideoReformatter().reformat
            for passed, group in itertools.groupby(found, functools.partial(bisect, timeline.keys)):
                # Their key frame must come too: if it is lost, the decoder builds them on another picture.
                wanted = sorted({*timeline.keys[:passed][-1:], *group})
                decoded = _frames(container, stream, timeline, wanted)
                for number in wanted:
                    at, frame = next((each for each in decoded if each[0] >= number or each[1].is_corrupt), (-1, None))
                    if frame is None or frame.is_corrupt or at != number:
                        raise corrupt(file, f"is truncated or damaged: frame {number} cannot be decoded")
                    if number in found:
                        found[number] = to_rgb(frame, width, height, "rgb24").to_ndarray().transpose(2, 0, 1)
        return [found[number] for number in numbers]

    shape = (len(chosen), 3, height, width)
    return Stack.of_file(file, shape, _UINT8, decode, alpha=False, is_video=True).turned(timeline.turn)


def _frames(container: Any, stream: Any, timeline: _Timeline, wanted: list[int]) -> Iterator[tuple[int, Any]]:
    """Numbered frames, from the last key frame that leads to the `wanted` ones."""
    times, keys = timeline.times, timeline.keys
    if not keys:
        return enumerate(container.decode(stream))
    halfway = (times[:-1] + times[1:]) / 2  # an index may round, so the nearest time counts
    number_at, codec, needed = functools.partial(bisect, halfway.data), stream.codec_context, set(wanted)
    skips = codec.name == "h264"  # whose unwanted frames need no decoding if no other depends on them

    def decoded(key: Any, packets: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        first = key.pts
        for packet in itertools.chain([key], packets):
            time = packet.pts  # None at the end
            if skips:
                codec.skip_frame = "DEFAULT" if time is None or number_at(time) in needed else "NONREF"
            if time is None or time >= first:  # an earlier one depends on frames before the key frame
                for frame in packet.decode():
                    yield number_at(frame.pts), frame

    # A seek can overshoot, and a camera's key frame may only begin to refresh the picture. Then an earlier is tried.
    for start in (*times[keys[: bisect(keys, wanted[0])]][::-1].tolist(), int(times[0]) - 2**40):
        container.seek(start, stream=stream)
        packets = container.demux(stream)
        if (key := next((packet for packet in packets if packet.is_keyframe), None)) is not None:
            frames = decoded(key, packets)
            if (earliest := next(frames, None)) and earliest[0] <= wanted[0]:
                return itertools.chain([earliest], frames)
    return iter(())


@contextmanager
def open_container(file: File, for_frames: bool = False) -> Iterator[Any]:
    """A whole file's container. Naming the format keeps FFmpeg from following a playlist's addresses."""
    av = require("av", "video", "Reading a video")
    with file.open("rb") as source:
        head = source.read(256)
        if (form := video_container(head)) is None:
            raise corrupt(file, "is not an MP4, MOV, Matroska, WebM or AVI file")
        check_whole(file, _stated_size(form, head, source))
        source.seek(0)
        # FFmpeg decodes a little on opening, to learn what an MP4's header states of its frames anyway.
        options = {"codec_whitelist": "none"} if for_frames and form == "mov" else {}
        # Tags that are not UTF-8 stop a PyAV before 19, which is all that Python before 3.12 can have.
        tags = {"metadata_errors": "ignore"} if hasattr(av.container.Container, "metadata_errors") else {}
        with av.open(source, "r", form, options=options, **tags) as container:
            yield container


@contextmanager
def _opened(file: File) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    with open_container(file, for_frames=True) as container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & type(stream.disposition).attached_pic:
            raise unsupported(file, "has no video stream. For its sound, use kind: audio")
        if stream.codec_context is None:
            raise unsupported(file, "has a codec that PyAV cannot decode. Convert it to H.264")
        stream.codec_context.options = {}
        stream.codec_context.thread_count = 1  # a loader's workers are the parallelism
        yield container, stream


def _stated_size(form: str, head: bytes, source: BinaryIO) -> int:
    """The size that the container gives the file; 0 where a live recording has left it open."""
    if form == "avi":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size + 8
    if form == "matroska":
        start = head.index(b"\x18\x53\x80\x67") + 4  # the Segment element, whose size is a number of varying width
        digits = 9 - head[start].bit_length()
        size = int.from_bytes(head[start : start + digits], "big") - 128**digits
        return 0 if size == 128**digits - 1 else start + digits + size
    end, boxes = 0, []
    while head[4:8] in _BOXES and (size := int.from_bytes(head[:4], "big")):  # from box to box, up to any trailer
        end += max(int.from_bytes(head[8:16], "big") if size == 1 else size, 8)
        boxes.append(head[4:8])
        source.seek(end)
        head = source.read(16)
    # Fragments do not tell their number. But one that has begun, or that has only its header, promises a further box.
    return end + 8 if b"moof" in boxes and (head or boxes[-1] == b"moof") else end


@functools.lru_cache(maxsize=1024)
def _timeline_on_disk(path: Path, size: int, changed: int) -> _Timeline:
    return _timeline(path)


def _timeline(file: File) -> _Timeline:
    """From the index or the packets' headers. Only the first frame is decoded, since only frames tell the rotation."""
    with _opened(file) as (container, stream):
        codec = stream.codec_context
        check_volume(file, (3, codec.height, codec.width), _UINT8)
        index, is_avi, tick = stream.index_entries, container.format.name == "avi", float(stream.time_base)
        packets = container.demux(stream)
        first = next((packet for packet in packets if packet.is_keyframe), None)
        # A copy of its bytes, since the decoder drops a packet that an edit list hides.
        if first is None or not (decoded := stream.decode(type(first)(bytes(first))) or stream.decode()):
            raise corrupt(file, "has no frame that can be decoded")
        size, turn = (decoded[0].height, decoded[0].width), _rotation(file, decoded[0])
        if not is_avi and len(index) == stream.frames > 1:
            entries = list(index)
            times, flags = (np.fromiter(map(attrgetter(name), entries), np.int64) for name in ("timestamp", "flags"))
            step = int(times[1] - times[0])
            if (np.diff(times) == step).all() and flags[0] == flags.max() == 1 and stream.duration == step * len(times):
                times += first.pts - times[0]  # a constant rate, with nothing edited out
                return _Timeline(times, times[-1] + step, tick, np.flatnonzero(flags).tolist(), size, turn)
        rows = [_facts(first), *(_facts(packet) for packet in packets if packet.size)]
        times, durations, is_key, hidden, sizes = np.array(rows).T
        # AVI has no times for reordered frames, and DivX leaves tiny packets in it that hold no frame.
        counted = is_avi and (codec.has_b_frames or (codec.name == "mpeg4" and sizes.min() < 20))
        shown = (hidden == 0) & (times >= times[0])
    if counted or len(np.unique(times)) < len(times):
        with _opened(file) as (container, stream):
            times = np.sort([frame.pts for frame in container.decode(stream)])
        return _Timeline(times, times[-1] + max(durations[-1], 1), tick, [], size, turn)
    last = durations[shown][times[shown].argmax()]
    keys, times = np.sort(times[is_key > 0]), np.sort(times[shown])
    last = last or (times[-1] - times[-2] if len(times) > 1 else 1)
    keys = np.unique(times.searchsorted(keys).clip(0, len(times) - 1))
    return _Timeline(times, times[-1] + last, tick, keys.tolist(), size, turn)


def _facts(packet: Any) -> tuple[int, ...]:
    return packet.pts or 0, packet.duration or 0, packet.is_keyframe, packet.is_discard, packet.size


def _rotation(file: File, frame: Any) -> AxisTurn:
    """The turn by which a player shows the frames, from their display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return NO_TURN
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
    if (a or d) and (b or c):
        raise unsupported(file, "is rotated by an angle that is not a multiple of 90 degrees. Encode it upright")
    return AxisTurn((0, 1, 2), (False, d < 0, a < 0)) if a else AxisTurn((0, 2, 1), (False, b < 0, c < 0))
