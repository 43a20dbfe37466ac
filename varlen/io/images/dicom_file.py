"""One DICOM file, by pydicom: where each of its frames lies, and what its stored numbers mean."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from varlen._util.extras import require
from varlen._util.limits import VOLUME_BYTES
from varlen.errors import MissingExtraError
from varlen.io.guards import check_size, check_volume, check_whole, corrupt, decoding, named, unsupported
from varlen.io.images.files import File, MemoryFile
from varlen.io.images.views import inverted, rescaled

if TYPE_CHECKING:
    from pydicom import Dataset

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_DEFLATED = "1.2.840.10008.1.2.1.99"


class Frame:
    """Frame number `place` of a file whose numbers are `stored` in that dtype. `indices` is as for `Opener`.

    Attributes:
        seekable: whether it is worth reading, and can be read, without the file's other frames.
        spacing: between rows, and between columns.
        dtype: the narrowest that loses nothing: the stored one, float32 for CT's whole numbers, or float64.
        white: the highest value, where the numbers are a plain picture's.
    """

    def __init__(self, path: File, dataset: Dataset, place: int, stored: np.dtype, indices: bool) -> None:
        # An enhanced file holds each fact by frame, or in a group for all frames.
        own, shared = dataset.get("PerFrameFunctionalGroupsSequence"), dataset.get("SharedFunctionalGroupsSequence")
        groups = ([own[place]] if own else []) + ([shared[0]] if shared else [])

        def numbers(sequence: str, key: str, count: int) -> tuple[float, ...] | None:
            for holder in [*(group.get(sequence)[0] for group in groups if group.get(sequence)), dataset]:
                if (value := holder.get(key)) is not None and value != "":
                    found = tuple(map(float, value if count > 1 else [value]))
                    if len(found) != count or not all(map(math.isfinite, found)):
                        raise corrupt(path, f"gives its {key} as {found}")
                    return found
            return None

        def factor(key: str, default: float) -> float:
            return (numbers("PixelValueTransformationSequence", key, 1) or [default])[0]

        self.path, self.place, self.series = path, place, str(dataset.get("SeriesInstanceUID", ""))
        has_others = int(dataset.get("NumberOfFrames") or 1) > 1
        self.seekable = has_others and bool(dataset.preamble) and dataset.file_meta.TransferSyntaxUID != _DEFLATED
        self.number = int(number) if isinstance(number := dataset.get("InstanceNumber"), int) else None
        self.position = numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        self.orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        self.spacing = numbers("PixelMeasuresSequence", "PixelSpacing", 2)
        offsets = dataset.get("GridFrameOffsetVector")  # a dose grid has one position, and an offset by frame
        if self.position and self.orientation and place and offsets:
            depth = float(offsets[place]) - float(offsets[0])
            self.position = tuple(self.position + depth * np.cross(self.orientation[:3], self.orientation[3:]))

        self._first, self._table, bits = _lookup_table(dataset, indices)
        self._inverted_bits = bits if dataset.get("PhotometricInterpretation") == "MONOCHROME1" else 0
        if stored.kind == "f" and dataset.get("PhotometricInterpretation") == "MONOCHROME1":
            raise unsupported(path, "stores floats as MONOCHROME1, with no range to invert. Save it as MONOCHROME2")
        scale = (factor("RescaleSlope", 1), factor("RescaleIntercept", 0)) if self._table is None else (1.0, 0.0)
        if (dose := factor("DoseGridScaling", 1)) not in (1, scale[0]):  # some writers give it as the slope too
            if scale != (1, 0):
                raise unsupported(path, "has both a DoseGridScaling and another rescaling. Remove the wrong one")
            scale = (dose, 0.0)
        self._scale, self.dtype = scale, stored if self._table is None else self._table.dtype
        if scale != (1, 0):
            largest = abs(scale[0]) * 256**stored.itemsize + abs(scale[1])
            self.dtype = np.dtype(np.float32 if scale[0] % 1 == scale[1] % 1 == 0 and largest <= 2**24 else np.float64)
        self.white = 2**bits - 1 if self.dtype.kind == "u" else 0
        channels = 3 if self._table is not None and self._table.ndim == 2 else int(dataset.SamplesPerPixel)
        self.shape = (*([channels] if channels > 1 else []), int(dataset.Rows), int(dataset.Columns))

    def values(self, stored: np.ndarray) -> np.ndarray:
        """What the frame's numbers, as pydicom has decoded them, stand for."""
        if self._table is not None:
            stored = self._table.take(stored.astype(np.int64) - self._first, axis=0, mode="clip")
        stored = np.moveaxis(stored, 2, 0) if stored.ndim == 3 else stored
        return rescaled(inverted(stored, self._inverted_bits), *self._scale, dtype=self.dtype)


def read_frames(path: File, skip_others: bool, indices: bool) -> list[Frame]:
    """What the header says of each frame. With `skip_others`, a DICOMDIR, a report or the like has none."""
    with decoding(path, "DICOM"):
        _check_inflated_size(path)
        dataset = _read(path, defer_size=1024)
        key = next((key for key in _PIXELS if key in dataset), None)
        if key is None:
            kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
            is_other = kind and (kind.is_private or ("Storage" in kind.name and "Image" not in kind.name))
            if skip_others and is_other and len(dataset) and "Rows" not in dataset:
                return []
            raise corrupt(path, "has no pixel data: it is truncated, or is not an image")
        if "MOSAIC" in (dataset.get("ImageType") or ()):
            raise unsupported(path, "is a Siemens mosaic of many slices. Convert the series to NIfTI, as dcm2niix does")
        count = int(dataset.get("NumberOfFrames") or 1)
        dtype = _pydicom().pixels.utils.pixel_dtype(dataset, key != _PIXELS[0])
        check_volume(path, (count, dataset.SamplesPerPixel, dataset.Rows, dataset.Columns), dtype)
        _check_pixels(path, dataset, dataset.get_item(key, keep_deferred=True), count)
        return [Frame(path, dataset, place, dtype.newbyteorder("="), indices) for place in range(count)]


def decode(frames: Sequence[Frame]) -> list[np.ndarray]:
    """The values of some frames of one file."""
    path, places = frames[0].path, [frame.place for frame in frames]
    with decoding(path, "DICOM"), path.open("rb") as file:
        stored = _pydicom().pixels.iter_pixels(file if frames[0].seekable else _read(path), indices=places)
        return [frame.values(pixels) for frame, pixels in zip(frames, stored, strict=True)]


def _pydicom() -> Any:
    return require("pydicom", "image", "Reading DICOM")


def _read(path: File, defer_size: int | None = None) -> Dataset:
    source = path.open("rb") if isinstance(path, MemoryFile) else str(path)  # deferred values are read by name
    dataset = _pydicom().dcmread(source, force=True, defer_size=defer_size)
    if "TransferSyntaxUID" not in dataset.file_meta:  # an old file, without the meta header
        dataset.file_meta.TransferSyntaxUID = _pydicom().uid.ExplicitVRLittleEndian
    return dataset


def _lookup_table(dataset: Dataset, indices: bool) -> tuple[int, np.ndarray | None, int]:
    """The stored number of a palette's or modality LUT's first entry, its entries, and the bits of the values."""
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR" and not indices:
        entries, first, _ = dataset.RedPaletteColorLookupTableDescriptor
        colours = _pydicom().pixels.apply_color_lut(np.arange(first, first + (entries or 2**16)), dataset)[:, :3]
        return first, (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), 8  # as RGB has
    if dataset.get("ModalityLUTSequence"):
        entries, first, bits = dataset.ModalityLUTSequence[0].LUTDescriptor
        return first, _pydicom().pixels.apply_modality_lut(np.arange(first, first + (entries or 2**16)), dataset), bits
    return 0, None, int(dataset.get("BitsStored") or 0)


def _check_pixels(path: File, dataset: Dataset, element: Any, count: int) -> None:
    """That the pixels are all there, or, if compressed, that something installed can decode them."""
    pixels, syntax = _pydicom().pixels, dataset.file_meta.TransferSyntaxUID
    if syntax.is_compressed:
        if not (decoder := pixels.get_decoder(syntax)).is_available:
            raise MissingExtraError(
                f"{named(path)} has pixels compressed as {syntax.name}, which pydicom needs a plugin for. "
                f"Install one of: {'; '.join(decoder.missing_dependencies)}"
            )
        if not 0 < 8 * count <= path.stat().st_size:  # each frame takes an item's tag at the least
            raise corrupt(path, f"is too small for the {count:,} frames that it promises")
        return
    promised = pixels.utils.get_expected_length(dataset)
    if not 0 < promised <= element.length < promised + max(promised // count, 2):
        raise corrupt(path, f"has {element.length:,} bytes of pixels, and its header promises {promised:,}")
    if syntax != _DEFLATED:
        check_whole(path, element.value_tell + promised)


def _check_inflated_size(path: File) -> None:
    """pydicom inflates a deflated file whole to read its header, so its size is counted first."""
    with path.open("rb") as file:
        head = file.read(1024)
        if _DEFLATED.encode() not in head:
            return
        file.seek(144 + int.from_bytes(head[140:144], "little"))  # the end of the meta header
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (piece := file.read(1 << 14)):
            size += len(inflater.decompress(piece))
            check_size(VOLUME_BYTES, f"the start of {named(path)}, inflated,", size)
