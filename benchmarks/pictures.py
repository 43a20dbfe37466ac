"""Pictures and video, on generated files. The timed cases run under `benchmarks.speed`.

python -m benchmarks.pictures      # the padding of pictures that are batched by height and width
"""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import varlen
from benchmarks.harness import Case

# Width over height, and how common each is among photos.
PROPORTIONS = {4 / 3: 0.3, 3 / 2: 0.25, 16 / 9: 0.1, 1: 0.1, 3 / 4: 0.12, 2 / 3: 0.08, 9 / 16: 0.05}
WINDOW = 16


def photo_sizes(count, longest=1600):
    """Heights and widths in cameras' proportions, a third of them cropped, with a longer side from 300 up."""
    rng = np.random.default_rng(0)
    ratios = rng.choice(list(PROPORTIONS), count, p=list(PROPORTIONS.values()))
    ratios *= np.where(rng.random(count) < 1 / 3, rng.uniform(0.8, 1.25, count), 1)
    sides = rng.uniform(300, longest, count)
    return np.transpose([sides / np.maximum(ratios, 1), sides * np.minimum(ratios, 1)]).round().astype(int).tolist()


def scratch():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return folder


def scene(height, width, seed):
    """Smooth colours with a little grain, which compress as a photo does."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 240, (12, 16, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return np.asarray(smooth).clip(0, 240) + rng.integers(0, 12, (height, width, 1), np.uint8)


def jpeg_to_patches(count=32, size=16):
    from PIL import Image
    from transformers import Siglip2ImageProcessor

    folder, processor = scratch(), Siglip2ImageProcessor()
    paths = [str(folder / f"{number}.jpg") for number in range(count)]
    for number, (path, sides) in enumerate(zip(paths, photo_sizes(count, 1024))):
        Image.fromarray(scene(*sides, number)).save(path, quality=90)
    recipe = {"fields": {"pixel_values": {"kind": "picture", "outputs": "huggingface"}}}
    collate = varlen.build_collator(recipe, processor=processor)

    def with_processor(batch):
        return dict(processor([Image.open(path) for path in batch], return_tensors="pt"))

    peer, batches = "Pillow and Siglip2ImageProcessor", [paths[at : at + size] for at in range(0, count, size)]
    same = torch.testing.assert_close
    return Case(lambda batch: dict(collate(batch)), {peer: with_processor}, batches, {peer: 1.3}, same=same)


def one_minute_video(height, width, rate=30):
    """H.264 with B-frames, and the encoder's usual key frame in every 250."""
    import av

    path, pixels = str(scratch() / "video.mp4"), scene(height, width, 0)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        for number in range(60 * rate):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, number, 1), "rgb24")))
        file.mux(stream.encode())
    return path


def video_window(height=240, width=320, rate=30):
    """varlen reads each file's index anew, as it does in a data set of many videos."""
    import av

    from varlen.io.images.video import _timeline_on_disk

    path = one_minute_video(height, width)
    field = {"kind": "image", "dtype": "uint8", "offset": "start", "length": {"source": "noise", "max": WINDOW}}
    field["length"]["anchor"] = "head"
    collate = varlen.build_collator({"fields": {"video": field}})

    def ours(first):
        _timeline_on_disk.cache_clear()
        return collate([{"video": path, "start": first / rate}])["video"][0]

    def stacked(frames):
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()

    def decode_and_slice(first):
        with av.open(path) as file:
            file.streams.video[0].thread_count = 1
            return stacked(list(file.decode(video=0))[first : first + WINDOW])

    def seek_by_hand(first):
        with av.open(path) as file:
            stream, frames = file.streams.video[0], []
            stream.thread_count = 1
            start = round(first / rate / stream.time_base)
            file.seek(start, stream=stream)
            for frame in file.decode(stream):
                if frame.pts >= start:
                    frames.append(frame)
                if len(frames) == WINDOW:
                    return stacked(frames)

    peers = {"decoding the file and slicing": decode_and_slice, "PyAV with a seek, by hand": seek_by_hand}
    firsts = np.linspace(20, 60 * rate - 100, 6).astype(int).tolist()
    return Case(ours, peers, firsts, dict(zip(peers, (8, 0.9))), same=torch.testing.assert_close, least_rounds=2)


def padding(count=10_000, size=16):
    """The share of padded pixels in varlen's batches, and in random ones. The pictures have a size and no memory."""
    sizes = np.array(photo_sizes(count))
    samples = [np.broadcast_to(np.uint8(0), (3, *sides)) for sides in sizes]
    recipe = {"fields": {"image": {"kind": "picture"}}, "batching": {"batch_size": size}}
    ours = list(varlen.build_sampler(recipe, varlen.measure(recipe, samples)))
    random = np.random.default_rng(0).permutation(count).reshape(-1, size)
    real = sizes.prod(axis=1).sum()
    return [1 - real / sum(len(batch) * sizes[batch].max(axis=0).prod() for batch in each) for each in (ours, random)]


CASES = {"JPEG files of mixed size to patches": jpeg_to_patches, "16 frames from a one-minute video": video_window}

if __name__ == "__main__":
    print("Padded pixels at 16 pictures a batch: {:.1%}, and {:.1%} in random batches".format(*padding()))
