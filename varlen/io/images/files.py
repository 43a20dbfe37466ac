"""A file on disk or in memory, and its format."""

from __future__ import annotations

import io
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

from varlen.io.guards import decoding

SUFFIXES = {
    "nifti": (".nii", ".nii.gz", ".hdr", ".img"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "tiff": (".tif", ".tiff"),
    "npy": (".npy",),
    "picture": (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".avif", ".pgm", ".ppm", ".pbm", ".jp2"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
}
_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1")  # these share MP4's container


class MemoryFile:
    """A file's bytes, with as much of `Path` as the readers use. Messages call it `name`."""

    def __init__(self, content: bytes, name: str = "the file in memory") -> None:
        self.content, self.name = content, name

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=len(self.content))


File = Path | MemoryFile


def format_of(file: File) -> str | None:
    """A file's format by its first bytes, else by its name. DICOM files often have no extension."""
    with decoding(file, "an image"), file.open("rb") as stream:
        head = stream.read(348)
    by_name = next((form for form, suffixes in SUFFIXES.items() if file.name.lower().endswith(suffixes)), None)
    if head[128:132] == b"DICM":
        return "dicom"
    if by_name == "nifti":
        return by_name
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")) or head[8:12] in _PICTURE_BRANDS:
        return "picture"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if video_container(head):
        return "video"
    if isinstance(file, MemoryFile) and (head.startswith(b"\x1f\x8b") or b"n+1\0" in head or head[4:8] == b"n+2\0"):
        return "nifti"
    if by_name is None and head[:2] in (b"\x02\0", b"\x08\0") and head[3:4] == b"\0":
        return "dicom"  # an old file, which starts with its first tag
    return by_name


def video_container(head: bytes) -> str | None:
    """FFmpeg's name for the container that starts with these bytes."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return "mov"
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    return "avi" if head[8:12] == b"AVI " else None
