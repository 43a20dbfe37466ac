"""Damaged and oversized media files, read under a cap on memory.

    python -m tests.media.damage 2000      # a long run: this many files of each format

A file must give a SampleError, or an array of the shape that its header gave. A truncated stack must never
come out with other pixels. Prints what came of each format, and exits with 1 on any fault.
"""

import faulthandler
import gzip
import json
import logging
import resource
import struct
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pydicom
import tifffile
from PIL import Image

from tests.media.media import dicom, enhanced, noise, save, series, sound_file, voxels
from varlen.errors import MissingExtraError, SampleError
from varlen.io.audio.clips import Clip, open_recording
from varlen.io.audio.segments import Segment
from varlen.io.images.volumes import open_volume

AUDIO = (".wav", ".flac", ".ogg", ".mp3")
HEADROOM = 1 << 30


def sound_files(folder):
    """Pairs of the file to damage and the path to open."""
    stack = voxels(5, 12, 10, dtype="int16")
    for suffix in AUDIO:
        sound_file(folder / f"clip{suffix}", noise(6000, 2))
    sound_file(folder / "slow.wav", noise(2000), 8000, subtype="FLOAT")
    for name in ("plain.nii", "packed.nii.gz"):
        nibabel.save(nibabel.Nifti1Image(stack, np.eye(4)), folder / name)
    np.save(folder / "stack.npy", stack)
    tifffile.imwrite(folder / "shaped.tif", stack)
    tifffile.imwrite(folder / "zipped.tif", stack, compression="zlib", metadata=None)
    tifffile.imwrite(folder / "imagej.tif", voxels(3, 2, 6, 5), imagej=True, metadata={"axes": "ZCYX"})
    pages = [Image.fromarray(page) for page in voxels(3, 12, 10)]
    pages[0].save(folder / "lzw.tif", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for name in ("slice.png", "slice.jpg"):
        pages[0].save(folder / name)
    save(enhanced(stack, range(5), [2] * 5), folder / "enhanced.dcm")
    packed = dicom(stack)
    packed.compress(pydicom.uid.RLELossless, generate_instance_uid=False)
    save(packed, folder / "rle.dcm")
    deflated = dicom(stack)
    deflated.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    save(deflated, folder / "deflated.dcm")
    files = [(path, path) for path in sorted(folder.iterdir())]
    return [*files, (series(folder / "series", range(4), name="IM{}") / "IM3", folder / "series")]


def oversized_files(folder):
    """Small or sparse files whose headers promise many gigabytes."""
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 100))
    (folder / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with (folder / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (9999,) * 3})
    save(dicom(voxels(2, 4, 4), Rows=60000, Columns=60000), folder / "huge.dcm")
    tifffile.imwrite(folder / "huge.tif", voxels(8, 8), compression="zlib", metadata=None)
    with tifffile.TiffFile(folder / "huge.tif", mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(100_000)
    Image.new("L", (1, 1)).save(folder / "huge.png")
    content = bytearray((folder / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 90_000, 90_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (folder / "huge.png").write_bytes(content)
    content = bytearray(sound_file(folder / "huge.flac", noise(100)).read_bytes())
    content[22:26] = b"\xff" * 4
    (folder / "huge.flac").write_bytes(content)
    sound_file(folder / "resampled.wav", noise(700_000), 16)
    sound_file(folder / "one_hertz.wav", noise(100), 1)
    return sorted(folder.iterdir())


def read(path):
    audio = path.suffix in AUDIO
    source = Clip(lambda: open_recording(path, None, 16000), 16000, Segment()) if audio else open_volume(path, None)
    return source.shape, source.read()


def outcome(path, whole=None):
    """The reason for which a file is refused, "read", or a fault. `whole` is what it must equal if read."""
    faulthandler.dump_traceback_later(30, exit=True)
    try:
        shape, array = read(path)
    except SampleError as error:
        return error.reason if path.name in error.cause else f"FAULT: no path in {error}"
    except MissingExtraError:
        return "needs a codec"
    except Exception as error:
        return f"FAULT: {error!r}"
    finally:
        faulthandler.cancel_dump_traceback_later()
    if array.shape != shape:
        return f"FAULT: shape {array.shape}, not {shape}"
    return "read" if whole is None or np.array_equal(array, whole) else "FAULT: other data"


def damaged(content, rng):
    """The content truncated, or with a few bytes changed, most often in the header; and whether truncated."""
    if rng.random() < 0.3:
        return content[: rng.integers(len(content))], True
    changed = bytearray(content)
    reach = min(len(content), rng.choice([64, 512, len(content)]))
    for place in rng.integers(reach, size=rng.integers(1, 4)):
        changed[place] = rng.choice([0, 255, changed[place] ^ 1 << rng.integers(8), rng.integers(256)])
    return changed, False


def run(count, folder):
    (folder / "sound").mkdir()
    (folder / "huge").mkdir()
    files, oversized = sound_files(folder / "sound"), oversized_files(folder / "huge")
    wholes = [read(path)[1] for _, path in files]
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + HEADROOM,) * 2)
    descriptors = process.num_fds()
    report = {"oversized": {path.name: outcome(path) for path in oversized}, "damaged": {}}
    for seed, ((target, path), whole) in enumerate(zip(files, wholes)):
        content, rng, counts = target.read_bytes(), np.random.default_rng(seed), Counter()
        for _ in range(count):
            changed, truncated = damaged(content, rng)
            target.write_bytes(changed)
            # An Ogg stream that stops between two pages is a shorter clip, and nothing tells it from one.
            counts[outcome(path, whole if truncated and path.suffix != ".ogg" else None)] += 1
        report["damaged"][path.name] = counts
    report["descriptors left open"] = process.num_fds() - descriptors
    return report


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        text = json.dumps(run(int(sys.argv[1]), Path(scratch)), indent=1)
    print(text)
    sys.exit("FAULT" in text)
