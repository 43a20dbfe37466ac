"""PNG, JPEG and other single pictures, by Pillow. `shown` is the one place where a colour mode becomes pixels."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import dropwhile
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, named, unsupported
from varlen.io.images.files import File
from varlen.io.images.geometry import AxisTurn
from varlen.io.images.stack import Stack

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's other formats include one that runs Ghostscript. The last two need a recent Pillow or a plugin.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")
ORIENTATION = 274  # the tag, in EXIF and in TIFF
_SHOWN = dict.fromkeys(("P", "CMYK", "YCbCr", "HSV", "LAB", "RGBX"), "RGB") | {"PA": "RGB", "RGBa": "RGB", "La": "L"}
_WITH_ALPHA = {"1": "LA", "L": "LA", "RGB": "RGBA"}
_JPEG_END = b"\xff\xd9"
_PNG_METADATA = (b"XML:com.adobe.xmp", b"Raw profile type exif")  # how the text chunks start that may hold a turn
_HAS_IMAGECODECS = find_spec("imagecodecs") is not None  # Pillow alone is enough for ordinary pictures


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "image", "Reading a picture")


def upright(stack: Stack, orientation: object) -> Stack:
    """The stack as a viewer shows it, given its orientation tag."""
    axes = (0, 2, 1) if orientation in (5, 6, 7, 8) else (0, 1, 2)
    return stack.turned(AxisTurn(axes, (False, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7))))


def shown_mode(image: Image, indices: bool) -> str:
    if indices and image.mode in ("1", "L", "P", "PA"):
        return image.mode[0]
    mode = _SHOWN.get(image.mode, image.mode)
    return _WITH_ALPHA.get(mode, mode) if image.has_transparency_data else mode


def shown(image: Image, indices: bool) -> np.ndarray:
    """The image's pixels in its `shown_mode`, as `[H, W]` or `[H, W, C]`."""
    mode = shown_mode(image, indices)
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels  # Pillow's true is the byte 255


def open_picture(picture: File | Image, indices: bool) -> Stack:
    """One upright slice, with the numbers that the file stores: grey or RGB, and then alpha if it has any."""
    file = picture if isinstance(picture, File) else None
    origin = file or "the PIL image"
    with _opened(picture, origin) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a photo and its preview
            message = "is an animation. Save it as a video or a TIFF, or its frames in a folder"
            raise SampleError(f"{named(origin)} {message}", "wrong_shape")
        form, mode = (image.format, image.mode), pillow("ImageMode").getmode(shown_mode(image, indices))
        white, decoder = _own_depth(file, image) if file else (0, None)
        # Pillow has no mode for grey and alpha of 16 bits, and widens a deep PGM.
        bands = 2 if decoder and image.tile[0][3] == "LA;16B" else len(mode.bands)
        dtype = np.min_scalar_type(white) if white else np.dtype(np.uint16 if form == ("PPM", "I") else mode.typestr)
        shape = (1, *([bands] if bands > 1 else []), image.height, image.width)
        check_volume(origin, shape, dtype)
        if file and image.format == "PNG" and _ends_with_metadata(file):
            image.load()
        # A PNG's own `getexif` would decode every picture, in search of what only a few have.
        orientation = pillow().Image.getexif(image).get(ORIENTATION)

    def pixels() -> np.ndarray:
        if file and form == ("JPEG", "RGB") and (quick := _quick_jpeg(file)) is not None:
            return quick
        if file and form[0] == "PNG":
            with _opened(file, origin) as image:
                image.verify()  # decoding alone skips a PNG's checksums
        with _opened(picture, origin) as image:
            if file and decoder:
                codecs = require("imagecodecs", "image", "Reading a picture of over 8 bits")
                return getattr(codecs, decoder)(file.read_bytes())
            if file and _ends_early(file, image):
                raise corrupt(file, "is truncated: its pixels end before the height that its header gives")
            stored = shown(image, indices)
        return np.rint(stored * (white / np.iinfo(dtype).max)) if white else stored

    def decode(_: list[int]) -> list[np.ndarray]:
        return [np.moveaxis(pixels(), -1, 0) if bands > 1 else pixels()]

    return upright(Stack.of_file(origin, shape, dtype, decode, alpha=mode.mode.endswith("A"), white=white), orientation)


@contextmanager
def _opened(picture: File | Image, origin: object) -> Iterator[Any]:
    module, options = pillow(), pillow("ImageFile")
    # Other libraries set this for the whole process, and a truncated file would then come out in part.
    before, options.LOAD_TRUNCATED_IMAGES = options.LOAD_TRUNCATED_IMAGES, False
    with decoding(origin, "a picture, a scan or a video"):
        try:
            if isinstance(picture, File):
                module.init()
                with picture.open("rb") as stream:
                    yield module.open(stream, formats=[name for name in FORMATS if name in module.OPEN])
            else:
                yield picture
        except module.DecompressionBombError as error:
            cause = f"{named(origin)} is over Pillow's limit of {2 * module.MAX_IMAGE_PIXELS:,} pixels"
            raise SampleError(f"{cause}. To read it anyway, raise PIL.Image.MAX_IMAGE_PIXELS", "too_large") from error
        finally:
            options.LOAD_TRUNCATED_IMAGES = before


def _own_depth(file: File, image: Any) -> tuple[int, str | None]:
    """The file's white where Pillow would change its numbers, and else 0.

    Where Pillow only stretches them, that is undone. Where it would lose bits, a function of imagecodecs is named.
    """
    codec, _, _, layout = image.tile[0] if image.tile else [""] * 4
    if image.format == "PNG":
        deep = layout.endswith(";16B") and image.mode.startswith("RGB")
        return (65535, "png_decode") if deep else ({"L;2": 3, "L;4": 15}.get(layout, 0), None)
    if image.format == "PPM" and image.mode != "F" and isinstance(layout, tuple) and codec != "raw":
        if layout[-1] > 255 and image.mode != "I":
            raise unsupported(file, "has colours of over 8 bits, which Pillow reads only in part. Save it as PNG")
        return layout[-1], None
    if image.format == "JPEG2000":
        content = file.read_bytes()
        depth = content[content.index(b"\xff\x4f\xff\x51") + 42] + 1  # of the first component, in the SIZ marker
        if depth > 16:
            raise unsupported(file, "is a JPEG 2000 of signed numbers or of over 16 bits. Save it as TIFF")
        if depth != 8:
            return 2**depth - 1, "jpeg2k_decode"
    return 0, None


def _quick_jpeg(file: File) -> np.ndarray | None:
    """Pillow's pixels, by the same libjpeg but without its copies. None if they may not be whole."""
    if not _HAS_IMAGECODECS:
        return None
    with decoding(file, "JPEG"):
        content = file.read_bytes()
        pixels = require("imagecodecs", "image", "Reading JPEG").jpeg8_decode(content, outcolorspace="RGB")
    return pixels if content.endswith(_JPEG_END) and not _is_blank(pixels[-1, -1]) else None


def _ends_early(file: File, image: Any) -> bool:
    """Where the data ends early but in good order, Pillow leaves the rest blank: 0 in PNG, and 128 in JPEG."""
    if image.format == "PNG":
        channels, _, bits = image.tile[0][3].rstrip("B").partition(";")
        row_bits = image.width * len(channels) * int(bits or (1 if channels == "1" else 8))
        if all(row.any() for row in np.asarray(image.crop((0, max(image.height - 2, 0), *image.size)))):
            return False
        with file.open("rb") as stream:
            data = b"".join(stream.read(size) for name, size in _chunks(file, stream) if name == b"IDAT")
        least = image.height * (1 + -(-row_bits // 8))
        return len(zlib.decompressobj().decompress(data, least)) < least
    if image.format not in ("JPEG", "MPO") or not _is_blank(image.getpixel((-1, -1))):
        return False
    # A whole picture is the same whatever stands before its end marker.
    content = file.read_bytes()
    end = content.rfind(_JPEG_END)
    with pillow().open(io.BytesIO(content[:end] + b"\x55" * 4096 + content[end:]), formats=["JPEG"]) as longer:
        return longer.tobytes() != image.tobytes()


def _is_blank(pixel: object) -> bool:
    return bool(abs(np.array(pixel, int) - 128).max() <= 1)


def _chunks(file: File, stream: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """The name and size of each of a PNG's chunks, while `stream` is at its data."""
    start, name = 8, b""
    while name != b"IEND":
        stream.seek(start)
        if len(head := stream.read(8)) < 8:
            check_whole(file, start + 8)
        size, name = int.from_bytes(head[:4], "big"), head[4:]
        yield name, size
        start += size + 12


def _ends_with_metadata(file: File) -> bool:
    """Whether a PNG has EXIF or XMP after its pixels, where Pillow finds them only by decoding."""
    with file.open("rb") as stream:
        later = dropwhile(lambda chunk: chunk[0] != b"IDAT", _chunks(file, stream))
        return any(name == b"eXIf" or stream.read(21).startswith(_PNG_METADATA) for name, _ in later)
