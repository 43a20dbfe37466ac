"""CoNLL files: a word and its annotations on each line, and a blank line after each sentence."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from varlen._util import limits
from varlen.errors import DataError
from varlen.io.files import BLANK, BOM, File, Stretch, decode
from varlen.io.tables.rows import Row
from varlen.io.tables.storage import Scratch, TextRows

_UNIVERSAL = ("ids", "tokens", "lemmas", "upos", "xpos", "feats", "heads", "deprels", "deps", "misc")
_COMMENT = re.compile(r"#[^\t]*=.*|# *new(doc|par)\b.*|# +\S+ +\S+ .*[a-z].*|#(begin|end) .*").fullmatch
_TAG = re.compile(r"[BIESLU]-\S+|[A-Z][A-Z0-9$_+-]{0,11}|[^\w\s]{1,2}").fullmatch
_LINE_END = re.compile(r"\r\n?|\n")


def _cells(line: str) -> list[str]:
    line = line.strip(" \t\ufeff")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)


def _is_comment(line: str) -> bool:
    """`#` is a word too, so a line that opens with it is a comment only if it reads like one."""
    return line.startswith("#") and "\t" not in line and bool(_COMMENT(line))


def _sentences(file: File) -> Iterator[Stretch]:
    def is_gap(line: Stretch) -> bool:
        return not line[2].strip(BLANK) or line[2].lstrip(BOM).startswith("-DOCSTART-")

    limit = limits.LINE_BYTES.value
    for gap, lines in itertools.groupby(file.lines(), is_gap):
        offset, number, first = next(lines)
        texts = [first]
        for start, _, text in () if gap else lines:
            texts.append(text)
            if start - offset > limit:
                raise DataError(limits.LINE_BYTES.refusal("the sentence"), number)
        if not gap and not all(_is_comment(text.strip(BLANK)) for text in texts):
            yield offset, number, "".join(texts)


class ConllRows(TextRows):
    """A row is a sentence, with a list for each column. The file's first word sets the number of columns."""

    def __init__(self, file: File, scratch: Scratch, columns: Sequence[str] | None) -> None:
        super().__init__(file, scratch, _sentences)
        first = next(_word_lines(decode(self.raw([0])[0], self.line(0)), 1), (0, []))[1] if len(self) else []
        self._universal = len(first) == len(_UNIVERSAL) and first[0][:1].isdecimal()
        self._names = tuple(columns or (_UNIVERSAL if self._universal else _usual_names(len(first))))

    def parse(self, text: str, line: int) -> Row:
        words = []
        for number, cells in _word_lines(text, line):
            if len(cells) != len(self._names):
                raise DataError(
                    f"the line has {len(cells)} columns; expected {len(self._names)} ({', '.join(self._names)}). "
                    "Fix the line, or name the file's columns with columns= (--columns)",
                    number,
                )
            # CoNLL-U also lists contractions (1-2) and empty nodes (8.1), which are not words.
            if not self._universal or cells[0].isdecimal():
                words.append(cells)
        return Row({name: [cells[at] for cells in words] for at, name in enumerate(self._names)})


def _word_lines(text: str, first: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(_LINE_END.split(text), first):
        if line.strip() and not _is_comment(line):
            yield number, _cells(line)


def _usual_names(count: int) -> list[str]:
    between = ["pos", "chunks"] if count == 4 else [f"column_{at}" for at in range(2, count)]
    return ["tokens", *between, "tags"][:count]


def _are_spelt_as_tags(cells: Sequence[str]) -> bool:
    return sum(bool(_TAG(cell)) for cell in cells) >= 0.9 * len(cells)


def refuse_under_another_name(head: str) -> None:
    """Raise `DataError` for what looks like CoNLL, which as text or a table would give a row for each word."""
    lines = head.split("\n")[:2000]
    blocks = [
        [_cells(line) for line in block if not _is_comment(line)]
        for filled, block in itertools.groupby(lines[:-1] or lines, lambda line: bool(line.strip()))
        if filled
    ]
    words = [cells for block in blocks for cells in block]
    if len(blocks) < 2 or len(words) <= len(blocks) or len({len(cells) for cells in words}) > 1:
        return
    columns = list(zip(*words))
    plain = sum(len(word) < 30 and not re.search(r"\s|\w[/\\.]\w", word) for word in columns[0])
    # Tags in lower case or as numbers show only in that a few of them recur under many sentences of words.
    is_prose = len(blocks) >= 5 and 2 * sum(word.isalpha() for word in columns[0]) > len(words)
    tagged = any(
        not any(" " in tag for tag in tags)
        and (_are_spelt_as_tags(tags[1:]) or (is_prose and 4 * len(set(tags)) <= len(tags)))
        for tags in columns[1:]
    )
    spaced = len(columns) != len(_UNIVERSAL) and any(" " in cell for cells in words for cell in cells)
    if tagged and not spaced and plain >= 0.9 * len(words):
        raise DataError(
            "this looks like a word and its tags on each line, with blank lines between sentences. For a row "
            "for each sentence, end the file's name in .conll; for a row for each line, remove the blank lines"
        )
