"""The stack that a value stands for: a file in any form, a folder or list of slices, or a library's image."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from varlen._util.arrays import as_array
from varlen.errors import SampleError, brief
from varlen.io.audio.segments import Segment
from varlen.io.guards import check_volume, corrupt, decoding, named, unsupported
from varlen.io.images import dicom, nifti, pictures, tiff, video
from varlen.io.images.files import SUFFIXES, File, MemoryFile, format_of
from varlen.io.images.geometry import AxisTurn
from varlen.io.images.stack import Stack
from varlen.io.in_memory import is_instance
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.io.source import Steps

_KEYS = ("bytes", "image", "path", "url", "image_url", "base64")  # where a mapping holds its file
_DIGITS = re.compile(r"([0-9]+)")
_SLICE_FORMATS = ("picture", "tiff", "npy")
_SLICE_SUFFIXES = tuple(suffix for form in _SLICE_FORMATS for suffix in SUFFIXES[form])


class Opener(NamedTuple):
    """Opens values as `[S, H, W]` or `[S, C, H, W]`, reading only headers.

    Values keep their stored dtype unless the file asks for them to be rescaled.

    Attributes:
        root: where relative paths start.
        channels_last: where arrays and `.npy` files have their channels, which they do not say themselves.
        indices: a palette gives its indices, as a mask needs, instead of its colours.
        segment: the part of a video to take, with all its frames or `fps` a second.
        axis: the slices' axis in an array or a `.npy` file.
    """

    root: Path | None = None
    channels_last: bool | None = None
    indices: bool = False
    segment: Segment = Segment()
    fps: float | None = None
    axis: int = 0

    def stack(self, value: Any) -> Stack | None:
        """None for an array, a tensor or nested lists, which may be anything until a transform has had them."""
        value = self._resolved(_unwrapped(value))
        if isinstance(value, Path) and value.is_dir():
            return self._replace(root=value)._folder(value)
        if isinstance(value, File) or is_instance(value, "PIL.Image", "Image"):
            return self._file(value, as_slice=False)
        if is_instance(value, "nibabel.analyze", "AnalyzeImage"):
            return nifti.nifti_stack(value)
        if not isinstance(value, list | tuple) or not value or isinstance(value[0], list | tuple):
            return None
        return self._list(value)

    def slice(self, value: Any) -> Stack:
        """One picture, in any form, as a stack of one slice."""
        value = self._resolved(_unwrapped(value))
        if isinstance(value, File) or is_instance(value, "PIL.Image", "Image"):
            if len(stack := self._file(value, as_slice=True)) == 1:
                return stack
            raise SampleError(
                f"{named(value)} has {len(stack)} slices or frames where one slice, or one picture, is expected. Give "
                "a volume or video by itself, in a field of kind: image. For volumes as channels, set key: [t1, t2]",
                "wrong_shape",
            )
        if not isinstance(value, list | tuple) and not hasattr(value, "shape"):
            message = "expected a picture: a path, a file's bytes, a PIL image, an array or a tensor"
            raise SampleError(f"found {brief(value)}; {message}", "wrong_type")
        return self.array(as_array(value), as_slice=True)

    def array(self, array: np.ndarray, as_slice: bool = False, name: str = "the array") -> Stack:
        """A view of a whole stack, or of one slice, with its slices first and its channels second."""
        stack, axis = (array[None], 0) if as_slice else (array, self.axis)
        if stack.ndim not in (3, 4) or not -stack.ndim <= axis < stack.ndim:
            wanted = "one picture, [H, W] or [C, H, W]" if as_slice else "[S, H, W] or [S, C, H, W], with S along axis"
            raise SampleError(f"{name} has the shape {array.shape}; expected {wanted}", "wrong_shape")
        if axis := axis % stack.ndim:
            stack = np.moveaxis(stack, axis, 0)
        if stack.ndim == 4:  # the way back counts the axes without that of the channels
            stack, axis = (np.moveaxis(stack, -1, 1), min(axis, 2)) if self.channels_last else (stack, max(axis - 1, 0))
        return Stack.of(stack, from_file=AxisTurn.to_front(axis), in_memory=True)

    def _resolved(self, value: Any) -> Any:
        return resolve(value, self.root) if isinstance(value, str | os.PathLike) else value

    def _file(self, file: Any, as_slice: bool) -> Stack:
        """A file or a PIL image, as a viewer shows it."""
        match format_of(file) if isinstance(file, File) else "picture":
            case "nifti":
                return nifti.open_nifti(file)
            case "dicom":
                return dicom.open_series([file], file, self.indices)
            case "npy":
                return self._npy(file, as_slice)
            case "tiff":
                return tiff.open_tiff(file, as_slice, self.indices)
            case "video":
                return video.open_video(file, self.segment, self.fps)
        return pictures.open_picture(file, self.indices)

    def _npy(self, file: File, as_slice: bool) -> Stack:
        stack_of = partial(self.array, as_slice=as_slice, name=named(file))
        if isinstance(file, MemoryFile):
            with decoding(file, "a .npy array"):
                return stack_of(as_array(np.load(file.open("rb"))))
        stored = open_npy(file)
        header = stack_of(np.broadcast_to(np.zeros((), stored.dtype), stored.shape))  # all but the values
        return header.but(crop=lambda *box: stored.select(lambda array: stack_of(array).crop(*box)), held=())

    def _list(self, given: Sequence[Any]) -> Stack:
        """Paths go in the order of their names, and anything else as it is given."""
        items = [_unwrapped(each, f"slice {at}") for at, each in enumerate(given)]
        if isinstance(given[0], str | os.PathLike) and not isinstance(items[0], MemoryFile):
            for stray in (each for each in items if not isinstance(each, str | os.PathLike)):
                raise SampleError(f"found {brief(stray)} in a list of slice files. Give paths only", "wrong_type")
            items = sorted(map(os.fspath, items), key=_natural)
        if "dicom" not in (formats := set(self._formats(items))):
            return self._slices(items)
        files = list(map(self._resolved, items))
        origin = files[0].parent if isinstance(files[0], Path) else "the list"
        if formats - {"dicom", None}:
            raise unsupported(origin, "mixes DICOM with other formats. List the files of one stack only")
        return dicom.open_series(files, origin, self.indices)

    def _folder(self, folder: Path) -> Stack:
        """The slices directly in a folder. Hidden files, subfolders and files of other kinds are skipped."""
        with decoding(folder, "a folder"), os.scandir(folder) as entries:
            # A broken link stays in, to be reported.
            names = [each.name for each in entries if each.is_file() or not os.path.exists(each)]
        names = sorted((name for name in names if not name.startswith(".")), key=_natural)
        formats = dict(zip(names, self._formats(names)))
        slices = [name for name in names if formats[name] in _SLICE_FORMATS]
        series = [name for name in names if formats[name] == "dicom"]
        if 0 < len(series) < len(slices):  # fewer pictures than that are previews
            raise unsupported(folder, "mixes DICOM with other formats. Give each stack a folder of its own")
        if not (series or slices):
            raise SampleError(
                f"the folder {named(folder)} holds no DICOM or picture slices. "
                "Give the folder that they are directly in, or the file of a volume or video",
                "missing_file",
            )
        for name in (name for name in names if formats[name] is None):
            if _DIGITS.sub("0", name) in {_DIGITS.sub("0", each) for each in series or slices}:
                raise corrupt(folder / name, "is named like the slices beside it, but is not an image")
        if series:
            return dicom.open_series([folder / name for name in series], folder, self.indices, whole=True)
        return self._slices(slices)

    def _formats(self, items: Sequence[Any]) -> list[str | None]:
        """Each item's format. Names that pictures have are believed, unless the first such file is DICOM."""

        def look_at(item: Any) -> str | None:
            return format_of(file) if isinstance(file := self._resolved(item), File) else "picture"

        believed = [isinstance(item, str) and item.lower().endswith(_SLICE_SUFFIXES) for item in items]
        if any(believed) and look_at(items[believed.index(True)]) == "dicom":
            return list(map(look_at, items))
        return ["picture" if is_believed else look_at(item) for item, is_believed in zip(items, believed)]

    def _slices(self, items: Sequence[Any]) -> Stack:
        """A slice for each item. Of names, only the first and the kept are opened."""
        first = self.slice(items[0])

        def name(at: int) -> str:
            return repr(str(items[at])) if isinstance(items[at], str | Path) else f"slice {at}"

        @cache
        def opened(at: int) -> Stack:
            own = self.slice(items[at]) if at else first
            # Arrays of several dtypes hold numbers on one scale. Pictures of several depths do not.
            if own.shape != first.shape or (own.alpha is not None and own.white != first.white):
                raise SampleError(
                    f"{name(at)} is {own.dtype} {own.shape[1:]}, and {name(0)} is {first.dtype} {first.shape[1:]}. "
                    "Give slices of one size, depth and colour mode, with no other picture among them",
                    "wrong_shape",
                )
            return own

        def crop(steps: Steps, *plane: Steps) -> np.ndarray:
            numbers = np.arange(len(items))[steps].tolist()
            check_volume(f"the slices from {name(0)} on", (len(numbers), *first.shape[1:]), dtype)
            return np.concatenate(
                [opened(at).crop(slice(0, 1), *plane) for at in numbers] or [first.crop(steps, *plane)]
            )

        known = list(map(opened, range(1 if isinstance(items[0], str) else len(items))))
        dtype, held = np.result_type(*{each.dtype for each in known}), tuple(each for own in known for each in own.held)
        white = 0 if first.alpha is None else first.white  # for arrays, that of the dtype that holds them all
        return Stack((len(items), *first.shape[1:]), dtype, crop, first.alpha, white, held=held)


def open_volume(value: object, root: Path | None) -> Stack:
    """The stack that a path or a list of paths names."""
    stack = Opener(root).stack(value)
    if stack is None:
        raise SampleError(f"found {brief(value)}. Give a path, or a list of slice files", "wrong_type")
    return stack


def picture_in(mapping: Mapping[str, object]) -> object:
    """What a message's part, or a value of the `datasets` library, holds as its picture; None if nothing."""
    return next((mapping[key] for key in _KEYS if mapping.get(key) is not None), None)


def _unwrapped(value: Any, name: str = "the file in memory") -> Any:
    """The value with every form of a file's content as a `MemoryFile`, and every form of a list as a list."""
    if is_instance(value, "pyarrow", "Scalar"):
        return _unwrapped(value.as_py(), name)
    if isinstance(value, Mapping) and (held := picture_in(value)) is not None:
        return _unwrapped(f"data:,{held}" if isinstance(held, str) and held is value.get("base64") else held, name)
    if isinstance(value, str) and value.startswith("data:"):
        with decoding(name, "base64"):
            value = base64.b64decode(value.partition(",")[2])
    if isinstance(value, bytes | bytearray | memoryview):
        return MemoryFile(bytes(value), name)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OU":
        return value.tolist()  # as pandas holds a list
    return _file_behind(value, name) if is_instance(value, "PIL.ImageFile", "ImageFile") else value


def _file_behind(image: Any, name: str) -> Any:
    """The file of a PIL image that is not decoded yet, or holds less than its file does. Otherwise the image."""
    has_pages = image.format == "TIFF" and image.is_animated
    untouched = image.tile and not image.decoderconfig and not image.tell()  # as `Image.open` left it
    if not has_pages and not (untouched and image.format in (*pictures.FORMATS, "TIFF")) and not _lost_its_depth(image):
        return image
    if os.path.isfile(image.filename):
        return Path(os.fsdecode(image.filename)).absolute()
    with decoding(name, "a picture"):
        if image.fp is None:  # turning the page brings the file back
            image.seek(0 if image.tell() else 1)
        image.fp.seek(0)
        return MemoryFile(image.fp.read(), name)


def _lost_its_depth(image: Any) -> bool:
    """Whether Pillow may have changed the bits of this image's file in decoding it, and nobody has drawn on it."""
    if image.format not in ("PNG", "PPM") or image.mode in ("1", "P", "I;16") or not os.path.isfile(image.filename):
        return False
    with suppress(OSError), pictures.pillow().open(image.filename, formats=[image.format]) as again:
        return again.tile[0][3] != again.mode and (again.size, again.tobytes()) == (image.size, image.tobytes())
    return False


def _natural(name: str) -> tuple[list[int | str], str]:
    """A key that puts `2` before `10`."""
    parts: list[Any] = _DIGITS.split((name.rpartition(".")[0] or name).casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name
