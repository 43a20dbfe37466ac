"""From the survey of each column to a recipe's fields. Names break the ties that values cannot."""

from __future__ import annotations

from dataclasses import dataclass
from dataclasses import field as default
from typing import Any

import numpy as np

from varlen.inspection.suggest import names
from varlen.inspection.suggest.survey import MOST_NAMES, Survey
from varlen.io.tables.cells import number

_SEQUENCES = ("words", "ints", "floats", "frames", "image")
# For a form that leads: what it is called, its kind, its unit, its options and its notes.
_LEADERS: dict[str, tuple[str, str, str, dict[str, Any], list[str]]] = {
    "string": ("text", "text", "bytes", {"tokenizer": "bytes"}, []),
    "words": ("words", "text", "bytes", {"tokenizer": "bytes"}, []),
    "ints": ("token ids", "text", "ids", {}, ["Padding is 0. Set pad.value to your tokenizer's pad id."]),
    "chat": (
        "chat",
        "text",
        "bytes",
        {"tokenizer": "bytes_chat", "chat": True, "targets": {"objective": "causal"}},
        [],
    ),
    "image": ("scans", "image", "slices", {}, []),
    "floats": ("numbers", "array", "steps", {}, []),
    "frames": ("numbers", "array", "steps", {}, []),
}
_AGREE = 0.9  # of rows, in which a follower has its leader's length; `check` names the others


@dataclass(eq=False)
class Draft:
    """One field of the recipe to be: what was found, and the options that follow from it."""

    name: str
    found: str
    options: dict[str, Any]
    columns: list[Survey]
    unit: str = "steps"
    whole: str = ""  # why it must never be cut
    notes: list[str] = default(default_factory=list)


class Roles:
    """Gives each column to one field: first those that come in groups, then the rest one by one."""

    def __init__(self, columns: list[Survey], rows: int, tabular: bool) -> None:
        self._rows, self._tabular = rows, tabular
        self._columns = columns
        self._free = [column for column in columns if column.forms]
        self._drafts: list[Draft] = []

    def drafts(self) -> list[Draft]:
        self._prompt_and_answer()
        self._speech()
        self._translation()
        for column in sorted(self._free, key=self._leads_first):
            if column in self._free:
                self._alone(column)
        order = {id(column): at for at, column in enumerate(self._columns)}
        drafts = sorted(self._drafts, key=lambda draft: order[id(draft.columns[0])])
        taken = {f"{draft.name}_{extra}" for draft in drafts for extra in ("mask", "lengths", "present")}
        learning = [draft for draft in drafts if "targets" in draft.options]
        for draft in learning if len(learning) > 1 else ():
            draft.options["outputs"] = {"targets": f"{draft.name}_labels"}
        taken |= {draft.options.get("outputs", {}).get("targets", "labels") for draft in learning}
        for draft in drafts:
            if draft.name in taken:
                self._rename(draft, drafts)
        return drafts

    def _rename(self, draft: Draft, drafts: list[Draft]) -> None:
        """Out of the way of a key that another field gives."""
        old, draft.name = draft.name, f"{draft.name}_column"
        draft.options["key"] = draft.columns[0].key
        for other in drafts:
            if other.options.get("follows") == old:
                other.options["follows"] = draft.name

    def _find(self, named: Any, *forms: str) -> Survey | None:
        return next((each for each in self._free if each.form in forms and named(each.word)), None)

    def _name(self, column: Survey) -> str:
        """A table's header is read in any case, so its plain names are spelt in one way."""
        if not isinstance(column.key, str):
            return "value" if column.key is None else f"item_{column.key}"
        alike = sum(other.word == column.word for other in self._columns)
        name = column.word if self._tabular and alike == 1 and column.word.isidentifier() else column.key
        return name[:100] or "_"  # YAML bounds a key's length

    def _add(self, column: Survey, found: str, kind: str, unit: str = "steps", **options: Any) -> Draft:
        draft = Draft(self._name(column), found, {"kind": kind}, [column], unit)
        if column.key not in (None, draft.name):
            draft.options["key"] = column.key
        empty_is_value = column.form in ("string", *_SEQUENCES[:4]) and kind != "label"
        if absent := self._rows - column.forms.total() - column.blank * empty_is_value:
            options["optional"] = True
            draft.notes.append(f"Absent from {absent:,} of the rows. Without optional, varlen check names them.")
        draft.options.update(options)
        self._free.remove(column)
        self._drafts.append(draft)
        return draft

    def _prompt_and_answer(self) -> None:
        prompt, answer = self._find(names.PROMPT, "string"), self._find(names.ANSWER, "string")
        context = self._find(names.CONTEXT, "string")
        if prompt is None or context is None or context.forms.total() + context.blank < self._rows:
            prompt, context = prompt or context, None
        parts = [part for part in (prompt, context, answer) if part]
        if prompt is None or answer is None or len(set(parts)) < len(parts):
            return
        written = [{"key": part.key, "template": "{}\n", "learn": False} for part in parts[:-1]]
        options = {"kind": "text", "tokenizer": "bytes", "parts": [*written, {"key": answer.key}], "eos": True}
        options["targets"] = {"objective": "causal"}
        name = f"{self._name(prompt)}_{self._name(answer)}"
        self._drafts.append(Draft(name, "prompt and completion", options, parts, "bytes"))
        self._drafts[-1].notes.append("Only the last part is learned. Put your model's format in the templates.")
        self._free = [column for column in self._free if column not in parts]

    def _speech(self) -> None:
        clips = [
            each
            for each in self._free
            if each.form == "audio" or (each.form in ("floats", "frames") and names.SOUND(each.word))
        ]
        for clip in clips:
            options = {} if clip.form == "frames" else {"mfcc": {"n_mfcc": 13, "deltas": 2}}
            audio = self._add(clip, "audio", "audio", "frames", **options)
            if options:
                audio.notes.append("Clips become MFCC frames, 100 a second. Remove mfcc for waveforms.")
            for text in [each for each in self._free if self._may_transcribe(each)]:
                if text.form == "string":
                    alphabet = {"alphabet": "".join(sorted(text.symbols))}
                    ctc = {"ctc": {"input": audio.name}} if names.TRANSCRIPT(text.word) else {}
                    draft = self._add(text, "transcript", "sequence_label", "characters", tokenizer=alphabet, **ctc)
                    draft.notes.append("The alphabet is this data's own. Remove ctc if your loss is another.")
                elif text.form == "ints" and self._agree(text, clip):
                    self._add(text, "per-step tags", "sequence_label", follows=audio.name)
                    continue
                else:
                    spelt = {"tokenizer": "bytes"} if text.form == "words" else {}
                    draft = self._add(text, "transcript", "sequence_label", **spelt)
                draft.whole = audio.whole = "the transcript would no longer match the clip"

    def _may_transcribe(self, column: Survey) -> bool:
        if column.form == "string" and (names.LABEL(column.word) or not names.TRANSCRIPT(column.word)):
            spaced = sum(" " in name.strip() for name in column.names) > len(column.names) / 2
            return spaced and not self._is_category(column) and not names.ABOUT(column.word)
        if column.form == "string":
            return not names.ABOUT(column.word)
        return column.form in ("words", "ints") and self._varies(column) and not names.DERIVED(column.word)

    def _translation(self) -> None:
        target = self._find(names.TARGET, "string", "ints")
        sources = [each for each in self._free if target and each is not target and each.form == target.form]
        sources = [each for each in sources if self._is_text(each) and not names.DERIVED(each.word)]
        if (
            target
            and sources
            and self._is_text(target)
            and (target.form == "string" or not self._agree(target, sources[0]))
        ):
            spelt = {"tokenizer": "bytes"} if target.form == "string" else {}
            unit = "bytes" if spelt else "ids"
            pair = (
                self._add(sources[0], "source text", "text", unit, **spelt),
                self._add(target, "target text", "sequence_label", unit, **spelt),
            )
            for draft in pair:
                draft.whole = "source and target would no longer say the same"

    def _leads_first(self, column: Survey) -> tuple[bool, bool, int]:
        follows = names.LABEL(column.word) or names.SEGMENTATION(column.word)
        return bool(follows), column.form == "ints", -len(column.names)

    def _agree(self, one: Survey, other: Survey) -> bool:
        ours, theirs = one.lengths(self._rows), other.lengths(self._rows)
        both = (ours >= 0) & (theirs >= 0)
        return bool(both.any() and (ours == theirs)[both].mean() >= _AGREE)

    def _varies(self, column: Survey) -> bool:
        lengths = column.lengths(self._rows)
        return len(np.unique(lengths[lengths >= 0])) > 1

    def _is_category(self, column: Survey) -> bool:
        short = column.lengths(self._rows).max() <= 100 and len(column.names) <= MOST_NAMES
        repeats = len(column.names) <= min(column.forms.total() / 2, 100)
        named = names.LABEL(column.word) and (repeats or not names.TARGET(column.word))
        return bool(short and (named or (repeats and not names.TEXT(column.word) and len(self._columns) > 1)))

    def _is_text(self, column: Survey) -> bool:
        if column.form != "string":
            return self._varies(column)
        return not names.ABOUT(column.word) and not self._is_category(column)

    def _alone(self, column: Survey) -> None:
        kinds = ("text", "audio", "image", "array")
        leads = [each for each in self._drafts if each.options["kind"] in kinds and "follows" not in each.options]
        leader = next((each for each in leads if self._may_follow(column, each.columns[0])), None)
        if names.DERIVED(column.word) and (leader if column.form == "ints" else leads and column.form == "int"):
            self._free.remove(column)  # the batch makes its own, and `check` compares them
        elif leader:
            self._follower(column, leader)
        elif self._is_about(column):
            self._add(column, "other", "meta")
        elif (options := self._label_options(column)) is not None:
            self._add(column, "label", "label", **options)
        else:
            found, kind, unit, options, notes = _LEADERS[column.form]
            self._add(column, found, kind, unit, **options).notes += notes

    def _may_follow(self, column: Survey, leader: Survey) -> bool:
        fixed_fact = names.ABOUT(column.word) and not self._varies(column)  # as a shape is
        sequences = column.form in _SEQUENCES and leader.form in _SEQUENCES
        return sequences and not fixed_fact and column.planes <= leader.planes and self._agree(column, leader)

    def _is_about(self, column: Survey) -> bool:
        """Whether the column tells about the samples, and is not what a model sees or learns."""
        if column.form in ("image", "chat") or (column.form == "ints" and self._varies(column)):
            return False
        constant = column.form == "string" and len(column.names) == 1 and self._is_category(column)
        return column.form == "other" or (bool(names.ABOUT(column.word) or constant) and not names.LABEL(column.word))

    def _label_options(self, column: Survey) -> dict[str, Any] | None:
        """The options of the column as a label, if it is one."""
        vector = column.form in ("ints", "floats") and names.LABEL(column.word) and not self._varies(column)
        if column.form in ("int", "float") or vector:
            return {"dtype": "float32"} if "float" in column.form else {}
        if column.form != "string" or not self._is_category(column):
            return None
        fractions = sum(type(number(name)) is float for name in column.names)
        if self._tabular and fractions > len(column.names) / 2:  # numbers with a slip among them, not classes
            return {"dtype": "float32"}
        return {"classes": sorted(column.names)}

    def _follower(self, column: Survey, leader: Draft) -> None:
        form, follows = column.form, leader.name
        if form == "image" and names.SEGMENTATION(column.word):
            self._add(column, "segmentation", "image", follows=follows, dtype="int64", pad={"value": -100})
        elif form == "ints":
            self._add(column, "per-step tags", "sequence_label", follows=follows)
        elif form == "words" and len(column.names) <= MOST_NAMES:
            self._add(column, "per-step tags", "sequence_label", follows=follows, classes=sorted(column.names))
        elif form == "words":
            self._add(column, "other", "meta")
        else:
            self._add(column, "per-step values", "image" if form == "image" else "array", follows=follows)
