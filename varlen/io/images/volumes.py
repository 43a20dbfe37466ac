"""Image stacks from a file, a folder of slices or a list of slice files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from varlen.errors import SampleError, brief
from varlen.io.guards import check_volume, corrupt, decoding, named
from varlen.io.images import dicom, nifti, pictures, tiff
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.io.source import Source, Steps

__all__ = ["open_npy", "open_volume"]

_SUFFIXES = {
    "nifti": nifti.SUFFIXES,
    "dicom": dicom.SUFFIXES,
    "tiff": tiff.SUFFIXES,
    "npy": (".npy",),
    "picture": pictures.SUFFIXES,
}
_DIGITS = re.compile(r"([0-9]+)")


def open_volume(value: Any, root: Path | None) -> Source:
    """The stack that a path or a list of paths names, as [S, H, W] or [S, C, H, W]. Only headers are read.

    Values keep their stored dtype unless the file asks for them to be rescaled.
    """
    if isinstance(value, (str, os.PathLike)):
        path = resolve(value, root)
        return _open_folder(path) if path.is_dir() else _open_file(path)
    if not isinstance(value, (list, tuple, np.ndarray)) or not len(value):
        raise SampleError(f"found {brief(value)}. Give a path, or a list of slice files", "wrong_type")
    for item in value:
        if not isinstance(item, (str, os.PathLike)):
            raise SampleError(f"found {brief(item)} among slice files. Give paths only", "wrong_type")
    paths = sorted((resolve(item, root) for item in value), key=_natural)
    return _open_slices(paths, [_format(path) for path in paths], paths[0].parent, whole=False)


def _format(path: Path) -> str | None:
    """A file's format by its first bytes, else by its name. DICOM files often have no extension."""
    with decoding(path, "an image"), path.open("rb") as file:
        head = file.read(132)
    name = path.name.lower()
    by_name = next((form for form, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)
    if head[128:] == b"DICM" or (by_name is None and dicom.is_dicom(head)):
        return "dicom"
    if by_name == "nifti":
        return by_name
    if head.startswith(tiff.MAGIC):
        return "tiff"
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "picture"
    return "npy" if head.startswith(b"\x93NUMPY") else by_name


def _natural(path: Path) -> tuple[list[Any], str]:
    """A key that puts `2` before `10`."""
    parts = _DIGITS.split(str(path.with_suffix("")).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(path)


def _open_file(path: Path) -> Source:
    form = _format(path)
    if form == "nifti":
        return nifti.Nifti(path)
    if form == "dicom":
        return dicom.Dicom([path], path)
    if form == "tiff":
        return tiff.Tiff(path)
    if form != "npy":
        return pictures.Picture(path)
    stack = open_npy(path)
    if len(stack.shape) not in (3, 4):
        raise SampleError(f"{named(path)} has shape {stack.shape}. Save [S, H, W] or [S, C, H, W]", "wrong_shape")
    return stack


def _open_folder(folder: Path) -> Source:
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
    return _open_slices(slices, [formats[path] for path in slices], folder, whole=True)


def _open_slices(paths: list[Path], formats: list[str | None], origin: Path, whole: bool) -> Source:
    if "dicom" not in formats:
        return _Slices(paths, formats, origin)
    if set(formats) - {"dicom", None}:
        raise SampleError(
            f"the slices in {named(origin)} mix DICOM with other formats. Keep one stack's files together", "wrong_type"
        )
    return dicom.Dicom(paths, origin, whole)


class _Slices(Source):
    """One file for each slice, of which only those taken are decoded."""

    def __init__(self, paths: Sequence[Path], formats: Sequence[str | None], origin: Path) -> None:
        self._files: list[Any] = []
        shapes = []
        for path, form in zip(paths, formats):
            file, shape = _open_slice(path, form)
            self._files.append(file)
            shapes.append(shape)
            if shape != shapes[0]:
                raise SampleError(
                    f"{named(path)} has shape {shape}, and {paths[0].name!r} has {shapes[0]}. "
                    "Give slices of one size and colour mode, with no other picture among them",
                    "wrong_shape",
                )
        self._dtype = np.result_type(*{file.dtype for file in self._files})
        self.shape = (len(paths), *shapes[0])
        check_volume(origin, self.shape, self._dtype)

    def take(self, steps: Steps) -> np.ndarray:
        places = np.arange(len(self))[steps]
        out = np.empty((len(places), *self.shape[1:]), self._dtype)
        for target, place in zip(out, places):
            target[...] = self._files[place].read().reshape(target.shape)
        return out


def _open_slice(path: Path, form: str | None) -> tuple[Source, tuple[int, ...]]:
    """A file that holds one slice, and that slice's shape."""
    file = open_npy(path) if form == "npy" else tiff.Tiff(path, True) if form == "tiff" else _open_file(path)
    stack = (1, *file.shape) if form == "npy" else file.shape
    if stack[0] != 1 or len(stack) not in (3, 4):
        raise SampleError(
            f"{named(path)} has shape {file.shape}, not that of one slice. Give a volume's path by itself",
            "wrong_shape",
        )
    return file, stack[1:]
