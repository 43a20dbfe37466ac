"""A recipe in the making: its fields so far, the columns that none has taken yet, and its text."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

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
        settings: the recipe's keys besides `fields` and `batching`.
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
        self.fields.sort(key=lambda each: self.columns.index(each.columns[0]))
        if self.model.name:
            self._name_for_transformers()
        taken = {f"{each.name}_{extra}" for each in self.fields for extra in ("mask", "lengths", "present", "counts")}
        taken |= {"labels" for each in self.fields if "targets" in each.options}
        for each in self.fields:
            each.name = each.name[-100:] or "_"  # YAML bounds a key's length
            while each.name in taken:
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
        for other in targets[1:]:
            self.fields.remove(other)
            self.leave_out(other.columns[0], f"a transformers model has one target, {targets[0].columns[-1].key!r}")

    def text(self) -> str:
        """The recipe as commented YAML, in which a user's text can only be text."""
        doubts = [f"NOT UNDERSTOOD: {doubt}." for doubt in self.doubts]
        lines = _comment([*self.notes, *doubts, *(f"Left out, {key}: {why}." for key, why in self.left_out.items())])
        lines += ["version: 1", *(f"{key}: {_flow(value)}" for key, value in self.settings.items()), "fields:"]
        for each in self.fields:
            lines += _comment(each.notes, "  ")
            if each.kind in ("label", "meta"):
                lines.append(f"  {_flow(each.name, True)}: {_flow(each.options, path=('fields', each.name))}")
                continue
            lines.append(f"  {_flow(each.name, True)}:")
            for key, value in each.options.items():
                path = ("fields", each.name, key)
                if key == "parts":
                    lines += ["    parts:", *(f"      - {_flow(part, path=path)}" for part in value)]
                else:
                    lines.append(f"    {key}: {_flow(value, path=path)}")
        return "\n".join([*lines, f"batching: {_flow(self.batching)}", ""])


def _comment(notes: Iterable[str], indent: str = "") -> list[str]:
    start = f"{indent}# "
    return [start + line for note in notes for line in textwrap.wrap(visible(note), 100 - len(start))]


class _Dumper(yaml.SafeDumper):
    """Writes a text plainly only where varlen's reader, whose rules are not YAML 1.1's, reads it back."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"\w[\w./-]*", data) and not Unquoted(data).is_null and Unquoted(data).meaning == data
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _flow(value: object, is_key: bool = False, path: KeyPath = ()) -> str:
    """A value on one line. `path` is where it stands in the recipe."""
    data = [value if is_key else _escaped(value, path)]
    text = yaml.dump(data, Dumper=_Dumper, default_flow_style=True, width=math.inf, allow_unicode=True, sort_keys=False)
    return text.rstrip()[1:-1]


def _escaped(value: object, path: KeyPath) -> object:
    """Plain data, with each `${` escaped, so that it is not taken for a reference."""
    if isinstance(value, dict):
        return {key: _escaped(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, (*path, at)) for at, item in enumerate(value)]
    value = value.name if isinstance(value, FieldDraft) else value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) and not is_literal(path) else value
