"""Small generated videos, and their frames as a plain decode gives them."""

from fractions import Fraction

import av
import numpy as np

RATE = 25
B_FRAMES = {"g": "12", "bf": "3", "b_strategy": "0"}


def video(path, count=60, codec="libx264", times=None, size=(48, 64), options=B_FRAMES, prepare=None, **container):
    """A pattern that drifts, so that no two frames are alike. `times` are in units of 1/RATE s."""
    pattern = (
        np.random.default_rng(0).integers(0, 256, (size[0] // 4, size[1] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, rate=RATE, options=options)
        stream.codec_context.height, stream.codec_context.width, stream.codec_context.pix_fmt = *size, "yuv420p"
        if prepare:
            prepare(stream)
        for number, time in enumerate(range(count) if times is None else times):
            frame = av.VideoFrame.from_ndarray(np.roll(pattern, (number // 8, number), (0, 1)), "rgb24")
            frame.pts, frame.time_base = int(time), Fraction(1, RATE)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def plain_decode(path):
    """Every frame, as `[T, 3, H, W]`, and its time in seconds from the first."""
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    times = np.sort([frame.time for frame in frames])
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]).transpose(0, 3, 1, 2), times - times[0]
