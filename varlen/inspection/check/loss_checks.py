"""What the collator loses on the way to a batch, and no statistic counts."""

from __future__ import annotations

import re

import numpy as np

from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.inspection.check.base import FieldCheck, unless_meant
from varlen.inspection.chunks import CollatedChunk
from varlen.kinds.classes import IGNORED_ID
from varlen.kinds.lookup import find
from varlen.kinds.tokens import is_words

_ITEM = re.compile(r"(.+?)\.(\d+)(?:\.|$)").match


class TokenlessWordCheck(FieldCheck):
    """A word for which the tokenizer gives no token takes its tag with it."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        follows = member.field.follows
        return bool(follows and member.kind.sequence and pipeline.fields[follows].kind.tokenized)

    def look(self, chunk: CollatedChunk) -> None:
        leader = str(self.member.field.follows)
        if not self.member.field.alternatives and not any(map(is_words, chunk.given(leader))):
            return
        words, tags = chunk.column(leader), chunk.column(self.member.name)
        for at in chunk.unsplit(leader, range(len(words.values))):
            marks = words.marks_at(at)
            if marks.word is None or at in tags.absent:
                continue
            lost = np.setdiff1d(np.arange(marks.words), marks.word).tolist()
            if lost := [word for word in lost if np.any(np.asarray(tags.values[at][word]) != IGNORED_ID)]:
                message = (
                    f"word {lost[0]} of {leader!r} (counted from 0) has no token, so its value here is lost. It may be "
                    "empty, white space or a control character. Remove the word and its value, or replace the word"
                )
                self.report("warning", "word_without_token", int(chunk.indices_of(leader)[at]), message)


class CutAnswerCheck(FieldCheck):
    """An answer that no row holds whole is labelled as if there were none."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        def spans(each: CompiledField) -> bool:
            return each.kind.has_spans(each.field) and not each.kind.sequence

        alike = [each for each in pipeline.fields.values() if spans(each) and each.field.key == member.field.key]
        return alike[:1] == [member] and pipeline.fields[str(member.field.follows)].field.length.cuts

    def look(self, chunk: CollatedChunk) -> None:
        leader = self.pipeline.fields[str(self.member.field.follows)]
        steps = chunk.batch.steps(leader.name)
        if all(len(kept) == length for length, kept in steps):
            return
        held: dict[int, bool] = {}
        for index, answer, (_, kept) in zip(chunk.indices, chunk.column(self.member.name).values, steps):
            is_whole = not len(answer) or bool(np.isin(np.arange(answer[0], answer[1] + 1), kept).all())
            held[index] = held.get(index, False) or is_whole
        remedy = "Raise length.overlap" if leader.field.length.splits else "Say length.policy: split, with an overlap,"
        message = f"no row holds the whole answer, so the sample teaches that there is none. {remedy} in {leader.name}"
        for index in (index for index, is_held in held.items() if not is_held):
            self.report("warning", "answer_cut", index, message)


class CutTranscriptCheck(FieldCheck):
    """A clip that is cut or split no longer says all of its transcript."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        transcribed = any(each.leads and each.kind.holds_labels for each in pipeline.fields.values())
        return member.leads and member.kind.audible and member.field.length.cuts and transcribed

    def look(self, chunk: CollatedChunk) -> None:
        message = (
            "the clip is cut and its labels are not, so they may have words that the model does not hear. "
            "Say length.policy: reject, or cut the recording into segments with a transcript each"
        )
        is_cut = [len(kept) < length for length, kept in chunk.batch.steps(self.member.name)]
        self.flag(chunk, "warning", "clip_cut", is_cut, message)


class UnreadItemCheck(FieldCheck):
    """A key such as `supervisions.0.text` reads one item of a list that may have more."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        return bool(member.field.dtype and _items(member))

    def start(self) -> None:
        read = {item for each in self.pipeline.fields.values() for item in _items(each)}
        lists = {path for path, _ in _items(self.member) if not self.is_ignored(path)}
        self._places = {path: {place for other, place in read if other == path} for path in sorted(lists)}

    def look(self, chunk: CollatedChunk) -> None:
        for path, places in self._places.items():
            for index, sample in chunk.by_index.items():
                items = find(sample, path, None, False)
                if isinstance(items, list | tuple) and len(items) > max(places) + 1 and 0 in places:
                    message = (
                        f"{path!r} has {len(items)} items, and the recipe reads {len(places)}. "
                        f"Give each item a row of its own in the data. {unless_meant(path)}"
                    )
                    self.report("warning", "unread_items", index, message)


def _items(member: CompiledField) -> set[tuple[str, int]]:
    """Each list into which one of the field's keys leads, and the place in it."""
    found = (_ITEM(key) for key in member.field.input_keys if isinstance(key, str))
    return {(item[1], int(item[2])) for item in found if item}
