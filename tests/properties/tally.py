"""How many examples a property gets, and the count of the batches that were checked."""

from collections import Counter

import pytest
import torch
from hypothesis import settings

from varlen.testing import check_batch

LONG = settings().max_examples > 1000
checked = Counter()
# Batches with no sample left warn, and the long profile outlasts the usual time-out.
MARKS = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.timeout(3600 if LONG else 300)]


def examples(quick, long):
    return settings(max_examples=long if LONG else quick)


def collated(case, collate, samples):
    """The batch of `samples`, which has passed `check_batch`."""
    batch = collate(samples)
    check_batch(collate.recipe, samples, batch, **case.options)
    checked["batches"] += 1
    return batch


def assert_equal(first, second):
    """The same keys in the same order, with equal values."""
    assert list(first) == list(second)
    for key, value in first.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value, second[key], rtol=0, atol=0, equal_nan=True, msg=f"{key} differs")
        else:
            assert value == second[key], key
