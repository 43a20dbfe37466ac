"""`batching.mix` of streams, alone and beside data sets."""

from collections import Counter
from itertools import count, islice

import datasets
import pytest

from tests.loading.helpers import Resumable, as_ranks, trained
from tests.loading.test_mix import SOURCES, mixed, tokens
from tests.sampling.helpers import Stream, contents, flat, numbered, recipe, through_json
from varlen import VarlenError, build_loader

WEB, CODE = SOURCES["web"], SOURCES["code"]


def hugging_face(samples):
    return datasets.Dataset.from_list(samples).to_iterable_dataset(num_shards=2)


def share(batches):
    counts = tokens(batches)
    return counts[1] / counts.total()


@pytest.mark.parametrize(("web", "code"), [(Stream, Stream), (list, Resumable), (hugging_face, list)])
def test_each_buffer_holds_the_shares_until_every_stream_has_run_out_and_resumes(web, code):
    def build():
        return build_loader(mixed(max_tokens=2000), {"web": web(WEB), "code": code(CODE)}, buffer_size=400)

    loader, resumed, buffers = build(), build(), {}
    batches, states = zip(*[(batch, through_json(loader.state_dict())) for batch in loader])
    for batch, state in zip(batches[:-1], states):
        buffers.setdefault(state["buffer"]["check"], []).append(batch)
    assert len(buffers) > 3 and all(share(own) == pytest.approx(0.7, abs=0.015) for own in list(buffers.values())[:-1])
    lengths = Counter(len(row) for batch in batches for row in batch.unpad("ids") if row[0] == 2)
    assert lengths == Counter(len(sample["ids"]) for sample in CODE)
    indices = flat(batch.indices for batch in batches)
    assert loader.repeated == len(indices) - 400 > 1000 and len(set(indices)) == len(indices)
    for taken in (1, len(batches) // 2, len(batches) - 1):
        resumed.load_state_dict(states[taken - 1])
        assert contents(resumed) == contents(batches[taken:])


def test_shares_of_samples_a_share_of_zero_and_an_endless_stream():
    cfg = recipe(batch_size=10, mix={"shares": {"web": 1, "code": 4, "unused": 0}, "unit": "samples"})
    streams = {"web": Stream({"ids": [1]} for _ in count()), "code": Stream(CODE), "unused": Stream([])}
    firsts = Counter(
        flat(batch["ids"][:, 0].tolist() for batch in islice(build_loader(cfg, streams, buffer_size=100), 50))
    )
    assert firsts == {1: 100, 2: 400}


def test_each_rank_and_worker_of_a_sharded_job_holds_the_shares():
    def work(rank, all_reduce):
        streams = {"web": WEB, "code": hugging_face(CODE)}
        return list(trained(build_loader(mixed(), streams, sharded=True, rank=rank, world_size=2), all_reduce))

    zero, one = as_ranks(2, work)
    assert len(zero) == len(one) and [share(zero), share(one)] == pytest.approx([0.7, 0.7], abs=0.02)
    assert tokens(zero + one)[2] >= sum(len(sample["ids"]) for sample in CODE)
    streams = {"web": hugging_face(WEB), "code": hugging_face(CODE)}
    batches = list(build_loader(mixed(), streams, sharded=True, num_workers=3, multiprocessing_context="fork"))
    assert share(batches) == pytest.approx(0.7, abs=0.01) and tokens(batches)[2] == sum(
        len(each["ids"]) for each in CODE
    )


def test_each_lap_draws_other_windows():
    cfg = mixed({"web": 1, "code": 1}, {"length": {"source": "outlier", "policy": "window", "max": 10}}, batch_size=4)
    loader = build_loader(cfg, {"web": Stream(numbered([900])), "code": Stream([{"ids": [5000] * 10}] * 5)})
    starts = [first for batch in loader for first in batch["ids"][:, 0].tolist() if first < 1000]
    assert len(set(starts)) == len(starts) == 5


def test_evaluation_gives_each_sample_once_in_order():
    samples = numbered([3] * 50)
    loader = build_loader(
        mixed(batch_size=4), {"web": Stream(samples[:21]), "code": samples[21:]}, train=False, buffer_size=8
    )
    assert flat(batch["ids"].tolist() for batch in loader) == [sample["ids"] for sample in samples]


@pytest.mark.parametrize(
    ("web", "said"),
    [([], "'web' has no samples that the recipe keeps"), (iter(WEB), "'web' gave no samples when it was read again")],
)
def test_a_stream_that_cannot_fill_its_share(web, said):
    with pytest.raises(VarlenError, match=said):
        list(build_loader(mixed(), {"web": Stream(web), "code": Stream(CODE)}))


@pytest.mark.parametrize(("bad", "said"), [({}, "the key 'ids' is missing"), ({"ids": [1] * 999}, "it is 999 steps")])
def test_an_error_names_the_stream_and_the_place_in_it(bad, said):
    with pytest.raises(VarlenError, match=f"sample 3 of the data set: in the data set 'code', {said}"):
        list(build_loader(mixed(), {"web": Stream(WEB), "code": Stream([*CODE[:3], bad, *CODE])}))


@pytest.mark.parametrize("buffer_size", [3, 16])
def test_concatenated_rows_lose_and_repeat_no_token_of_a_mix(buffer_size):
    def documents(first, count):
        return [{"ids": list(range(first + 100 * at, first + 100 * at + 1 + at * 7 % 30))} for at in range(count)]

    cfg, long = mixed({"web": 1, "code": 2}, pack=16, packing="concat", batch_size=1), documents(100_000, 300)
    loader = build_loader(cfg, {"web": Stream(documents(100, 40)), "code": Stream(long)}, buffer_size=buffer_size)
    seen = [token for batch in loader for token in batch["ids"].flatten().tolist() if token >= 100_000]
    assert sorted(seen) == flat(sample["ids"] for sample in long)
