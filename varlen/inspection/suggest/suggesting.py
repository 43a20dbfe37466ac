"""`suggest`: survey the columns, find their form, measure through a draft of the recipe, and choose the limits."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from varlen.batch import layout_of
from varlen.collate.measuring import measure_samples
from varlen.collate.pipeline import Pipeline
from varlen.errors import REASONS, DataError
from varlen.forms import ColumnGuard
from varlen.forms import roles as r
from varlen.forms.guard import is_within
from varlen.forms.table import is_named
from varlen.inspection.chunks import Chunk
from varlen.inspection.data import Data, Progress
from varlen.inspection.lengths import Cost, costs, histogram, limit_for, quantiles
from varlen.inspection.suggest.by_form import confirm_roles, fill
from varlen.inspection.suggest.by_type import assign_by_type
from varlen.inspection.suggest.draft import Draft, FieldDraft
from varlen.inspection.suggest.limits import choose_batching, choose_policy, unit_of
from varlen.inspection.suggest.reading import Model, model_of
from varlen.inspection.survey import Survey, recognise
from varlen.io.tables.rows import BadRow
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe
from varlen.recipe.shipped import shipped_text
from varlen.recipe.yaml_text import read_text

_STREAMED = 10_000  # samples of a stream that are looked at
_CHUNK = 64
_TRIED = 512  # samples, spread over the data, that go through the finished recipe
_MANY_REJECTED = 0.2
_BY_THE_RECIPE = [REASONS.index(each) for each in ("", "none", "no_targets", "ctc")]  # no faults of the data
# The roles for which a second column is a doubt.
_ASKED = (r.PROMPT, r.ANSWER, r.LABEL, r.CHAT, r.SOURCE, r.TARGET, r.RIGHT_CHOICE, r.LOSS_MASK)


@dataclass(frozen=True)
class Profile:
    """What `suggest` found of one field. The figures are empty where it has no lengths of its own."""

    found: str
    kind: str
    unit: str
    policy: str | None = None
    quantiles: dict[str, int] = field(default_factory=dict)
    histogram: list[tuple[int, int, int]] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)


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
        doubts: what was not understood. Unless it is empty, the recipe may miss the point of the data.
    """

    text: str
    recipe: Recipe
    samples: int
    fields: dict[str, Profile]
    warning: str
    left_out: dict[str, str]
    doubts: tuple[str, ...]


def suggest(
    data: object,
    *,
    tokenizer: object = None,
    root: str | os.PathLike[str] | None = None,
    ignore: Collection[str] = (),
    progress: Progress | None = None,
) -> Suggestion:
    """Find what `data` is for, and write a recipe that runs on it.

    It reads the data twice, and of media files the headers.

    Args:
        data: the path of a data file, a folder or a glob; `"module:attribute"`; or a data set. Of a stream,
            the first 10,000 samples are read.
        tokenizer: the model's tokenizer, by name or as an object. Limits are then in its tokens, and a batch has
            the keys that a transformers model takes. Without one, text is read as bytes, which needs no download.
        root: where relative media paths start; by default the data file's folder.
        ignore: columns that the recipe is not to use.
        progress: called now and then with the samples done, and their total if it is known.

    Raises:
        VarlenError: if no column is understood, or no sample can be read.

    >>> rows = [{"text": "A fine film.", "label": "good"}, {"text": "Far too long.", "label": "bad"}]
    >>> suggest(rows).recipe.to_dict()["fields"]["label"]
    {'kind': 'label', 'classes': ['bad', 'good']}
    """
    source, model, ignore = Data(data, None, root), model_of(tokenizer), [ignore] if isinstance(ignore, str) else ignore
    name = source.name
    if source.tokens is not None:
        return _for_token_files(np.diff(source.tokens.bounds), model)
    if source.size is None:
        source = Data(list(itertools.islice(source.dataset, _STREAMED)), None, source.root)
    source, draft = _understand(source, model, ignore, progress)
    size, warning = source.size or 0, ""
    if not _has_input(draft):
        left_out = "".join(f"\n  {key}: {reason}" for key, reason in draft.left_out.items())
        cause = "the data is not understood, so no sample can be read: no column holds a sequence that varlen knows"
        raise DataError(f"{cause}. Check the header, or write the recipe yourself.{left_out}", None, name)
    trial = _Trial(source, draft)
    lengths, reasons = trial.measure(progress)
    if unreadable := np.flatnonzero(~np.isin(reasons, _BY_THE_RECIPE)).tolist():
        fault = trial.collate(unreadable[0]).faults[0]
        first = f"The first is {source.place(unreadable[0])}, field {fault.field!r}: {fault.cause}"
        if len(unreadable) == size:
            raise DataError(f"no sample can be read. {first}", None, name)
        warning = f"{len(unreadable):,} of {size:,} samples cannot be read, and are dropped. {first}."
        draft.notes.append(f"{warning} Fix them, then remove on_error.")
        draft.settings["on_error"] = "reject"
    kept = {each: own[own >= 0] for each, own in lengths.items() if each.kind != "picture"}
    for each in kept:
        choose_policy(draft, each, kept[each])
    trial = _Trial(source, draft)
    trial.count_rejections()
    largest = {each: trial.extent(each, own) for each, own in lengths.items()}
    draft.batching = choose_batching(draft, trial.pipeline.recipe, largest) | draft.batching
    if model.given is not None:
        draft.notes.append("The limits are for the tokenizer that suggest was given. Pass it as tokenizer= too.")
    draft.notes.insert(0, f"Suggested for {size:,} samples. Each field's comment says what was assumed.")
    recipe = _loaded(text := draft.text())
    profiles = {each.name: _profile(draft, each, kept.get(each), recipe) for each in draft.fields}
    return Suggestion(text, recipe, size, profiles, warning, draft.left_out, tuple(draft.doubts))


def _loaded(text: str, *overrides: str) -> Recipe:
    return load_recipe(read_text(text, "the suggested recipe"), overrides)  # type: ignore[arg-type]


def _for_token_files(lengths: np.ndarray, model: Model) -> Suggestion:
    """The shipped recipe, with a row that the model takes. The lengths come from the files' index."""
    text = re.sub(r"pack: \d+", f"pack: {min(model.most_tokens, 2048)}", shipped_text("token_files"))
    profile = Profile("token ids", "text", "ids", "concat", quantiles(lengths), histogram(lengths))
    return Suggestion(text, _loaded(text), len(lengths), {"input_ids": profile}, "", {}, ())


def _understand(source: Data, model: Model, ignore: Collection[str], progress: Progress | None) -> tuple[Data, Draft]:
    """The data with its draft; or, where the rows only hold lists of the real samples, those samples."""
    draft = _draft(source, model, ignore, progress)
    for rows, inner in source.file._inner_rows() if source.file and (draft.doubts or not _has_input(draft)) else ():
        deeper = _draft(nested := Data(inner, None, source.root), model, ignore, None)
        # The inner rows repeat the outer columns, and a job that needs only those is the outer rows' own.
        read = {column.key for each in deeper.fields if each.kind != "meta" for column in each.columns}
        if deeper.complete and not deeper.doubts and read - {column.key for column in draft.columns}:
            note = f"The samples are nested. Open the file with DataFile(path, rows={rows!r}), or --rows {rows}."
            deeper.notes.insert(0, note)
            return nested, deeper
    return source, draft


def _draft(source: Data, model: Model, ignore: Collection[str], progress: Progress | None) -> Draft:
    survey = Survey(source.root)
    for indices, samples in _chunks(source, progress, 0):
        for index, sample in zip(indices, samples):
            survey.add(index, sample)
    if not survey.rows:
        raise DataError("there are no rows. Export the data again", None, source.name)
    draft = Draft(survey, model, tabular=source.file is not None and source.file._is_table())
    draft.settings = {"ignore_columns": list(ignore)} if ignore else {}
    for column in [each for each in draft.free if is_within(each.key, ignore)]:
        draft.leave_out(column, "it is ignored")
    form, candidates = recognise(draft.free)
    if form:
        draft.notes.append(f"The data has the form of {form.name}.")
        for column in draft.free:
            column.is_harmless = is_named(column.key, form.harmless)
        found = defaultdict(list, {role: own if role.many else own[:1] for role, own in candidates.items()})
        if confirm_roles(draft, found):
            fill(draft, form.recipe, found)
    for role, (first, *others) in (each for each in candidates.items() if each[1]):
        if role in _ASKED and first not in draft.free:
            unused = [each for each in others if each in draft.free and not each.is_in(first)]
            if rivals := [each for each in unused if each.is_prose or not (first.is_prose and each.is_category)]:
                draft.ask(role.name, [first, *rivals])
            for rival in rivals:
                draft.leave_out(rival, f"{first.key!r} was taken as the {role.name}")
        elif role.judge and first in draft.free and first.type in ("int", "float"):
            draft.leave_out(first, "the recipe has no use for it")  # whether that matters is found while measuring
    assign_by_type(draft)
    if partial := [each.key for field in draft.fields for each in field.columns if each.is_partial]:
        draft.doubts.append(f"{partial[0]!r} is only the first item of a list. Give each item a row of its own")
    draft.name_fields()
    return draft


def _has_input(draft: Draft) -> bool:
    return any(each.kind not in ("meta", "label") for each in draft.fields)


def _chunks(source: Data, progress: Progress | None, lap: int) -> Iterator[tuple[Sequence[int], Sequence[object]]]:
    """The indices and the samples, a few at a time. `lap` is 0 or 1, of two passes over the data."""
    for chunk in source.chunks(_CHUNK):
        for index, sample in chunk:
            if isinstance(sample, BadRow):
                raise sample.error if sample.error.path else DataError(sample.error.cause, None, source.place(index))
        yield [index for index, _ in chunk], [sample for _, sample in chunk]
        if progress and source.size:
            progress((lap * source.size + chunk[-1][0] + 1) // 2, source.size)


class _Trial:
    """The draft as it stands, tried on the data."""

    def __init__(self, source: Data, draft: Draft) -> None:
        recipe = _loaded(draft.text(), "on_error=reject", "warn_drop_rate=1")
        self.pipeline = Pipeline(recipe, draft.model.given, source.root)
        self._source, self._draft = Data(source.dataset, recipe), draft

    def measure(self, progress: Progress | None) -> tuple[dict[FieldDraft, np.ndarray], np.ndarray]:
        """By sample: each leading field's length, -1 where it has none; and the reason for a rejection.

        What a loader would refuse, since the recipe passes over a column that matters, becomes a doubt.
        """
        guard, refused = ColumnGuard(self.pipeline), dict[str, str]()
        lengths, reasons = defaultdict(list), []
        for indices, chunk in _chunks(self._source, progress, 1):
            for cell, _, message in (each for each in guard.problems(chunk) if each.level == "error"):
                refused.setdefault(cell.column, f"in {self._source.place(indices[cell.at])}, {message}")
            measured = measure_samples(self.pipeline, chunk, indices)
            reasons.append(measured.reasons)
            for name, own in (measured.lengths | measured.longest).items():
                is_absent = (own == 0) & self.pipeline.recipe.fields[name].optional
                lengths[name].append(np.where((measured.reasons > 0) | is_absent, -1, own))
        self._draft.doubts += refused.values()
        leaders = [each for each in self._draft.fields if each.name in lengths and "follows" not in each.options]
        joined = {each: np.concatenate(lengths[each.name]) for each in leaders}
        return {each: own for each, own in joined.items() if own.max() >= 0}, np.concatenate(reasons)

    def count_rejections(self) -> None:
        """A recipe that rejects many samples is of no use."""
        indices = np.unique(np.linspace(0, (self._source.size or 1) - 1, _TRIED, dtype=np.int64)).tolist()
        reasons: Counter[str] = Counter()
        for some in (indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK)):
            codes = measure_samples(self.pipeline, [sample for _, sample in self._source.read(some)], some).reasons
            reasons.update(REASONS[code] for code in codes.tolist() if REASONS[code] not in ("", "none"))
        if (share := reasons.total() / len(indices)) > _MANY_REJECTED:
            most = f"mostly as {reasons.most_common(1)[0][0]}"
            self._draft.doubts.append(f"the recipe rejects {share:.0%} of the samples, {most}. varlen check says why")

    def collate(self, index: int) -> Chunk:
        return Chunk(self.pipeline, self._source.read([index]))

    def extent(self, of: FieldDraft, lengths: np.ndarray) -> tuple[int, int]:
        """The most steps that a sample, or a piece of one, takes in a field, and their bytes with the followers'.

        The longest sample may be dropped, and the widest may be short, so they are tried beside the longest that fits.
        """
        group, shapes = self.pipeline.group_of[of.name], of.columns[0].shapes
        limit = min(group.leader.field.length.max or lengths.max(), lengths.max())
        widest = max(shapes, key=lambda index: math.prod(shapes[index].sizes[1:]))
        steps, step_bytes = int(limit), 0
        for index in {int(lengths.argmax()), int(np.where(lengths <= limit, lengths, -1).argmax()), widest}:
            batch = self.collate(index).batch
            place = layout_of(batch, of.name).place
            if own := place.rows * place.width:
                steps = max(steps, own // batch.size)
                step_bytes = max(step_bytes, sum(batch[each.name].nbytes for each in group.members) // own)
        return steps, steps * step_bytes


def _profile(draft: Draft, of: FieldDraft, lengths: np.ndarray | None, recipe: Recipe) -> Profile:
    facts = of.found, of.kind, unit_of(draft, of)
    if lengths is None:
        return Profile(*facts)
    each_policy = costs(lengths, of.options["length"].get("max") or limit_for(lengths), 32)
    return Profile(*facts, recipe.fields[of.name].length.chosen, quantiles(lengths), histogram(lengths), each_policy)
