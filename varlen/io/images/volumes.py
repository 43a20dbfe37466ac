"""Image stacks from a file, a folder of slices or a list of slice files."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from varlen.errors import SampleError, brief
from varlen.io.guards import check_volume, corrupt, decoding, named
from varlen.io.images import dicom, nifti, pictures, tiff
from varlen.io.images.stack import SliceList, Stack
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.io.source import Steps

SUFFIXES = {
    "nifti": nifti.SUFFIXES,
    "dicom": dicom.SUFFIXES,
    "tiff": tiff.SUFFIXES,
    "npy": (".npy",),
    "picture": pictures.SUFFIXES,
}
_DIGITS = re.compile(r"([0-9]+)")


def open_volume(value: object, root: Path | None, channels_last: bool = False) -> Stack:
    """The stack that a path or a list of paths names, as [S, H, W] or [S, C, H, W]. Only headers are read.

    Values keep their stored dtype unless the file asks for them to be rescaled. `channels_last` describes
    `.npy` files, whose header does not say where the channels are.
    """
    if isinstance(value, (str, os.PathLike)):
        path = resolve(value, root)
        return _open_folder(path, channels_last) if path.is_dir() else _open_file(path, _format(path), channels_last)
    if not isinstance(value, (list, tuple, np.ndarray)) or not len(value):
        raise SampleError(f"found {brief(value)}. Give a path, or a list of slice files", "wrong_type")
    for item in value:
        if not isinstance(item, (str, os.PathLike)):
            raise SampleError(f"found {brief(item)} among slice files. Give paths only", "wrong_type")
    paths = sorted((resolve(item, root) for item in value), key=_natural)
    return _open_slices(paths, [_format(path) for path in paths], paths[0].parent, channels_last, whole=False)


def open_single_picture(value: str | os.PathLike[str], root: Path | None, channels_last: bool) -> Stack:
    """A file that holds one picture, as a stack of one slice. A palette gives its colours."""
    path = resolve(value, root)
    form = _format(path)
    if form == "npy":
        return _NpyStack(path, channels_last, as_slice=True)
    return pictures.open_picture(path, colours=True) if form == "picture" else _open_file(path, form, channels_last)


def _format(path: Path) -> str | None:
    """A file's format by its first bytes, else by its name. DICOM files often have no extension."""
    with decoding(path, "an image"), path.open("rb") as file:
        head = file.read(132)
    name = path.name.lower()
    by_name = next((form for form, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)
    if head[128:] == b"DICM" or (by_name is None and dicom.is_dicom(head)):
        return "dicom"
    if by_name == "nifti":
        return by_name
    if head.startswith(tiff.MAGIC):
        return "tiff"
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "picture"
    return "npy" if head.startswith(b"\x93NUMPY") else by_name


def _natural(path: Path) -> tuple[list[int | str], str]:
    """A key that puts `2` before `10`."""
    parts = _DIGITS.split(str(path.with_suffix("")).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(path)


def _open_file(path: Path, form: str | None, channels_last: bool) -> Stack:
    if form == "nifti":
        return nifti.open_nifti(path)
    if form == "dicom":
        return dicom.DicomSeries([path], path)
    if form == "tiff":
        return tiff.open_tiff(path)
    return _NpyStack(path, channels_last) if form == "npy" else pictures.open_picture(path)


def _open_folder(folder: Path, channels_last: bool) -> Stack:
    """The slices directly in a folder. Hidden files, subfolders and files of other kinds are passed over."""
    with decoding(folder, "a folder"):
        # A broken link stays in, to be reported.
        paths = [path for path in folder.iterdir() if path.is_file() or not path.exists()]
    formats = {path: _format(path) for path in sorted(paths, key=_natural) if not path.name.startswith(".")}
    slices = [path for path, form in formats.items() if form not in (None, "nifti")]
    series = [path for path in slices if formats[path] == "dicom"]
    if 2 * len(series) >= len(slices):
        slices = series  # the rest are previews
    if not slices:
        raise SampleError(
            f"the folder {named(folder)} holds no DICOM or picture slices. "
            "Give the folder that they are directly in, or a volume's file",
            "missing_file",
        )
    patterns = {_DIGITS.sub("0", path.name) for path in slices}
    for path, form in formats.items():
        if form is None and _DIGITS.sub("0", path.name) in patterns:
            raise corrupt(path, "is named like the slices beside it, but is not an image")
    return _open_slices(slices, [formats[path] for path in slices], folder, channels_last, whole=True)


def _open_slices(paths: list[Path], formats: list[str | None], origin: Path, channels_last: bool, whole: bool) -> Stack:
    if "dicom" not in formats:
        slices = [_open_slice(path, form, channels_last) for path, form in zip(paths, formats)]
        stack = SliceList(slices, list(map(named, paths)))
        check_volume(origin, stack.shape, stack.dtype)
        return stack
    if set(formats) - {"dicom", None}:
        raise SampleError(
            f"the slices in {named(origin)} mix DICOM with other formats. Keep one stack's files together", "wrong_type"
        )
    return dicom.DicomSeries(paths, origin, whole)


class _NpyStack(Stack):
    """A `.npy` file that holds a stack or, `as_slice`, one slice of a stack."""

    def __init__(self, path: Path, channels_last: bool, as_slice: bool = False) -> None:
        self._file = open_npy(path)
        self._stored = shape = (1, *self._file.shape) if as_slice else self._file.shape
        if len(shape) not in (3, 4):
            remedy = "Save a slice as [H, W] or [C, H, W]" if as_slice else "Save [S, H, W] or [S, C, H, W]"
            raise SampleError(f"{named(path)} has shape {self._file.shape}. {remedy}", "wrong_shape")
        self._axes = (0, 3, 1, 2) if channels_last and len(shape) == 4 else tuple(range(len(shape)))
        self.shape, self.dtype = tuple(shape[axis] for axis in self._axes), self._file.dtype

    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        return self._file.select(
            lambda array: array.reshape(self._stored).transpose(self._axes)[..., rows, columns][steps]
        )


def _open_slice(path: Path, form: str | None, channels_last: bool) -> Stack:
    if form == "npy":
        return _NpyStack(path, channels_last, as_slice=True)
    stack = tiff.open_tiff(path, as_slice=True) if form == "tiff" else _open_file(path, form, channels_last)
    if len(stack) != 1:
        raise SampleError(
            f"{named(path)} has shape {stack.shape}, not that of one slice. Give a volume's path by itself. "
            "To join volumes as channels, give each a key of its own: key: [t1, t2]",
            "wrong_shape",
        )
    return stack
