import itertools
import json
import os
import warnings
from itertools import islice

import datasets
import datasets.io.json
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import get_worker_info

from tests.loading.helpers import Resumable, who
from tests.sampling.helpers import (
    WINDOWS,
    Stream,
    contents,
    flat,
    in_step_order,
    long_tailed,
    numbered,
    recipe,
    small_set,
    through_json,
)
from varlen.errors import SampleError, VarlenError
from varlen.kinds.tokens import Tokens
from varlen.loading import build_loader

SAMPLES = small_set(101)
CFG = recipe(WINDOWS, batch_size=4)


class SplitAmongWorkers(Stream):
    def __iter__(self):
        info = get_worker_info()
        return islice(self.samples, info.id, None, info.num_workers) if info else iter(self.samples)


class Lagging(Resumable):
    def state_dict(self):
        return {"at": max(self.at - 1, 0)}


def on_ranks(cfg, source, world_size, state=None, **options):
    options = {"world_size": world_size, "buffer_size": 24, **options}
    loaders = [build_loader(cfg, source, rank=rank, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(through_json(state))
    return loaders


def epoch_of(loaders, steps=None):
    return in_step_order([list(islice(loader, steps)) for loader in loaders])


@pytest.mark.parametrize("size", [97, 101, 3])
@pytest.mark.parametrize(
    "batching",
    [{"batch_size": 4}, {"max_tokens": 40}, {"max_tokens": 40, "buckets": [5]}, {"pack": 24, "batch_size": 2}],
)
def test_ranks_end_together_with_each_sample_once(batching, size):
    loaders = on_ranks(recipe(WINDOWS, **batching), Stream(SAMPLES[:size]), 3)
    epochs = [epoch_of(loaders) for _ in range(2)]
    for batches in epochs:
        assert who(batches) == flat(batch.indices for batch in batches)
        assert sorted(who(batches)) == list(range(size))
        assert max(batch["ids"].numel() for batch in batches) <= batching.get("max_tokens", 48)
    assert contents(epochs[0]) != contents(epochs[1])
    assert loaders[0].epoch == 2


@pytest.mark.parametrize(("kind", "persistent"), [(Stream, False), (SplitAmongWorkers, True), (Resumable, True)])
def test_workers_change_nothing(kind, persistent):
    alone = build_loader(CFG, Stream(SAMPLES), buffer_size=24)
    loader = build_loader(CFG, kind(SAMPLES), buffer_size=24, num_workers=2, persistent_workers=persistent)
    next(iter(loader))
    assert [contents(loader), contents(loader)] == [contents(alone), contents(alone)]


def narrow(worker):
    info = get_worker_info()
    info.dataset.samples = info.dataset.samples[worker :: info.num_workers]


def test_a_stream_that_a_worker_init_fn_splits_is_sharded_once():
    loaders = on_ranks(CFG, Stream(SAMPLES), 1, num_workers=2, worker_init_fn=narrow)
    assert sorted(who(epoch_of(loaders))) == list(range(101))


def test_an_endless_stream_is_read_a_buffer_at_a_time_with_little_padding():
    rng = np.random.default_rng(0)
    source = Stream({"ids": [1] * rng.integers(10, 100)} for _ in itertools.count())
    loader = build_loader(recipe(batch_size=8), source, buffer_size=800)
    assert {batch.size for batch in islice(loader, 200)} == {8}
    assert source.read == 2 * 800 + 201
    assert loader.stats().fields["ids"].padding_rate < 0.021
    with pytest.raises(TypeError, match="not known ahead"):
        len(loader)


def test_rejections_shorten_no_batch_and_are_counted():
    loader = build_loader(
        recipe({"length": {"source": "outlier", "max": 20}}, batch_size=4), Stream(SAMPLES), buffer_size=9
    )
    kept = sum(len(sample["ids"]) <= 20 for sample in SAMPLES)
    assert len(list(loader)) == -(-kept // 4)
    assert (loader.stats().samples, loader.stats().rejected) == (101, 101 - kept)


@pytest.mark.parametrize("samples", [[], [None] * 30])
def test_a_stream_with_nothing_to_give(samples):
    (loader,) = on_ranks(CFG, Stream(samples), 1)
    assert (list(loader), loader.epoch, loader.stats().rejected) == ([], 1, len(samples))


def test_a_stream_that_can_be_read_only_once_is_an_error_in_its_second_epoch():
    once = iter(SAMPLES)

    class Once(Stream):
        def __iter__(self):
            return once

    (loader,) = on_ranks(CFG, Once(SAMPLES), 1)
    assert sum(batch.size for batch in loader) == len(SAMPLES)
    with pytest.raises(VarlenError, match=r"no samples in epoch 1.*__iter__"):
        list(loader)


@pytest.mark.parametrize("batching", [{"max_tokens": 60}, {"max_tokens": 60, "global_batch": {"tokens": 100}}])
def test_drop_last_drops_nothing_before_the_last_buffer(batching):
    loaders = on_ranks(recipe(WINDOWS, drop_last=True, **batching), Stream(SAMPLES), 3)
    seen = who(epoch_of(loaders))
    assert set(seen) >= set(range(70)) and len(seen) + loaders[0].dropped == 101


def test_evaluation_keeps_the_order():
    assert who(epoch_of(on_ranks(CFG, Stream(SAMPLES), 2, train=False))) == list(range(101))


@pytest.mark.parametrize("kind", [Stream, Resumable, Lagging])
def test_resume_at_every_step(kind):
    (running,) = on_ranks(CFG, kind(SAMPLES), 1, num_workers=2)
    list(running)
    batches, states = zip(*[(batch, running.state_dict()) for batch in running])
    following = contents(running)
    for taken, state in enumerate(states[:-1], 1):
        assert len(json.dumps(state)) < 600
        (loader,) = on_ranks(CFG, source := kind(SAMPLES), 1, state)
        assert contents(loader) == contents(batches[taken:])
        if kind is Resumable:
            assert source.read == 101 - state["buffer"]["streams"][0].get("start", 0)
    assert contents(loader) == following


@pytest.mark.parametrize("kind", [Stream, Resumable])
def test_changes_of_world_size_and_buffer_size(kind):
    seen, state = [], None
    for world_size, buffer_size, steps in [(2, 48, 2), (3, 12, 1), (1, 4, 7), (2, 16, None)]:
        loaders = on_ranks(CFG, kind(SAMPLES), world_size, state, buffer_size=buffer_size)
        seen += who(epoch_of(loaders, steps))
        state = loaders[0].state_dict()
        assert state == loaders[-1].state_dict()
    assert sorted(seen) == list(range(101))


def test_a_state_from_another_stream_is_refused():
    (loader,) = on_ranks(CFG, Stream(SAMPLES), 1)
    next(iter(loader))
    with pytest.raises(VarlenError, match="does not give what it gave"):
        epoch_of(on_ranks(CFG, Resumable(SAMPLES[1:]), 1, loader.state_dict()))
    with pytest.raises(VarlenError, match="it read a stream, and this loader reads a data set"):
        build_loader(CFG, SAMPLES).load_state_dict(loader.state_dict())


class Unrepeatable(Stream):
    def __iter__(self):
        return iter(np.random.default_rng(os.getpid()).permutation(self.samples))


def test_a_stream_that_differs_between_workers_is_refused():
    with pytest.raises(VarlenError, match="gave two workers different samples"):
        epoch_of(on_ranks(CFG, Unrepeatable(SAMPLES), 1, num_workers=2))


def test_errors_name_the_place_in_the_stream():
    with pytest.raises(SampleError, match="sample 50 of the data set: it is 9 steps wide"):
        epoch_of(on_ranks(recipe(max_tokens=8), Stream(numbered([1] * 50 + [9] + [1] * 50)), 1))
    with pytest.raises(VarlenError, match="Raise buffer_size"):
        epoch_of(on_ranks(recipe(pack=1000, batch_size=4, drop_last=True), Stream(SAMPLES), 1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    for shard in range(3):
        (folder / f"{shard}.jsonl").write_text("\n".join(map(json.dumps, numbered([15] * 101)[shard::3])))
    return folder


def streamed(folder, shuffled=False):
    paths = sorted(map(str, folder.glob("*.jsonl")))
    stream = datasets.io.json.JsonDatasetReader(paths, cache_dir=str(folder / "cache"), streaming=True).read()
    return stream.shuffle(seed=0, buffer_size=10) if shuffled else stream


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_over_workers_ranks_and_a_resume(files, shuffled, monkeypatch):
    monkeypatch.setattr(Tokens, "samples_per_read", 10)  # so that buffers begin inside Arrow tables
    loaders = on_ranks(CFG, streamed(files, shuffled), 2, num_workers=2, multiprocessing_context="fork")
    assert sorted(who(epoch_of(loaders))) == list(range(101))
    expected = contents(epoch_of(loaders))
    for loader in loaders:
        loader.set_epoch(1)
    assert contents(epoch_of(loaders, 7)) == expected[:14]
    state = loaders[0].state_dict()
    assert ("source" not in state["buffer"]["streams"][0]) == shuffled
    resumed = on_ranks(CFG, streamed(files, shuffled), 2, state)
    assert contents(epoch_of(resumed)) == expected[14:]
    for loader in resumed:
        loader.set_epoch(1)
    assert contents(epoch_of(resumed)) == expected


def test_a_hugging_face_stream_that_is_already_split_is_sharded_once(files):
    parts = [split_dataset_by_node(streamed(files), rank, 2) for rank in range(2)]
    loaders = [build_loader(CFG, part, rank=rank, world_size=2) for rank, part in enumerate(parts)]
    assert sorted(who(epoch_of(loaders))) == list(range(101))
    with pytest.raises(VarlenError, match="already split among 2 nodes"):
        epoch_of(on_ranks(CFG, parts[0], 3))


@pytest.mark.parametrize("sharded", [False, True])
def test_rows_that_are_held_out_stay_so_in_later_epochs(sharded):
    stream = datasets.Dataset.from_list(SAMPLES).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=20)
    held_out = {row["ids"][0] // 1000 for row in stream.take(15)}
    loader = build_loader(CFG, stream.skip(15), sharded=sharded)
    assert [set(who(loader)) for _ in range(3)] == [set(range(101)) - held_out] * 3


def test_take_after_a_split_is_not_undone(files):
    part = split_dataset_by_node(streamed(files), 0, 2).take(10)
    with pytest.raises(VarlenError, match=r"take or skip after split_dataset_by_node.*sharded=True"):
        next(iter(build_loader(CFG, part, rank=0, world_size=2)))


def test_a_stream_that_is_read_eight_times_says_once_that_it_can_be_sharded():
    for world_size, workers, warned in [(7, 0, 0), (8, 0, 1), (4, 2, 1)]:
        loader = build_loader(CFG, Stream(SAMPLES), rank=0, world_size=world_size, num_workers=workers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(loader), list(loader)
        assert sum("8 times" in str(each.message) and "sharded=True" in str(each.message) for each in caught) == warned


def endless(most):
    ids = np.ones(most, dtype=np.int32)
    ids.flags.writeable = False
    return Stream({"ids": ids[:length]} for length in itertools.cycle(long_tailed(100_003, most=most).tolist()))


@pytest.mark.filterwarnings("ignore:.*sharded=True")
@pytest.mark.parametrize(("pack", "world_size"), [(131_072, 16), (131_072, 1), (8192, 64)])
def test_the_buffer_follows_a_packed_budget_and_the_ranks(pack, world_size):
    cfg = recipe(pack=pack, batch_size=1)
    running, resumed = (build_loader(cfg, endless(1024), rank=0, world_size=world_size) for _ in range(2))
    list(islice(batches := iter(running), taken := 12 if world_size == 1 else 5))
    state = running.state_dict()
    earlier_rows = (taken - state["delivered"]["batches"]) * world_size  # of all ranks, in the earlier buffers
    assert 0.995 * earlier_rows * pack < sum(
        len(each["ids"]) for each in islice(endless(1024), state["buffer"]["streams"][0].get("start", 0))
    )
    assert running.stats().fields["ids"].padding_rate < 0.005
    resumed.load_state_dict(through_json(running.state_dict()))
    assert [batch.indices for batch in islice(resumed, 3)] == [batch.indices for batch in islice(batches, 3)]


@pytest.mark.filterwarnings("ignore:.*sharded=True")
def test_the_buffer_follows_max_tokens_and_the_ranks():
    loader = build_loader(recipe(max_tokens=65_536), endless(1024), rank=0, world_size=64)
    assert np.mean([batch["ids"].numel() for batch in islice(loader, 10)]) > 0.7 * 65_536
