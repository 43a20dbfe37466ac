"""A manifest's offsets and durations, against what the recipe makes of its recordings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError
from varlen.inspection.check.base import FieldCheck, unless_meant
from varlen.inspection.check.report import Level
from varlen.inspection.chunks import CollatedChunk
from varlen.inspection.suggest import names
from varlen.io.audio.clips import open_recording
from varlen.io.audio.segments import Segment
from varlen.kinds.lookup import find

_ROUNDING = 0.1  # seconds by which a manifest's duration may be off


class SegmentCheck(FieldCheck):
    """Rows that name a segment of a recording that is read whole, and durations that are not the clip's."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        return member.kind.audible and not (member.field.follows or member.field.alternatives)

    def look(self, chunk: CollatedChunk) -> None:
        member = self.member
        field = member.field
        read = {each.field.offset for each in chunk.pipeline.fields.values() if each.kind.audible}
        columns = [key for key in chunk.columns.values() if not self.is_ignored(key)]
        offsets, durations, ends = (_named(columns, each) for each in (names.OFFSET, names.DURATION, names.END))
        durations = [field.duration] * (field.duration is not None and not self.is_ignored(field.duration)) + durations
        for index, value in chunk.given_by_index(member.name).items():
            if (row := chunk.mappings.get(index)) is None or not any(key in row for key in (*offsets, *durations)):
                continue
            is_segment = field.offset is not None and _first_time({0: find(row, field.offset, None, False)}, (0,))
            if is_segment or (total := _seconds(member, value)) is None:
                continue  # the recipe reads a segment, and the collator has checked it
            offset_key, offset = _first_time(row, offsets) or (None, 0.0)
            duration_key, duration = _first_time(row, durations) or (None, None)
            if duration is None and offset_key and (end := _first_time(row, ends)):
                duration = end[1] - offset
            if duration is not None and abs(duration - total) <= _ROUNDING:
                continue  # the file is the segment already
            if offset_key and offset_key not in read and offset < total and (offset or field.duration is None):
                if offset or duration is not None:
                    level: Level = "error" if offset_key == "offset" or duration is not None else "warning"
                    remedy = f"Set offset: {offset_key}" + f" and duration: {duration_key}" * bool(duration_key)
                    message = (
                        f"its {offset_key!r} says that it starts at {offset:g} s of a recording of {total:g} s, and "
                        f"the recipe reads {'from the start' if field.duration else 'all of the recording'}. {remedy}. "
                        f"{unless_meant(offset_key)}"
                    )
                    self.report(level, "ignored_offset", index, message)
            elif duration_key and not offset_key:
                outcome = "Only that much is read" if field.duration else "All of it is read"
                remedy = "" if field.duration else f", or set duration: {duration_key} to read only that much"
                message = (
                    f"its {duration_key!r} is {duration:g} s, and the clip lasts {total:g} s. {outcome}, so its labels "
                    f"may not match. Mend the manifest{remedy * (duration is not None and duration < total)}"
                )
                self.report("warning", "duration_mismatch", index, message)


def _named(columns: list[str], test: names.NameTest) -> list[str]:
    """The columns whose name passes the test, the plainest first: `duration` comes before `speech_duration`."""
    return sorted((key for key in columns if test(names.word_of(key))), key=len)


def _first_time(row: Mapping[object, object], keys: Sequence[object]) -> tuple[object, float] | None:
    """The first of `keys` that holds a number of seconds, and that number."""
    for key in keys:
        try:
            if key is not None and key in row and (seconds := Segment.parse(None, row[key]).duration) is not None:
                return key, seconds
        except SampleError:
            continue
    return None


def _seconds(member: CompiledField, value: object) -> float | None:
    """How long the whole recording lasts. None for a value that is none, such as frames."""
    field = member.field
    if field.file:
        value = field.file.replace("{}", str(value))
    if getattr(value, "ndim", 1) > 1 and not field.options.features:
        return None
    try:
        recording = open_recording(value, member.kind.root, field.input_rate or field.sample_rate)
    except SampleError:
        return None
    return len(recording) / recording.rate
