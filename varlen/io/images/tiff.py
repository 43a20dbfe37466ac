"""Multi-page TIFF files, by tifffile, read page by page."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, named, unsupported
from varlen.io.images.files import File
from varlen.io.images.pictures import ORIENTATION, pillow, shown, upright
from varlen.io.images.stack import Stack
from varlen.io.images.views import inverted, rescaled

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_PHOTOMETRIC, _DESCRIPTION, _XMP = 262, 270, 700  # tags
_RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 2, 3, 5, 6, 8  # values of the first
_PREMULTIPLIED, _ALPHA = 1, 2  # what an extra sample is
_JPEG = (6, 7, 33007, 34892)  # compressions whose decoder turns YCbCr into RGB


def open_tiff(path: File, as_slice: bool, indices: bool) -> Stack:
    """A slice for each page, thumbnails aside. Colours, and the other axes of a hyperstack, are channels.

    With `as_slice`, a file of one page is one slice, whatever its metadata says of the files beside it.
    """
    with _opened(path) as file:
        pages = _pages(path, file)
        first, described = pages[0], None if as_slice and len(pages) == 1 else _described_grid(path, file, pages)
        grid = np.array([[page.index] for page in pages]) if described is None else described
        mode = _colour_mode(path, file, first, indices)
        alpha = first.extrasamples[-1:] in ((_PREMULTIPLIED,), (_ALPHA,))
        inverted_bits, scale = _inverted_bits(path, file, first), _calibration(path, file)
        in_xmp = re.search(r'tiff:Orientation(?:="|>)([1-8])', str(first.tags.valueof(_XMP, "")))
        orientation = first.tags.valueof(ORIENTATION, int(in_xmp[1]) if in_xmp else 1)
        # tifffile saves a stack of three or four slices as the colour planes of one page.
        series = file.series[0] if described is not None and file.is_shaped and len(grid) == 1 and not mode else None
        are_slices = series is not None and series.ndim == 3 and series.axes != "CYX" and first.axes != "YXS"
    separate, depth, height, width, interleaved = first.shaped
    channels = grid.shape[1] * depth * (3 + alpha if mode else separate * interleaved)
    shape = (len(grid), channels, height, width) if channels > 1 else (len(grid), height, width)
    dtype = np.dtype(np.float64 if scale != (1, 0) else np.uint8 if mode else first.dtype)
    white = 2**first.bitspersample - 1 if dtype.kind == "u" and dtype.itemsize < 4 and not mode else 0
    check_volume(path, shape, dtype)
    has_one_header = grid.size > len(pages)

    def decode(numbers: list[int]) -> Iterator[np.ndarray]:
        with _opened(path) as file:
            for row in grid[numbers].tolist():
                planes = np.concatenate([_planes(file, number, mode, has_one_header) for number in row])
                yield rescaled(inverted(planes.reshape(shape[1:]), inverted_bits), *scale)

    stack = Stack.of_file(path, shape, dtype, decode, alpha=alpha, white=white, is_rgb=first.photometric == _RGB)
    if are_slices and channels > 1:
        whole = stack.crop
        stack = stack.but(shape=shape[1:], crop=lambda steps, *plane: whole(slice(1), *plane)[0][steps], alpha=False)
    return upright(stack, orientation)


@contextmanager
def _opened(path: File) -> Iterator[TiffFile]:
    tifffile = require("tifffile", "image", "Reading TIFF")
    with decoding(path, "TIFF"), path.open("rb") as stream, tifffile.TiffFile(stream) as file:
        yield file


def _pages(path: File, file: TiffFile) -> list[TiffPage]:
    """The full-size pages. tifffile only logs a broken chain of pages, and fills in zeros for what a page lacks."""
    by_offset = {}
    for each in file.pages:
        if each.offset in by_offset:
            raise corrupt(path, "has pages that run in a circle")
        by_offset[each.offset] = each.aspage()
    file.filehandle.seek(file.pages.next_page_offset or 0)
    (following,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
    if following or not by_offset or len(by_offset) != len(file.pages):
        raise corrupt(path, f"is truncated or damaged: it breaks off after {len(by_offset)} pages")
    first, *_ = pages = [page for page in by_offset.values() if not page.is_reduced] or list(by_offset.values())
    if first.dtype is None or not first.size:
        raise corrupt(path, "has a page without a size or a pixel type")
    check_volume(path, (len(pages), *first.shape), first.dtype)
    for page in pages:
        if (page.shaped, page.dtype, page.photometric) != (first.shaped, first.dtype, first.photometric):
            raise SampleError(
                f"page {page.index + 1} of {named(path)} is {page.dtype} {page.shape}, and page 1 is "
                f"{first.dtype} {first.shape}. Save pages of one size, type and colour mode",
                "wrong_shape",
            )
        pieces = list(zip(page.dataoffsets, page.databytecounts))
        if len(pieces) < math.prod(page.chunked) or not (page.is_tiled or all(map(all, pieces))):  # tiles may be sparse
            raise corrupt(path, f"lacks some of the pixels of page {page.index + 1}")
        check_volume(path, page.chunks, first.dtype)
        check_whole(path, max(map(sum, pieces)))
    return pages


def _described_grid(path: File, file: TiffFile, pages: list[TiffPage]) -> np.ndarray | None:
    """The page numbers, as `[slices, channels]`, of a stack that ImageJ, OME or tifffile's own metadata describes."""
    first, form, handle = pages[0], file.tiff, file.filehandle
    # OME keeps its axes at the file's end. If they are cut off, tifffile drops the tag and reads on.
    handle.seek(first.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    codes = np.frombuffer(handle.read(count * form.tagsize), f"{file.byteorder}u2")[:: form.tagsize // 2]
    if _DESCRIPTION in codes and _DESCRIPTION not in first.tags:
        raise corrupt(path, "is truncated or damaged: the description of its axes is lost")
    if not (file.is_shaped or file.is_imagej or file.is_ome):
        return None
    sizes = [series.size for series in file.series if not series.keyframe.is_reduced]
    if len(sizes) > 1 and (file.is_ome or sum(sizes) != len(pages) * first.size):
        raise SampleError(f"{named(path)} holds {len(sizes)} series. Save each to a file of its own", "wrong_shape")
    if len(sizes) != 1:
        return None  # pages that were appended bit by bit make a stack just as they come
    series = file.series[0]
    check_volume(path, series.shape, series.dtype)
    promised = max(series.size // first.size, (file.imagej_metadata or {}).get("images", 0))
    if len(pages) == 1 and promised > 1 and first.is_final:  # only the first of many pages has a header
        check_whole(path, first.dataoffsets[0] + promised * first.nbytes)
        numbers = np.arange(promised)
    else:
        numbers = np.array([page.index for page in series.pages if page is not None and page.parent is file])
        if not len(numbers) == len(pages) == promised:
            raise corrupt(path, f"has {len(pages)} pages, and its metadata promises {promised}")
    outer = series.ndim - first.ndim
    shape, axes = series.shape[:outer], series.axes[:outer]
    if outer < 1 or math.prod(shape) != len(numbers):
        return numbers[:, None]
    if set(axes) == {"C"}:
        return numbers[None]
    axis = axes.index("Z" if "Z" in axes else axes.lstrip("C")[0])
    return np.moveaxis(numbers.reshape(shape), axis, 0).reshape(shape[axis], -1)


def _colour_mode(path: File, file: TiffFile, page: TiffPage, indices: bool) -> str | None:
    """Pillow's mode for pages whose numbers are not their colours. In ImageJ a palette is only for display."""
    if page.photometric == _PALETTE:
        return None if indices or file.is_imagej or file.is_ome else "P"
    mode = {_CMYK: "CMYK", _YCBCR: "YCbCr", _LAB: "LAB"}.get(page.photometric)
    if page.photometric == _RGB and page.extrasamples == (_PREMULTIPLIED,):
        mode = "RGBa"
    if mode is None or (mode == "YCbCr" and page.compression in _JPEG):
        return None
    if page.bitspersample != 8 or page.samplesperpixel != pillow().getmodebands(mode):
        raise unsupported(path, f"stores {mode} in a form that Pillow cannot convert. Save it as RGB")
    return mode


def _inverted_bits(path: File, file: TiffFile, page: TiffPage) -> int:
    """0 unless white is zero. ImageJ uses that tag for a display setting, and tifffile for every boolean array."""
    if page.photometric != 0 or _PHOTOMETRIC not in page.tags or file.is_imagej:
        return 0
    if np.issubdtype(page.dtype, np.floating):
        raise unsupported(path, "stores WhiteIsZero floats, with no range to invert. Save it as BlackIsZero")
    return 0 if page.dtype == bool and page.software.startswith("tifffile") else page.bitspersample


def _calibration(path: File, file: TiffFile) -> tuple[float, float]:
    """The slope and intercept of ImageJ's calibration, which is also how it stores signed 16-bit values."""
    metadata = file.imagej_metadata or {}
    if metadata.get("cf", 0) != 0:
        raise unsupported(path, "has a curved ImageJ calibration. Convert it to 32-bit in ImageJ to apply it")
    return (float(metadata["c1"]), float(metadata["c0"])) if "cf" in metadata else (1, 0)


def _planes(file: TiffFile, number: int, mode: str | None, has_one_header: bool) -> np.ndarray:
    """One page as `[channels, H, W]`, in colours if it has a `mode`."""
    page = file.pages[0 if has_one_header else number].aspage()
    if page.compression != 1:
        require("imagecodecs", "image", "Reading a compressed TIFF")
    if has_one_header:
        file.filehandle.seek(page.dataoffsets[0] + number * page.nbytes)
        stored = file.filehandle.read_array(np.dtype(page.dtype).newbyteorder(file.byteorder), page.size)
    else:
        stored = page.asarray(maxworkers=1)
    samples = np.moveaxis(stored.reshape(page.shaped), 0, -1).reshape(-1, page.imagewidth, page.samplesperpixel)
    if mode == "P":
        palette = np.asarray(page.colormap).T
        colours = (palette >> 8 if palette.max() > 255 else palette)[samples[..., 0].astype(np.intp)]
        samples = np.dstack([colours, samples[..., 1:]])
    elif mode:
        samples = shown(pillow().frombytes(mode, samples.shape[1::-1], samples.tobytes()), indices=False)
    return np.moveaxis(samples, -1, 0).reshape(-1, page.imagelength, page.imagewidth)
