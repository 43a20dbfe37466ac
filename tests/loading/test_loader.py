import gc
import os
import pickle
import signal
import sys
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from tests.loading.helpers import FRESH
from tests.sampling.helpers import (
    WINDOWS,
    Counting,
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
from varlen.errors import RecipeError, SampleError, VarlenError
from varlen.loading import build_loader, build_sampler, measure

CFG = recipe(WINDOWS, max_tokens=48)
SAMPLES = small_set()
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def two_epochs(loader):
    return [contents(loader), contents(loader)]


def test_it_is_a_dataloader_with_the_samplers_batches():
    loader = build_loader(CFG, SAMPLES)
    assert isinstance(loader, DataLoader)
    assert loader.dataset is SAMPLES
    sampler = build_sampler(CFG, measure(CFG, SAMPLES))
    assert len(loader) == len(sampler)
    for _ in range(2):
        batches = list(loader)
        assert [batch.indices for batch in batches] == list(sampler)
        assert all((batch["ids"][:, 0] // 1000).tolist() == batch.indices for batch in batches)
    assert contents(pickle.loads(pickle.dumps(loader))) == contents(loader)


@pytest.mark.parametrize(
    "options",
    [
        FORKED,
        {**FORKED, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": FRESH, "persistent_workers": True},
    ],
)
def test_workers_change_nothing(options):
    loader = build_loader(CFG, SAMPLES, lengths=measure(CFG, SAMPLES), **options)
    next(iter(loader))
    assert two_epochs(loader) == two_epochs(build_loader(CFG, SAMPLES))
    assert loader.stats().samples >= 120


@pytest.mark.parametrize("persistent", [False, True])
def test_equal_samples_get_other_windows_in_other_workers_and_epochs(persistent):
    samples = [{"ids": list(range(100_000))}] * 8
    loader = build_loader(recipe(WINDOWS, batch_size=2), samples, persistent_workers=persistent, **FORKED)
    assert len({row[0] for _, rows in flat(two_epochs(loader)) for row in rows}) == 16


def test_resume_in_epoch_1_with_prefetching_workers_reads_only_what_is_to_come():
    expected = two_epochs(build_loader(CFG, SAMPLES))[1]
    running = build_loader(CFG, SAMPLES, prefetch_factor=4, **FORKED)
    list(running)
    states = [through_json(running.state_dict()) for _ in running]
    for taken, state in enumerate(states[:-1], 1):
        dataset = Counting(SAMPLES)
        loader = build_loader(CFG, dataset, lengths=[len(sample["ids"]) for sample in SAMPLES])
        loader.load_state_dict(state)
        loader.set_epoch(1)
        assert contents(loader) == expected[taken:]
        assert dataset.read == flat(indices for indices, _ in expected[taken:])
        assert loader.epoch == 2


def test_a_pass_takes_no_draw_from_the_training_loop():
    loader, before = build_loader(CFG, SAMPLES, **FORKED), torch.get_rng_state()
    list(loader)
    assert torch.equal(before, torch.get_rng_state())


class Noisy(Counting):
    def __getitem__(self, index):
        assert get_worker_info().dataset is self
        return {"ids": [self.opened, int(torch.randint(2**40, ()))]}


def open_files(worker):
    get_worker_info().dataset.opened = worker


def test_workers_see_their_own_data_set_and_draw_apart_on_ranks_and_in_epochs():
    options = {"world_size": 2, "worker_init_fn": open_files, **FORKED}
    loaders = [build_loader(recipe(batch_size=2), Noisy(range(8)), rank=rank, **options) for rank in range(2)]
    rows = [row for loader in loaders for _, rows in flat(two_epochs(loader)) for row in rows]
    assert ({row[0] for row in rows}, len({row[1] for row in rows})) == ({0, 1}, 16)


def test_getitems_is_used():
    class Batched(Counting):
        def __getitems__(self, indices):
            return [self.samples[index] for index in indices]

    dataset = Batched(SAMPLES)
    assert contents(build_loader(CFG, dataset)) == contents(build_loader(CFG, SAMPLES))
    assert dataset.read == []


@pytest.mark.filterwarnings("error:varlen has rejected")
def test_samples_left_out_count_once_an_epoch_over_all_ranks():
    cfg = {**recipe({"length": {"source": "outlier", "max": 9}}, batch_size=50), "warn_drop_rate": 0.3}
    samples = numbered(list(range(1, 11)) * 500)
    loaders = [build_loader(cfg, samples, rank=rank, world_size=2, num_workers=2 * rank) for rank in range(2)]
    for epoch in (1, 2):
        assert {batch.size for batch in in_step_order(loaders)} == {50}
        for stats in (loader.stats() for loader in loaders):
            assert (stats.samples, stats.reasons, stats.drop_rate) == (2500 * epoch, {"too_long": 250 * epoch}, 0.1)
    loaders[0].reset_stats()
    assert loaders[0].stats().samples == 0


def test_rejections_are_counted_once_across_a_change_of_world_size():
    cfg, samples = recipe({"length": {"source": "outlier", "max": 20}}, batch_size=2), small_set(100)
    before = [build_loader(cfg, samples, rank=rank, world_size=2) for rank in range(2)]
    in_step_order([islice(loader, 7) for loader in before])
    after = [build_loader(cfg, samples, rank=rank, world_size=3) for rank in range(3)]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
        list(loader)
    assert sum(loader.stats().samples for loader in before + after) == 100


def test_what_drop_last_and_uneven_do_is_counted():
    dropping = build_loader(recipe(batch_size=7, drop_last=True), SAMPLES)
    two_epochs(dropping)
    repeating = build_loader(recipe(batch_size=1), SAMPLES[:5], rank=0, world_size=2)
    with pytest.warns(UserWarning, match="repeats 1 samples"):
        list(repeating)
    nothing = build_loader(recipe(batch_size=7, drop_last=True), Stream([*SAMPLES[:3], None]))
    assert (list(nothing), nothing.stats().rejected, nothing.epoch) == ([], 1, 1)
    assert [(each.repeated, each.dropped) for each in (dropping, repeating, nothing)] == [(0, 8), (1, 0), (0, 3)]


@pytest.mark.filterwarnings("error")
def test_evaluation_is_in_order_each_once_and_the_same_every_time():
    cfg = {**recipe(WINDOWS, batch_size=1), "on_empty": "raise"}
    loaders = [build_loader(cfg, numbered([30] * 5), rank=rank, world_size=2, train=False) for rank in range(2)]
    centres = [([index], [list(range(1000 * index + 9, 1000 * index + 21))]) for index in range(5)]
    assert contents(in_step_order(loaders)) == contents(in_step_order(loaders)) == [*centres, ([], [])]


def test_a_recipe_with_no_sequence_is_batched_by_count():
    loader = build_loader({"fields": {"y": {"kind": "label"}}, "batching": {"batch_size": 4}}, list(range(10)))
    assert sorted(flat(batch["y"].tolist() for batch in loader)) == list(range(10))


def test_a_sample_that_has_grown_since_it_was_measured_is_an_error():
    samples = numbered([3] * 8)
    loader = build_loader(recipe(batch_size=2), samples, **FORKED)
    samples[5] = {"ids": [1] * 4}
    with pytest.raises(SampleError, match="sample 5 of the data set: has 4 steps, and was measured at 3"):
        list(loader)


def test_the_remedies_for_a_transform_that_draws_its_length_work():
    samples, rng = numbered([9] * 20), np.random.default_rng(0)
    random_cut = {"ids": lambda ids: ids[: rng.integers(1, 9)]}
    with pytest.raises(SampleError, match=r"was measured at.*policy: window.*augment="):
        list(build_loader(recipe(batch_size=4), samples, transforms=random_cut))
    cfg = recipe({"length": {"source": "noise", "policy": "window", "max": 4}}, batch_size=4)
    loader = build_loader(cfg, samples, augment={"ids": lambda ids, rng: rng.permutation(ids)})
    assert [batch["ids"].shape for batch in loader] == [(4, 4)] * 5


class Fatal(Counting):
    """Kills the worker that reads one sample, once."""

    def __getitem__(self, index):
        if index == self.fatal and not self.flag.exists():
            self.flag.touch()
            time.sleep(0.3)  # so that the loop has had the batches before this one
            os.kill(os.getpid(), signal.SIGKILL)
        return self.samples[index]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_killed_worker_is_an_error_and_leaves_a_state_that_is_right(tmp_path, persistent):
    expected, dataset = contents(build_loader(CFG, SAMPLES)), Fatal(SAMPLES)
    dataset.fatal, dataset.flag = expected[8][0][0], tmp_path / "killed"
    loader = build_loader(CFG, dataset, lengths=measure(CFG, SAMPLES), persistent_workers=persistent, **FORKED)
    delivered = []
    with pytest.raises(RuntimeError, match=r"worker \(pid"):
        for batch in loader:
            delivered.append(batch)
    loader.load_state_dict(through_json(loader.state_dict()))
    assert contents(delivered) + contents(loader) == expected


class Lazy:
    """A million samples that take no memory. Each tells how much its worker has made its own."""

    lengths = long_tailed(1_000_000, most=64)

    def __len__(self):
        return len(self.lengths)

    def __getitems__(self, indices):
        own = psutil.Process().memory_full_info().uss
        return [{"ids": np.ones(length, dtype=int), "own": own} for length in self.lengths[indices]]

    __getitem__ = None


def growth_of_forked_workers():
    gc.freeze()  # else a worker's collector copies the pages of what was imported
    cfg = {"fields": {"ids": {"kind": "text"}, "own": {"kind": "meta"}}, "batching": {"batch_size": 1000}}
    own = [batch["own"][0] for batch in islice(build_loader(cfg, Lazy(), lengths=Lazy.lengths, **FORKED), 300)]
    return np.median(own[-10:]) - np.median(own[60:70])  # the allocator settles in 60 batches


@pytest.mark.skipif(sys.platform != "linux", reason="reads the private memory of forked processes")
def test_forked_workers_memory_is_flat():
    # In a new process, since a worker copies each page where it reuses a hole that earlier tests left in the heap.
    with ProcessPoolExecutor(1, FRESH) as pool:
        growth = pool.submit(growth_of_forked_workers).result()
    assert growth < 1.5e6  # plans or lengths held as Python lists would add 3 MB or more to each worker


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (SAMPLES, {"batch_size": 4}, "Set batching.batch_size"),
        (SAMPLES, {"shuffle": True}, "Set batching.shuffle"),
        (SAMPLES, {"drop_last": True}, "Set batching.drop_last"),
        (SAMPLES, {"sampler": [0]}, "takes no sampler"),
        (SAMPLES, {"batch_sampler": [[0]]}, "takes no batch_sampler"),
        (SAMPLES, {"collate_fn": list}, "takes no collate_fn"),
        (SAMPLES, {"num_worker": 2}, "Did you mean 'num_workers'"),
        (SAMPLES, {"in_order": False}, "in_order"),
        (SAMPLES, {"lengths": [1, 2]}, "2 lengths for 60 samples"),
        (SAMPLES, {"lengths": [1] * 60, "cache": "unused"}, "cache would not be used"),
        (SAMPLES, {"buffer_size": 10}, "buffer_size is for an IterableDataset"),
        (Stream(SAMPLES), {"lengths": [1] * 60}, "neither lengths nor a cache"),
        (Stream(SAMPLES), {"buffer_size": 0}, "buffer_size is 0"),
        (iter(SAMPLES), {}, "IterableDataset"),
    ],
)
def test_invalid_calls(dataset, options, message):
    with pytest.raises(VarlenError, match=message):
        build_loader(CFG, dataset, **options)


def test_a_recipe_with_no_size_fails_before_anything_is_read():
    dataset = Counting(SAMPLES)
    with pytest.raises(RecipeError, match="nothing says how large a batch is"):
        build_loader(recipe(), dataset)
    assert dataset.read == []


@pytest.mark.parametrize("source", [list, Stream])
def test_the_loader_keeps_no_batch_that_it_has_handed_over(source):
    batches = iter(build_loader(recipe(batch_size=2), source(numbered([3] * 60))))
    handed_over = [weakref.ref(next(batches)["ids"]) for _ in range(20)]
    assert not any(tensor() is not None for tensor in handed_over[1:-2])  # the first is the spare filler
