"""Multi-page TIFF files, by tifffile, read page by page."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.extras import require
from varlen.errors import MissingExtraError, SampleError
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, named
from varlen.io.images.pictures import ORIENTATION, upright
from varlen.io.images.stack import Stack
from varlen.io.images.views import inverted, rescaled
from varlen.io.source import Steps

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

SUFFIXES = (".tif", ".tiff")
MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PHOTOMETRIC, _DESCRIPTION = 262, 270  # tags
_PILLOW_CODECS = ("LZW", "JPEG", "CCITTRLE", "CCITTFAX3", "CCITTFAX4")


def open_tiff(path: Path, as_slice: bool = False) -> Stack:
    """An upright stack. With `as_slice`, the file is one slice of a stack, whatever its metadata says of the rest."""
    stack = _TiffStack(path, as_slice)
    return upright(stack, stack.orientation)


class _TiffStack(Stack):
    """A slice for each page, thumbnails aside. Colours, and the other axes of a hyperstack, are channels."""

    def __init__(self, path: Path, as_slice: bool) -> None:
        self._path = path
        self._start: int | None = None  # of the pixels, where only the first of many pages has a header
        with decoding(path, "TIFF"), self._open() as file:
            pages = self._pages(file)
            first = pages[0]
            if first.dtype is None or not first.size:
                raise corrupt(path, "has a page without a size or a pixel type")
            self.dtype = first.dtype
            check_volume(path, (len(pages), *first.shape), self.dtype)
            for page in pages:
                self._check_page(page, first)
            self.orientation = int(first.tags.valueof(ORIENTATION, 1))
            self._inverted_bits = first.bitspersample if self._white_is_zero(file, first) else 0
            self._scale = self._calibration(file)
            separate, depth, height, width, interleaved = self._page_shape = first.shaped
            described = not as_slice and (file.is_shaped or file.is_imagej or file.is_ome)
            self._grid = np.array([[page.index] for page in pages])  # page numbers, [slices, channels]
            if not as_slice:
                self._check_description(file, first)
            if described and self._is_one_stack(file, pages):
                self._grid = self._arrange(file, first, len(pages))
            slices, channels = len(self._grid), self._grid.shape[1] * separate * interleaved * depth
            # tifffile saves a stack of three or four slices as the colour planes of one page.
            self._planes = described and file.is_shaped and first.axes != "YXS" and file.series[0].ndim == 3
            self._planes = self._planes and slices == 1 and file.series[0].axes != "CYX"
            if self._planes:
                slices, channels = channels, 1
            self.shape = (slices, channels, height, width) if channels > 1 else (slices, height, width)
            check_volume(path, self.shape, self.dtype)

    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        numbers = self._grid if self._planes else self._grid[steps]
        separate, depth, height, width, interleaved = self._page_shape
        out = np.empty((numbers.size, interleaved, separate, depth, height, width), self.dtype)
        with decoding(self._path, "TIFF"), self._open() as file:
            for place, number in enumerate(numbers.ravel().tolist()):
                out[place] = np.moveaxis(self._decode(file, number).reshape(self._page_shape), -1, 0)
        stack = out.reshape(self.shape)[steps] if self._planes else out.reshape(len(numbers), *self.shape[1:])
        kept = stack[..., rows, columns]
        return rescaled(inverted(kept, self._inverted_bits) if self._inverted_bits else kept, *self._scale)

    def _white_is_zero(self, file: TiffFile, page: TiffPage) -> bool:
        """ImageJ uses this tag for a display setting, and tifffile for every boolean array. Those stay as stored."""
        if page.photometric != 0 or _PHOTOMETRIC not in page.tags or file.is_imagej:
            return False
        if self.dtype.kind == "f":
            raise SampleError(
                f"{named(self._path)} stores floats as WhiteIsZero, with no range to invert them in. "
                "Save it as BlackIsZero",
                "wrong_type",
            )
        return not (self.dtype == bool and page.software.startswith("tifffile"))

    def _calibration(self, file: TiffFile) -> tuple[float, float]:
        """The slope and intercept of ImageJ's calibration, which is also how it stores signed 16-bit values."""
        metadata = file.imagej_metadata or {}
        if "cf" not in metadata:
            return 1, 0
        if metadata["cf"] != 0:
            raise SampleError(
                f"{named(self._path)} has an ImageJ calibration that is not a straight line. "
                "Convert it to 32-bit in ImageJ, which applies the calibration",
                "wrong_type",
            )
        return float(metadata["c1"]), float(metadata["c0"])

    def _open(self) -> TiffFile:
        return require("tifffile", "image", "Reading TIFF").TiffFile(self._path)

    def _pages(self, file: TiffFile) -> list[TiffPage]:
        """The full-size pages. tifffile only logs a broken chain of pages, so its end is checked here."""
        pages, seen = [], set()
        for page in file.pages:
            if page.offset in seen:
                raise corrupt(self._path, "has pages that run in a circle")
            seen.add(page.offset)
            pages.append(page.aspage())
        file.filehandle.seek(file.pages.next_page_offset or 0)
        (following,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
        if following or not pages or len(pages) != len(file.pages):
            raise corrupt(self._path, f"is truncated or damaged: it breaks off after {len(pages)} pages")
        return [page for page in pages if not page.is_reduced] or pages

    def _check_description(self, file: TiffFile, page: TiffPage) -> None:
        """OME keeps its axes at the file's end. If they are cut off, tifffile drops the tag and reads on."""
        form, handle = file.tiff, file.filehandle
        handle.seek(page.offset)
        (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
        codes = np.frombuffer(handle.read(count * form.tagsize), f"{file.byteorder}u2")[:: form.tagsize // 2]
        if _DESCRIPTION in codes and _DESCRIPTION not in page.tags:
            raise corrupt(self._path, "is truncated or damaged: the description of its axes is lost")

    def _is_one_stack(self, file: TiffFile, pages: list[TiffPage]) -> bool:
        """False for pages that were appended bit by bit, which make a stack just as they come."""
        sizes = [series.size for series in file.series if not series.keyframe.is_reduced]
        if len(sizes) > 1 and (file.is_ome or sum(sizes) != len(pages) * pages[0].size):
            raise SampleError(
                f"{named(self._path)} holds {len(sizes)} series. Save each to a file of its own", "wrong_shape"
            )
        return len(sizes) == 1

    def _arrange(self, file: TiffFile, first: TiffPage, count: int) -> np.ndarray:
        """The page numbers of a stack that ImageJ, OME or tifffile's own metadata describes."""
        series = file.series[0]
        check_volume(self._path, series.shape, self.dtype)
        promised = max(series.size // first.size, (file.imagej_metadata or {}).get("images", 0))
        if count == 1 and promised > 1 and first.is_final:
            self._start = first.dataoffsets[0]
            check_whole(self._path, self._start + promised * first.nbytes)
            numbers = list(range(promised))
        else:
            numbers = [page.index for page in series.pages if page is not None and page.parent is file]
            if not len(numbers) == count == promised:
                raise corrupt(self._path, f"has {count} pages, and its metadata promises {promised}")
        outer = series.ndim - first.ndim
        sizes, axes = series.shape[:outer], series.axes[:outer]
        if outer < 1 or math.prod(sizes) != len(numbers):
            return np.array(numbers)[:, None]
        if set(axes) == {"C"}:
            return np.array(numbers)[None]
        axis = axes.index("Z") if "Z" in axes else next(at for at, name in enumerate(axes) if name != "C")
        return np.moveaxis(np.reshape(numbers, sizes), axis, 0).reshape(sizes[axis], -1)

    def _check_page(self, page: TiffPage, first: TiffPage) -> None:
        if (page.shaped, page.dtype) != (first.shaped, first.dtype):
            raise SampleError(
                f"page {page.index + 1} of {named(self._path)} is {page.dtype} {page.shape}, and page 1 is "
                f"{first.dtype} {first.shape}. Save pages of one size and type",
                "wrong_shape",
            )
        pieces = list(zip(page.dataoffsets, page.databytecounts))
        # tifffile would fill what is absent with zeros. Only tiles may be left out on purpose.
        if len(pieces) < math.prod(page.chunked) or not (page.is_tiled or all(map(all, pieces))):
            raise corrupt(self._path, f"lacks some of the pixels of page {page.index + 1}")
        check_volume(self._path, page.chunks, self.dtype)
        check_whole(self._path, max(map(sum, pieces)))

    def _decode(self, file: TiffFile, number: int) -> np.ndarray:
        if self._start is not None:
            size = math.prod(self._page_shape)
            file.filehandle.seek(self._start + number * size * self.dtype.itemsize)
            return file.filehandle.read_array(self.dtype.newbyteorder(file.byteorder), size)
        page = file.pages[number].aspage()
        try:
            return page.asarray(maxworkers=1)
        except (ValueError, ImportError, NotImplementedError) as error:
            if not isinstance(error, ImportError) and "imagecodecs" not in str(error):
                raise
            if not _pillow_is_exact(page):
                raise MissingExtraError(
                    f"{named(self._path)} needs another decoder ({error}): pip install imagecodecs"
                ) from error
        with require("PIL.Image", "image", "Reading TIFF").open(self._path, formats=["TIFF"]) as image:
            image.seek(number)
            return np.asarray(image).astype(self.dtype)


def _pillow_is_exact(page: TiffPage) -> bool:
    """Whether Pillow decodes this page to its stored values: it narrows, inverts or turns some others."""
    dtypes = ("uint8",) if page.samplesperpixel > 1 else ("uint8", "uint16", "int16", "int32", "float32")
    return (
        getattr(page.compression, "name", None) in _PILLOW_CODECS
        and page.dtype is not None
        and page.dtype.name in dtypes
        and page.bitspersample == 8 * page.dtype.itemsize
        and (page.parent.byteorder == "<" or page.dtype.kind == "u")
        and page.photometric in (1, 2, 3, 6)  # black is zero, RGB, palette, YCbCr
        and page.axes in ("YX", "YXS")
        and page.tags.valueof(ORIENTATION, 1) == 1
    )
