"""`suggest`: survey the columns, measure them through a draft of the recipe, and choose the policies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.errors import REASONS
from varlen.inspection import lengths as spread
from varlen.inspection.chunks import collated
from varlen.inspection.data import Data, Progress
from varlen.inspection.suggest.recipe_text import comment, entry, field_lines
from varlen.inspection.suggest.roles import Draft, Roles
from varlen.inspection.suggest.survey import Survey, items
from varlen.io.tables import DataError
from varlen.io.tables.rows import BadRow
from varlen.io.tables.table import TableRows
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Length, Recipe
from varlen.recipe.yaml_text import read_text

_CHUNK = 64
_STREAMED = 10_000  # samples of a stream that are looked at
_BATCH_BYTES = 256 << 20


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
    """A recipe as commented YAML (`text`) and loaded (`recipe`), and the facts behind it.

    `warning` is empty unless some samples cannot be read.
    """

    text: str
    recipe: Recipe
    samples: int
    fields: dict[str, Profile]
    warning: str


def suggest(data: Any, *, root: Any = None, progress: Progress | None = None) -> Suggestion:
    """Find the fields of `data` and write a recipe that runs on it as it is, with no download.

    It reads the data twice, and of media files only the headers.

    Args:
        data: a data file's path, `"module:attribute"`, or a data set. Of a stream, the start is read.
        root: where relative media paths start; by default the data file's folder.
        progress: called now and then with the samples done, and their total if it is known.
    """
    source = Data(data, None, root)
    if source.size is None:
        source = Data(list(itertools.islice(source.samples(), _STREAMED)), None, source.root)
    rows, columns = _survey(source, progress)
    tabular = source.file is not None and isinstance(source.file._files[0], TableRows)
    drafts = Roles(columns, rows, tabular).drafts()
    if all(draft.options["kind"] == "meta" for draft in drafts):
        raise DataError("no column holds text, numbers or media. Check the file's header", None, source.name)
    lengths, warning = _measure(source, drafts, progress)
    leaders = [draft for draft in drafts if len(lengths.get(draft.name, ())) and "follows" not in draft.options]
    for draft in leaders:
        _choose_policy(draft, lengths[draft.name])
    batch_size = _batch_size(drafts, lengths)
    text = _write(source, drafts, {"by": leaders[0].name} if leaders else {}, batch_size, warning)
    fields = {
        draft.name: _profile(draft, lengths[draft.name] if draft in leaders else None, batch_size) for draft in drafts
    }
    return Suggestion(text, load_recipe(read_text(text, "the suggested recipe")), source.size or 0, fields, warning)


def _chunks(source: Data, progress: Progress | None, lap: int) -> Iterator[tuple[int, list[Any]]]:
    size = source.size or 0
    for start in range(0, size, _CHUNK):
        chunk = list(itertools.islice(source.samples(start), _CHUNK))
        for index, sample in enumerate(chunk, start):
            if isinstance(sample, BadRow):
                error = sample.error
                raise error if error.path else DataError(error.cause, None, source.place(index))
        yield start, chunk
        if progress:
            progress((lap * size + start + len(chunk)) // 2, size)


def _survey(source: Data, progress: Progress | None) -> tuple[int, list[Survey]]:
    columns: dict[Any, Survey] = {}
    rows = 0
    for _, chunk in _chunks(source, progress, 0):
        for sample in chunk:
            for key, value in items(sample):
                if key not in columns:
                    columns[key] = Survey(key, source.root)
                columns[key].add(rows, value)
            rows += sample is not None
    if not rows:
        raise DataError("there are no rows. Export the data again", None, source.name)
    return rows, list(columns.values())


def _measure(source: Data, drafts: list[Draft], progress: Progress | None) -> tuple[dict[str, np.ndarray], str]:
    """The lengths of the samples that have each field, and a word on those that cannot be read."""
    recipe = load_recipe(read_text(f"on_error: reject\n{_fields_text(drafts)}", "the draft"))
    pipeline = Pipeline(recipe, root=source.root)
    parts: dict[str, list[np.ndarray]] = {}
    bad, first = 0, ""
    for start, chunk in _chunks(Data(source.dataset, recipe), progress, 1):
        measured = measure_samples(pipeline, chunk, range(start, start + len(chunk)))
        for name, lengths in measured.lengths.items():
            given = (measured.reasons == 0) & ((lengths > 0) | (not recipe.fields[name].optional))
            parts.setdefault(name, []).append(lengths[given])
        for at in np.flatnonzero(measured.reasons).tolist():
            if REASONS[measured.reasons[at]] not in ("none", "no_targets", "ctc"):
                bad += 1
                faults = () if first else collated(pipeline, [(start + at, chunk[at])]).faults
                for fault in faults:
                    first = f"{source.place(start + at)}, field {fault.field!r}: {fault.cause}"
    if bad == source.size:
        raise DataError(f"no sample can be read. The first is {first}", None, source.name)
    warning = f"{bad:,} of {source.size:,} samples cannot be read, and the recipe drops them. The first is {first}."
    return {name: np.concatenate(each) for name, each in parts.items()}, warning if bad else ""


def _choose_policy(draft: Draft, lengths: np.ndarray) -> None:
    kind, limit, at = draft.options["kind"], spread.limit_for(lengths), spread.quantiles(lengths)
    over = f"the {np.mean(lengths > limit):.1%} of samples over {limit:,}"
    anchor = {"text": {"anchor": "head"}, "audio": {"anchor": "energy"}}.get(kind, {})
    crop = {"text": "keep their start", "audio": "keep their loudest stretch"}.get(kind, "keep their centre")
    length: dict[str, Any]
    if spread.has_long_tail(lengths) and draft.whole:
        length = {"source": "outlier", "max": limit}
        why = f"Assumed: the long tail is outliers, so {over} are dropped. Cut, {draft.whole}."
    elif spread.has_long_tail(lengths):
        length = {"source": "outlier", "policy": "crop", **anchor, "max": limit}
        why = f"Assumed: the long tail is outliers, so {over} {crop}. To drop them, remove policy and anchor."
    elif kind in ("audio", "image") and not draft.whole and at["max"] > at["min"]:
        length = {"source": "noise", **anchor, "max": limit}
        why = f"Assumed: length is noise of the capture, not signal, so {over} {crop}."
    else:
        length = {"source": "task"}
        why = "Assumed: length is signal, part of the task, so nothing is cut."
    if "max" in length:
        change = "If length is signal, keep everything with source: task and no other key."
    elif draft.whole:
        change = f"Do not cut it: {draft.whole}. To drop long samples, say source: outlier, max: {limit}."
    else:
        change = (
            f"If it is noise, say source: noise, {''.join(f'anchor: {at}, ' for at in anchor.values())}max: {limit}."
        )
    facts = f"{at['min']:,} to {at['max']:,} {draft.unit} long, median {at['median']:,}."
    draft.notes[:0] = [f"{draft.found.capitalize()}, {facts}", f"{why} {change}"]
    draft.options["length"] = length
    if draft.options.get("tokenizer") in ("bytes", "bytes_chat"):
        draft.notes.append("The byte tokenizer needs no download. Name your model's, and count lengths in its tokens.")
    if len(planes := draft.columns[0].planes) > 1:
        sizes = ["×".join(map(str, plane)) for plane in sorted(planes, key=math.prod)]
        draft.notes.append(
            f"Planes of {sizes[0]} to {sizes[-1]} are padded to the batch's largest; "
            "crop_or_pad: [H, W] fixes their size."
        )


def _batch_size(drafts: list[Draft], lengths: dict[str, np.ndarray]) -> int:
    """32, or fewer where the largest samples would make a batch of more than `_BATCH_BYTES`."""
    by_name, size = {draft.name: draft for draft in drafts}, 1
    for draft in drafts:
        leader = by_name[draft.options.get("follows", draft.name)]
        longest = leader.options.get("length", {}).get("max") or int(np.max(lengths.get(leader.name, 0), initial=0))
        size += longest * leader.columns[0].step * (8 if draft.options.get("dtype") == "int64" else 4)
    return next(rows for rows in (32, 16, 8, 4, 2, 1) if rows == 1 or rows * size <= _BATCH_BYTES)


def _fields_text(drafts: list[Draft]) -> str:
    lines = ["fields:"]
    for draft in drafts:
        notes = draft.notes
        if "follows" in draft.options:
            notes = [f"{draft.found.capitalize()}: cut and padded with the field that it follows.", *notes]
        elif draft.options["kind"] == "meta":
            notes = ["Passed through as a list. Remove it if it is not needed."]
        lines += field_lines(draft.name, draft.options, notes)
    return "\n".join(lines)


def _write(source: Data, drafts: list[Draft], by: dict[str, str], batch_size: int, warning: str) -> str:
    opening = (
        f"Suggested for {source.size:,} samples. Data cannot show whether length is noise or signal, "
        "so each field says what was assumed."
    )
    lines = [*comment([opening]), entry("version", 1)]
    if warning:
        lines += comment([f"{warning} Mend them, then remove on_error."])
        lines.append(entry("on_error", "reject"))
    lines += [_fields_text(drafts), *comment(["For build_loader, which puts samples of like length together."])]
    return "\n".join([*lines, entry("batching", {**by, "batch_size": batch_size}), ""])


def _profile(draft: Draft, lengths: np.ndarray | None, batch_size: int) -> Profile:
    kind = draft.options["kind"]
    if lengths is None:
        return Profile(draft.found, kind, draft.unit, None, {}, [], [])
    policy = Length(**draft.options["length"]).chosen
    costs = spread.costs(lengths, spread.limit_for(lengths), batch_size)
    return Profile(draft.found, kind, draft.unit, policy, spread.quantiles(lengths), spread.histogram(lengths), costs)
