"""Every use of another library's private parts. Each has a test of its name in `tests/project/test_internals.py`."""

from __future__ import annotations

from collections.abc import Callable

import torch

tensor_length: Callable[[torch.Tensor], int] = torch._C.TensorBase.__len__  # type: ignore[attr-defined]
"""`len(tensor)` without its detour through Python, in a fifth of the time. A tensor with no axis gives 0."""


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """`size` zero bytes that start out in shared memory, as `default_collate` gets them in a worker."""
    return torch.UntypedStorage._new_shared(size)
