"""Small direct references, which owe nothing to `check_batch`: a fault that both share would show here."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import varlen
from tests.properties.recipes import FLOATS, NARROW, WHOLE, Case
from tests.properties.tally import MARKS, collated, examples
from tests.properties.vocabularies import roberta, wordpiece
from varlen.testing.making import CONTAINERS, whole_range

pytestmark = MARKS
CARRIERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool", *FLOATS[:3]]


def collator(field, **others):
    case = Case({"fields": {"x": field, **others}, "warn_drop_rate": None}, {})
    return case, varlen.build_collator(case.cfg)


@st.composite
def columns(draw):
    """A field's options and exact values for it, up to the ends of its dtype and of the one that carries them."""
    kind = draw(st.sampled_from(["array", "text", "sequence_label", "audio"]))
    dtype = draw(st.sampled_from(WHOLE + NARROW + FLOATS))
    step = {"array": draw(st.sampled_from([(), (1,), (3,), (2, 2), (300,)])), "audio": (5,)}.get(kind, ())
    # Long rows and wide steps take other paths through the collator than short ones.
    lengths = draw(st.lists(st.integers(0, draw(st.sampled_from([6, 70, 700]))), min_size=2, max_size=6))
    carriers = draw(st.lists(st.sampled_from(CARRIERS), min_size=1, max_size=2))
    low, high = (
        max(whole_range(each)[0] for each in (dtype, *carriers)),
        min(whole_range(each)[1] for each in (dtype, *carriers)),
    )
    random = np.random.default_rng(draw(st.integers(0, 99)))
    arrays = []
    for at, length in enumerate(lengths):
        array = random.integers(low, high, (length, *step), endpoint=True)
        array.flat[:2] = [high, low]
        arrays.append(array.astype(carriers[at % len(carriers)]))
    pad = {"side": draw(st.sampled_from(["right", "left"])), "value": 1, "multiple_of": draw(st.sampled_from([1, 8]))}
    return {"kind": kind, "dtype": dtype, "pad": pad, **({"shape": list(step)} if step else {})}, arrays


@examples(100, 500)
@given(columns(), st.permutations(list(CONTAINERS)))
def test_uniform_and_mixed_columns_equal_plain_padding(column, order):
    field, arrays = column
    longest = max(map(len, arrays))
    width = longest + -longest % field["pad"]["multiple_of"]
    expected = torch.ones((len(arrays), width, *arrays[0].shape[1:]), dtype=getattr(torch, field["dtype"]))
    for row, array in zip(expected, arrays):
        start = width - len(array) if field["pad"]["side"] == "left" else 0
        row[start : start + len(array)] = torch.from_numpy(array.astype(np.int64))

    case, collate = collator(field)
    for names in (["list"], ["array"], ["tensor"], order[:1], order):
        if "list" in names[: len(arrays)] and expected.numel() > 50_000:
            continue
        samples = [{"x": CONTAINERS[names[at % len(names)]](array.copy())} for at, array in enumerate(arrays)]
        batch = collate(samples) if expected.numel() > 50_000 else collated(case, collate, samples)
        assert batch["x"].dtype == expected.dtype
        assert torch.equal(batch["x"], expected), names
        assert [steps.tolist() for steps in batch.unpad("x")[:1]] == [arrays[0].tolist()]


@examples(60, 500)
@given(
    st.sampled_from(FLOATS),
    st.sampled_from(list(CONTAINERS)),
    st.lists(st.lists(st.floats(-60_000, 60_000) | st.sampled_from([np.nan, np.inf, -np.inf]), max_size=4), max_size=4),
)
def test_nan_and_infinity_pass_unless_the_field_says_finite(dtype, container, rows):
    case, collate = collator({"kind": "array", "dtype": dtype})
    batch = collated(case, collate, [CONTAINERS[container](np.array(row)) for row in rows])
    assert [steps.isfinite().tolist() for steps in batch.unpad("x")] == [np.isfinite(row).tolist() for row in rows]


@examples(200, 1500)
@given(st.data())
def test_policies_keep_the_steps_that_list_slicing_does(data):
    room = data.draw(st.integers(1, 8))
    first = data.draw(st.integers(0, room))
    last = data.draw(st.integers(0, room - first))
    flags = data.draw(st.lists(st.sampled_from([False, False, False, True]), max_size=20))
    how = data.draw(st.sampled_from(["head", "center", "tail", "window", "subsample"]))
    policy = {"policy": how} if how in ("window", "subsample") else {"anchor": how}
    length = {"source": "noise", "max": room, "keep_first": first, "keep_last": last, "protect": "flags", **policy}
    case, collate = collator({"kind": "text", "length": length}, tags={"kind": "sequence_label", "follows": "x"})
    steps = list(range(len(flags)))
    batch = collated(case, collate, [{"x": steps, "tags": [-step for step in steps], "flags": flags}])

    pinned = [step for step in steps if flags[step] or step < first or step >= len(steps) - last]
    if len(pinned) > room:
        assert collate.stats().reasons == {"too_many_protected": 1}
        return
    free = [step for step in steps if step not in pinned]
    keep = min(room - len(pinned), len(free))
    runs = [free[start : start + keep] for start in range(len(free) - keep + 1)]
    allowed = {"head": runs[:1], "center": [runs[(len(runs) - 1) // 2]], "tail": runs[-1:], "window": runs}.get(how)
    allowed = allowed or [[free[round(place)] for place in np.linspace(0, len(free) - 1, keep)]]
    assert batch["x"][0].tolist() in [sorted(pinned + run) for run in allowed]
    assert batch["tags"].tolist() == (-batch["x"]).tolist()


@pytest.mark.parametrize("build", [wordpiece, roberta])
def test_every_small_pair_is_cut_as_the_tokenizer_cuts_it(build):
    tokenizer, truncating = build(), build()
    samples = [{"a": " cat" * first, "b": " mat" * second} for first in range(1, 9) for second in range(1, 9)]
    for most in range(6, 14):
        length = {"source": "noise", "anchor": "head", "max": most}
        cfg = {"fields": {"x": {"kind": "text", "pair": ["a", "b"], "length": length}}}
        batch = varlen.build_collator(cfg, tokenizer=tokenizer)(samples)
        varlen.testing.check_batch(cfg, samples, batch, tokenizer=tokenizer)
        truncating.enable_truncation(most)
        expected = [truncating.encode(sample["a"], sample["b"]).ids for sample in samples]
        assert [ids.tolist() for ids in batch.unpad("x")] == expected
