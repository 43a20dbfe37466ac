"""Audio with its transcript, and scans with their segmentation."""

from __future__ import annotations

import contextlib
import itertools
import statistics

import numpy as np

from varlen.errors import SampleError
from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import FieldDraft, Options, RecipeDraft
from varlen.inspection.suggest.survey import ColumnSurvey, mostly
from varlen.io.audio.segments import END_TOLERANCE

_FASTEST_SPEECH = 40  # characters a second; people reach about 25
_MOST_CLASSES = 64
_VOLUMES_READ = 2  # of a column, to see whether it is a segmentation
_MFCC = {"n_mfcc": 13, "deltas": 2}


def speech(draft: RecipeDraft) -> None:
    features = draft.find_all(names.SOUND, "floats", "frames")
    for clip in [*draft.find_all(names.ANY, "audio", "clips"), *features]:
        audio, seconds = _add_audio(draft, clip)
        candidates = [each for each in draft.free if _may_transcribe(draft, each, seconds)]
        candidates.sort(key=lambda each: (not names.NORMALIZED(each.word), not names.TRANSCRIPT(each.word)))
        if candidates and clip.form != "clips":
            _add_transcript(draft, candidates[0], audio)
            characters = candidates[0].characters
            for other in candidates[1:]:
                if other.form == "string" and abs(other.characters - characters) < 0.3 * characters:
                    draft.leave_out(other, f"the transcript is taken from {candidates[0].key!r}")


def _add_audio(draft: RecipeDraft, clip: ColumnSurvey) -> tuple[FieldDraft, dict[int, float]]:
    """The field, and the seconds of the clips that are known, by row."""
    options: Options = {} if clip.media.template == "{}" else {"file": clip.media.template}
    seconds = {row: shape.seconds for row, shape in clip.shapes.items() if shape.seconds}
    offset, duration = _segment(draft, clip, seconds)
    options |= {key: column.key for key, column in (("offset", offset), ("duration", duration)) if column}
    if duration:
        seconds |= {row: value for row, value in duration.examples.items() if isinstance(value, int | float)}
    if clip.form != "frames":
        options |= {"processor": draft.model.tokenizer} if draft.model.audio_input else {"mfcc": _MFCC}
    if draft.model.audio_input == "input_features" and clip.form in ("audio", "floats"):
        # Until it has its policy: Whisper's extractor refuses a longer clip, which must be measured whole.
        options["length"] = {"policy": "split", "max": "30s"}
    audio = draft.add(clip, "audio", "audio", "steps" if "processor" in options else "frames", **options)
    audio.columns += filter(None, (offset, duration))
    draft.take(audio.columns)
    if clip.parent:
        audio.name = "audio" if all(each.name != "audio" for each in draft.fields) else audio.name
    if clip.form == "clips":
        audio.options["key"], audio.rows, audio.overflow = {"each": clip.key}, clip.longest, "head"
    if "mfcc" in options:
        audio.notes.append(
            "Clips become MFCC frames, 100 a second. Say mel: {} instead for log-mel, or neither for waveforms."
        )
    return audio, seconds


def _segment(
    draft: RecipeDraft, clip: ColumnSurvey, seconds: dict[int, float]
) -> tuple[ColumnSurvey | None, ColumnSurvey | None]:
    """The columns of a segment's start and length, where rows mean only a stretch of their recording."""

    def outermost(named: names.NameTest) -> ColumnSurvey | None:
        return min(draft.find_all(named, "int", "float"), key=lambda each: len(list(each.ancestors)), default=None)

    offset, duration, end = map(outermost, (names.OFFSET, names.DURATION, names.END))
    if clip.form != "audio":
        return None, None
    if offset and end and not duration:
        draft.leave_out(end, "a segment needs its duration, and not its end. Add a column of end minus start", True)
    if offset is None and duration is None:
        return None, None
    starts = [_number(offset, row) for row in seconds]
    lengths = [_number(duration, row) for row in seconds]
    if not mostly(
        [start + length <= whole + END_TOLERANCE for start, length, whole in zip(starts, lengths, seconds.values())]
    ):
        if offset and seconds:
            draft.leave_out(offset, "read as seconds, segments pass their recording's end. Convert them", doubt=True)
        return None, None
    shorter = any(0 < length < 0.9 * whole - END_TOLERANCE for length, whole in zip(lengths, seconds.values()))
    return (offset, duration) if offset or shorter else (None, None)


def _number(column: ColumnSurvey | None, row: int) -> float:
    value = column and column.examples.get(row)
    return value if isinstance(value, int | float) else 0.0


def _may_transcribe(draft: RecipeDraft, column: ColumnSurvey, seconds: dict[int, float]) -> bool:
    if column.is_about or names.DESCRIPTION(column.word) or names.DERIVED(column.word):
        return False
    if column.form in ("strings", "ints"):
        return column.varies and not (column.form == "strings" and names.LABEL(column.word))
    if column.form != "string":
        return False
    if is_too_long_to_say(column, seconds):
        return False
    if names.TRANSCRIPT(column.word) and not names.LABEL(column.word):
        return not column.word.endswith("domain")
    return column.is_prose and not draft.is_category(column)


def is_too_long_to_say(column: ColumnSurvey, seconds: dict[int, float]) -> bool:
    """Whether nobody could speak the column's texts in the `seconds` that each row's clip lasts."""
    rates = [len(str(text)) / seconds[row] for row, text in column.typical.items() if seconds.get(row)]
    return bool(rates) and statistics.median(rates) > _FASTEST_SPEECH


def _add_transcript(draft: RecipeDraft, text: ColumnSurvey, audio: FieldDraft) -> None:
    if text.form == "ints" and text.has_lengths_of(audio.columns[0]):
        draft.add(text, "per-step tags", "sequence_label", follows=audio.name)
        return
    options, unit, note = draft.tokenizer_for(text), draft.unit_of(text), ""
    if text.form == "string" and not draft.model.named:
        options, unit = {"tokenizer": {"alphabet": "".join(sorted(text.symbols))}}, "characters"
        options |= {"ctc": {"input": audio.name}}
        note = "The alphabet is this data's own. Set ctc.subsampling to your model's stride, or remove ctc."
    elif draft.model.audio_input == "input_values":
        options |= {"ctc": {"input": audio.name, "subsampling": 320, "window": 400}}
        note = "ctc has wav2vec2's stride and window."
    elif draft.model.audio_input == "input_features":
        note = "A multilingual Whisper needs the language: tokenizer: {huggingface: NAME, options: {language: en}}."
    if draft.model.case and text.form != "ints":
        options |= {"case": draft.model.case}
    field = draft.add(text, "transcript", "sequence_label", unit, **options)
    field.notes += filter(None, [note])
    for each in field, audio:
        each.never_cut("the transcript would no longer match the clip")
    draft.complete = True
    for outer in text.ancestors:
        if outer.form == "records" and (several := int((outer.lengths > 1).sum())):
            draft.doubts.append(
                f"{several:,} rows have several {outer.key}, and only the first one's {text.word} is read. "
                "Cut the recordings so that each row has one"
            )


def scans(draft: RecipeDraft) -> None:
    """Volumes on one grid are the channels of one field, and a segmentation follows it."""
    for column in draft.find_all(names.ANY, "images"):
        if not column.varies and column.longest <= 8:
            keys = [f"{column.key}.{at}" for at in range(column.longest)]
            draft.join(draft.name_of(column), "scans", [column], "slices", kind="image", key=keys)
    images = draft.find_all(names.ANY, "image")
    masks = [each for each in images if names.SEGMENTATION(each.word)]
    if len(images) > 1 and not masks:
        masks = list(filter(_holds_classes, images[1:]))
    while leaders := [each for each in images if each in draft.free and each not in masks]:
        channels = [each for each in leaders if _same_grid(each, leaders[0]) and not draft.absent(each)]
        if len(channels) > 1 and leaders[0].longest > 1:
            keys = [each.key for each in channels]  # type: ignore[misc]
            draft.join("image", "scans", channels, "slices", kind="image", key=keys)
            draft.fields[-1].notes.append("These volumes have one grid, so they are stacked as channels.")
        else:
            draft.add(leaders[0], "scans", "image", "slices")
    fields = [field for field in draft.fields if field.kind == "image"]
    for mask in masks:
        leader = next((field for field in fields if _same_grid(mask, field.columns[0])), fields[0] if fields else None)
        if leader is None:
            draft.add(mask, "scans", "image", "slices")
        else:
            field = draft.add(mask, "segmentation", "image", follows=leader.name, dtype="int64", pad={"value": -100})
            if _first_values(mask) == [0, 255]:
                field.options["classes"] = [0, 255]
                field.notes.append("The stored values 0 and 255 become the classes 0 and 1.")
            draft.complete = True


def _same_grid(one: ColumnSurvey, other: ColumnSurvey) -> bool:
    return one is other or (one.has_lengths_of(other) and one.planes <= other.planes)


def _first_values(column: ColumnSurvey) -> list[float]:
    """The distinct values of the column's first volumes; nothing if they are many, or cannot be read."""
    values: set[float] = set()
    for example in itertools.islice(column.typical.values(), _VOLUMES_READ):
        with contextlib.suppress(SampleError):
            values.update(np.unique(column.media.read(example))[: _MOST_CLASSES + 1].tolist())
    return sorted(values) if len(values) <= _MOST_CLASSES else []


def _holds_classes(column: ColumnSurvey) -> bool:
    values = _first_values(column)
    return len(values) > 1 and values[0] == 0 and all(value % 1 == 0 for value in values)
