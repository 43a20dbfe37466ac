"""`check`: all the data through the real collator, and a look at what comes out."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.collator import Collator
from varlen.errors import DataError, MissingExtraError, Rejection, SampleError
from varlen.forms import ColumnGuard
from varlen.inspection.check import array_checks, column_checks, token_checks
from varlen.inspection.check.epoch import Epoch
from varlen.inspection.check.report import CheckedRows, Finding, Findings, Report
from varlen.inspection.check.worker import worker_fault
from varlen.inspection.chunks import Chunk, Unbatchable, chunks
from varlen.inspection.data import Data, Progress, imported
from varlen.inspection.survey import EXAMPLES, Survey
from varlen.io.tables import DataFile
from varlen.loading import build_loader
from varlen.recipe.loading import Config, load_recipe, load_resolved
from varlen.recipe.registry import only_built_ins
from varlen.recipe.schema import Recipe

# Each looks at one field of one chunk, if it is for such a field.
_CHECKS = (
    token_checks.empty_rows,
    token_checks.pad_ids,
    token_checks.unknown_ids,
    token_checks.doubled_special_tokens,
    token_checks.nothing_to_learn,
    token_checks.words_without_tokens,
    token_checks.cut_answers,
    token_checks.negative_labels,
    array_checks.floats,
    array_checks.dtypes_and_shapes,
    array_checks.clips,
    array_checks.planes,
    column_checks.masks_and_lengths,
    column_checks.unread_items,
)
ABOUT_A_KEY = r"(fields|batching)\."  # how the recipe's own warnings start
_BY_DESIGN = ("too_long", "too_short", "too_many_protected", "none")  # these show in the drop rate alone
_TRIED = 2  # samples that go to the spawned worker


def check(
    cfg: Config,
    data: object,
    *,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    augment: Augments | None = None,
    ignore: Collection[str] = (),
    spawn: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Run all of `data` through a recipe, and report what would go wrong in training.

    It collates every sample, and then runs one epoch of the loader, in bounded memory. A fault in the data is a
    finding; only wrong use, such as a recipe that does not load, raises a `VarlenError`.

    Args:
        cfg, tokenizer, processor, root, transforms, augment: as for `build_collator`. `root` is by default the data's.
        data: a data file's path, `"module:attribute"`, or a data set.
        ignore: columns to report nothing about, besides the recipe's `ignore_columns`. A loader knows only those.
        spawn: also make a batch in a spawned worker, which takes as long as importing torch. That is left out for a
            data file with no code or object of yours, since varlen's own survive the trip.
        progress: called now and then with the samples done, and their total if it is known.

    >>> report = check({"fields": {"ids": {"kind": "text"}}}, [[5, 6], [7, 2.5]], spawn=False)
    >>> report.ok, [(finding.kind, finding.place) for finding in report.findings]
    (False, [('lossy_cast', 'sample 1')])
    """
    data = imported(data)
    given: dict[str, Any] = {
        "tokenizer": tokenizer,
        "processor": processor,
        "transforms": transforms,
        "augment": augment,
    }
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", ABOUT_A_KEY, UserWarning)
        recipe = load_recipe(cfg)
        try:
            source = Data(data, recipe, root)
        except DataError as error:
            place = f"line {error.line}" if error.line else None
            return Report(0, 0, {}, {}, {}, [Finding("error", "bad_file", None, place, error.line, None, error.cause)])
        # The drop rate is a finding here. Samples are looked at apart, and `Epoch` tries the rest of `batching`.
        ignored = [*recipe.ignore_columns, *([ignore] if isinstance(ignore, str) else ignore)]
        layout = {key: (recipe.to_dict().get("batching") or {}).get(key) for key in ("pack", "packing")}
        quiet = load_resolved(recipe.to_dict() | {"warn_drop_rate": 1, "ignore_columns": ignored, "batching": layout})
        run = _Run(Pipeline(quiet, root=source.root, **given), source, recipe, progress)
        batches = run.epoch.run(functools.partial(build_loader, root=source.root, rank=0, world_size=1, **given))
    for each in warned:
        if not re.match(ABOUT_A_KEY, text := str(each.message)):
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
            continue
        field = next((name for name in recipe.fields if re.match(rf"fields\.{re.escape(name)}[.:]", text)), None)
        run.findings.add("warning", "no_effect" if "no effect" in text else "recipe", field, None, text)
    fields = {name: run.statistics(name) for name in recipe.fields}  # before the worker counts its batch
    is_all_ours = type(source.dataset) is DataFile and only_built_ins()
    is_all_ours &= all(each is None or each == {} for each in given.values())
    if spawn and run.good and not is_all_ours:
        dataset = run.good if source.size is None else source.dataset
        if fault := worker_fault(Collator(run.pipeline), dataset, list(run.good)):
            run.findings.add("error", "spawn", None, None, fault)
    return Report(run.samples, run.reasons.total(), dict(run.reasons), fields, batches, run.findings.listed())


class _Run:
    """Every sample through the checks.

    Attributes:
        reasons: how many samples no batch would hold, for each reason.
        good: a few that one would, by index.
    """

    def __init__(self, pipeline: Pipeline, source: Data, recipe: Recipe, progress: Progress | None) -> None:
        self.pipeline, self._source, self._recipe = pipeline, source, recipe
        self.findings = Findings(source)
        self.epoch = Epoch(pipeline, source, recipe, self.findings)
        self.samples, self.reasons, self.good = 0, Counter[str](), dict[int, object]()
        self._dropped: Counter[str] = Counter()  # those rejected that are no errors
        self._first_dropped: dict[str, SampleError] = {}
        self._guard, self._survey = ColumnGuard(pipeline), Survey(source.root)
        self._reported: set[str] = set()  # the columns about which the guard has spoken
        for chunk in chunks(pipeline, source):
            self._look(chunk)
            if progress:
                progress(self.samples, source.size)
        column_checks.JobCheck(pipeline, self._survey, self.findings, self._reported).run()
        self._check_drop_rate()

    def _look(self, chunk: Chunk) -> None:
        self.samples = 1 + max([*chunk.offered, *(fault.index or 0 for fault in chunk.faults)])
        for fault in chunk.faults:
            self._reject(fault)
        indices, samples = list(chunk.offered), list(chunk.offered.values())
        for cell, level, message in self._guard.problems(samples):
            if cell.role.kind != "mask_mismatch":  # `masks_and_lengths` looks at masks of every name
                self.findings.add(level, cell.role.kind, cell.field.name, indices[cell.at], message)
                self._reported.add(cell.column)
        with contextlib.suppress(MissingExtraError):  # the recipe may have no use for the column that needs it
            for index in list(dict.fromkeys(chunk.indices))[: EXAMPLES - self._survey.rows]:
                self._survey.add(index, chunk.offered[index])
        if chunk.indices:
            for rows in (CheckedRows(chunk, name, self.findings) for name in self.pipeline.fields):
                for check_one in _CHECKS:
                    check_one(rows)
            self.epoch.add(chunk)
            self.good = self.good or dict(zip(chunk.indices[:_TRIED], chunk.samples))

    def _reject(self, fault: SampleError) -> None:
        """What the recipe drops is a warning at most; what would stop training is an error."""
        self.reasons[fault.reason] += 1
        row = fault.__cause__ if isinstance(fault.__cause__, DataError) else None
        is_caught = self._recipe.on_error == "reject" and not isinstance(fault, Unbatchable)
        is_dropped = isinstance(fault, Rejection) or (is_caught and (row is None or self._source.file is not None))
        if is_dropped:
            self._dropped[fault.reason] += 1
            self._first_dropped.setdefault(fault.reason, fault)
        if not (isinstance(fault, Rejection) and fault.reason in _BY_DESIGN):
            kind, line = ("bad_row", row.line or 0) if row else (fault.reason, 0)
            message = f"{fault.cause}. The sample is dropped" if is_dropped else fault.cause
            self.findings.add("warning" if is_dropped else "error", kind, fault.field, fault.index, message, line=line)

    def _check_drop_rate(self) -> None:
        count, total, most = self._dropped.total(), self.samples, self._recipe.warn_drop_rate
        if not total:
            self.findings.add("error", "no_samples", None, None, "the data has no rows. Export it again")
        elif count == total or (most is not None and count > most * total):
            first = self._first_dropped[self._dropped.most_common(1)[0][0]]
            message = (
                f"a high drop rate: {count:,} of {total:,} samples ({count / total:.1%}) are rejected, most like this "
                f"one ({first.reason}): {first.cause}. Fix the data, loosen length.max or length.min, or choose a "
                "policy that cuts"
            )
            self.findings.add("error" if count == total else "warning", "drop_rate", first.field, first.index, message)

    def statistics(self, name: str) -> dict[str, Any]:
        field, leader = self.pipeline.fields[name].field, self.pipeline.group_of[name].leader.field
        facts: dict[str, Any] = {"kind": field.kind, "dtype": field.dtype}
        if counted := self.pipeline.counters.snapshot().fields.get(name):
            facts |= {"policy": leader.length.chosen, **self.epoch.statistics(leader.name)}
            facts |= {"cropped": counted.cropped, "unknown_rate": counted.unknown_rate}
        return facts
