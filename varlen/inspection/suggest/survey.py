"""One pass over the data that notes, for each column, what its values are like."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from varlen.errors import SampleError
from varlen.inspection.suggest import names
from varlen.io.images import dicom, nifti, pictures, tiff
from varlen.io.images.volumes import open_volume
from varlen.io.tables.rows import fold
from varlen.recipe.keys import Key

MOST_NAMES = 1000
_AUDIO = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
_IMAGE = (*dicom.SUFFIXES, *nifti.SUFFIXES, *pictures.SUFFIXES, *tiff.SUFFIXES)
_TRIES = 50  # strings of a column that must all fail to be folders or files before the rest are not tried


def items(sample: Any) -> Iterable[tuple[Key | None, Any]]:
    """A sample's keys and values. A bare value has the key None."""
    if isinstance(sample, Mapping):
        return sample.items()
    if isinstance(sample, tuple):
        return zip(getattr(sample, "_fields", range(len(sample))), sample)
    if dataclasses.is_dataclass(sample):
        return [(field.name, getattr(sample, field.name)) for field in dataclasses.fields(sample)]
    if hasattr(sample, "__dict__") and not isinstance(sample, torch.Tensor | np.ndarray):
        return [(key, value) for key, value in vars(sample).items() if not key.startswith("_")]
    return [] if sample is None else [(None, sample)]


class Survey:
    """What one column holds.

    Its `form` is the commonest of: int, float, string, audio, image, chat, words, ints, floats, frames, other.
    """

    def __init__(self, key: Key | None, root: Path | None) -> None:
        self.key = key
        self.word = fold(key) if isinstance(key, str) else ""
        self.forms: Counter[str] = Counter()
        self.blank = 0  # empty strings
        self.names: set[Any] = set()  # distinct values, or items of lists, up to just over MOST_NAMES
        self.symbols: set[str] = set()
        self.step = 1  # the most numbers in one step
        self.planes: set[tuple[int, ...]] = set()
        self._lengths = array("i")  # -1 where a row has no length
        self._root = root

    @property
    def form(self) -> str:
        """Whole numbers give way to any floats beside them, so that no cast loses a value."""
        form = self.forms.most_common(1)[0][0] if self.forms else "other"
        wider = {"int": "float", "ints": "floats"}.get(form, form)
        return wider if self.forms[wider] else form

    def lengths(self, rows: int) -> np.ndarray:
        self._lengths.extend([-1] * (rows - len(self._lengths)))
        return np.array(self._lengths)

    def add(self, row: int, value: Any) -> None:
        if value is None:
            return
        form, length = self._look(value)
        if form:
            self.forms[form] += 1
        else:
            self.blank += 1
        if row > len(self._lengths):
            self._lengths.extend([-1] * (row - len(self._lengths)))
        self._lengths.append(length)

    def _note(self, values: Iterable[Any]) -> None:
        if len(self.names) <= MOST_NAMES:
            self.names.update(values)

    def _look(self, value: Any) -> tuple[str, int]:
        """The value's form, or nothing for one that is empty, and its length."""
        if isinstance(value, str | os.PathLike):
            return self._string(os.fsdecode(value))
        if isinstance(value, int | np.integer | np.bool_):
            return "int", -1
        if isinstance(value, float | np.floating):
            value = float(value)
            return "int" if value % 1 == 0 and abs(value) < 2**53 else "float", -1
        if isinstance(value, np.ndarray | torch.Tensor):
            return self._array(value)
        if isinstance(value, list | tuple):
            return self._list(value) if value else ("", 0)
        if isinstance(value, bytes):
            return "audio" if value.startswith((b"RIFF", b"fLaC", b"OggS", b"ID3")) else "other", -1
        if isinstance(value, Mapping):  # as `datasets` holds audio
            held = [self._look(value["bytes"])[0]] if isinstance(value.get("bytes"), bytes) else []
            named = str(value.get("path")).lower().endswith(_AUDIO)
            return "audio" if named or held == ["audio"] or "array" in value else "other", -1
        return "audio" if hasattr(value, "get_all_samples") else "other", -1

    def _string(self, text: str) -> tuple[str, int]:
        if not text:
            return "", 0
        self._note([text[:200]])
        end = text[-12:].rstrip().lower()
        if end.endswith(_AUDIO):
            return "audio", -1
        named = end.endswith(_IMAGE)
        # A class's name is often that of a folder, too.
        if named or self.forms["image"] or (self.forms["string"] < _TRIES and not names.LABEL(self.word)):
            with contextlib.suppress(SampleError):
                if text.strip("./\\ "):
                    return self._stack(open_volume(text, self._root).shape)
        if named:
            return "image", -1
        self.symbols.update(text)
        return "string", len(text)

    def _stack(self, shape: tuple[int, ...]) -> tuple[str, int]:
        self.step = max(self.step, math.prod(shape[1:]))
        self.planes.add(tuple(shape[-2:]))
        return "image", shape[0]

    def _array(self, value: np.ndarray | torch.Tensor) -> tuple[str, int]:
        floats = value.is_floating_point() if isinstance(value, torch.Tensor) else value.dtype.kind == "f"
        if value.ndim == 0 or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"):
            return self._look(value.tolist())
        if value.ndim == 1:
            return "floats" if floats else "ints", len(value)
        if value.ndim in (3, 4):
            return self._stack(tuple(value.shape))
        self.step = max(self.step, math.prod(value.shape[1:]))
        return "frames", len(value)

    def _list(self, value: list[Any] | tuple[Any, ...]) -> tuple[str, int]:
        types, first = set(map(type, value)), value[0]
        if types <= {int, bool}:
            return "ints", len(value)
        if types <= {int, float}:
            return "floats", len(value)
        if types == {str}:
            if all(item.lower().endswith(_IMAGE) for item in value):
                with contextlib.suppress(SampleError):
                    return self._stack(open_volume(value, self._root).shape)
                return "other", -1
            self._note(value)
            return "words", len(value)
        if isinstance(first, Mapping):
            return "chat" if "role" in first and "content" in first else "other", -1
        if len(value) == 2 and hasattr(first, "__len__") and type(value[1]) is int and value[1] >= 1000:
            return "audio", -1
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            if (numbers := np.asarray(value)).dtype.kind in "biuf":
                return self._array(numbers)
        return "other", -1
