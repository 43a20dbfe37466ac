"""Any recipe, any valid samples: the batch is what the contract says."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.recipes import FAMILIES, OTHER_LAYOUTS, SEVERAL_ROWS, cases
from tests.properties.tally import MARKS, collated, examples

pytestmark = MARKS


@pytest.mark.parametrize("family", FAMILIES + SEVERAL_ROWS)
@examples(80, 1250)
@given(data=st.data())
def test_batches_follow_the_contract(family, data):
    check_many_batches(family, data)


@pytest.mark.parametrize("family", OTHER_LAYOUTS)
@examples(25, 400)
@given(data=st.data())
def test_other_layouts_follow_it_too(family, data):
    check_many_batches(family, data)


def check_many_batches(family, data):
    case = data.draw(cases(family))
    collate, sample = case.build()
    pool = data.draw(st.lists(sample, min_size=4, max_size=6))
    # One collator serves them all, so anything that it keeps from batch to batch shows too.
    few = [[pool[3], None, pool[0]], pool[1:3], pool[2:4], pool[:2], [pool[1]] * 2, []]
    for samples in (pool, pool[:0:-1], *few, *([each] for each in pool)):
        collated(case, collate, samples)
