"""From the measured lengths to each field's length policy, and to a batch size."""

from __future__ import annotations

import math

import numpy as np

from varlen.inspection import lengths as spread
from varlen.inspection.suggest.drafts import FieldDraft, Options, RecipeDraft

_BATCH_BYTES = 256 << 20
_BATCH_TOKENS = {"tokens": 8192, "ids": 8192, "bytes": 32768}  # a language model's logits dwarf its inputs
_SAMPLE_BYTES = 128 << 20  # past it, a scan is split into slabs
_MOST_SECONDS = 30
_MUCH_LOST = 0.1  # of the steps
_MANY_CUT = 0.02  # of the samples
_ANCHORS = {"text": "head", "sequence_label": "head", "audio": "energy"}
_KEPT = {"head": "keep their start", "energy": "keep their loudest stretch", None: "keep their centre"}


def choose_policy(draft: RecipeDraft, field: FieldDraft, lengths: np.ndarray) -> None:
    """Write the field's `length`, and a comment on what was assumed."""
    at, ceiling = spread.quantiles(lengths), _ceiling(draft, field)
    too_long = at["max"] > ceiling
    # Where the model's limit is known, nothing within it is cut. Otherwise the limit falls just below a long tail.
    known = draft.model.named and (field.unit in _BATCH_TOKENS or "processor" in field.options)
    limit = ceiling if too_long and known else min(spread.limit_for(lengths), ceiling)
    over = too_long or (spread.has_long_tail(lengths) and not known and "pair" not in field.options)
    field.options["length"], why = _policy(draft, field, lengths, limit, over)
    facts = f"{at['min']:,} to {at['max']:,} {field.unit} long, median {at['median']:,}."
    field.notes[:0] = [f"{field.found.capitalize()}, {facts}", f"{why} {_alternative(field, limit)}".strip()]
    if field.options.get("tokenizer") in ("bytes", "bytes_chat") and not draft.model.named:
        field.notes.append("The byte tokenizer needs no download. For your model's, run suggest with --tokenizer NAME.")
    if len(planes := field.columns[0].planes) > 1:
        sizes = ["×".join(map(str, plane)) for plane in sorted(planes, key=math.prod)]
        field.notes.append(
            f"Planes of {sizes[0]} to {sizes[-1]} are padded to the batch's largest; "
            "crop_or_pad: [H, W] fixes their size."
        )


def _policy(draft: RecipeDraft, field: FieldDraft, lengths: np.ndarray, limit: int, over: bool) -> tuple[Options, str]:
    """The `length` section, and the reason for it. `over` says that some samples are too long to keep whole."""
    share = float(np.mean(lengths > limit))
    lost = 1 - int(np.minimum(lengths, limit).sum()) / max(int(lengths.sum()), 1)
    those, anchor = f"the {share:.1%} of samples over {limit:,}", _ANCHORS.get(field.kind)
    crop: Options = {"anchor": anchor, "max": limit} if anchor else {"max": limit}
    loses_much = field.overflow == "crop" and lost > _MUCH_LOST and share > _MANY_CUT
    others = [each for each in draft.fields if each is not field]
    may_split = field.rows == 1 and not any(_length(each).get("policy") == "split" for each in others)
    if over and may_split and (loses_much or field.overflow == "keep"):
        cause = f"A cut would lose {lost:.0%} of the {field.unit}" if loses_much else "Nothing may be lost"
        split = {"policy": "split", "max": limit, "overlap": _overlap(field, limit)}
        return split, f"{cause}, so {those} are split into pieces, with a row for each."
    outliers = f"Assumed: the long tail is outliers, so {those}"
    if over and field.overflow == "drop":
        return {"source": "outlier", "max": limit}, f"{outliers} are dropped. Cut, {field.whole}."
    if over:
        how = _KEPT[anchor] if field.cut_first is None else f"lose the start of {field.cut_first}"
        crop |= {} if field.cut_first is None else {"cut_first": field.cut_first}
        why = f"{outliers} {how}: {lost:.1%} of the {field.unit} are lost. To drop them, keep only source and max."
        return {"source": "outlier", "policy": "crop", **crop}, why
    if field.kind in ("audio", "image") and field.overflow != "drop" and lengths.max() > lengths.min():
        why = f"Assumed: length is noise of the capture, not signal, so {those} {_KEPT[anchor]}."
        return {"source": "noise", **crop}, why
    return {"source": "task"}, "Assumed: length is signal, part of the task, so nothing is cut."


def _length(field: FieldDraft) -> Options:
    length = field.options.get("length")
    return length if isinstance(length, dict) else {}


def _alternative(field: FieldDraft, limit: int) -> str:
    if _length(field).get("policy") == "split":
        return "To keep each in one row, say source: task and no other key."
    if "max" in _length(field):
        return "If length is signal, keep everything with source: task and no other key."
    if field.whole:
        return f"Do not cut it: {field.whole}. To drop long samples, say source: outlier, max: {limit}."
    if field.overflow == "keep":
        return f"For shorter rows, say policy: split, max: {limit}."
    anchor = f"anchor: {_ANCHORS[field.kind]}, " if field.kind in _ANCHORS else ""
    return f"If it is noise, say source: noise, {anchor}max: {limit}."


def _ceiling(draft: RecipeDraft, field: FieldDraft) -> int:
    """The longest row that the usual model, or the usual machine, can take."""
    if field.unit in _BATCH_TOKENS:
        return draft.model.most_tokens
    if field.kind == "audio" and field.columns[0].form != "frames":
        by_sample = draft.model.audio_input == "input_values"
        # Without a model's limit, a long recording that has one transcript is better kept than dropped.
        seconds = _MOST_SECONDS if field.overflow != "drop" or draft.model.audio_input else 10**6
        return seconds * (16000 if by_sample else 100)
    return max(_SAMPLE_BYTES // _step_bytes(draft, field), 1)


def _overlap(field: FieldDraft, limit: int) -> int:
    """One token lets a language model learn each piece's first; a tag or an answer needs context on both sides."""
    if "targets" in field.options:
        return 1
    return limit // 4 if field.overflow == "keep" else 0


def _step_bytes(draft: RecipeDraft, leader: FieldDraft) -> int:
    """The bytes of one step of a field and its followers."""
    group = [leader, *(field for field in draft.fields if field.options.get("follows") == leader.name)]
    size = 0
    for field in group:
        numbers = sum(each.step_size for each in field.columns) if field.kind in ("image", "array") else 1
        if field.kind == "audio":
            numbers = 39 if "mfcc" in field.options else 128 if "features" in field.name else field.columns[0].step_size
        size += numbers * (8 if field.kind in ("text", "sequence_label") or "dtype" in field.options else 4)
    return size


def choose_batching(draft: RecipeDraft, lengths: dict[FieldDraft, np.ndarray]) -> Options:
    """32 samples, or fewer where the largest would take over `_BATCH_BYTES`. Long texts get a token budget too."""
    widest = {
        field: min(int(each.max()), int(str(_length(field).get("max", 2**62)))) for field, each in lengths.items()
    }
    sizes = {field: max(width, 1) * field.rows * _step_bytes(draft, field) for field, width in widest.items()}
    count = next(rows for rows in (32, 16, 8, 4, 2, 1) if rows == 1 or rows * sum(sizes.values()) <= _BATCH_BYTES)
    if not sizes:
        return {"batch_size": count}
    by = max(sizes, key=lambda field: (field.kind != "sequence_label", sizes[field]))
    batching: Options = {"by": by.name, "batch_size": max(count, by.rows)}
    if by.kind == "text" and count * widest[by] > _BATCH_TOKENS[by.unit]:
        batching["max_tokens"] = max(_BATCH_TOKENS[by.unit], widest[by] * by.rows)
    return batching
