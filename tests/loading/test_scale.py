"""A rank's work on a sharded stream is counted, not timed, in simulated jobs of 8 to 1,024 ranks."""

import cProfile
import pstats
from collections import Counter

import datasets
import pytest
import torch.distributed as dist

from tests.sampling.helpers import recipe
from varlen import build_loader
from varlen.loading.channel import Channel
from varlen.loading.streams.ending import LongestPart, ShortestPart

WORLD_SIZES = (8, 64, 1024)
ROWS = 1000


def reading_work(world_size):
    """The rows that the last rank reads in an epoch of two shards for each rank, and varlen's calls for them."""
    read = Counter()

    def rows(shards):
        for shard in shards:
            read[shard] += ROWS
            yield from ({"ids": [1] * (1 + row % 50)} for row in range(ROWS))

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(2 * world_size))})
    loader = build_loader(recipe(batch_size=8), stream, sharded=True, rank=world_size - 1, world_size=world_size)
    with cProfile.Profile() as profile:
        samples = sum(batch.size for batch in loader)
    calls = sum(counts[1] for (path, _, _), counts in pstats.Stats(profile).stats.items() if "/varlen/" in path)
    return samples, read.total(), calls


@pytest.mark.filterwarnings("ignore:.*has no process group")
def test_what_a_rank_reads_and_does_is_flat():
    samples, read, calls = zip(*map(reading_work, WORLD_SIZES))
    assert samples == read == (2 * ROWS,) * 3
    assert 0 < max(calls) < 1.02 * min(calls)


class CountingChannel(Channel):
    requests = 0

    @property
    def store(self):
        channel, store = self, super().store

        class Counting:
            timeout = store.timeout

            def __getattr__(self, name):
                channel.requests += 1
                return getattr(store, name)

        return Counting()


def most_requests(make, world_size, own_batches):
    """The most requests to the store by any rank, and the epoch's batches. All ranks take each step in turn."""
    channels = [CountingChannel(f"scale {make}", rank, world_size) for rank in range(world_size)]
    ends = [make(channel) for channel in channels]
    for number in range(1, 1000):
        for rank, end in enumerate(ends):
            end.tell(number, own_batches(rank))
        (goes_on,) = {end.has_batch(number) for end in ends}
        if not goes_on:
            return max(channel.requests for channel in channels), number


@pytest.mark.parametrize(
    ("make", "batches"),
    [(lambda channel: LongestPart(channel, "0"), 23), (lambda channel: ShortestPart(channel, "0", False), 16)],
    ids=["repeat", "drop"],
)
def test_what_a_rank_asks_of_the_store_is_flat(make, batches, monkeypatch):
    monkeypatch.setattr("varlen.loading.channel.default_store", lambda store=dist.HashStore(): store)  # noqa: B008
    requests, steps = zip(*(most_requests(make, size, lambda rank: 16 + rank % 8) for size in WORLD_SIZES))
    assert steps == (batches,) * 3
    assert max(requests) <= min(min(requests) + 1, 4 * batches)
