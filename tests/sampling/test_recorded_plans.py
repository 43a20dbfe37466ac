"""A saved state counts batches in a plan. So each way of planning must give the same batches for ever."""

import numpy as np
import pytest

from tests.sampling.helpers import lists
from varlen.loading import digests
from varlen.recipe.batching import Batching, Mix
from varlen.sampling.items import Items
from varlen.sampling.planner import EpochPlanner

SPREAD = np.arange(1500) * 7919 % 1000 / 1000
TAILED = (1 + 400 * SPREAD * SPREAD * SPREAD).astype(np.int32)
ROWS = 1 + np.arange(1500) * 31 % 5
BOTH = np.stack([TAILED, TAILED[np.arange(1500) * 37 % 1500]])
SHARES = {"a": 0.2, "b": 0.8}
PLANS = {
    "solved rows": ((235 + 235 * SPREAD).astype(np.int32), None, {"pack": 1024, "batch_size": 4}),
    "solved wide rows": ((30_000 + 30_000 * SPREAD).astype(np.int32), None, {"pack": 131072, "batch_size": 1}),
    "searched wide rows": (TAILED * 150, None, {"pack": "flat", "max_tokens": 100_000}),
    "pairs": (TAILED, np.full(1500, 2), {"max_tokens": 3000, "max_padding": 0.1}),
    "uneven rows": (TAILED, ROWS, {"max_tokens": 4000, "batch_size": 40, "max_padding": 0.1}),
    "uneven rows, sorted": (TAILED, ROWS, {"batch_size": 40, "max_padding": 0.001}),
    "more rows where wider": (TAILED, 1 + TAILED // 16, {"batch_size": 40, "max_padding": 0.1}),
    "more rows where narrower": (TAILED, 1 + 30 // TAILED, {"max_tokens": 9000, "max_padding": 0.2}),
    "uneven rows, narrowed": (TAILED, ROWS, {"batch_size": 40, "max_padding": 0.05}),
    "two fields, sorted by rows": (BOTH, ROWS, {"batch_size": 40, "max_padding": 0}),
    "two fields, sorted by tokens": (BOTH, ROWS, {"max_tokens": 9000, "max_padding": 0}),
    "mixed tokens, in order": (TAILED, None, {"max_tokens": 3000, "shuffle": False, "mix": Mix(SHARES, "tokens")}),
    "quadratic": (TAILED, None, {"max_tokens": 3000, "quadratic": 200, "max_padding": 0.1}),
    "quadratic and packed": (TAILED, None, {"pack": 512, "batch_size": 2, "quadratic": 200}),
    "mixed tokens": (TAILED, None, {"pack": 512, "batch_size": 2, "mix": Mix(SHARES, "tokens")}),
    "mixed samples": (TAILED, None, {"batch_size": 8, "mix": Mix(SHARES, "samples")}),
}
RECORDED = {
    "solved rows": "35554cb4913ff4a6",
    "solved wide rows": "5dbe215d38fa3241",
    "searched wide rows": "1c3e0be81e755943",
    "pairs": "8e53f0cc72c44823",
    "uneven rows": "c56a6787568411db",
    "uneven rows, sorted": "7b029303fc6d6bd6",
    "more rows where wider": "16dad8feca55b6ed",
    "more rows where narrower": "d6e1be8c4e8055db",
    "uneven rows, narrowed": "fd89fd1c4c4cc33f",
    "two fields, sorted by rows": "297894c747463a21",
    "two fields, sorted by tokens": "c0a068e46b25acaf",
    "mixed tokens, in order": "246e1cadda6a55d4",
    "quadratic": "306c90ac6fe9c38b",
    "quadratic and packed": "468f583af07c5c98",
    "mixed tokens": "e2daa2c80994b725",
    "mixed samples": "af3a45b102143d78",
}


def digest(name):
    lengths, rows, batching = PLANS[name]
    widths, groups = np.atleast_2d(lengths), (np.arange(1500) >= 1100).astype(int)
    steps, rows = (widths, None) if rows is None else (widths * rows, np.tile(rows, (len(widths), 1)))
    items = Items(steps, widths, np.zeros(1500, np.uint8), rows, None, groups, ("a", "b"))
    planner = EpochPlanner(Batching(by=("ids", "more")[: len(widths)], **batching), items, [3], version=2)
    return digests.of_json([lists(planner.plan(epoch, 1, 2).batches) for epoch in (0, 1, 7)])


@pytest.mark.parametrize("name", PLANS)
def test_plans_are_those_that_version_2_states_count_in(name):
    """A change of plan needs a new version of the state, and the old plan kept for old states."""
    assert digest(name) == RECORDED[name]
