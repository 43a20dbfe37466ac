"""Any recipe through a loader: each batch is right, and holds the loss terms that were measured for it."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import varlen
from tests.properties.recipes import FAMILIES, OTHER_LAYOUTS, SEVERAL_ROWS, cases
from tests.properties.tally import MARKS, examples
from varlen.collate.terms import LossTerms
from varlen.testing import check_batch

pytestmark = MARKS


@pytest.mark.parametrize("family", FAMILIES + SEVERAL_ROWS + OTHER_LAYOUTS)
@examples(6, 200)
@given(data=st.data())
def test_a_loaders_batches_are_right_and_weigh_one_on_average(family, data):
    case = data.draw(cases(family))
    batching = case.cfg.get("batching", {})
    budget = {"max_tokens": 4096} if batching.get("pack") == "flat" else {"batch_size": 6}
    counted = [name for name, field in case.cfg["fields"].items() if field["kind"] != "meta"]
    terms = data.draw(st.sampled_from([{}, *({"loss_terms": name} for name in counted)]))
    collate, sample = case.build(batching=budget | batching | terms)
    recipe, samples = collate.recipe, data.draw(st.lists(sample, min_size=5, max_size=5))
    assume(len(collate.micro_batches(samples)) if not recipe.batching.concat else collate(samples).size)
    batches = list(varlen.build_loader(recipe, samples, **case.options))
    for batch in batches:
        own = [samples[index] for index in batch.indices] if recipe.batching.isolate else samples
        check_batch(recipe, own, batch, **case.options)
    weights = [batch.weight for batch in batches]
    # Without `isolate`, measuring cannot know which tokens will end a row.
    if any(weights) and recipe.batching.isolate and not LossTerms(recipe).are_estimated(collate._pipeline):
        assert sum(weights) == pytest.approx(len(weights))
