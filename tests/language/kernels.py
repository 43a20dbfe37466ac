"""Flash and flex attention on a CPU. Only the kernels are ours: transformers decides what they are asked."""

import contextlib
from itertools import pairwise
from unittest import mock

import torch
from torch.nn import functional as F
from transformers import modeling_flash_attention_utils as flash


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Dense attention over `[rows, tokens, heads, size]`, with flash-attn's arguments."""
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    allowed = behind >= 0 if causal else torch.ones_like(behind, dtype=bool)
    if window_size[0] >= 0:
        allowed &= behind.abs() <= window_size[0]
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, allowed, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    """What the real kernel would leave unwritten, outside the boundaries or past the longest length, is NaN."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    out = torch.full_like(q, torch.nan)
    for (start, end), (first, last) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist())):
        if start < end <= start + max_seqlen_q and last <= first + max_seqlen_k:
            parts = q[None, start:end], k[None, first:last], v[None, first:last]
            out[start:end] = flash_attn_func(*parts, 0.0, softmax_scale, causal, window_size)[0]
    return out


@contextlib.contextmanager
def attention(model, kernel):
    """Run a model under `eager`, `sdpa`, `flex_attention` or `flash_attention_2`."""
    with_cache = [None] * hasattr(flash, "_flash_with_kvcache_fn")  # transformers 5.0 has no place for that kernel
    functions = (flash_attn_func, flash_attn_varlen_func, *with_cache, flash._pad_input, flash._unpad_input)
    before, model.config._attn_implementation = model.config._attn_implementation, kernel
    with (
        mock.patch.multiple(flash, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None),
        torch.compiler.set_stance("force_eager"),
    ):
        try:
            yield model
        finally:
            model.config._attn_implementation = before
