"""From the measured lengths to each field's length policy, and to a batch size."""

from __future__ import annotations

import numpy as np

from varlen.inspection.lengths import has_long_tail, limit_for, quantiles
from varlen.inspection.suggest.draft import Draft, FieldDraft
from varlen.inspection.suggest.reading import Options
from varlen.recipe.schema import Recipe

_BATCH_BYTES = 256 << 20
_BATCH_TOKENS = {"tokens": 8192, "ids": 8192, "bytes": 32768}  # a language model's logits dwarf its inputs
_MOST_SECONDS = 30
_VIDEO_FRAMES = 16
_MUCH_LOST = 0.1  # of the steps
_MANY_CUT = 0.02  # of the samples
_ANCHORS = {"text": "head", "sequence_label": "head", "audio": "energy"}
_KEPT = {"head": "keep their start", "energy": "keep their loudest stretch", None: "keep their centre"}


def unit_of(draft: Draft, field: FieldDraft) -> str:
    """What the field's lengths count."""
    if field.kind in ("text", "sequence_label"):
        has_alphabet = "alphabet" in str(field.options.get("tokenizer"))
        text_unit = "characters" if has_alphabet else "tokens" if draft.model.name else "bytes"
        return "ids" if field.columns[-1].type == "ints" else text_unit
    if field.kind == "audio":
        has_frames = "mfcc" in field.options or field.columns[0].type == "frames" or field.name == "input_features"
        return "frames" if has_frames else "samples"
    return {"stack": "slices", "video": "frames", "picture": "pixels"}.get(field.columns[0].type, "steps")


def choose_policy(draft: Draft, field: FieldDraft, lengths: np.ndarray) -> None:
    """Write the field's `length`, and a comment on what was assumed."""
    at, unit = quantiles(lengths), unit_of(draft, field)
    ceiling = draft.model.most_tokens if unit in _BATCH_TOKENS else at["max"]
    # Without a model's limit, a long recording that has one transcript is better kept than dropped.
    if field.columns[0].type == "audio" and (field.overflow != "reject" or "processor" in field.options):
        ceiling = _MOST_SECONDS * (100 if unit == "frames" else 16000)
    # Where the model's limit is known, nothing within it is cut. Otherwise the limit falls just below a long tail.
    is_known = draft.model.name and (unit in _BATCH_TOKENS or "processor" in field.options)
    limit = ceiling if at["max"] > ceiling and is_known else min(limit_for(lengths), ceiling)
    has_outliers = at["max"] > ceiling or (has_long_tail(lengths) and not is_known and "pair" not in field.options)
    field.options["length"], why = _policy(draft, field, lengths, limit, has_outliers)
    sizes = f"{field.found.capitalize()}, {at['min']:,} to {at['max']:,} {unit} long, median {at['median']:,}."
    field.notes[:0] = [sizes, why]
    if unit == "bytes":
        field.notes.append("The byte tokenizer needs no download. For your model's, run suggest with --tokenizer NAME.")


def _policy(
    draft: Draft, field: FieldDraft, lengths: np.ndarray, limit: int, has_outliers: bool
) -> tuple[Options, str]:
    """The `length` section, and the reason for it."""
    share = float(np.mean(lengths > limit))
    lost = 1 - int(np.minimum(lengths, limit).sum()) / max(int(lengths.sum()), 1)
    those, anchor = f"the {share:.1%} of samples over {limit:,}", _ANCHORS.get(field.kind)
    crop: Options = {"anchor": anchor, "max": limit} if anchor else {"max": limit}
    undo = "To keep every sample whole, write length: {source: task}."
    if field.found == "video" and lengths.max() > _VIDEO_FRAMES:
        why = f"Each epoch draws {_VIDEO_FRAMES} frames from all over a video. For a steady rate, set fps."
        return {"source": "noise", "policy": "sample", "max": _VIDEO_FRAMES}, why
    if not has_outliers:
        if field.kind in ("audio", "image") and field.overflow != "reject" and lengths.max() > lengths.min():
            return {"source": "noise", **crop}, f"Assumed: length is noise, so {those} {_KEPT[anchor]}. {undo}"
        return {"source": "task"}, "Assumed: length is part of the task, so nothing is cut."
    if field.overflow == "reject":
        return {"source": "outlier", "max": limit}, f"A cut would spoil a sample, so {those} are dropped. {undo}"
    cut_first, how = _long_prompt(field), _KEPT[anchor]
    loses_much = lost > _MUCH_LOST and share > _MANY_CUT and not cut_first and _stands_alone(draft, field)
    others = [each.options.get("length", {}) for each in draft.fields if each is not field]
    if (loses_much or field.overflow == "split") and all(each.get("policy") != "split" for each in others):
        # One token lets a language model learn each piece's first; a tag or an answer needs context on both sides.
        overlap = 1 if "targets" in field.options else limit // 4 if field.overflow == "split" else 0
        why = f"A cut would lose {lost:.1%} of the data, so {those} are split into pieces, with a row for each. {undo}"
        return {"policy": "split", "max": limit, "overlap": overlap}, why
    if cut_first:
        crop["cut_first"], how = cut_first, f"lose the start of {cut_first}"
    why = f"Assumed: {those} are outliers. They {how}, which loses {lost:.1%} of the data. {undo}"
    return {"source": "outlier", "policy": "crop", **crop}, why


def _long_prompt(field: FieldDraft) -> object:
    """The key of the part that makes samples long, where cropping their end would leave nothing of the last one."""
    longest = max(field.columns, key=lambda each: each.characters or each.longest)
    is_part = any(part["key"] == longest.key for part in field.options.get("parts", ())) and "chat" not in field.options
    return longest.key if is_part and longest.longest > 3 * field.columns[-1].longest else None


def _stands_alone(draft: Draft, field: FieldDraft) -> bool:
    """Whether a piece of it is a sample: it is the only input, and neither a pair, a choice nor a prompt."""
    keys = [field.options.get("key"), *(part["key"] for part in field.options.get("parts", ()))]
    is_one = field.options.keys().isdisjoint(("pair", "generate")) and not any(isinstance(key, dict) for key in keys)
    return (
        is_one
        and sum("follows" not in each.options and each.kind not in ("label", "meta") for each in draft.fields) == 1
    )


def choose_batching(draft: Draft, recipe: Recipe, largest: dict[FieldDraft, tuple[int, int]]) -> Options:
    """A batch holds equally many of what the loss counts, so that a plain mean weighs all of them alike.

    That is a budget of tokens, or 32 samples, or fewer where the largest would take over `_BATCH_BYTES`.

    Args:
        largest: for each leading field, the steps and the bytes of its longest sample in a batch.
    """
    size = sum(nbytes for _, nbytes in largest.values())
    count = next(rows for rows in (32, 16, 8, 4, 2, 1) if rows == 1 or rows * size <= _BATCH_BYTES)
    if not largest:
        return {"batch_size": count}
    by = max(largest, key=lambda field: (field.kind != "sequence_label", largest[field][1]))
    steps, has_alternatives = largest[by][0], recipe.fields[by.name].alternatives
    budget = max(_BATCH_TOKENS.get(unit_of(draft, by), count * steps), steps)
    batching: Options = {"by": by}
    if any(
        "targets" in each.options or (each.kind == "sequence_label" and "ctc" not in each.options)
        for each in draft.fields
    ):
        if has_alternatives:  # preference pairs, whose loss counts pairs
            batching["loss_terms"] = "samples"
        elif "processor" not in by.options:
            return batching | {"max_tokens": min(budget, count * 2 ** steps.bit_length())}
    while count > 1 and count * steps > 2 * budget:
        count //= 2
    return batching | {"batch_size": count} | ({"batch_unit": "samples"} if has_alternatives else {})
