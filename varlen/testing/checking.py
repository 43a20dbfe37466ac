"""`check_batch`: a batch against the laws that hold for every recipe, and against the collator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from varlen.batch import Batch, contents_of
from varlen.collate.compiling import Augments, Root, Transforms
from varlen.collate.groups import FieldGroup
from varlen.collate.pipeline import Pipeline
from varlen.errors import Rejection, VarlenError, brief
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.contents import Contents
from varlen.layout.truncation import Pieces
from varlen.recipe.loading import Config, load_recipe
from varlen.testing.comparing import compare_forms, compare_values, expect, fail, holds
from varlen.testing.laws import check_laws
from varlen.testing.trial import Trial
from varlen.testing.windows import with_windows_of


def check_batch(
    cfg: Config,
    samples: Iterable[object],
    batch: Mapping[str, Any],
    *,
    tokenizer: object = None,
    processor: object = None,
    root: Root | None = None,
    transforms: Transforms | None = None,
    train: bool = True,
    augment: Augments | None = None,
) -> None:
    """Raise `AssertionError` unless `batch` is what the recipe makes of `samples`.

    Each row must equal its sample collated alone, kept steps must equal the input's, padding must hold the pad
    value, and masks must equal lengths. One draw must explain a field, its followers and its targets together.

    >>> recipe = {"fields": {"ids": {"kind": "text", "outputs": {"mask": None, "lengths": None}}}}
    >>> check_batch(recipe, [[5, 6], [7]], {"ids": torch.tensor([[5, 6], [7, 0]])})
    >>> check_batch(recipe, [[5, 6], [7]], {"ids": torch.tensor([[5, 6], [0, 7]])})
    Traceback (most recent call last):
    AssertionError: field 'ids', sample 1, key 'ids': found 0 at [1, 0], expected 7; 2 of 4 values differ

    Args:
        cfg: the recipe, in any form that `build_collator` takes.
        samples: the list that the collator was given, rejected samples included. For a loader's
            batch, the sample of each of `batch.indices`; under `batching.isolate: false`, the whole data set.
        batch: a `Batch`, or any mapping with its keys.
        tokenizer, processor, root, transforms, train: as the collator got them. A transform must not be random.
        augment: the same. Its draws are replayed from the batch's record, so `batch` must be the collator's `Batch`.
    """
    if not isinstance(batch, Mapping):
        raise AssertionError(f"found {brief(batch)}, expected a batch: a mapping of the recipe's outputs")
    pipeline = Pipeline(load_recipe(cfg), tokenizer, root, transforms, train, processor=processor, augment=augment)
    outputs = {key: value.detach().cpu() if torch.is_tensor(value) else value for key, value in batch.items()}
    contents = None
    if isinstance(batch, Batch) and hasattr(batch, "kept"):
        if not (batch.size or batch.weight):
            return  # a filler stands for no sample, so it may hold anything
        contents = contents_of(batch, "check_batch")
    trial, kept = _replay(pipeline, samples, contents)
    _check_kept(trial, kept)
    check_laws(trial)
    if contents and contents.draws:
        compare_forms(outputs, trial)
        compare_values(outputs, trial)
    else:
        _check_without_draws(outputs, trial)


def _replay(pipeline: Pipeline, given: Any, contents: Contents | None) -> tuple[Trial, list[int] | None]:
    """The call that made a batch with these `contents`, and which of that call's samples the batch says it kept."""
    if contents is None:
        return Trial(pipeline, list(given)), None
    kept, (epoch, ids) = list(contents.kept), contents.draws or (0, None)
    if contents.indices is not None and contents.parts and not pipeline.recipe.batching.isolate:
        if not (hasattr(given, "__len__") and max(contents.indices) < len(given)):
            raise VarlenError(
                "under batching.isolate: false, batch.indices names only the first document of each row. "
                "Give check_batch the whole data set in place of the samples"
            )
        documents = [given[index] for index in contents.indices]
        return Trial(pipeline, documents, ids, epoch, Pieces(*contents.parts)), kept
    samples = list(given)
    if contents.indices is None or len(samples) != len(kept):
        return Trial(pipeline, samples, ids if len(samples) == contents.given else None, epoch), kept
    # A loader's batch, with a sample for each of its pieces, and none of those that were rejected.
    places, pieces = list(range(len(kept))), None
    if contents.parts:
        pieces = Pieces(places, *([each[position] for position in kept] for each in contents.parts[1:]))
    elif contents.pieces:
        pieces = Pieces(places, [number for number, _ in contents.pieces])
    return Trial(pipeline, samples, ids and [ids[position] for position in kept], epoch, pieces), places


def _check_kept(trial: Trial, claimed: list[int] | None) -> None:
    recipe = trial.pipeline.recipe
    for fault in trial.faults:
        if recipe.on_error == "raise" and not isinstance(fault, Rejection):
            raise AssertionError(
                f"sample {fault.position} should be a SampleError: field {fault.field!r}: {fault.cause}"
            )
    if claimed is not None and claimed != trial.batch.kept:
        raise AssertionError(f"the batch says that it kept the samples {claimed}. {holds(trial)}")
    if not trial.batch.kept and recipe.on_empty == "raise":
        raise AssertionError("no sample is left, which is an error under on_empty: raise")


def _check_without_draws(outputs: dict[str, Any], trial: Trial) -> None:
    """Check a batch that does not say what was drawn for it. Windows are looked for, and masking is undone."""
    groups = trial.pipeline.groups
    hiding = [group for group in groups if trial.pipeline.train and _hides_draws(group)]
    masking = [group for group in groups if _masks_tokens(group) and group.leader.field.output_key("targets")]
    masked = [group.leader.field.output_key(extra) for group in masking for extra in ("targets", "learned")]
    try:
        compare_forms(outputs, trial)
        batch = Batch(outputs, trial.contents)
        for group in masking:
            _unmask(batch, trial, group)
        for group in groups:
            if group.truncator and (group.truncator.draws or group.draw) and group not in hiding:
                trial = with_windows_of(batch, trial, group, [*masked, group.name] if group in masking else [])
        for group in masking:
            _adopt_masking(batch, trial, group)
        compare_values(batch, trial)
    except AssertionError as error:
        if hiding:
            raise VarlenError(
                f"check_batch cannot tell what was drawn for {hiding[0].name!r} from the batch's keys alone. Pass "
                "the collator's own Batch, or collate and check with train=False"
            ) from error
        raise


def _hides_draws(group: FieldGroup) -> bool:
    """Whether a random choice changes the group's values, so that they cannot be looked for in the input."""
    field, truncator = group.leader.field, group.truncator
    if truncator and truncator.draws and (field.option("extractor") or group.concat):
        return True
    if _masks_tokens(group) and not field.output_key("targets"):
        return True
    return bool(group.varies) or any(member.kind.augment for member in group.members)


def _masks_tokens(group: FieldGroup) -> bool:
    return bool(group.leader.targets and group.leader.targets.objective == "masked")


def _unmask(batch: Batch, trial: Trial, group: FieldGroup) -> None:
    """Give each masked token the id that its target says it had."""
    field, key = group.leader.field, str(group.leader.field.output_key("targets"))
    size = field.option("vocab_size") or getattr(group.leader.tokenizer, "size", 0)
    batch[field.name], mask_id = batch[field.name].clone(), getattr(group.leader.targets, "mask_id", None)
    for position, ids, targets in zip(trial.positions(group), batch.unpad(field.name), batch.unpad(key)):
        chosen = targets != IGNORED_ID
        if (wrong := chosen & (ids != targets) & ((ids < 0) | (ids >= size)) & (ids != mask_id)).any():
            fail(field, field.name, f"found {ids[wrong][0]}, which is no token's id", f"sample {position}")
        ids[chosen] = targets[chosen].to(ids.dtype)


def _adopt_masking(batch: Batch, trial: Trial, group: FieldGroup) -> None:
    """Check which tokens were masked, and give the trial the same choice, with the inputs unmasked."""
    field, truncation = group.leader.field, trial.rows(group).truncation
    assert truncation
    _unmask(trial.batch, trial, group)
    key, all_tokens = str(field.output_key("targets")), trial.batch.unpad(field.name)
    for at, (position, tokens, targets) in enumerate(zip(trial.positions(group), all_tokens, batch.unpad(key))):
        place, chosen = f"sample {position}", targets != IGNORED_ID
        maskable = torch.from_numpy((truncation.learned or [])[at]) if len(targets) else chosen
        law = "A target is the token that was masked, and never a special token"
        expect(field, key, targets, tokens.long().where(chosen & maskable, IGNORED_ID), place, law)
        if maskable.any() and not chosen.any():
            fail(field, key, "no token is masked", place)
        trial.batch.unpad(key)[at].copy_(targets)
        if learned := field.output_key("learned"):
            trial.batch.unpad(learned)[at].copy_(chosen)
