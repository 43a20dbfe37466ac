"""Ids, strings, words, pairs, parts and chats as tokens, with the special tokens that go around them."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varlen.errors import SampleError, brief
from varlen.features.tokenizers import PairTemplate, Tokenizer
from varlen.io.images.photos import Photo
from varlen.recipe.schema import Field
from varlen.testing.chats import read_chat
from varlen.testing.contract import IGNORED, MISSING, Contract
from varlen.testing.numbers import to_array


@dataclass(frozen=True)
class Reading:
    """A sample's own steps, varying axis first, and marks with an entry for each of them."""

    steps: np.ndarray
    frame: PairTemplate = PairTemplate()  # noqa: RUF009
    separator_at: int | None = None  # the length of a pair's first text
    words: np.ndarray | None = None  # each step's word
    word_count: int = 0
    learned: np.ndarray | None = None  # None: every step is
    answer: np.ndarray | None = None  # EOS is learned if one of these is kept. None: always
    cut_first: range = range(0)  # what cut_first takes
    exchanges: list[int] | None = None  # the only steps at which what cut_first takes may end
    closing: int = 0  # steps at the end that ask for the answer, and survive every cut
    pictures: Sequence[tuple[range, Photo]] = ()  # each is kept whole or not at all
    labels: np.ndarray | None = None  # the targets that came with the sample
    alternative: range | None = None  # the steps that the sample's other rows do not share
    offsets: np.ndarray | None = None  # each step's characters, where the recipe uses them
    energies: list[np.ndarray] | None = None
    waveform: np.ndarray | None = None  # under features that no transform has changed
    overflows: bool = False  # the waveform has a sample past float32, which was read as NaN

    @property
    def units(self) -> int:
        """How many values a follower, or `length.protect`, has."""
        return len(self.steps) if self.words is None else self.word_count

    @property
    def specials(self) -> int:
        return len(self.frame.head) + len(self.frame.separator) + len(self.frame.tail)


def read_tokens(contract: Contract, field: Field, sample: object) -> Reading:
    tokenizer = contract.tokenizers[field.name]
    if field.chat:
        reading = _chat(contract, field, sample)
    elif field.parts:
        reading = _parts(field, tokenizer, [_part_value(contract, sample, part) for part in field.parts])
    elif field.pair:
        texts = [_plain(field, tokenizer, contract.need(sample, key)) for key in field.pair]
        first, second = (each.steps for each in texts)
        template = tokenizer.pair if tokenizer else PairTemplate()
        reading = Reading(_joined([first, second]), template, separator_at=len(first))
        if field.alternatives:
            spans = (range(len(first)), range(len(first), len(reading.steps)))
            reading = replace(reading, alternative=spans[field.pair.index(field.alternatives)])
        if uses_offsets(field):
            reading = replace(reading, offsets=np.concatenate([np.asarray(each.offsets) for each in texts]))
    else:
        reading = _plain(field, tokenizer, _in_case(contract.value(sample, field), field.case))
    if field.follows is not None:
        return replace(reading, frame=PairTemplate())
    if tokenizer and not (field.chat or field.pair or field.options.counted or uses_offsets(field)):
        last = _part_value(contract, sample, field.parts[-1]) if field.parts else contract.value(sample, field)
        reading = _without_spelled(field, tokenizer, reading) if isinstance(last, str) else reading
    if field.traits.holds_labels and field.has_preset and not field.ctc and tokenizer:
        reading = _without_model_start(field, tokenizer, reading)
    head = _special(field.bos, reading.frame.head, tokenizer.bos if tokenizer else None)
    tail = _special(field.eos, reading.frame.tail, tokenizer.eos if tokenizer else None)
    reading = replace(reading, frame=reading.frame._replace(head=head, tail=tail))
    if field.targets and field.targets.source is not None:
        return _supervised(reading, to_array(contract.need(sample, field.targets.source)), field.targets.given is None)
    return reading


def _in_case(value: object, case: str | None) -> object:
    if case and isinstance(value, list | tuple | np.ndarray) and len(value) and isinstance(value[0], str):
        return [getattr(word, case)() for word in value]
    return getattr(value, case)() if case and isinstance(value, str) else value


def _without_spelled(field: Field, tokenizer: Tokenizer, reading: Reading) -> Reading:
    """A text that spells the BOS or EOS which the recipe adds has it once."""
    ids, (bos, eos) = (
        reading.steps.tolist(),
        (_special(field.bos, (), tokenizer.bos), _special(field.eos, (), tokenizer.eos)),
    )
    stop = len(ids) - bool(tokenizer.special & {*eos} & {*ids[-1:]})
    own = slice(bool(not field.parts and tokenizer.special & {*bos} & {*ids[:stop][:1]}), stop)
    learned, answer = (None if marks is None else marks[own] for marks in (reading.learned, reading.answer))
    return replace(reading, steps=reading.steps[own], learned=learned, answer=answer)


def _without_model_start(field: Field, tokenizer: Tokenizer, reading: Reading) -> Reading:
    start = tokenizer.head and (tokenizer.decoder_start() if field.decoder_start is None else field.decoder_start)
    if tokenizer.head[:1] != (start,):
        return reading
    if reading.frame.head:
        return replace(reading, frame=reading.frame._replace(head=reading.frame.head[1:]))
    return replace(reading, steps=reading.steps[int(reading.steps[:1].tolist() == [start]) :])


def _supervised(reading: Reading, values: np.ndarray, is_mask: bool) -> Reading:
    """The reading with a loss mask, or labels, for each id or word. Special tokens may have values too."""
    allowed = np.isin(values, (0, 1)) if is_mask else (values % 1 == 0) & ((values >= 0) | (values == IGNORED))
    if values.shape not in ((reading.units,), (len(reading.steps) + reading.specials,)) or not allowed.all():
        raise SampleError(f"it has no valid mask or label for each of its {reading.units} ids or words")
    is_learned = values != (0 if is_mask else IGNORED)
    if len(values) == reading.units:
        own = np.arange(len(reading.steps)) if reading.words is None else reading.words
    else:
        own = np.arange(len(reading.steps)) + len(reading.frame.head)
    learned = is_learned[own]
    last_run = np.logical_and.accumulate(learned[::-1])[::-1]
    answer = (last_run if last_run.any() else None) if is_learned[-1:].any() else np.zeros(len(own), bool)
    return replace(reading, learned=learned, answer=answer, labels=None if is_mask else values[own].astype(np.int64))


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


def _special(written: bool | int | str | None, default: tuple[int, ...], own: int | None) -> tuple[int, ...]:
    if written is None:
        return default
    if isinstance(written, bool | str):
        return (own,) if written and own is not None else ()
    return (written,)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise SampleError("it is text, and the field has no tokenizer")
    return tokenizer


def _encoded(tokenizer: Tokenizer | None, text: str, after: str = "") -> np.ndarray:
    """The ids of `text`, where it comes `after` another."""
    encoder = _needed(tokenizer)
    try:
        return np.array(
            (encoder.encode_continued if encoder.is_continued(after) else encoder.encode)([text])[0], np.int64
        )
    except (UnicodeError, TypeError) as error:
        raise SampleError(f"it cannot be tokenized ({error})") from None


def _joined(stretches: list[np.ndarray]) -> np.ndarray:
    # As Python numbers, since NumPy joins uint64 and int64 as floats.
    ids = [each for stretch in stretches for each in stretch.tolist()]
    return to_array(ids) if ids else np.zeros(0, np.int64)


def uses_offsets(field: Field) -> bool:
    return "offsets" in field.extras.values() or getattr(field.options, "spanned", False)


def _offsets(tokenizer: Tokenizer | None, text: str, after: str = "") -> np.ndarray:
    encoder = _needed(tokenizer)
    return np.array(encoder.encode_spans([text], encoder.is_continued(after))[0][1], np.int64).reshape(-1, 2)


def _text_frame(tokenizer: Tokenizer | None) -> PairTemplate:
    return PairTemplate(head=_needed(tokenizer).head, tail=_needed(tokenizer).tail)


def _plain(field: Field, tokenizer: Tokenizer | None, value: object) -> Reading:
    value = class_ids(value, field)
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, str):
        offsets = _offsets(tokenizer, value) if uses_offsets(field) else None
        return Reading(_encoded(tokenizer, value), _text_frame(tokenizer), offsets=offsets)
    if uses_offsets(field):
        raise SampleError("it is no string, so its tokens have no characters")
    if isinstance(value, list | tuple) and value and all(isinstance(word, str) for word in value):
        pieces = [_encoded(tokenizer, _needed(tokenizer).word_prefix + word) for word in value]
        words = np.repeat(np.arange(len(value)), [len(ids) for ids in pieces])
        return Reading(_joined(pieces), _text_frame(tokenizer), words=words, word_count=len(value))
    ids = to_array(value)
    if ids.ndim != 1:
        raise SampleError(f"its shape, {ids.shape}, is not that of a list of ids")
    return Reading(ids if ids.size else ids.astype(np.int64))


def _part_value(contract: Contract, sample: object, part: Any) -> Any:
    """A part's value; its template, for literal text; None, where an optional part vanishes."""
    if part.key is None:
        return part.template
    value = contract.find(sample, part.key) if part.optional else contract.need(sample, part.key)
    is_empty = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and not len(value)
    is_absent = value is MISSING or (isinstance(value, float) and np.isnan(value))
    return None if part.optional and (is_absent or is_empty) else value


def _parts(field: Field, tokenizer: Tokenizer | None, values: list[Any]) -> Reading:
    stretches, cut_first, closing, before = [np.zeros(0, np.int64)], range(0), 0, ""
    learned: list[bool] = []
    offsets, alternative = [np.zeros((0, 2), np.int64)], None
    for part, value in zip(field.parts or (), values):
        if value is None:
            continue
        if part.key is None:
            ids = _encoded(tokenizer, value, before)
            closing, before = closing + len(ids), value or before
            offsets.append(np.zeros((len(ids), 2), np.int64))
        else:
            ids, own = _part(field, tokenizer, part, value, before)
            if uses_offsets(field):
                offsets.append(_part_offsets(tokenizer, part, value, before))
            if part.key == field.alternatives:
                alternative = range(len(learned), len(learned) + len(ids))
            if part.is_named(field.length.cut_first) and not cut_first:
                cut_first = range(len(learned) + own.start, len(learned) + own.stop)
            opening, end = part.template.split("{}")
            closing = len(_encoded(tokenizer, end, "a")) if end else 0
            before = (opening + value + end or before) if isinstance(value, str) else end or "a"
        stretches.append(ids)
        learned += [part.learn and len(value) > 0] * len(ids)
    marks = np.array(learned, bool)
    answer = marks & (np.arange(len(marks)) >= len(marks) - len(stretches[-1]))
    has_text = any(isinstance(value, str) and part.key is not None for part, value in zip(field.parts, values))
    frame = _text_frame(tokenizer) if has_text else PairTemplate()
    reading = Reading(_joined(stretches), frame, learned=marks, answer=answer, cut_first=cut_first)
    return replace(reading, closing=closing * field.generate, alternative=alternative, offsets=np.concatenate(offsets))


def _part_offsets(tokenizer: Tokenizer | None, part: Any, value: object, earlier: str) -> np.ndarray:
    if not isinstance(value, str):
        raise SampleError("it is no string, so its tokens have no characters")
    before, after = part.template.split("{}")
    offsets = _offsets(tokenizer, before + value + after, earlier) - len(before)
    if before or after:
        offsets[(offsets[:, 1] <= 0) | (offsets[:, 0] >= len(value))] = 0
    return offsets.clip(0, len(value))


def _part(field: Field, tokenizer: Tokenizer | None, part: Any, value: Any, earlier: str) -> tuple[np.ndarray, range]:
    """A part's ids after the text `earlier`, and which of them are its value's and not its template's."""
    texts = part.template.split("{}")
    before, after = (
        _encoded(tokenizer, text, context) if text else np.zeros(0, np.int64)
        for text, context in zip(texts, (earlier, "a"))
    )
    if not isinstance(value, str):
        ids = _plain(field, tokenizer, value).steps
        return _joined([before, ids, after]), range(len(before), len(before) + len(ids))
    ids = _encoded(tokenizer, value.join(texts), earlier)
    start = _shared(ids, before)
    return ids, range(start, len(ids) - _shared(ids[start:][::-1], after[::-1]))


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    """The length of their common start."""
    return next(
        (at for at, (one, other) in enumerate(zip(first, second)) if one != other), min(len(first), len(second))
    )


def _chat(contract: Contract, field: Field, sample: object) -> Reading:
    """A BOS or EOS that the template wrote is the sample's special token, and is not added again."""
    tokenizer = _needed(contract.tokenizers[field.name])
    [bos] = _special(field.bos, (), tokenizer.bos) or (tokenizer.bos,)
    [eos] = _special(field.eos, (), tokenizer.eos) or (None,)
    chat = read_chat(contract, field, sample, bos, eos)
    return Reading(
        chat.ids,
        PairTemplate(head=chat.head),
        learned=chat.learned,
        answer=chat.answer,
        cut_first=chat.cut_first,
        exchanges=chat.exchanges,
        alternative=chat.alternative,
        closing=chat.prompt,
        pictures=chat.pictures,
    )
