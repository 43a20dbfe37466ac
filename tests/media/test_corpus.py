import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.loading.helpers import FRESH
from varlen import TokenWindows, VarlenError, split_tail


def items(windows):
    return [(x.tolist(), y.tolist(), index) for x, y, index in windows]


@pytest.fixture
def mapped(tmp_path):
    """Ids 0 to 65535 over and over, behind a header of six bytes."""
    np.arange(-3, 1_000_000).astype(np.uint16).tofile(tmp_path / "ids.bin")
    return np.memmap(tmp_path / "ids.bin", np.uint16, "r", offset=6)


@pytest.mark.parametrize("container", [list, tuple, bytes, np.array, torch.tensor])
def test_the_last_window_is_not_lost(container):
    windows = TokenWindows(container(range(10)), 4)
    assert len(windows) == 6
    assert items([windows[0], windows[-1]]) == [([0, 1, 2, 3], [1, 2, 3, 4], 0), ([5, 6, 7, 8], [6, 7, 8, 9], 5)]


@pytest.mark.parametrize("stride", [1, 2, 3, 7])
@pytest.mark.parametrize("block", [1, 3, 4])
def test_every_full_window_and_no_other(block, stride):
    for count in range(14):
        ids = list(range(count))
        starts = [start for start in ids[::stride] if start + block < count]
        expected = [(ids[s : s + block], ids[s + 1 : s + block + 1], s // stride) for s in starts]
        windows = TokenWindows(ids, block, stride)
        assert (len(windows), items(windows)) == (len(expected), expected)


def test_items_are_exact_int64_and_share_no_memory(mapped):
    x, y, _ = TokenWindows(mapped, 2)[65534]
    assert (x.dtype, x.tolist(), y.tolist()) == (torch.int64, [65534, 65535], [65535, 0])
    ids = np.arange(4)
    x, y, _ = TokenWindows(ids, 3)[0]
    x += 100
    assert (ids.tolist(), y.tolist()) == ([0, 1, 2, 3], [1, 2, 3])


@pytest.mark.parametrize(
    "view", [lambda ids: ids, lambda ids: split_tail(ids, 0.5)[1], lambda ids: np.asarray(ids)[900_000:5:-2]]
)
def test_a_memory_map_is_neither_read_nor_pickled(mapped, view):
    tracemalloc.start()
    copy = pickle.loads(pickle.dumps(TokenWindows(view(mapped), 8)))
    copy = pickle.loads(pickle.dumps(copy))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 90_000 + io.DEFAULT_BUFFER_SIZE  # opening the file takes one buffer
    assert copy[0][0].tolist() == view(mapped)[:8].tolist()
    assert copy[-1][1].tolist() == view(mapped)[-8:].tolist()


def test_a_map_that_its_file_does_not_match_is_copied(mapped, tmp_path):
    private = np.memmap(tmp_path / "ids.bin", np.uint16, "c", shape=4)
    private[0] = 7
    assert pickle.loads(pickle.dumps(TokenWindows(private, 1)))[0][0].tolist() == [7]
    pickled = pickle.dumps(TokenWindows(mapped, 1))
    (tmp_path / "ids.bin").unlink()
    assert pickle.loads(pickle.dumps(TokenWindows(mapped[5:9], 1)))[0][0].tolist() == [5]
    with pytest.raises(VarlenError, match=r"ids\.bin"):
        pickle.loads(pickled)


def test_a_spawned_worker_reads_the_same_windows(mapped):
    windows = TokenWindows(split_tail(mapped)[1], 4, stride=40_000)
    loader = DataLoader(windows, batch_size=None, num_workers=1, multiprocessing_context=FRESH)
    assert items(loader) == items(windows)


@pytest.mark.parametrize(("count", "ratio", "tail"), [(10, 0.1, 1), (10, 0.9, 9), (5, 0.1, 1), (9, 0, 0), (9, 1, 9)])
def test_split_tail(count, ratio, tail):
    ids = list(range(count))
    assert split_tail(ids, ratio) == (ids[: count - tail], ids[count - tail :])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: TokenWindows([1, 2], 0), "block_size"),
        (lambda: TokenWindows([1, 2], 1.5), "block_size"),
        (lambda: TokenWindows([1, 2], 1, stride=-1), "stride"),
        (lambda: TokenWindows("To be", 1), "tokenize"),
        (lambda: TokenWindows([1.5, 2], 1), "float64"),
        (lambda: TokenWindows([[1, 2]], 1), "shape"),
        (lambda: TokenWindows([[1, 2], [3]], 1), "flat"),
        (lambda: TokenWindows(np.ma.masked_equal([1, 0, 2], 0), 1), "masked"),
        (lambda: split_tail([1, 2], 10), "ratio"),
        (lambda: split_tail([1, 2], float("nan")), "ratio"),
    ],
)
def test_invalid_calls(call, words):
    with pytest.raises(VarlenError, match=words):
        call()
