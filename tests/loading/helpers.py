"""Shards on disk, and ranks as processes or as threads that share one store."""

import io
import multiprocessing.connection
import os
import runpy
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice, pairwise
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from tests.sampling.helpers import Stream
from varlen.loading import channel
from varlen.loading.ranks import Ranks

# Its processes are sent pickles as spawned ones are, but the large libraries are imported once for all of them.
FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(["torch", "torch._dynamo", "datasets", "transformers.trainer", "pytest", "varlen.loading"])


def run_ranks(module, *arguments, processes=2):
    """Run a module of the tests in a process for each rank, on the loopback interface alone. Gives the exit codes.

    If one fails, the others are stopped, as under torchrun.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = [
        FRESH.Process(target=_rank, args=(module, arguments, rank, processes, store.port)) for rank in range(processes)
    ]
    try:
        for process in ranks:
            process.start()
        while (running := [each.sentinel for each in ranks if each.is_alive()]) and not any(
            each.exitcode for each in ranks
        ):
            multiprocessing.connection.wait(running, 1)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def _rank(module, arguments, rank, world_size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(
        TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="0")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


def who(batches):
    """The samples' own numbers, which need not be their places in a stream."""
    return [int(sample[0]) // 1000 for batch in batches for sample in batch.unpad("ids")]


def cut(samples, sizes):
    return [samples[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def write_parquet(folder, shards, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number, samples in enumerate(shards):
        pq.write_table(pa.Table.from_pylist(samples), folder / f"{number:04}.parquet", **options)
    return folder


def parquet_stream(folder):
    from datasets.io.parquet import ParquetDatasetReader  # as load_dataset does it, with no request to a hub

    paths = sorted(map(str, folder.glob("*.parquet")))
    return ParquetDatasetReader(paths, cache_dir=str(folder / "cache"), streaming=True).read()


def write_tars(folder, shards):
    folder.mkdir(parents=True, exist_ok=True)
    for number, samples in enumerate(shards):
        with tarfile.open(folder / f"{number:04}.tar", "w") as tar:
            for at, sample in enumerate(samples):
                np.save(data := io.BytesIO(), np.array(sample["ids"]))
                member = tarfile.TarInfo(f"{number}-{at}.npy")
                member.size = data.tell()
                tar.addfile(member, io.BytesIO(data.getvalue()))
    return folder


def tar_stream(folder, **options):
    import webdataset

    options = {"shardshuffle": 10, "detshuffle": True, "seed": 0, "nodesplitter": webdataset.split_by_node, **options}
    return webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), **options).decode().rename(ids="npy")


class Part(IterableDataset):
    """One rank's samples, which it splits among its workers."""

    def __init__(self, samples):
        self.samples, self.read = samples, 0

    def __iter__(self):
        info = get_worker_info()
        for sample in islice(self.samples, info.id, None, info.num_workers) if info else self.samples:
            self.read += 1
            yield sample


class Resumable(Stream):
    at = 0

    def __iter__(self):
        while self.at < len(self.samples):
            self.at, self.read = self.at + 1, self.read + 1
            yield self.samples[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def as_ranks(world_size, work, store=None):
    """What `work(rank, all_reduce)` returns or raises in a thread for each rank. `all_reduce` waits for all."""
    store, barrier = store or dist.HashStore(), threading.Barrier(world_size, timeout=60)

    def run(rank):
        try:
            return work(rank, barrier.wait)
        except Exception as error:
            return error

    with (
        mock.patch.object(channel, "default_store", lambda: store),
        mock.patch.object(channel, "_OPENED", channel.Counter()),
        mock.patch("varlen.loading.ranks._UNANSWERED", {}),
        mock.patch.object(Ranks, "connected", property(lambda ranks: ranks.current().world_size > 1)),
        ThreadPoolExecutor(world_size) as pool,
    ):
        return list(pool.map(run, range(world_size)))


def trained(loader, all_reduce):
    """A pass in which the ranks wait for each other at every batch, as under DDP."""
    for batch in loader:
        all_reduce()
        yield batch
