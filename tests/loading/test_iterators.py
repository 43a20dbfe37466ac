"""Each sample comes once, however iterators are interleaved and whatever a stream or one rank's read does."""

import itertools
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loading.helpers import Part, Resumable, as_ranks, parquet_stream, trained, who, write_parquet
from tests.sampling.helpers import WINDOWS, Counting, Stream, contents, flat, recipe, small_set
from varlen import VarlenError, build_loader, measure
from varlen.loading.failures import WorkerFailure, add_note

SAMPLES = small_set(40)
CFG = recipe(WINDOWS, batch_size=4)
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = write_parquet(tmp_path_factory.mktemp("parquet"), [SAMPLES[:25], SAMPLES[25:]])
    return {
        "list": lambda **options: build_loader(CFG, SAMPLES, **options),
        "stream": lambda **options: build_loader(CFG, Stream(SAMPLES), buffer_size=8, **options),
        "with a state": lambda **options: build_loader(CFG, Resumable(SAMPLES), buffer_size=8, **options),
        "datasets": lambda **options: build_loader(CFG, parquet_stream(folder), buffer_size=8, **options),
        "sharded": lambda **options: build_loader(CFG, Part(SAMPLES), buffer_size=8, sharded=True, **options),
    }


@settings(max_examples=40)
@given(
    source=st.sampled_from(["list", "stream", "with a state", "datasets", "sharded"]),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), max_size=8),
)
def test_each_iterator_gives_a_whole_epoch_under_any_interleaving(sources, source, moves):
    loader, passes = sources[source](), {}
    for which, count in moves:
        if count:
            iterator, batches = passes.setdefault(which, (iter(loader), []))
            batches += islice(iterator, count)
        else:
            passes.pop(which, None)
    for iterator, batches in passes.values():
        assert sorted(who([*batches, *iterator])) == list(range(40))


@pytest.mark.parametrize("source", ["list", "with a state", "sharded"])
@pytest.mark.parametrize("options", [{}, {**FORKED, "persistent_workers": True}])
def test_a_look_in_the_middle_of_a_pass_changes_neither_it_nor_its_state(sources, source, options):
    loader, undisturbed = sources[source](**options), sources[source](**options)
    looks = []
    for number, (batch, expected) in enumerate(zip(loader, undisturbed, strict=True)):
        if number == 3:
            list(islice(loader, 2))
        elif number == 5:
            looks.append(iter(loader))
            next(looks[0])
        assert contents([batch]) == contents([expected])
        assert loader.state_dict() == undisturbed.state_dict()
    assert contents(loader) == contents(undisturbed)


def test_an_iterator_that_is_left_lying_does_not_hold_the_state_back():
    loader = build_loader(CFG, SAMPLES)
    next(look := iter(loader))
    list(islice(loader, 6))
    assert loader.state_dict()["delivered"]["batches"] == 6
    look.close()
    assert loader.state_dict()["delivered"]["batches"] == 6


class Flawed(Counting):
    def __init__(self, at, flaw):
        super().__init__(SAMPLES)
        self.at, self.flaw = at, flaw

    def __getitem__(self, index):
        if index != self.at:
            return SAMPLES[index]
        self.at = None  # only the first read fails
        if self.flaw == "raises":
            raise OSError("the disk is gone")
        return None


@pytest.mark.filterwarnings("ignore:varlen has rejected", "ignore:varlen repeats")
@settings(max_examples=25)
@given(
    world_size=st.integers(2, 4),
    bad_rank=st.integers(0, 1),
    at=st.integers(0, 39),
    flaw=st.sampled_from(["none", "skipped", "raises", "measured"]),
)
def test_one_ranks_failed_read_gives_each_sample_once_or_an_error_on_every_rank(world_size, bad_rank, at, flaw):
    def work(rank, all_reduce):
        data, ranks = Flawed(at if rank == bad_rank else None, flaw), {"rank": rank, "world_size": world_size}
        if flaw == "measured":
            loader = build_loader(CFG, data, **ranks)
        else:
            read = (data[index] for index in range(40))
            loader = build_loader(
                CFG, Stream(filter(None, read) if flaw == "skipped" else read), buffer_size=8, **ranks
            )
        return who(trained(loader, all_reduce)), loader.stats().rejected

    ranks = as_ranks(world_size, work)
    if flaw != "measured" or any(isinstance(each, Exception) for each in ranks):
        assert all(isinstance(each, VarlenError | OSError) for each in ranks), ranks
    else:
        seen = flat(numbers for numbers, _ in ranks)
        assert set(seen) >= set(range(40)) - {at}
        assert len(set(seen)) == len(seen) == 40 - sum(rejected for _, rejected in ranks)


@pytest.mark.filterwarnings("ignore:.*rank 0 waited", "ignore:varlen repeats")
@pytest.mark.parametrize(("kind", "whole"), [("list", True), ("list", False), ("stream", True), ("sharded", False)])
def test_a_loader_that_one_rank_used_alone_does_not_upset_the_next(kind, whole, monkeypatch):
    def work(rank, all_reduce):
        def loader(samples):
            source = {"list": samples, "stream": Stream(samples), "sharded": Part(samples[rank::2])}[kind]
            return build_loader(CFG, source, rank=rank, world_size=2, sharded=kind == "sharded")

        if rank == 0:
            with monkeypatch.context() as patched:
                patched.setattr("varlen.loading.channel.PATIENCE", 0.05)
                list(islice(loader(SAMPLES[:30]), None if whole else 1))
        all_reduce()
        return who(trained(loader(SAMPLES), all_reduce))

    assert sorted(flat(as_ranks(2, work))) == list(range(40))


@dataclass
class Record:
    ids: list


def refilled(kind, samples=SAMPLES):
    array, plain, record = np.zeros(30, dtype=int), {"ids": []}, Record([])
    for sample in samples:
        ids = sample["ids"]
        array[: len(ids)] = record.ids[:] = ids
        plain["ids"] = ids
        yield {
            "dict": plain,
            "list": {"ids": record.ids},
            "object": record,
            "array": (array[: len(ids)],),
            "tensor": torch.from_numpy(array)[: len(ids)],
        }[kind]


@pytest.mark.parametrize("kind", ["dict", "list", "object", "array", "tensor"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_stream_may_refill_what_it_has_yielded(kind, sharded):
    loaders = [build_loader(CFG, Stream(samples), sharded=sharded) for samples in (refilled(kind), SAMPLES)]
    assert contents(loaders[0]) == contents(loaders[1])


@pytest.mark.parametrize("kind", ["dict", "list", "object", "array", "tensor"])
@pytest.mark.parametrize("cfg", [CFG, recipe({"length": {"policy": "split", "max": 8}}, batch_size=2)])
def test_a_data_set_may_refill_what_it_has_returned(kind, cfg):
    class Refilling(Counting):
        def __getitem__(self, index):
            order[:] = [SAMPLES[index]]
            return next(samples)

    order = []
    samples = refilled(kind, (order[0] for _ in itertools.count()))
    assert contents(build_loader(cfg, Refilling(SAMPLES))) == contents(build_loader(cfg, SAMPLES))


@pytest.mark.parametrize("good", [0, 5])
def test_an_endless_stream_of_rejects_is_an_error(good):
    stream = Stream(itertools.chain([{"ids": [1]}] * good, itertools.repeat({"ids": [1] * 9})))
    loader = build_loader(recipe({"length": {"source": "outlier", "max": 4}}, batch_size=4), stream)
    with pytest.raises(VarlenError, match=r"in a row.*too_long"):
        next(iter(loader))


class StatusError(Exception):
    def __init__(self, status, path):
        super().__init__(f"{status} for {path}")
        self.status = status


class Broken(Counting):
    def __getitem__(self, index):
        if index == 7:
            raise self.error
        return self.samples[index]


@pytest.mark.parametrize("options", [{}, FORKED])
@pytest.mark.parametrize("error", [lambda: FileNotFoundError(2, "gone", "7.wav"), lambda: StatusError(503, "7.wav")])
def test_a_data_sets_own_exception_comes_as_it_is_with_a_note_of_the_index(options, error):
    dataset = Broken(SAMPLES)
    dataset.error = error()
    with pytest.raises(type(dataset.error)) as raised:
        list(build_loader(CFG, dataset, lengths=[len(sample["ids"]) for sample in SAMPLES], **options))
    assert (str(raised.value), getattr(raised.value, "status", 503)) == (str(error()), 503)
    assert "sample 7" in raised.value.__notes__[0]
    assert not options or "in __getitem__" in str(raised.value.__cause__)


def test_a_streams_own_exception_has_a_note_of_the_place():
    dataset = Broken(SAMPLES)
    dataset.error = OSError("gone")
    with pytest.raises(OSError, match="gone") as raised:
        list(build_loader(CFG, Stream(dataset[index] for index in range(40)), **FORKED))
    assert "sample 7 of the stream" in raised.value.__notes__[0]


def test_assigning_a_collator_is_refused():
    with pytest.raises(VarlenError, match=r"collate_fn cannot be replaced.*build_sampler"):
        build_loader(CFG, SAMPLES).collate_fn = list


def test_a_note_is_printed_where_python_has_no_add_note():
    class OldError(OSError):
        add_note = property()

    add_note(error := OldError("gone"), "at sample 7")
    assert error.__notes__ == ["at sample 7"] and str(error.__cause__) == "at sample 7"


def test_an_exception_that_cannot_be_pickled_keeps_its_text():
    class LocalError(Exception):
        pass

    error = WorkerFailure(LocalError("gone")).exception()
    assert type(error) is RuntimeError and "LocalError: gone" in str(error)


@pytest.mark.parametrize("shared", [False, True], ids=["an array each", "one array"])
@pytest.mark.parametrize("batch_size", [2, 4])
def test_the_parts_of_a_mix_may_refill_what_they_have_returned(shared, batch_size):
    class Refilling(Counting):
        def __getitems__(self, indices):
            return [self._filled(self.samples[index]) for index in indices]

        def _filled(self, number):
            (ids := vars(self).setdefault("ids", np.zeros(3, int)))[:] = number
            return {"ids": ids} if number % 20 else None

    whole, shares = Refilling(range(80)), {"a": 0.25, "b": 0.25, "c": 0.25, "d": 0.25}
    parts = [torch.utils.data.Subset(whole, range(at, at + 20)) for at in range(0, 80, 20)]
    parts = parts if shared else [Refilling(part.indices) for part in parts]
    cfg = recipe(batch_size=batch_size, mix={"shares": shares}) | {"warn_drop_rate": None}
    for epoch in range(6):  # a loader that has once noticed the refilling would hide the fault
        (loader := build_loader(cfg, dict(zip(shares, parts)))).set_epoch(epoch)
        assert all(ids == [[index] * 3 for index in indices] for indices, ids in contents(loader))


def test_refilling_is_noticed_behind_a_skipped_sample():
    class Refilling(Counting):
        def __getitem__(self, index):
            self.read[:] = [index] * (index + 1)
            return {"ids": self.read} if index else None

    assert measure(recipe(), Refilling(range(5)))["ids"].tolist() == [0, 2, 3, 4, 5]
