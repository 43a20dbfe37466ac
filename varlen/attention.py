"""A flex-attention block mask from `segments`. It holds a closure, so it is built in the training process."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from varlen.errors import VarlenError, brief

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def block_mask(segments: torch.Tensor, *, causal: bool = False, block_size: int = 128) -> BlockMask:
    """The mask for `flex_attention` that the `attention` output would be, on the device of `segments`.

    A query sees the keys of its own sample, and one on padding sees itself.

    Args:
        segments: the `[B, T]` output `segments` of a field, padded or packed.
        causal: a query sees no later key.
    """
    if not isinstance(segments, torch.Tensor) or segments.ndim != 2 or segments.is_floating_point():
        raise VarlenError(f"block_mask: found {brief(segments)}; expected a field's segments, [B, T] integers")
    from torch.nn.attention.flex_attention import create_block_mask

    rows, width = segments.shape
    # Kernels work on whole blocks, and may ask about steps past the end.
    padded = torch.nn.functional.pad(segments, (0, -width % block_size))

    def allowed(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        together = (padded[row, query] == padded[row, key]) & (padded[row, query] > 0)
        return ((together & (key <= query)) if causal else together) | (query == key)

    return create_block_mask(allowed, rows, None, width, width, device=segments.device, BLOCK_SIZE=block_size)
