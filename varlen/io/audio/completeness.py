"""Whether libsndfile will give all of a file's sound. It shortens a damaged clip silently, and stops at a joint."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from soundfile import SoundFile

JOINED = "is several audio files joined end to end, of which only the first could be read. Join them with ffmpeg"

# What libsndfile writes in its log about a file that is shorter than its header says.
_SHORT_CHUNK = re.compile(
    r"^ *(?:data|SSND|BODY|Data Size|Data length|Riff size|riff) *:? (\d+) \(?should be (\d+)", re.MULTILINE
)
_TRUNCATED = re.compile(r"seems to be (?:a )?truncated|lacks an end-of-stream bit.*Junk after the last", re.I | re.S)
# The count of samples in the formats for which it only repeats the header, in its log or in the header itself.
_LOGGED_COUNT = {"AVR": r"Frames *: (\d+)", "MPC2K": r"Frames *: (\d+)", "MAT5": r"Cols : (\d+)"}
_SPHERE_COUNT = re.compile(rb"sample_count -i (\d+)")

_UNFINISHED_WAV = re.compile(rb"data\0{4}(?![ -~]{4})....", re.S)  # no sound, and then no further chunk
_UNKNOWN_LENGTH = 2**63 - 1
_STREAMED = 0x7F000000  # a writer that cannot seek back leaves a size of at least this in the header
_BYTE_ORDER = {b"RIFF": "little", b"RIFX": "big", b"FORM": "big"}
_TAG_OR_FILLER = re.compile(rb"ID3|TAG|[A-Za-z][A-Za-z0-9 ]{3}|\0{8}")
_LONGEST_MP3_FRAME = 1441


def flaw_in_header(file: SoundFile, stream: BinaryIO) -> str | None:
    """What is wrong with the file, as the end of a sentence that names it; None if its header agrees with it."""
    log = file.extra_info.partition("Length :")[2]  # after the file's name, which may hold any word
    if (short := _SHORT_CHUNK.search(log)) and int(short[2]) < int(short[1]) < _STREAMED:
        return f"is truncated: it has {int(short[2]):,} bytes of the {int(short[1]):,} promised"
    if file.format in ("OGG", "MAT4", "PAF", "VOC") and _TRUNCATED.search(log):
        return "is truncated: it ends in the middle of its sound"
    if file.frames == _UNKNOWN_LENGTH:
        return "does not state its length: it is truncated, or was written to a pipe"
    start = stream.read(8192)
    counts = re.findall(_LOGGED_COUNT[file.format], log) if file.format in _LOGGED_COUNT else []
    if file.format == "NIST":
        counts = _SPHERE_COUNT.findall(start)[:1]
    if counts and file.frames < int(counts[-1]):
        return f"is truncated: it has {file.frames:,} samples of the {int(counts[-1]):,} promised"
    if file.frames == 0 and _UNFINISHED_WAV.search(start):
        return "was never finished: it has sound, but its header says none"
    if start[:4] in _BYTE_ORDER:
        return _flaw_after_container(stream, start, file.format, log)
    return _flaw_in_mp3(stream) if file.format == "MP3" else None


def xing_header(stream: BinaryIO) -> tuple[int, bytes] | None:
    """Where an MP3's first frame starts, and the header in it that states the length, if there is one."""
    stream.seek(0)
    start = 0
    while (tag := stream.read(10)).startswith(b"ID3"):
        start += 10 + sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0)))
        stream.seek(start)
    found = re.search(b"(?:Xing|Info).{12}", tag + stream.read(54), re.S)
    return (start, found[0]) if found else None


def _flaw_after_container(stream: BinaryIO, start: bytes, form: str, log: str) -> str | None:
    """Past the end that a WAV's or AIFF's header gives, only tags may follow."""
    stated = int.from_bytes(start[4:8], _BYTE_ORDER[start[:4]])  # type: ignore[arg-type]
    stream.seek(8 + stated + stated % 2)
    rest = stream.read(1024)
    if rest[:4] == start[:4]:
        return JOINED
    sound = re.search(r"^data : (\d+)$", log, re.MULTILINE)
    if len(rest) == 1024 and sound and int(sound[1]) < stated and not _TAG_OR_FILLER.match(rest):
        return f"was never finished: it goes on past the end that its {form} header gives"
    return None


def _flaw_in_mp3(stream: BinaryIO) -> str | None:
    start, header = xing_header(stream) or (0, bytes(16))
    if header[7] & 3 != 3:  # its flags for the counts of frames and of bytes
        return None
    stated, size = int.from_bytes(header[12:], "big"), stream.seek(0, io.SEEK_END)
    if size < stated - _LONGEST_MP3_FRAME:
        return f"is truncated: it has {size:,} bytes of the {stated:,} promised"
    stream.seek(start + stated)
    rest = stream.read(1 << 16)
    rest = rest[128:] if rest.startswith(b"TAG") else rest
    starts_again = re.search(b"\xff[\xe0-\xff]..\0{9,34}(?:Xing|Info)", rest, re.S)
    goes_on = re.match(b"ID3|\xff[\xe0-\xff]", rest) and len(rest) > _LONGEST_MP3_FRAME
    return JOINED if starts_again or goes_on else None
