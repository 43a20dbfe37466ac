"""Any recipe that splits or has alternatives: the way back, the budget, and resuming at every batch."""

import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import varlen
from tests.properties.recipes import SEVERAL_ROWS, Case, cases
from tests.properties.tally import MARKS, assert_equal, examples
from varlen.testing import check_batch

pytestmark = MARKS


def loaded(data, family):
    """A drawn recipe with a small budget, its samples, and a function that builds its loader."""
    case = data.draw(cases(family))
    pack = case.cfg.get("batching", {}).get("pack")
    budget = {"max_tokens": 400} if pack == "flat" else {"batch_size": 3 + data.draw(st.integers(0, 2))}
    case = case._replace(cfg={**case.cfg, "batching": {"pack": pack, **budget}})
    samples = data.draw(st.lists(case.build()[1], min_size=1, max_size=5))
    return case, samples, lambda **more: varlen.build_loader(case.cfg, samples, **case.options, **more)


@examples(25, 400)
@given(st.data())
def test_a_loader_gives_each_row_once_and_resumes_at_every_batch(data):
    case, samples, build = loaded(data, data.draw(st.sampled_from(SEVERAL_ROWS)))
    whole = varlen.build_collator(case.cfg, **case.options)(samples)
    assume(sum(map(len, whole.unpad("x"))) <= 400)
    loader, batches, states = build(), [], []
    for batch in loader:
        check_batch(case.cfg, [samples[index] for index in batch.indices], batch, **case.options)
        assert len(batch["x"].movedim(loader.collate_fn.recipe.fields["x"].out_axis, 1)) <= 5
        batches.append(batch)
        states.append(loader.state_dict())
    assert sorted(index for batch in batches for index in batch.indices) == whole.kept
    assert loader.stats().samples == len(samples)
    resumed = build()
    for state, following in zip(states, batches[1:]):
        resumed.load_state_dict(state)
        assert_equal(next(iter(resumed)), following)


@examples(25, 400)
@given(st.data())
def test_merging_the_pieces_of_two_ranks_gives_what_the_unsplit_sample_does(data):
    case, samples, _ = loaded(data, "split")
    # Masking changes the inputs, and a shift leaves each piece's last token out of them.
    extras = {"outputs", "attention", "targets", "decoder_start", "decoder_pad"}
    fields = {
        name: {key: field[key] for key in field if key not in extras} for name, field in case.cfg["fields"].items()
    }
    fields = {name: field for name, field in fields.items() if "x" in (name, field.get("follows"))}
    tokenizers = {name: each for name, each in case.tokenizers.items() if name in fields}
    fields["x"]["length"] = {**fields["x"]["length"], "max": fields["x"]["length"]["max"] + 1}
    fields["x"]["pad"] = {**fields["x"]["pad"], "to": None}
    batching = {"batch_size": 2, "evaluate": "by_length"}
    split = Case({**case.cfg, "fields": fields, "batching": batching}, tokenizers, train=False)
    whole = {**fields, "x": {**fields["x"], "length": {"min": fields["x"]["length"].get("min")}}}
    whole["x"]["eos"] = True if whole["x"].get("eos") == "if_complete" else whole["x"].get("eos")
    results = []
    for recipe, ranks in ((split.cfg, 2), ({**split.cfg, "fields": whole}, 1)):
        merger = varlen.Merger("x")
        loaders = [
            varlen.build_loader(recipe, samples, rank=rank, world_size=ranks, **split.options) for rank in range(ranks)
        ]
        for batch in reversed([batch for loader in loaders for batch in loader]):
            merger.add(batch, batch["x"])
        results.append({index: values for index, values in merger.result().items() if len(values)})
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
