"""`check`: all the data through the real collator, and a look at what comes out."""

from __future__ import annotations

from collections import Counter
from typing import Any

from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.pipeline import Pipeline
from varlen.collator import Collator
from varlen.errors import Rejection, SampleError
from varlen.inspection.check.epoch import Epoch
from varlen.inspection.check.number_checks import Agreement, check_floats
from varlen.inspection.check.report import Finding, Findings, Level, Report
from varlen.inspection.check.scan_checks import ScanChecks
from varlen.inspection.check.segment_checks import check_segments
from varlen.inspection.check.supervision_checks import check_unread_columns
from varlen.inspection.check.token_checks import check_companions, check_empty, check_tokens
from varlen.inspection.check.worker import worker_fault
from varlen.inspection.chunks import Unbatchable, chunks
from varlen.inspection.data import Data, Progress, imported
from varlen.io.tables import DataError
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

_BY_DESIGN = ("too_long", "too_short", "too_many_protected", "none")  # these show in the drop rate alone
_TRIED = 2  # samples that go to the spawned worker


def check(
    cfg: Config,
    data: Any,
    *,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    augment: Augments | None = None,
    spawn: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Run all of `data` through a recipe, and report what would go wrong in training.

    It streams: besides one small batch it holds a few numbers for each sample. A fault in the data is a
    finding; only wrong use, such as a recipe that does not load, raises a `VarlenError`.

    Args:
        cfg, tokenizer, processor, root, transforms, augment: as for `build_collator`. `root` is by default the data's.
        data: a data file's path, `"module:attribute"`, or a data set.
        spawn: also make a batch in a spawned worker, which takes as long as importing torch.
        progress: called now and then with the samples done, and their total if it is known.
    """
    data = imported(data)
    recipe = load_recipe(cfg)
    try:
        source = Data(data, recipe, root)
    except DataError as error:
        place = error.line and f"line {error.line}"
        return Report(
            0, 0, {}, {}, {}, [Finding("error", "bad_file", None, place or None, error.line, None, error.cause)]
        )
    quiet = load_recipe(recipe, ["warn_drop_rate=1"])  # the drop rate is a finding here
    run = _Run(
        Pipeline(quiet, tokenizer, source.root, transforms, processor=processor, augment=augment), source, recipe
    )
    run.stream(progress)
    return run.report(spawn)


class _Run:
    def __init__(self, pipeline: Pipeline, source: Data, recipe: Recipe) -> None:
        self._pipeline, self._source, self._recipe = pipeline, source, recipe
        self._findings = Findings(source)
        self._epoch = Epoch(pipeline)
        self._agreements = [Agreement(member) for member in pipeline.fields.values()]
        self._scans = [ScanChecks(group) for group in pipeline.groups if group.leader.kind.spatial_axes]
        self._samples = 0
        self._reasons: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()  # those rejected that are no errors
        self._first_dropped: dict[str, SampleError] = {}
        self._good: dict[int, Any] = {}

    def stream(self, progress: Progress | None) -> None:
        for chunk in chunks(self._pipeline, self._source):
            self._samples += len(set(chunk.indices)) + len(chunk.faults)
            for fault in chunk.faults:
                self._reject(fault)
            if chunk.indices:
                for member in self._pipeline.fields.values():
                    for look in (check_empty, check_tokens, check_floats, check_segments):
                        look(self._findings, chunk, member)
                check_companions(self._findings, chunk)
                check_unread_columns(self._findings, chunk)
                for agreement in self._agreements:
                    agreement.add(chunk)
                for scans in self._scans:
                    scans.add(self._findings, chunk)
                self._epoch.add(chunk)
                self._good = self._good or dict(zip(chunk.indices[:_TRIED], chunk.samples))
            if progress:
                progress(self._samples, self._source.size)

    def _reject(self, fault: SampleError) -> None:
        """What the recipe drops is a warning at most; what would stop training is an error."""
        self._reasons[fault.reason] += 1
        row = fault.__cause__ if isinstance(fault.__cause__, DataError) else None
        caught = self._recipe.on_error == "reject" and not isinstance(fault, Unbatchable)
        dropped = isinstance(fault, Rejection) or (caught and (row is None or self._source.file is not None))
        if dropped:
            self._dropped[fault.reason] += 1
            self._first_dropped.setdefault(fault.reason, fault)
        if not (isinstance(fault, Rejection) and fault.reason in _BY_DESIGN):
            kind = "bad_row" if row else fault.reason
            message = fault.cause + ". It is dropped" * dropped
            level: Level = "warning" if dropped else "error"
            self._findings.add(level, kind, fault.field, fault.index, message, line=row.line if row else None)

    def _judge_losses(self) -> None:
        count, most = self._dropped.total(), self._recipe.warn_drop_rate
        if not self._samples:
            self._findings.add("error", "no_samples", None, None, "the data has no rows. Export it again")
        elif count == self._samples or (most is not None and count > most * self._samples):
            first = self._first_dropped[self._dropped.most_common(1)[0][0]]
            message = (
                f"a high drop rate: {count:,} of {self._samples:,} samples ({count / self._samples:.1%}) are rejected, "
                f"most like this one ({first.reason}): {first.cause}. Mend the data, loosen length.max or "
                "length.min, or choose a policy that cuts"
            )
            self._findings.add(
                "error" if count == self._samples else "warning", "drop_rate", first.field, first.index, message
            )

    def report(self, spawn: bool) -> Report:
        for agreement in self._agreements:
            agreement.finish(self._findings)
        for scans in self._scans:
            scans.finish(self._findings)
        self._judge_losses()
        batches = self._epoch.plan(self._findings)
        fields = self._fields()  # before the worker counts its batch
        if spawn and self._good:
            dataset = self._source.dataset if self._source.size is not None else self._good
            if fault := worker_fault(Collator(self._pipeline), dataset, list(self._good)):
                self._findings.add("error", "spawn", None, None, fault)
        return Report(
            self._samples, self._reasons.total(), dict(self._reasons), fields, batches, self._findings.listed()
        )

    def _fields(self) -> dict[str, dict[str, Any]]:
        counted = self._pipeline.counters.snapshot().fields
        fields: dict[str, dict[str, Any]] = {}
        for name, field in self._recipe.fields.items():
            fields[name] = {"kind": field.kind, "dtype": field.dtype}
            if name in counted:
                fields[name] |= {
                    "policy": self._recipe.fields[field.follows or name].length.chosen,
                    **self._epoch.statistics(name),
                    "cropped": counted[name].cropped,
                    "unknown_rate": counted[name].unknown_rate,
                }
        return fields
