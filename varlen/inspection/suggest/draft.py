"""A recipe in the making: its fields so far, the columns that none has taken yet, and its text."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from varlen.inspection.suggest.reading import Model, Options, reading
from varlen.inspection.survey import Column, Survey
from varlen.inspection.visible import visible
from varlen.recipe.references import KeyPath, is_literal
from varlen.recipe.yaml_text import Unquoted

_USUAL_TARGETS = ("labels", "label", "ner_tags", "tags", "upos")


@dataclass(eq=False)
class FieldDraft:
    """One field: what was found, and the options that follow from it. An option may hold another field, for its name.

    Attributes:
        overflow: what happens to a sample that is too long.
            `cut`     it is cropped, or split where cropping would lose much
            `split`   everything is needed
            `reject`  a cut would spoil it
    """

    name: str
    found: str
    options: Options
    columns: list[Column]
    overflow: Literal["cut", "split", "reject"] = "cut"
    notes: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.options["kind"]

    @property
    def is_target(self) -> bool:
        """Whether a model learns to predict it, or a part of it."""
        return self.kind in ("label", "sequence_label", "span") or self.found == "mask" or "targets" in self.options


class Draft:
    """Each new field takes its columns from `free`.

    Attributes:
        tabular: whether the data is delimited text, whose header is read in any case and whose cells have no types.
        settings, batching: the recipe's keys besides `fields`.
        notes: the comments at its top.
        left_out: why each column that no field reads was left out.
        doubts: what was not understood.
        complete: whether the fields have both the model's input and what it learns from.
    """

    def __init__(self, survey: Survey, model: Model, tabular: bool) -> None:
        self.rows, self.model, self.tabular = survey.rows, model, tabular
        self.columns = list(survey.columns.values())
        self.free = [column for column in self.columns if column.types]
        self.fields: list[FieldDraft] = []
        self.settings: Options = {}
        self.batching: Options = {}
        self.notes: list[str] = []
        self.left_out = {str(column.key): "it is empty in every row" for column in self.columns if not column.types}
        self.doubts: list[str] = []
        self.complete = False

    def of_type(self, *types: str) -> list[Column]:
        """The free columns of these types, without those of which a path reaches only a list's first item."""
        return [column for column in self.free if column.type in types and not column.is_partial]

    def texts(self) -> list[Column]:
        """The free columns that are texts, and neither class names nor facts about a sample."""
        return [column for column in self.of_type("string") if not column.is_about and not column.is_category]

    def absent(self, column: Column) -> int:
        """The number of rows in which it is missing or empty."""
        return self.rows - column.types.total()

    def name_of(self, column: Column) -> str:
        if not isinstance(column.key, str):
            return "value" if column.key is None else f"item_{column.key}"
        is_unique = sum(other.word == column.word for other in self.columns) == 1
        if column.parent:
            return "audio" if column.type == "audio" else column.word if is_unique else column.key.replace(".", "_")
        return column.word if self.tabular and is_unique and column.word.isidentifier() else column.key

    def add(self, columns: list[Column], found: str, options: Options) -> FieldDraft:
        """A field that reads these columns. Unless its `options` say how, it reads the one by its key."""
        column, notes = columns[-1], []
        if options.keys().isdisjoint(("key", "parts", "pair")):
            options = {"kind": options["kind"], "key": column.key, **options}
            empty_is_value = column.type in ("strings", "ints") or options["kind"] in ("text", "sequence_label", "meta")
            if absent := self.absent(column) - (column.blank if empty_is_value or "follows" in options else 0):
                options["optional"] = True
                notes.append(f"It is missing in {absent:,} rows. Without optional, varlen check names them.")
        options |= reading(column, options, self.model, self.tabular)
        options = {key: value for key, value in options.items() if value is not None}
        self.fields.append(FieldDraft(self.name_of(column), found, options, columns, notes=notes))
        self.take(columns)
        return self.fields[-1]

    def listed(self, column: Column) -> Options:
        """For a column of lists, the options that give a row for each item."""
        if column.type not in ("strings", "records", "clips"):
            return {}
        each = f"{column.key}.*.text" if column.type == "records" else column.key
        return {"key": {"each": each}, "optional": True if self.absent(column) else None}

    def take(self, columns: list[Column]) -> None:
        self.free = [column for column in self.free if column not in columns]

    def leave_out(self, column: Column, reason: str, doubt: bool = False) -> None:
        """With `doubt`, the column seems to matter, so the data counts as not understood."""
        self.take([column])
        self.left_out[str(column.key)] = reason
        if doubt:
            self.doubts.append(f"{column.key!r} is not used: {reason}")

    def ask(self, role: str, columns: list[Column]) -> None:
        """Several columns could fill a role, and the recipe has taken the first."""
        keys = [str(column.key) for column in columns]
        self.doubts.append(
            f"which column is the {role}: {' or '.join(map(repr, keys))}? Name the others with --ignore, "
            f"as in --ignore {','.join(keys[1:])}"
        )

    def name_fields(self) -> None:
        """Put the fields in the order of their columns, and give each a name that no other key of the batch has."""
        self.fields.sort(key=lambda each: min(map(self.columns.index, each.columns)))
        if self.model.name:
            self._name_for_transformers()
        taken = {f"{each.name}_{extra}" for each in self.fields for extra in ("mask", "lengths", "present", "counts")}
        taken |= {"labels" for each in self.fields if "targets" in each.options}
        for each in self.fields:
            while each.name in taken or not each.name:
                each.name += "_column"
            taken.add(each.name)
            if each.options.get("key") == each.name:
                del each.options["key"]

    def _name_for_transformers(self) -> None:
        """`model(**batch)` takes one input, one `labels` and nothing else."""
        media = [each for each in self.fields if each.kind != "text" and "processor" in each.options]
        if not (inputs := media[:1] + [each for each in self.fields if each.kind == "text"]):
            return
        inputs[0].name = str(self.model.media_input) if media else "input_ids"
        inputs[0].options["outputs"] = "huggingface"
        for text in inputs[1:]:
            stem = text.name.removesuffix("_input_ids")
            text.name = f"{stem}_input_ids"
            text.options["outputs"] = {"mask": f"{stem}_attention_mask", "lengths": None}
        targets = [each for each in self.fields if each.is_target and each.kind != "span"]
        targets.sort(key=lambda each: (each.kind == "label", each.columns[0].word not in _USUAL_TARGETS))
        if targets and "targets" not in targets[0].options:
            targets[0].name = "labels"
            if targets[0].kind == "sequence_label" and "follows" not in targets[0].options:
                targets[0].options["outputs"] = "huggingface"
                if self.model.family == "encoder" and not media:
                    self.doubts.append(
                        f"{targets[0].columns[0].key!r} is a text to write, and the tokenizer is an encoder's, which "
                        "writes none. Name that of a causal model or an encoder-decoder"
                    )
        for other in targets[1:]:
            self.fields.remove(other)
            self.leave_out(other.columns[0], f"a transformers model has one target, {targets[0].columns[-1].key!r}")

    def text(self) -> str:
        """The recipe as commented YAML, in which a user's text can only be text."""
        doubts = [f"NOT UNDERSTOOD: {doubt}." for doubt in self.doubts]
        lines = _comment([*self.notes, *doubts, *(f"Left out, {key}: {why}." for key, why in self.left_out.items())])
        lines += [*_yaml(_escaped({"version": 1, **self.settings}, ()), flow=False), "fields:"]
        for each in self.fields:
            own = _yaml({each.name: _escaped(each.options, ("fields", each.name))})
            lines += [*_comment(each.notes, "  "), *(f"  {line}" for line in own)]
        return "\n".join([*lines, *_yaml({"batching": _escaped(self.batching, ())}), ""])


def _comment(notes: Iterable[str], indent: str = "") -> list[str]:
    start = f"{indent}# "
    return [start + line for note in notes for line in textwrap.wrap(visible(note), 100 - len(start))]


class _Dumper(yaml.SafeDumper):
    """Writes a text plainly only where varlen's reader, whose rules are not YAML 1.1's, reads it back."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"\w[\w./-]*", data) and not Unquoted(data).is_null and Unquoted(data).meaning == data
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _yaml(data: Options, flow: bool | None = None) -> list[str]:
    """By default, a list or a mapping that holds no other takes one line."""
    text = yaml.dump(data, Dumper=_Dumper, default_flow_style=flow, width=math.inf, allow_unicode=True, sort_keys=False)
    return text.rstrip().split("\n")


def _escaped(value: object, path: KeyPath) -> Any:
    """Plain data, with each `${` escaped, so that it is not taken for a reference."""
    if isinstance(value, dict):
        return {key: _escaped(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, (*path, at)) for at, item in enumerate(value)]
    value = value.name if isinstance(value, FieldDraft) else value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) and not is_literal(path) else value
