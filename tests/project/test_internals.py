"""One test for each use of another library's private parts, so that a change there fails by name."""

import subprocess
import sys

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from varlen._util import internals
from varlen._util.internals import StreamStages


def test_torch_tensor_length():
    assert [internals.tensor_length(torch.zeros(shape)) for shape in ((3, 2), (0,), ())] == [3, 0, 0]


def test_torch_new_shared_storage():
    storage = internals.new_shared_storage(16)
    assert storage.is_shared()
    assert storage.tolist() == [0] * 16


def test_torch_default_store():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert [internals.default_store().add("key", 2) for _ in range(2)] == [2, 4]
    finally:
        torch.distributed.destroy_process_group()


def test_torch_worker_info_as():
    with internals.worker_info_as("another"):
        assert get_worker_info() == "another"
    assert get_worker_info() is None


def replaced_dataset(_):
    internals.replace_worker_dataset("another")
    return get_worker_info().dataset


def test_torch_replace_worker_dataset():
    assert list(DataLoader([0], num_workers=1, collate_fn=replaced_dataset)) == ["another"]


def test_torch_start_iterator():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    first = internals.start_iterator(loader, None, dataset=[7])
    assert (list(first), loader.dataset) == ([7], [0])
    assert internals.start_iterator(loader, first) is first
    first._shutdown_workers()
    assert internals.start_iterator(loader, first) is not first


@pytest.mark.parametrize("tqdm", ["", "sys.modules['tqdm'] = None"])
def test_torch_progress_bar(tqdm):
    code = f"""import sys; {tqdm}
from varlen._util.internals import progress_bar
with progress_bar("Measuring", 8) as bar: bar.update(8)"""
    assert "100" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr


def test_datasets_dataset_fingerprint():
    one, two = (datasets.Dataset.from_dict({"x": [value]}) for value in (1, 2))
    seen = {internals.dataset_fingerprint(each) for each in (one, two, [])}
    one.set_transform(dict)
    assert len({*seen, internals.dataset_fingerprint(one)}) == 4


def test_datasets_dataset_order():
    dataset = datasets.Dataset.from_dict({"x": [0, 1, 2]})
    assert internals.dataset_order(dataset) is None
    assert internals.dataset_order(dataset.select([2, 0])).tolist() == [2, 0]


def test_datasets_decoded_columns():
    features = datasets.Features(x=datasets.Value("int64"), y=[datasets.Image()], z=datasets.Image(decode=False))
    assert internals.decoded_columns(datasets.Dataset.from_dict({"x": [], "y": [], "z": []}, features)) == {"y"}


def test_transformers_predicted_picture_tokens():
    from transformers import AutoProcessor, __version__

    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    count = 863 if __version__.startswith("5.0.") else 13 * 64  # 5.0 also counts the tokens between tiles
    assert internals.predicted_picture_tokens(processor, (40, 30)) == (count, (13, 4, 3))
    assert internals.predicted_picture_tokens(object(), (40, 30)) == (None, None)


def stream():
    from datasets import Dataset

    return Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=4)


def split(stream):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, 1, 2)


def values(stream):
    return [row["x"] for row in stream]


def test_datasets_stream_kinds():
    changed = stream().shuffle(seed=0).skip(1).take(3).map(lambda row, _: row, with_indices=True)
    assert {"Take", "Skip", "BufferShuffled", "Counting"} <= StreamStages(changed).kinds - StreamStages(stream()).kinds


def test_datasets_stream_shard_lists():
    assert len(StreamStages(stream().map(dict)).shard_lists()["shards"]) == stream().num_shards


def test_datasets_stream_with_shards():
    original = stream().map(dict)
    assert values(StreamStages(original).with_shards([1])) == values(stream().shard(stream().num_shards, 1))
    assert values(original) == list(range(8))


def test_datasets_stream_generators():
    draws = [StreamStages(stream().shuffle(seed=seed).map(dict)).generators[0].random() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]


def test_datasets_stream_split():
    assert [StreamStages(each).split for each in (stream(), split(stream()))] == [None, (1, 2)]


def test_datasets_stream_counts_rows_after_split():
    assert StreamStages(split(stream()).take(2)).counts_rows_after_split
    assert not StreamStages(split(stream().take(2))).counts_rows_after_split


def test_datasets_stream_copy():
    original = split(stream().map(dict))
    kept, undone = (StreamStages(original).copy(keep) for keep in (True, False))
    assert (values(kept), values(undone)) == (values(original), list(range(8)))
    kept.set_epoch(3)
    assert (kept.epoch, original.epoch) == (3, 0)


def test_datasets_stream_with_shards_shuffled():
    import numpy as np

    shuffled = values(StreamStages(stream()).with_shards_shuffled(np.random.default_rng(0)))
    assert shuffled != sorted(shuffled) == list(range(8))
    assert shuffled[1::2] == [first + 1 for first in shuffled[::2]]


def test_datasets_stream_every_nth():
    assert values(StreamStages(stream()).every_nth(3, 1)) == [1, 4, 7]


def test_datasets_stream_format():
    assert [StreamStages(each).format for each in (stream(), stream().with_format("torch"))] == [None, "torch"]


def test_datasets_stream_has_tables():
    assert StreamStages(stream()).has_tables and not StreamStages(stream().map(dict)).has_tables


def test_datasets_stream_tables():
    first, second = stream(), stream()
    assert next(StreamStages(first).tables(3))["x"].to_pylist() == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    assert [table["x"].to_pylist() for table in StreamStages(second).tables(3)] == [[3, 4, 5], [6, 7]]
