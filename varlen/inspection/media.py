"""Whether a column's values are media files. A file is one if a reader opens it, whatever its name."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from varlen.errors import SampleError
from varlen.inspection.values import Shape, array_shape
from varlen.io.audio.clips import open_recording
from varlen.io.images.files import File, MemoryFile, format_of
from varlen.io.images.volumes import open_volume
from varlen.io.npy import open_npy
from varlen.io.paths import resolve

# Only for a file that is missing or does not open: by this it is still known to be a file, and not a text.
_MEDIA_NAME = re.compile(
    r"(?!\w+://).{0,999}\.(wav|flac|og[ga]|opus|mp[34]|m4a|aac|wma|aiff?|sph|webm|avi|mov|mkv|nii(\.gz)?|dcm|tiff?|png"
    r"|jpe?g|bmp|webp|gif|np[yz]|mh[ad]|nrrd|h5|pt)\s*",
    re.IGNORECASE,
).fullmatch
_FIRST_TRIES = 20  # values that must all fail to open before the column counts as no media
_OPENED = 200  # files of a column whose headers are read; later ones are taken to be like them
_SEARCHES = 3  # values that are sought in sub-folders
_FOLDERS = 50


class MediaProbe:
    """Looks at the values of one column in turn.

    Attributes:
        last: the shape of the last file that opened.
        template: what turns a value into its file's path, such as `wavs/{}.wav`.
        fault: why the first file that did not open did not.
    """

    def __init__(self, root: Path | None) -> None:
        self.root, self._tries = root, 0
        self.last: Shape | None = None
        self.template, self.fault = "{}", ""

    def shape_of(self, value: object) -> Shape | None:
        """The shape of the media that a string, bytes, mapping or list of strings stands for, if it does."""
        self._tries += 1
        first = value[0] if isinstance(value, list | tuple) else value
        is_file = isinstance(first, str) and bool(_MEDIA_NAME(first))
        if self._tries <= (_OPENED if self.last or is_file else _FIRST_TRIES):
            try:
                if shape := self._open(value):
                    self.last = shape
                    return shape
            except SampleError as error:
                is_file = is_file or (error.reason != "missing_file" and isinstance(first, str) and "." in first)
                self.fault = self.fault or (error.cause if is_file else "")
        return Shape(self.last.type) if self.last else Shape("unreadable") if is_file else None

    def _open(self, value: object) -> Shape | None:
        if isinstance(value, Mapping):  # as `datasets` holds a file
            held = value.get("bytes") or value.get("path")
            return self._open(held) if value.keys() <= {"bytes", "path"} and held else None
        if isinstance(value, bytes):
            return _open_file(MemoryFile(value, "the file in memory"))
        if isinstance(value, list | tuple):
            return self._open_list(value)
        text = str(value)
        if len(text) > 1000 or "\n" in text or "\0" in text or not text.strip("./\\ "):
            return None
        if not self.last and self._tries <= _SEARCHES:
            self._search(text)
        return _open_file(resolve(self.template.replace("{}", text), self.root))

    def _open_list(self, paths: Sequence[str]) -> Shape | None:
        first = _open_file(resolve(paths[0], self.root)) if paths[0].strip("./\\ ") else None
        if first is None or first.type == "audio":
            return first and Shape("clips", (len(paths),))
        with contextlib.suppress(SampleError):
            return Shape("stack", open_volume(paths, self.root).shape)
        return Shape("images", (len(paths), *first.sizes))

    def _search(self, text: str) -> None:
        """Find the recording that a bare name or id stands for, as in LJSpeech (`wavs/ID.wav`) and Common Voice."""
        root = self.root
        if root is None or not re.fullmatch(r"(?=.*[0-9.])[\w.-]{4,200}", text) or os.path.exists(root / text):
            return
        for folder in ["", *sorted(next(os.walk(root), ("", []))[1])[:_FOLDERS]]:
            exact = root / folder / text
            for path in [exact] if os.path.isfile(exact) else sorted(exact.parent.glob(f"{glob.escape(text)}.*")):
                with contextlib.suppress(SampleError):
                    open_recording(path, None, 16000)
                    self.template = (f"{folder}/{{}}" if folder else "{}") + path.name[len(text) :]
                    return


def _open_file(file: File) -> Shape:
    form = "folder" if isinstance(file, Path) and file.is_dir() else format_of(file)
    if form == "npy" and isinstance(file, Path):
        array = open_npy(file)
        return array_shape(array.shape, array.dtype.kind == "f")
    if form is not None:
        try:
            stack = open_volume(file, None)
            is_picture = len(stack) == 1 and form in ("picture", "tiff")
            return Shape("picture" if is_picture else "video" if stack.is_video else "stack", stack.shape)
        except SampleError:
            if form != "video":  # an MP4 file may hold only sound
                raise
    clip = open_recording(file if isinstance(file, Path) else file.open("rb").read(), None, 16000)
    return Shape("audio", seconds=len(clip) / clip.rate, channels=clip.channels)
