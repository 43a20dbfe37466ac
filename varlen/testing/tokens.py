"""Ids, strings, words, pairs, parts and chats as tokens, with the special tokens that go around them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varlen.errors import SampleError, brief
from varlen.features.tokenizers import PairTemplate, Tokenizer
from varlen.features.tokenizers.chat import open_chat
from varlen.recipe.schema import Field
from varlen.testing.contract import Contract
from varlen.testing.numbers import to_array


@dataclass(frozen=True)
class Reading:
    """A sample's own steps, varying axis first, and marks with an entry for each of them."""

    steps: np.ndarray
    frame: PairTemplate = PairTemplate()  # noqa: RUF009
    seam_at: int | None = None  # the length of a pair's first text
    words: np.ndarray | None = None  # each step's word
    word_count: int = 0
    learned: np.ndarray | None = None  # None: every step is
    answer: np.ndarray | None = None  # EOS is learned if one of these is kept. None: always
    spare: range = range(0)  # what cut_first takes
    energies: list[np.ndarray] | None = None

    @property
    def units(self) -> int:
        """How many values a follower, or `length.protect`, has."""
        return len(self.steps) if self.words is None else self.word_count

    @property
    def specials(self) -> int:
        return len(self.frame.head) + len(self.frame.seam) + len(self.frame.tail)


def read_tokens(contract: Contract, field: Field, sample: Any) -> Reading:
    tokenizer = contract.tokenizers[field.name]
    if field.parts:
        reading = _parts(field, tokenizer, [contract.need(sample, part.key) for part in field.parts])
    elif field.pair:
        first, second = (_plain(field, tokenizer, contract.need(sample, key)).steps for key in field.pair)
        template = tokenizer.pair if tokenizer else PairTemplate()
        reading = Reading(_joined([first, second]), template, seam_at=len(first))
    elif field.chat:
        reading = _chat(field, _needed(tokenizer), contract.value(sample, field))
    else:
        reading = _plain(field, tokenizer, contract.value(sample, field))
    if field.follows is not None:
        return replace(reading, frame=PairTemplate())
    head = _special(field.bos, reading.frame.head, tokenizer and tokenizer.bos)
    tail = _special(field.eos, reading.frame.tail, tokenizer and tokenizer.eos)
    return replace(reading, frame=reading.frame._replace(head=head, tail=tail))


def class_ids(value: Any, field: Field) -> Any:
    """`value` with each class name replaced by its id."""
    if not field.classes:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [class_ids(item, field) for item in value]
    if isinstance(value, str) and value not in field.classes:
        raise SampleError(f"{brief(value)} is not among the classes")
    return field.classes.index(value) if isinstance(value, str) else value


def _special(written: bool | int | str | None, default: tuple[int, ...], own: Any) -> tuple[int, ...]:
    if written is None:
        return default
    if isinstance(written, bool | str):
        return (own,) if written else ()
    return (written,)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise SampleError("it is text, and the field has no tokenizer")
    return tokenizer


def _encoded(tokenizer: Tokenizer | None, text: str) -> np.ndarray:
    try:
        return np.array(_needed(tokenizer).encode([text])[0], np.int64)
    except (UnicodeError, TypeError) as error:
        raise SampleError(f"it cannot be tokenized ({error})") from None


def _joined(stretches: list[np.ndarray]) -> np.ndarray:
    # As Python numbers, since NumPy joins uint64 and int64 as floats.
    ids = [each for stretch in stretches for each in stretch.tolist()]
    return to_array(ids) if ids else np.zeros(0, np.int64)


def _text_frame(tokenizer: Tokenizer | None) -> PairTemplate:
    return PairTemplate(head=_needed(tokenizer).head, tail=_needed(tokenizer).tail)


def _plain(field: Field, tokenizer: Tokenizer | None, value: Any) -> Reading:
    value = class_ids(value, field)
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, str):
        return Reading(_encoded(tokenizer, value), _text_frame(tokenizer))
    if isinstance(value, list | tuple) and value and all(isinstance(word, str) for word in value):
        pieces = [_encoded(tokenizer, _needed(tokenizer).word_prefix + word) for word in value]
        words = np.repeat(np.arange(len(value)), [len(ids) for ids in pieces])
        return Reading(_joined(pieces), _text_frame(tokenizer), words=words, word_count=len(value))
    ids = to_array(value)
    if ids.ndim != 1:
        raise SampleError(f"its shape, {ids.shape}, is not that of a list of ids")
    return Reading(ids if ids.size else ids.astype(np.int64))


def _parts(field: Field, tokenizer: Tokenizer | None, values: list[Any]) -> Reading:
    stretches, spare = [], range(0)
    learned: list[bool] = []
    for part, value in zip(field.parts or (), values):
        ids, own = _part(field, tokenizer, part, value)
        if part.key == field.length.cut_first and not spare:
            spare = range(len(learned) + own.start, len(learned) + own.stop)
        stretches.append(ids)
        learned += [part.learn and len(value) > 0] * len(ids)
    marks = np.array(learned, bool)
    answer = marks & (np.arange(len(marks)) >= len(marks) - len(stretches[-1]))
    frame = _text_frame(tokenizer) if any(isinstance(value, str) for value in values) else PairTemplate()
    return Reading(_joined(stretches), frame, learned=marks, answer=answer, spare=spare)


def _part(field: Field, tokenizer: Tokenizer | None, part: Any, value: Any) -> tuple[np.ndarray, range]:
    """A part's ids, and which of them are its value's and not its template's."""
    texts = part.template.split("{}")
    before, after = (_encoded(tokenizer, text) if text else np.zeros(0, np.int64) for text in texts)
    if not isinstance(value, str):
        ids = _plain(field, tokenizer, value).steps
        return _joined([before, ids, after]), range(len(before), len(before) + len(ids))
    ids = _encoded(tokenizer, value.join(texts))
    start = _shared(ids, before)
    return ids, range(start, len(ids) - _shared(ids[start:][::-1], after[::-1]))


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    """The length of their common start."""
    return next(
        (at for at, (one, other) in enumerate(zip(first, second)) if one != other), min(len(first), len(second))
    )


def _chat(field: Field, tokenizer: Tokenizer, messages: Any) -> Reading:
    chat = open_chat(tokenizer, field.generate, f"fields.{field.name}.chat")
    ((ids, learned),) = chat.encode([chat.render(messages)])
    # A BOS or EOS that the template wrote is the sample's special token, and is not added again.
    # White space behind that EOS goes with it.
    start = int(tuple(ids[:1]) == (_special(field.bos, (), tokenizer.bos) or (tokenizer.bos,)))
    last = next((at for at in range(len(ids) - 1, start, -1) if tokenizer.pieces([ids[at]])[0].strip()), start)
    stop = last if tuple(ids[last : last + 1]) == _special(field.eos, (), tokenizer.eos) else len(ids)
    turns = np.cumsum(np.diff(learned.astype(int), prepend=0) == 1)
    answered = messages[-1]["role"] == "assistant" and bool(messages[-1].get("content"))
    answer = learned & (turns == turns.max(initial=0)) & answered
    frame = PairTemplate(head=tuple(ids[:start]))
    return Reading(np.array(ids[start:stop], np.int64), frame, learned=learned[start:stop], answer=answer[start:stop])
