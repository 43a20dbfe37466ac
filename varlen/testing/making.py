"""Values of a chosen length for each kind of field. Their content comes from a seed."""

from __future__ import annotations

import bisect
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from varlen._util.arrays import as_array
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.kinds.classes import IGNORED_ID
from varlen.recipe.keys import Each, Key
from varlen.recipe.schema import Field

_PROSE = "a the of and cat sat on mat I it is hello unbelievably tokenization Zürich 用户 🙂 42 3.14 , ? {} ${x} it's"
_LARGEST_ID = 70_000  # past 16 bits
_WHOLE = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")

# The same numbers in every container that a sample may hold them in. A list cannot say what sizes come after an empty
# axis, except that `[]` has no steps.
CONTAINERS: dict[str, Callable[[np.ndarray], Any]] = {
    "list": lambda array: array if 0 in array.shape[1:] else array.tolist(),
    "array": np.array,
    "tensor": torch.tensor,
    "list of arrays": lambda array: array if 0 in array.shape[1:] else list(array),
    "strided array": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed array": lambda array: array[::-1].copy()[::-1],
    "Fortran array": np.asfortranarray,
    "byte-swapped array": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only array": lambda array: np.broadcast_to(array, array.shape),
    "strided tensor": lambda array: torch.from_numpy(CONTAINERS["strided array"](array)),
}

Values = dict[Key | Each, object]  # a sample, or some of it; `Each` stands for one alternative


def whole_range(dtype: str | None) -> tuple[int, int]:
    """The least and the greatest whole number of a dtype. For a float, up to where it holds them all."""
    if "float" in str(dtype):
        most = int(2 / torch.finfo(getattr(torch, str(dtype))).eps)
        return -most, most
    return (0, 1) if dtype == "bool" else (int(np.iinfo(str(dtype)).min), int(np.iinfo(str(dtype)).max))


class Maker:
    """Makes the values of one sample. With the seed 0 they are lists, and strings where those may be."""

    def __init__(self, pipeline: Pipeline, seed: int) -> None:
        self.pipeline = pipeline
        self._plain = seed == 0
        self._random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)

    def pick(self, *options: Any) -> Any:
        return options[0] if self._plain else self._random.choice(options)

    def values(self, field: Field, length: int, step: tuple[int, ...]) -> Values:
        """The field's values by key. A follower's have `length` steps, and a leader's about as many."""
        if field.option("chat"):
            return self._chat(field, length)
        if field.option("parts") or field.option("pair"):
            parts = [part for part in field.option("parts") or () if not part.optional or self.pick(True, False)]
            keys = field.option("pair") or [part.key for part in parts if part.key is not None]
            shares = self._shares(length, len(keys))
            return {key: self._tokens(field, share, words=False) for key, share in zip(keys, shares)}
        if (targets := field.option("targets")) and targets.source is not None:
            ids, is_learned = self._array(field, (length,)), np.arange(length) >= self.pick(length // 2, 0, length)
            answer = is_learned if targets.given is None else np.where(is_learned, ids, IGNORED_ID)
            return {field.sole_key: self._contained(ids), targets.source: self.pick(answer.tolist(), answer)}
        if field.traits.tokenized:
            return {field.sole_key: self._tokens(field, length, words=field.follows is None)}
        if field.traits.audible and not step:
            if isinstance(field.key, tuple):
                return dict.fromkeys(field.key, self._clip(field, length))
            return self._segment(field, length)
        steps = self._array(field, (length, *step))
        value = self._contained(np.moveaxis(steps, 0, field.axis).copy())
        as_slices = field.traits.spatial_axes and isinstance(value, list) and value and hasattr(value[0], "shape")
        return {field.sole_key: list(steps) if as_slices else value}  # `axis` does not apply to a list of slices

    def label(self, field: Field, step: tuple[int, ...]) -> Any:
        if field.dtype is None:
            return self.pick("note", 7, {"id": [1, 2]}, 0.5, ("a", None))
        classes = field.option("classes")
        if field.option("multi"):
            return self._random.sample(classes, self.pick(1, 0, len(classes)))
        label = self._array(field, step)
        if step:
            return self._contained(label)
        return self.pick(*([classes[int(label)]] * 3 if classes else []), label.item(), label[()], torch.tensor(label))

    def spans(self, field: Field, text: str) -> object:
        """Some of the text's words: as one answer for a label, and with a class each for a sequence."""
        words = [word.span() for word in re.finditer(r"\S+", text) if self.pick(True, False)]
        if not field.traits.sequence:
            answers = words[self.pick(0, len(words) // 2) :][:1]
            return {"text": [text[slice(*each)] for each in answers], "answer_start": [start for start, _ in answers]}
        classes = field.option("classes") or ()
        labels = [name.removeprefix("B-") for name in classes if name[1:2] != "-" or name[0] == "B"]
        return [[*span, self._random.choice(labels or [1, 2])] for span in words]

    def marks(self, count: int) -> Any:
        marks = self.numbers.random(count) < self.pick(0.1, 0, 0.4, 1)
        return self.pick(*CONTAINERS.values())(marks)

    def _contained(self, array: np.ndarray) -> Any:
        """`array` in any container, and in any dtype that can carry it."""
        dtypes = ["float64", "float32", "float16"]
        if array.dtype.kind != "f":
            dtypes = [each for each in _WHOLE if np.array_equal(array.astype(each), array)]
        return self.pick(*CONTAINERS.values())(array.astype(self.pick(*dtypes)))

    def _shares(self, total: int, count: int) -> list[int]:
        cuts = [self.pick(total // 2, 0, total, *self._random.choices(range(total + 1), k=4)) for _ in range(count - 1)]
        return np.diff([0, *sorted(cuts), total]).tolist()

    def _array(self, field: Field, shape: tuple[int, ...]) -> np.ndarray:
        """Numbers that the field accepts. Some equal its pad value, which must not pass for padding."""
        counted = field.traits.tokenized or field.option("classes")
        if "float" in str(field.dtype) and not counted and self.pick(True, True, False):
            return np.asarray(self.numbers.normal(scale=10, size=shape))
        tokenizer = self.pipeline.tokenizers.get(field.name)
        low, high = whole_range(field.dtype)
        sizes = (len(field.option("classes") or ()), field.option("vocab_size"), tokenizer and tokenizer.size)
        high = min(high, _LARGEST_ID if counted else 1000, *(size - 1 for size in sizes if size))
        low = 0 if counted or not field.traits.sequence else max(low, -1000)
        array = np.asarray(self.numbers.integers(low, self.pick(high, high, min(high, low + 2)) + 1, shape))
        pad = self.pipeline.fields[field.name].kind.pad
        if pad != IGNORED_ID and low <= pad <= high and self.pick(False, True):
            array[self.numbers.random(shape) < 0.25] = pad
        if ctc := field.option("ctc"):
            blank = ctc.blank_id(field, tokenizer)
            array[array == blank] = blank - 1 if blank else 1
        return array

    def _tokens(self, field: Field, length: int, words: bool) -> Any:
        forms = ["words"] if "word_ids" in field.extras.values() else ["text", "text", "ids", "words"]
        forms = ["text"] if "offsets" in field.extras.values() or field.option("spanned") else forms
        if self.pipeline.tokenizers.get(field.name) and (form := self.pick(*forms)) != "ids":
            text = self._text(field, length)
            if form == "words" and words and not field.traits.holds_labels:
                return text.split()
            if field.follows is None or self._count(field, text) == length:
                return text
        ids = self._array(field, (length,))
        if field.option("classes") and self.pick(True, False):
            return [field.option("classes")[each] for each in ids]
        return self._contained(ids)

    def _count(self, field: Field, text: str) -> int:
        """The text's tokens, or -1 if the tokenizer refuses it."""
        try:
            return len(self.pipeline.tokenizers[field.name].encode([text])[0])
        except SampleError:
            return -1

    def _text(self, field: Field, length: int) -> str:
        """A text of `length` tokens, or of just under where no cut between characters gives that many."""
        alphabet = getattr(field.option("tokenizer"), "alphabet", None)
        pool = list(alphabet) if alphabet else [word + " " for word in _PROSE.split()]
        pool = [piece for piece in pool if self._count(field, piece) > 0]
        text = "".join(self._random.choices(pool, k=length)) if pool else ""
        end = bisect.bisect(range(1, len(text) + 1), length, key=lambda end: self._count(field, text[:end]))
        return text[:end]

    def _chat(self, field: Field, length: int) -> Values:
        """A chat by its keys. Of several parts, the last has the last message and the first the others."""
        roles = self.pick([], [], ["system"]) + ["user", "assistant"] * self.pick(1, 1, 2, 3)
        roles = roles[: self.pick(None, None, None, -1)]
        texts = [self._text(field, share) for share in self._shares(length, len(roles))]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
        if self.pick(False, False, True):
            names = {"user": "human", "assistant": "gpt"}
            messages = [{"from": names.get(role, role), "value": text} for role, text in zip(roles, texts)]
        *others, last = (each.key for each in field.inputs if each.positional)
        made: Values = {key: [] for key in others} | ({others[0]: messages[:-1]} if others else {})
        made[last] = messages[-1:] if others else messages
        for part in (part for part in field.option("parts") or () if part.role and part.key is not None):
            made[part.key] = self._text(field, length // len(made))
        if getattr(self.pipeline.fields[field.name].kind, "model_keys", ()):
            sizes = self.numbers.integers(16, 80, (self.pick(1, 0, 2), 2))
            pictures = [self.numbers.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
            made[field.option("chat_options").images] = pictures
        return made

    def _segment(self, field: Field, length: int) -> Values:
        """A clip, and for a field that reads segments, sometimes the times of its second half."""
        if field.option("file"):
            raise VarlenError(f"field {field.name!r} reads files by name. Give values={{{field.name!r}: STRATEGY}}")
        clip = self._clip(field, length)
        if field.option("offset") is None or field.follows or not isinstance(clip, tuple):
            return {field.sole_key: clip}
        waveform, rate = as_array(clip[0]), clip[1]
        times = {key: len(waveform) / rate for key in map(field.option, ("offset", "duration")) if key is not None}
        return {field.sole_key: (np.concatenate([waveform[::-1], waveform]), rate), **times}

    def _clip(self, field: Field, length: int) -> Any:
        count = length
        if field.clock and length:
            _, hop, extra = field.clock
            count = max(1, length * hop - extra + self.pick(hop // 2, 0, hop - 1))
        # Resampling needs the audio extra, which only a recipe with frames or an input_rate surely has.
        own_rate = field.option("sample_rate")
        bare_rate = field.option("input_rate") or own_rate
        other_rates = [own_rate * 2] if field.option("mfcc") or field.option("mel") else []
        rate = own_rate if field.follows else self.pick(own_rate, bare_rate, *other_rates)
        count = count * rate // own_rate
        swell = np.interp(np.arange(count), np.linspace(0, count, 5), self.numbers.random(5))
        waveform = self.numbers.uniform(-1, 1, count) * swell * self.pick(1, 1, 1, 1e-3, 0)
        if isinstance(channel := field.option("channel"), int) and channel:
            return np.tile(np.resize(waveform, max(count, channel + 2)), (channel + 1, 1)), rate
        if self.pick(False, False, True):
            waveform = self.pick(np.array, CONTAINERS["tensor"])((waveform * 32767).astype(np.int16))
        else:
            waveform = self._contained(waveform)
        bare = [waveform] * 3 if rate == bare_rate else []
        return self.pick(*bare, (waveform, rate), {"array": waveform, "sampling_rate": rate})
