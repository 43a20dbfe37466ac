"""Clips whose speed is drawn, or whose waveform is augmented: one of the variants must explain the batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

from varlen.batch import Batch, layout_of
from varlen.errors import VarlenError
from varlen.recipe.schema import Field
from varlen.testing.contract import Contract, Variant
from varlen.testing.expected import ExpectedSample, expect_sample
from varlen.testing.numbers import to_array

_MOST_TRIED = 243  # choices for a whole batch. More than a few remain only for clips of a few steps


def expect_at_every_speed(contract: Contract, sample: object, position: int) -> ExpectedSample:
    """A sample is kept only if it would be at each speed."""
    expectations = [expect_sample(each, sample, position) for each in _played(contract, {})]
    return max(
        expectations,
        key=lambda expectation: (bool(expectation.invalid), bool(expectation.rejected), expectation.doubtful),
    )


def variants(
    contract: Contract, samples: Sequence[object], kept: list[ExpectedSample], batch: Mapping[str, object]
) -> Iterator[list[ExpectedSample]]:
    """`kept`, once for each choice of speeds that gives the lengths that the batch has."""
    varying = [field for field in contract.leaders if contract.train and (field.speed or _augmented(contract, field))]
    if not varying:
        yield kept
        return
    keys = {}
    for field in varying:
        augmented = _augmented(contract, field)
        if field.alternatives or (augmented and (field.length.splits or not isinstance(batch, Batch))):
            raise VarlenError(
                f"check_batch cannot tell which speed or waveform augment was drawn for {field.name!r}. That needs a "
                "field without each and, for an augment, no split and the collator's own Batch. Check with train=False"
            )
        if augmented and isinstance(batch, Batch):
            keys[field.name] = layout_of(batch, augmented).augment_keys or []
    choices = []
    for row, expectation in enumerate(kept):
        own = {name: each[row] for name, each in keys.items() if row < len(each)}
        played = [
            expect_sample(each, samples[expectation.position], expectation.position) for each in _played(contract, own)
        ]
        fitting = [each for each in played if all(_fits(contract, field, each, row, batch) for field in varying)]
        choices.append(fitting or played)
    yield from map(list, islice(product(*choices), _MOST_TRIED))


def _augmented(contract: Contract, leader: Field) -> str | None:
    """A field of the leader's group whose waveform is augmented."""
    names = (field.name for field in (leader, *contract.followers(leader)))
    return next((name for name in names if f"{name}.waveform" in contract.augment), None)


def _played(contract: Contract, keys: Mapping[str, int]) -> Iterator[Contract]:
    names = [field.name for field in contract.leaders]
    for speeds in product(*((contract.train and field.speed) or [1.0] for field in contract.leaders)):
        yield contract.with_variants({name: Variant(speed, keys.get(name)) for name, speed in zip(names, speeds)})


def _fits(contract: Contract, field: Field, expectation: ExpectedSample, row: int, batch: Mapping[str, object]) -> bool:
    if (track := expectation.tracks.get(field.name)) is None or any(each.length.splits for each in contract.leaders):
        return track is not None
    if isinstance(batch, Batch):
        return layout_of(batch, field.name).lengths[row : row + 1] == [len(track.reading.steps)]
    counts = [key for key, extra in field.extras.items() if extra in ("lengths", "mask", "int_mask")]
    if not counts or contract.recipe.batching.pack:
        return True
    return bool(to_array(batch[counts[0]])[row : row + 1].sum() == track.size)
