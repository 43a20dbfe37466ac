"""Multi-page TIFF files, by tifffile, read page by page."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen.errors import MissingExtraError, SampleError
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, named
from varlen.io.source import Source, Steps

SUFFIXES = (".tif", ".tiff")
MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DESCRIPTION = 270  # the tag
_PILLOW_CODECS = ("LZW", "JPEG", "CCITTRLE", "CCITTFAX3", "CCITTFAX4")


class Tiff(Source):
    """A slice for each page, thumbnails aside. Colours, and the other axes of a hyperstack, are channels.

    With `as_slice`, the file is one slice among others, and what its metadata says of a stack is ignored.
    """

    def __init__(self, path: Path, as_slice: bool = False) -> None:
        self._path = path
        self._start: int | None = None  # of the pixels, where only the first of many pages has a header
        with decoding(path, "TIFF"), self._open() as file:
            pages = self._pages(file)
            first = pages[0]
            if first.dtype is None or not first.size:
                raise corrupt(path, "has a page without a size or a pixel type")
            self.dtype: np.dtype = first.dtype
            check_volume(path, (len(pages), *first.shape), self.dtype)
            for page in pages:
                self._check_page(page, first)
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
            self._planes &= slices == 1
            if self._planes:
                slices, channels = channels, 1
            self.shape = (slices, channels, height, width) if channels > 1 else (slices, height, width)
            check_volume(path, self.shape, self.dtype)

    def take(self, steps: Steps) -> np.ndarray:
        numbers = self._grid if self._planes else self._grid[steps]
        separate, depth, height, width, interleaved = self._page_shape
        out = np.empty((numbers.size, interleaved, separate, depth, height, width), self.dtype)
        with decoding(self._path, "TIFF"), self._open() as file:
            for place, number in enumerate(numbers.ravel().tolist()):
                out[place] = np.moveaxis(self._decode(file, number).reshape(self._page_shape), -1, 0)
        return out.reshape(self.shape)[steps] if self._planes else out.reshape(len(numbers), *self.shape[1:])

    def _open(self) -> Any:
        return require("tifffile", "image", "Reading TIFF").TiffFile(self._path)

    def _pages(self, file: Any) -> list[Any]:
        """The full-size pages. tifffile only logs a broken chain of pages, so its end is checked here."""
        pages, seen = [], set()
        for page in file.pages:
            if page.offset in seen:
                raise corrupt(self._path, "has pages that run in a circle")
            seen.add(page.offset)
            pages.append(page.aspage())
        file.filehandle.seek(file.pages.next_page_offset)
        (following,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
        if following or not pages or len(pages) != len(file.pages):
            raise corrupt(self._path, f"is truncated or damaged: it breaks off after {len(pages)} pages")
        return [page for page in pages if not page.is_reduced] or pages

    def _check_description(self, file: Any, page: Any) -> None:
        """OME keeps its axes at the file's end. If they are cut off, tifffile drops the tag and reads on."""
        form, handle = file.tiff, file.filehandle
        handle.seek(page.offset)
        (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
        codes = np.frombuffer(handle.read(count * form.tagsize), f"{file.byteorder}u2")[:: form.tagsize // 2]
        if _DESCRIPTION in codes and _DESCRIPTION not in page.tags:
            raise corrupt(self._path, "is truncated or damaged: the description of its axes is lost")

    def _is_one_stack(self, file: Any, pages: list[Any]) -> bool:
        """False for pages that were appended bit by bit, which make a stack just as they come."""
        sizes = [series.size for series in file.series if not series.keyframe.is_reduced]
        if len(sizes) > 1 and (file.is_ome or sum(sizes) != len(pages) * pages[0].size):
            raise SampleError(
                f"{named(self._path)} holds {len(sizes)} series. Save each to a file of its own", "wrong_shape"
            )
        return len(sizes) == 1

    def _arrange(self, file: Any, first: Any, count: int) -> np.ndarray:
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
        axis = axes.index("Z") if "Z" in axes else next((i for i, name in enumerate(axes) if name != "C"), 0)
        return np.moveaxis(np.reshape(numbers, sizes), axis, 0).reshape(sizes[axis], -1)

    def _check_page(self, page: Any, first: Any) -> None:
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

    def _decode(self, file: Any, number: int) -> np.ndarray:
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


def _pillow_is_exact(page: Any) -> bool:
    """Whether Pillow decodes this page to its stored values: it narrows, inverts or turns some others."""
    dtypes = ("uint8",) if page.samplesperpixel > 1 else ("uint8", "uint16", "int16", "int32", "float32")
    return (
        getattr(page.compression, "name", None) in _PILLOW_CODECS
        and page.dtype.name in dtypes
        and page.bitspersample == 8 * page.dtype.itemsize
        and (page.parent.byteorder == "<" or page.dtype.kind == "u")
        and page.photometric in (1, 2, 3, 6)  # black is zero, RGB, palette, YCbCr
        and page.axes in ("YX", "YXS")
        and page.tags.valueof("Orientation", 1) == 1
    )
