"""When a column of an audio manifest matters. Each rule judges one sample whose column is not used."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections.abc import Iterable, Mapping

from varlen.collate.groups import CompiledField
from varlen.errors import SampleError
from varlen.forms.cells import Cell, Problem
from varlen.io.audio.segments import Segment
from varlen.kinds.audio import Audio

ROUNDING = 0.1
"""Seconds by which a manifest's times may be off."""

DURATIONS = "duration dur duration_s duration_sec duration_seconds segment_duration"
"""What manifests call a segment's length."""

_FASTEST_SPEECH = 40  # characters a second; people reach about 25
_LHOTSE_SOURCE = "recording.sources.0"
_SAVE_AUDIOS = (
    "Write the cuts as Lhotse loads them, with cuts.save_audios(FOLDER), and use the manifest that it returns"
)
_TASKS = {"transcribe": "transcribe", "asr": "transcribe", "translate": "translate", "ast": "translate"}  # and NeMo's


def is_clip(member: CompiledField) -> bool:
    return member.kind.audible and not (member.field.follows or member.field.alternatives)


def header_of(member: CompiledField, value: object) -> tuple[float, float, int]:
    """A whole recording's seconds, rate and channels. All are 0 for frames, and for what the collator refuses."""
    with contextlib.suppress(SampleError):
        if isinstance(member.kind, Audio) and (whole := member.kind.recording(value)) is not None:
            return whole.length / whole.rate, whole.rate, whole.channels
    return 0, 0, 0


def _header(cell: Cell) -> tuple[float, float, int]:
    return header_of(cell.member, cell.beside(cell.field.input_keys[0]))


def seconds(value: object) -> float:
    """The time that a cell states; 0 if it states none."""
    with contextlib.suppress(SampleError):
        return Segment.parse(None, value).duration or 0
    return 0


def is_too_long_to_say(texts: Iterable[tuple[object, object]]) -> bool:
    """Whether nobody could speak most of these texts in the seconds that stand beside them."""
    rates = [len(text) / time for text, given in texts if isinstance(text, str) and (time := seconds(given))]
    return bool(rates) and statistics.median(rates) > _FASTEST_SPEECH


def unused_offset(cell: Cell) -> Problem | None:
    offset, key = seconds(cell.value), cell.field.option("offset")
    if not offset or (key is not None and cell.beside(key) is not None) or cell.beside("stop"):
        return None
    total, end = _header(cell)[0], seconds(cell.beside("end", "end_time", "end_sec", "endTime"))
    duration = seconds(cell.beside(*DURATIONS.split())) or max(end - offset, 0)
    if offset >= total or duration >= total - ROUNDING:
        return None  # the file is the segment already, and the offset only says where it was cut from
    remedy = f"Set {cell.setting}, and fields.{cell.field.name}.duration to the column of its length"
    cause = f"says that the sample starts {offset:g} s into a recording of {total:g} s, which would be read from 0 s"
    return cell.problem(cause, remedy, "error" if cell.column == "offset" or duration else "warning")


def unused_duration(cell: Cell) -> Problem | None:
    """NeMo and Lhotse read only so much. Elsewhere, a duration without an offset merely describes the file."""
    is_segment = cell.beside("audio_filepath", "recording", "offset", "start") is not None
    offset, duration = seconds(cell.beside("offset", "start")), seconds(cell.value)
    if not (is_segment and duration) or cell.field.option("duration") or cell.beside("stop"):
        return None
    if offset and not cell.field.option("offset"):
        return None  # the offset is judged
    total = _header(cell)[0]
    cause = f"says that the sample is {duration:g} s of a recording of {total:g} s, which would be read to its end"
    return cell.problem(cause) if offset + duration < total - ROUNDING else None


def unused_sample_range(cell: Cell) -> Problem | None:
    """SpeechBrain counts `start` and `stop` in samples, and reads the whole file where they are equal."""
    start, stop = seconds(cell.beside(f"{cell.column[:-4]}start")), seconds(cell.value)
    if stop <= start or cell.field.option("offset"):
        return None
    total, rate, _ = _header(cell)
    in_samples = rate and stop > total + ROUNDING and stop % 1 == 0
    length, field = (stop - start) / (rate if in_samples else 1), f"fields.{cell.field.name}"
    cause = f"says that the sample is {length:g} s of a recording of {total:g} s, which would be read whole"
    remedy = f"Add columns with its start and length in seconds, and name them in {field}.offset and {field}.duration"
    return cell.problem(cause, remedy) if length < total - ROUNDING else None


def unused_channel(cell: Cell) -> Problem | None:
    value = cell.value.tolist() if hasattr(cell.value, "tolist") else cell.value
    wanted = value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in wanted):  # such as the name of a broadcaster
        return None
    # A Lhotse recording numbers its channels across all its files, and lists those of each.
    held = cell.beside(f"{_LHOTSE_SOURCE}.channels") if _LHOTSE_SOURCE in str(cell.field.key) else None
    if held is not None and not set(wanted) <= set(held):
        cause = f"is {value}, and the recipe reads the file that holds the channels {list(held)}"
        return cell.problem(cause, _SAVE_AUDIOS)
    chosen = cell.field.option("channel")
    if cell.column in cell.field.input_keys or chosen == "all" or [chosen] == wanted:
        return None
    channels = len(held) if held is not None else _header(cell)[2]
    cause = f"chooses {value} of the recording's {channels} channels, and the recipe does not follow it"
    return cell.problem(cause) if channels > len(wanted) else None


def unused_transforms(cell: Cell) -> Problem | None:
    """Resampling alone changes neither the times nor the sound."""
    names = [each.get("name") for each in cell.value if isinstance(each, Mapping) and each.get("name") != "Resample"]
    cause = f"says that Lhotse applies {', '.join(map(str, names))} to the recording, which varlen would read unchanged"
    remedy = f"{_SAVE_AUDIOS}. For speed perturbation, use the original cuts with speed: [0.9, 1.0, 1.1]"
    return cell.problem(cause, remedy) if names else None


def unused_supervisions(cell: Cell) -> Problem | None:
    keys = [str(key) for member in cell.pipeline.fields.values() for key in member.field.input_keys]
    if not (read := {found[1] for key in keys if (found := re.match(r"supervisions\.(\d+)", key))}):
        return None
    remedy = 'Open the file with DataFile(path, rows="supervisions") (--rows supervisions), and read the key text'
    if (count := len(cell.value)) > len(read):
        return cell.problem(f"has {count} transcripts for this cut, of which the recipe reads {len(read)}", remedy)
    start, length = (cell.beside(f"supervisions.0.{key}") or 0 for key in ("start", "duration"))
    if start < -ROUNDING or start + length > (cell.beside("duration") or start + length) + ROUNDING:
        cause = "has a transcript that reaches past the cut, with words that the model would not hear"
        return cell.problem(cause, remedy)
    return None


def other_whisper_option(cell: Cell) -> Problem | None:
    """A language or a task that is not the one for which the labels' tokenizer writes a token."""
    option = cell.role.name
    for member in cell.pipeline.fields.values():
        fixed = getattr(getattr(member.tokenizer, "original", None), option, None)
        if isinstance(fixed, str) and (own := _in_whisper(option, cell.value)) not in (
            None,
            _in_whisper(option, fixed),
        ):
            cell = cell._replace(member=member)
            remedy = f"Set {cell.setting}" + ("" if cell.value == own else f", and store the value as {own!r}")
            return cell.problem(f"is {cell.value!r}, and the labels would name the {option} {fixed!r}", remedy)
    return None


def _in_whisper(option: str, value: object) -> str | None:
    """What Whisper calls a task or a language, if it knows it."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    name = str(value).strip().lower()
    code = TO_LANGUAGE_CODE.get(name, re.split("[-_]", name)[0])
    return _TASKS.get(name) if option == "task" else code if code in LANGUAGES else None
