"""A packed run that was begun with 0.1.0 keeps its plan, also through further checkpoints."""

import json
from itertools import islice

import pytest

from tests.released.packed_states import CASES, RECORD, build, digest_of_two_passes

RELEASED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_gives_the_batches_that_were_to_come(name):
    first, second = build(name), build(name)
    first.load_state_dict(RELEASED[name]["state"])
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["version"] == 1
    assert digest_of_two_passes(second) == RELEASED[name]["digest"]


@pytest.mark.parametrize("name", ["alike", "wide"])
def test_a_new_state_brings_back_the_new_plan(name):
    running, resumed = build(name), build(name)
    batches = iter(running)
    list(islice(batches, 5))
    assert running.state_dict()["version"] == 2
    resumed.load_state_dict(RELEASED[name]["state"])
    resumed.load_state_dict(running.state_dict())
    assert list(resumed) == list(batches)
