"""`suggest`: survey the columns, find the job, measure through a draft of the recipe, and choose the limits."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from varlen.errors import DataError
from varlen.inspection import lengths as spread
from varlen.inspection.data import Data, Progress
from varlen.inspection.suggest import limits, recipe_text
from varlen.inspection.suggest.drafts import FieldDraft, Options, RecipeDraft
from varlen.inspection.suggest.jobs import assign_columns
from varlen.inspection.suggest.model import Model, model_of
from varlen.inspection.suggest.naming import settle_names
from varlen.inspection.suggest.survey import Survey
from varlen.inspection.suggest.trials import measure_draft, read_chunks, try_recipe
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe
from varlen.recipe.yaml_text import read_text

_STREAMED = 10_000  # samples of a stream that are looked at


@dataclass(frozen=True)
class Profile:
    """What `suggest` found of one field. The figures are empty where it has no lengths of its own."""

    found: str
    kind: str
    unit: str
    policy: str | None
    quantiles: dict[str, int]
    histogram: list[tuple[int, int, int]]
    costs: list[spread.Cost]


@dataclass(frozen=True)
class Suggestion:
    """A recipe, and the facts behind it.

    Attributes:
        text: the recipe as commented YAML.
        recipe: the same, loaded.
        samples: the number of samples that were read.
        fields: what was found of each field.
        warning: empty unless some samples cannot be read.
        left_out: for each column that the recipe does not read, the reason.
        doubts: what was not understood. Unless it is empty, the recipe runs but may miss the point of the data.
    """

    text: str
    recipe: Recipe
    samples: int
    fields: dict[str, Profile]
    warning: str
    left_out: dict[str, str] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()


def suggest(
    data: object,
    *,
    tokenizer: object = None,
    root: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Suggestion:
    """Find what `data` is for, and write a recipe that runs on it as it is.

    It reads the data twice, and of media files the headers. Only a few segmentations are read whole.

    Args:
        data: the path of a data file, a folder or a glob; `"module:attribute"`; or a data set. Of a stream,
            the start is read.
        tokenizer: the model's tokenizer, by name or as an object. Limits are then in its tokens, and a batch has
            the keys that a transformers model takes. Without one, text is read as bytes, which needs no download.
        root: where relative media paths start; by default the data file's folder.
        progress: called now and then with the samples done, and their total if it is known.

    Raises:
        VarlenError: if no column is understood, or no sample can be read.
    """
    source = Data(data, None, root)
    if source.size is None:
        source = Data(list(itertools.islice(source.samples(), _STREAMED)), None, source.root)
    name, model = source.name, model_of(tokenizer)
    source, draft, opening = _understand(source, model, progress)
    if not _has_input(draft):
        reasons = "".join(f"\n  {key}: {reason}" for key, reason in draft.left_out.items())
        cause = "the data is not understood, so no sample can be read: no column holds a sequence that varlen knows"
        raise DataError(f"{cause}. Check the header, or write the recipe yourself.{reasons}", None, name)
    unlimited = _loaded(["on_error: reject", *recipe_text.fields_lines(draft.fields)])
    measured = measure_draft(source, unlimited, model, progress)
    if measured.unreadable == source.size:
        raise DataError(f"no sample can be read. The first is {measured.first_fault}", None, name)
    warning = (
        f"{measured.unreadable:,} of {source.size:,} samples cannot be read, and the recipe drops them. "
        f"The first is {measured.first_fault}."
    ) * bool(measured.unreadable)
    leaders = [each for each in draft.fields if "follows" not in each.options]
    lengths = {each: measured.lengths[each.name] for each in leaders if len(measured.lengths.get(each.name, ()))}
    for each in lengths:
        limits.choose_policy(draft, each, lengths[each])
    batching = limits.choose_batching(draft, lengths)
    body = _body(draft, batching, warning)
    recipe = _loaded(body)
    draft.doubts += filter(None, [try_recipe(source, _loaded(_body(draft, batching, "reject")), model)])
    text = "\n".join([*_heading(draft, source, opening), *body, ""])
    profiles = {each.name: _profile(each, lengths.get(each), recipe) for each in draft.fields}
    return Suggestion(text, recipe, source.size or 0, profiles, warning, draft.left_out, tuple(draft.doubts))


def _understand(source: Data, model: Model, progress: Progress | None) -> tuple[Data, RecipeDraft, str]:
    """The data's draft; or, where the rows only hold lists of the real samples, those samples and theirs.

    The text says how to open such a file.
    """
    draft = _draft(source, model, progress)
    if source.file is not None and (draft.doubts or not _has_input(draft)):
        for rows, inner in source.file._inner_rows():
            nested = Data(inner, None, source.root)
            deeper = _draft(nested, model, None)
            # The inner rows repeat the outer columns, and a job that needs only those is the outer rows' own.
            read = {column.key for each in deeper.fields if each.kind != "meta" for column in each.columns}
            if deeper.complete and not deeper.doubts and read - {column.key for column in draft.columns}:
                return nested, deeper, f"The samples are nested. Open the file with DataFile(path, rows={rows!r})."
    return source, draft, ""


def _draft(source: Data, model: Model, progress: Progress | None) -> RecipeDraft:
    survey = Survey(source.root)
    for _, chunk in read_chunks(source, progress, 0):
        for sample in chunk:
            survey.add(sample)
    if not survey.rows:
        raise DataError("there are no rows. Export the data again", None, source.name)
    draft = RecipeDraft(survey, model, tabular=source.file is not None and source.file._is_table())
    assign_columns(draft)
    settle_names(draft)
    return draft


def _has_input(draft: RecipeDraft) -> bool:
    return any(each.kind not in ("meta", "label") for each in draft.fields)


def _loaded(lines: list[str]) -> Recipe:
    return load_recipe(cast(Options, read_text("\n".join(lines), "the suggested recipe")))


def _heading(draft: RecipeDraft, source: Data, opening: str) -> list[str]:
    notes = [
        f"Suggested for {source.size:,} samples. Data cannot show whether length is noise or signal, "
        "so each field says what was assumed.",
        *filter(None, [opening]),
        *(f"NOT UNDERSTOOD: {doubt}." for doubt in draft.doubts),
        *(f"Left out, {key}: {reason}." for key, reason in draft.left_out.items()),
    ]
    if draft.model.given is not None:
        notes.append("The limits are for the tokenizer that suggest was given. Pass it as tokenizer= with this recipe.")
    return recipe_text.comment(notes)


def _body(draft: RecipeDraft, batching: Options, warning: str) -> list[str]:
    lines = [recipe_text.entry("version", 1)]
    if warning:
        lines += [*recipe_text.comment([f"{warning} Mend them, then remove on_error."]), "on_error: reject"]
    lines += recipe_text.fields_lines(draft.fields)
    lines += recipe_text.comment(["For build_loader, which puts samples of like length together."])
    return [*lines, recipe_text.entry("batching", batching)]


def _profile(draft: FieldDraft, lengths: np.ndarray | None, recipe: Recipe) -> Profile:
    if lengths is None:
        return Profile(draft.found, draft.kind, draft.unit, None, {}, [], [])
    length = recipe.fields[draft.name].length
    limit = length.max if "max" in cast(Options, draft.options.get("length", {})) else None
    costs = spread.costs(lengths, limit or spread.limit_for(lengths), recipe.batching.batch_size or 1)
    quantiles, histogram = spread.quantiles(lengths), spread.histogram(lengths)
    return Profile(draft.found, draft.kind, draft.unit, length.chosen, quantiles, histogram, costs)
