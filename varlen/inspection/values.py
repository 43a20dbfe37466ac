"""The type of one value, judged by its shape. A file is media if a reader opens it, whatever its name."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from varlen.errors import SampleError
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

ValueType = Literal[
    "empty",  # "" or []
    "int",
    "float",
    "string",
    "strings",  # words, class names or whole texts
    "ints",
    "floats",
    "frames",  # [T, ...] numbers
    "audio",
    "picture",
    "stack",  # a scan
    "video",
    "clips",  # a list of audio files
    "images",  # a list of pictures or scans that are not the slices of one stack
    "unreadable",  # the path of a file that no reader opens
    "chat",  # a list of messages
    "message",
    "pairs",  # a question and its answer, for each turn
    "answers",  # texts, each with the character at which it starts
    "spans",  # a start, an end and a label for each
    "record",  # a mapping, whose values are columns under their paths
    "records",
    "other",
]


class Shape(NamedTuple):
    type: ValueType
    sizes: tuple[int, ...] = ()  # the length first; empty where the value has none, or it is not known
    seconds: float = 0.0  # of a recording
    channels: int = 1

    @property
    def extent(self) -> object:
        """What two values that run beside each other share: a duration, a grid in any axes, or a length."""
        if self.type in ("stack", "picture"):
            return sorted(self.sizes[-3:])
        return round(self.seconds, 2) if self.seconds else self.sizes[:1] or object()


def plain(value: Any) -> Any:
    """A NumPy or torch scalar, or an array of strings or objects, in Python's own types."""
    is_scalar = getattr(value, "ndim", None) == 0
    return value.tolist() if is_scalar or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf") else value


def shape_of(value: Any) -> Shape:
    """The shape of a `plain` value. Whether a string names a file is not asked here.

    >>> shape_of([{"role": "user", "content": "Hi"}]).type, shape_of([[0.5, 1.0]] * 3).sizes
    ('chat', (3, 2))
    """
    if isinstance(value, str):
        return Shape("string" if value else "empty", (len(value),))
    if isinstance(value, int | float):
        return Shape("int" if value % 1 == 0 and abs(value) < 2**53 else "float")
    if isinstance(value, np.ndarray | torch.Tensor):
        return array_shape(tuple(value.shape), "float" in str(value.dtype))
    if isinstance(value, list | tuple):
        return _list_shape(value) if value else Shape("empty", (0,))
    if isinstance(value, Mapping):
        if "array" in value and {"sampling_rate", "sample_rate", "path"} & value.keys():
            return Shape("audio")
        return Shape("message" if _is_message(value) else "answers" if _is_answer(value) else "record")
    if hasattr(value, "getbands"):  # a PIL image
        return Shape("picture", (1, len(value.getbands()), *value.size[::-1]))
    return Shape("audio" if hasattr(value, "get_all_samples") else "other")


def array_shape(sizes: tuple[int, ...], floats: bool) -> Shape:
    if len(sizes) > 1:
        return Shape("stack" if len(sizes) in (3, 4) else "frames", sizes)
    return Shape("floats" if floats else "ints", sizes)


def _list_shape(value: Sequence[Any]) -> Shape:
    types, first, sizes = set(map(type, value)), value[0], (len(value),)
    if types <= {int, bool, float}:
        return Shape("floats" if float in types else "ints", sizes)
    if types == {str}:
        return Shape("strings", sizes)
    if all(map(_is_span, value)):
        return Shape("spans", sizes)
    if isinstance(first, Mapping):
        return Shape("chat" if _is_message(first) else "answers" if _is_answer(first) else "records", sizes)
    if hasattr(first, "getbands"):
        return Shape("images", sizes)
    if isinstance(first, list | tuple) and list(map(type, first)) == [str, str]:
        return Shape("pairs", sizes)
    if len(value) == 2 and hasattr(first, "__len__") and type(value[1]) is int and value[1] >= 1000:
        return Shape("audio")  # a waveform and its rate
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if (numbers := np.asarray(value)).dtype.kind in "biuf":
            return array_shape(numbers.shape, numbers.dtype.kind == "f")
    return Shape("other")


def _is_message(value: Mapping[object, object]) -> bool:
    spellings = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}, {"human", "assistant"})
    return any(keys <= value.keys() for keys in spellings)


def _is_answer(value: Mapping[object, object]) -> bool:
    return "answer_start" in value and "text" in value


def _is_span(value: object) -> bool:
    if isinstance(value, Mapping):
        return {"start", "end", "label"} <= value.keys() and type(value["start"]) is int
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int, str]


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
