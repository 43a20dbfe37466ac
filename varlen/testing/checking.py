"""`check_batch`: a slow, plain second opinion on a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, combinations
from typing import Any

import numpy as np
from torch import Tensor

from varlen.batch import Batch
from varlen.errors import brief
from varlen.recipe.loading import Config
from varlen.recipe.schema import Field
from varlen.testing.asserter import BatchAsserter
from varlen.testing.contract import Augments, Contract, Root, Transforms, is_sequence
from varlen.testing.expected import ExpectedSample, in_pieces
from varlen.testing.extras import check_answers, check_extra
from varlen.testing.numbers import filled, to_array
from varlen.testing.pictures import check_pictures
from varlen.testing.sequences import GroupChecker
from varlen.testing.sizes import binding, step_shape_of, step_sizes
from varlen.testing.variants import expect_at_every_speed, variants


def check_batch(
    cfg: Config,
    samples: Iterable[object],
    batch: Mapping[str, Any],
    *,
    tokenizer: object = None,
    processor: object = None,
    root: Root = None,
    transforms: Transforms = None,
    train: bool = True,
    augment: Augments = None,
) -> None:
    """Raise `AssertionError` unless `batch` is what the recipe makes of `samples`.

    Every key, dtype, size and value is worked out again from the samples, one at a time. Where a draw
    decides, as under `window`, one draw must explain a field, its followers and its targets together.

    Args:
        cfg: the recipe, in any form that `build_collator` takes.
        samples: the list that the collator was given, rejected samples included. For a loader's
            batch, the sample of each of `batch.indices`.
        batch: a `Batch`, or any mapping with its keys.
        tokenizer, processor, root, transforms, train: as the collator got them. A transform must not be random.
        augment: the same. Its draws are replayed from the batch's record, so `batch` must be the collator's `Batch`.
    """
    contract = Contract(cfg, tokenizer, root, transforms, train, processor, augment)
    _check_keys(contract, batch)
    if isinstance(batch, Batch) and not hasattr(batch, "kept"):  # a framework rebuilt it, and it has only its keys
        batch = dict(batch)
    samples = list(samples)
    expectations = [expect_at_every_speed(contract, sample, position) for position, sample in enumerate(samples)]
    first = None
    for kept in (
        each for sound in _possible(contract, expectations, batch) for each in variants(contract, samples, sound, batch)
    ):
        try:
            return _check(contract, expectations, kept, batch)
        except AssertionError as error:
            first = first or error
    raise AssertionError(str(first))


def _check_keys(contract: Contract, batch: Mapping[str, object]) -> None:
    if not isinstance(batch, Mapping):
        raise AssertionError(f"found {brief(batch)}, expected a batch: a mapping of the recipe's outputs")
    expected = []
    for field in contract.fields:
        typed = getattr(contract.tokenizers[field.name], "has_token_types", False)
        extras = [key for key, extra in field.extras.items() if typed or extra != "own_token_types"]
        for key in (field.name, *extras):
            if key not in batch:
                raise AssertionError(f"field {field.name!r}, key {key!r}: the batch lacks it")
            expected.append(key)
    expected += [key for pictures in contract.pictures.values() for key in (*pictures.keys, *pictures.token_keys)]
    for key in batch:
        if key not in expected:
            raise AssertionError(f"key {key!r}: the recipe has no such output, only {', '.join(expected)}")


def _possible(
    contract: Contract, expectations: list[ExpectedSample], batch: Mapping[str, object]
) -> Iterator[list[ExpectedSample]]:
    """The lists of samples that the batch may hold. For valid samples there is exactly one."""
    for field in contract.fields:
        _refuse_misfits(field, [each for each in expectations if not (each.rejected or each.invalid)], batch)
    sound = [each for each in expectations if not (each.rejected or each.invalid)]
    if contract.recipe.on_error == "raise":
        for expectation in expectations:
            if expectation.invalid and not expectation.rejected:
                raise AssertionError(f"sample {expectation.position} should be a SampleError: {expectation.invalid}")
        yield sound
        return
    doubtful = [expectation.position for expectation in sound if expectation.doubtful]
    if (claimed := getattr(batch, "kept", None)) is not None:
        yield [each for each in sound if not each.doubtful or each.position in claimed]
        return
    for count in range(len(doubtful), -1, -1):
        for gone in combinations(doubtful, count):
            yield [each for each in sound if each.position not in gone]


def _refuse_misfits(field: Field, expectations: list[ExpectedSample], batch: Mapping[str, object]) -> None:
    """Of steps that differ in size, the batch may hold any one size. The other samples are invalid."""
    steps = [(each, step_shape_of(field, each.values.get(field.name))) for each in expectations]
    sizes = [(expectation, binding(field, step)) for expectation, step in steps if step is not None]
    allowed = [size for _, size in sizes] + ([] if field.shape is None else [binding(field, field.shape)])
    if len(set(allowed)) < 2:
        return
    shape = list(getattr(batch[field.name], "shape", ()))
    if is_sequence(field) and -len(shape) <= field.out_axis < len(shape):
        del shape[field.out_axis]
    held = binding(field, tuple(shape[1:]))
    right = held if held in allowed else allowed[0]
    for expectation, size in sizes:
        if size != right:
            expectation.invalid = f"field {field.name!r}: it has the sizes {size} in a batch of {right}"


def _check(
    contract: Contract, expectations: list[ExpectedSample], kept: list[ExpectedSample], batch: Mapping[str, object]
) -> None:
    splitting = next((field for field in contract.leaders if field.length.splits), None)
    from_loader = False
    if splitting and isinstance(batch, Batch) and batch.indices is not None and len(expectations) == batch.size:
        from_loader, kept = True, _named_pieces(kept, splitting, batch)
    elif splitting:
        kept = [piece for expectation in kept for piece in in_pieces(expectation, splitting)]
    positions = [expectation.position for expectation in kept]
    dropped = [
        f"sample {each.position} is dropped ({each.rejected or each.invalid or 'it has a bad value'})"
        for each in expectations
        if each.position not in positions
    ]
    asserter = BatchAsserter(batch, positions, dropped)
    if not from_loader and (claimed := list(getattr(batch, "kept", positions))) != positions:
        raise AssertionError(f"the batch says that it kept the samples {claimed}. {asserter.holds()}")
    if not kept and contract.recipe.on_empty == "raise":
        raise AssertionError("no sample is left, which is an error under on_empty: raise")
    for leader in contract.leaders:
        rows = _rows(leader, kept)
        group = GroupChecker(contract, leader, rows, BatchAsserter(batch, [row.position for row in rows], dropped))
        for each in chain([group], group.at_other_rates()):
            each.check()
            for field in each.fields:
                for key, extra in field.extras.items():
                    if key in batch and extra not in ("targets", "present", "counts"):
                        check_extra(each, field, key, extra)
        if leader.name in contract.pictures:
            check_pictures(group, batch)
        if leader.alternatives and leader.alternatives.counted:
            counts = np.array([len(expectation.rows[leader.name]) for expectation in kept], np.int64)
            asserter.expect(leader, f"{leader.name}_counts", counts, asserter.sample)
        for field in contract.fields:
            if field.follows == leader.name and not is_sequence(field):
                check_answers(group, field)
    for field in contract.fields:
        values = [expectation.values.get(field.name) for expectation in kept]
        if field.dtype is None:
            _check_meta(field, values, asserter)
        elif not is_sequence(field) and field.follows is None:
            _check_labels(field, values, contract.pad_value(field), asserter)
        if field.optional:
            present = np.array([value is not None for value in values], bool)
            asserter.expect(field, f"{field.name}_present", present, asserter.sample)


def _named_pieces(kept: list[ExpectedSample], field: Field, batch: Batch) -> list[ExpectedSample]:
    """A loader's batch has some of a sample's pieces: for each entry, the one whose steps it says that it holds."""
    named = []
    for expectation, (_, steps) in zip(kept, batch.steps(field.name)):
        found = [
            each for each in in_pieces(expectation, field) if np.array_equal(each.tracks[field.name].plan.sure, steps)
        ]
        if not found:
            raise AssertionError(
                f"field {field.name!r}, sample {expectation.position}: {brief(steps)} is none of its pieces"
            )
        named += found
    return named


def _rows(leader: Field, kept: list[ExpectedSample]) -> list[ExpectedSample]:
    """What each of a leader's rows holds: a sample, a piece or an alternative."""
    if leader.alternatives is None:
        return kept
    by_sample = [expectation.rows[leader.name] for expectation in kept]
    return [row for rows in (by_sample if leader.alternatives.counted else zip(*by_sample)) for row in rows]


def _check_labels(field: Field, labels: list[Any], absent: float, asserter: BatchAsserter) -> None:
    found = asserter.array(field, field.name, field.dtype)
    expected = filled((len(labels), *step_sizes(field, labels, found.shape[1:])), absent, field)
    for number, label in enumerate(labels):
        if label is not None:
            expected[number] = label
    asserter.compare(field, field.name, found, expected, asserter.sample)


def _check_meta(field: Field, values: list[object], asserter: BatchAsserter) -> None:
    found = asserter.batch[field.name]
    if not isinstance(found, list) or len(found) != len(values):
        what = f"found {brief(found)}, expected a list of {len(values)}. {asserter.holds()}"
        asserter.fail(field, field.name, what)
    for number, (item, value) in enumerate(zip(found, values)):
        if not _equal(item, value):
            what = f"found {brief(item)}, expected {brief(value)}"
            asserter.fail(field, field.name, what, asserter.sample((number,)))


def _equal(first: Any, second: Any) -> bool:
    """Whether two values are alike, though one may be a copy that a worker made."""
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, Tensor):
        return _equal(to_array(first), to_array(second))
    if isinstance(first, np.ndarray):
        return _equal(first.tolist(), second.tolist())
    if hasattr(first, "__dict__") and (dataclasses.is_dataclass(first) or type(first).__eq__ is object.__eq__):
        return _equal(vars(first), vars(second))
    return bool(first == second or (first != first and second != second))
