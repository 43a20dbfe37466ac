"""A stream's state of version 1 gives the batches that were to come, also through a further checkpoint."""

import json

import pytest

from tests.released.stream_states import CASES, RECORD, build, digest_of_two_passes

RELEASED = json.loads(RECORD.read_text())


@pytest.mark.filterwarnings("ignore:.*sharded=True")
@pytest.mark.parametrize("name", CASES)
def test_a_released_state_gives_the_batches_that_were_to_come(name, tmp_path):
    first, second = build(name, tmp_path), build(name, tmp_path)
    first.load_state_dict(RELEASED[name]["state"])
    second.load_state_dict(first.state_dict())
    assert digest_of_two_passes(second) == RELEASED[name]["digest"]
