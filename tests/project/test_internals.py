"""One test for each use of another library's private parts, so that a change there fails by name."""

import torch

from varlen._util import internals


def test_torch_tensor_length():
    assert [internals.tensor_length(torch.zeros(shape)) for shape in ((3, 2), (0,), ())] == [3, 0, 0]


def test_torch_new_shared_storage():
    storage = internals.new_shared_storage(16)
    assert storage.is_shared()
    assert storage.tolist() == [0] * 16
