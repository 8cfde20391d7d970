"""Fused attention on compressed queries, keys and values."""

from typing import Any

import torch
from torch import Tensor

from blksprs import _checks
from blksprs._attention import attend
from blksprs._attention_plan import Grids, fill_attention_cache
from blksprs._cache import LayoutCache
from blksprs._entry import attention_operation, eager
from blksprs._tensor import BlksprsTensor


@attention_operation
def flash_attention(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sparsity_layout_bias: Tensor | None = None,
    layout_cache: LayoutCache | None = None,
    sparsity_layout_o: Tensor | None = None,
    causal_lengths: Tensor | None = None,
) -> BlksprsTensor:
    """`softmax(scale * q @ k.mT + bias) @ v` over the blocks of `attention_layout`. Autocast applies.

    The mask is True or 1 for the pairs to exclude, and `causal_lengths` keeps only `j <= i < length`. The
    result is in `sparsity_layout_o`, by default the product of the attention layout and that of v; a cache
    holds it under that name.
    """
    grids = {
        "attention": attention_layout,
        "q": sparsity_layout_q,
        "k": sparsity_layout_k,
        "v": sparsity_layout_v,
        "o": sparsity_layout_o,
        "mask": sparsity_layout_mask,
        "bias": sparsity_layout_bias,
    }
    return attend(
        q,
        k,
        v,
        grids,
        sparsity_block_size,
        layout_cache,
        scale=scale,
        mask=attention_mask,
        lengths=causal_lengths,
        bias=attention_bias,
    )


@eager
def flash_attention_build_layout_cache(
    attention_layout: Tensor,
    sparsity_layout_q: Tensor | None = None,
    sparsity_layout_k: Tensor | None = None,
    sparsity_layout_v: Tensor | None = None,
    n_seq_blocks_q: int | None = None,
    n_seq_blocks_k: int | None = None,
    n_head_blocks: int | None = None,
    sparsity_layout_o: Tensor | None = None,
    n_head_blocks_v: int | None = None,
    layout_cache: LayoutCache | None = None,
    sparsity_layout_mask: Tensor | None = None,
    sparsity_layout_bias: Tensor | None = None,
    sparsity_block_size: int | None = None,
) -> LayoutCache:
    """Fills the cache for any form of attention on the same layout objects, at any block size.

    The counts are only checked against the layouts.
    """
    grids = {
        "attention": attention_layout,
        "q": sparsity_layout_q,
        "k": sparsity_layout_k,
        "v": sparsity_layout_v,
        "o": sparsity_layout_o,
        "mask": sparsity_layout_mask,
        "bias": sparsity_layout_bias,
    }
    cache = {} if layout_cache is None else layout_cache
    fill_attention_cache(cache, grids)
    _check_count("n_seq_blocks_q", n_seq_blocks_q, grids, ("attention",), 1)
    _check_count("n_seq_blocks_k", n_seq_blocks_k, grids, ("attention",), 2)
    _check_count("n_head_blocks", n_head_blocks, grids, ("q", "k"), 2)
    _check_count("n_head_blocks_v", n_head_blocks_v, grids, ("v", "o"), 2)
    return cache


def _check_count(name: str, given: int | None, grids: Grids, roles: tuple[str, ...], axis: int) -> None:
    if given is None:
        return
    count = _checks.as_count(given, name, positive=False)
    for role in roles:
        grid = grids[role]
        if grid is not None and grid.shape[axis] != count:
            raise ValueError(
                f"{name} is {count}, expected {grid.shape[axis]} for the {role} layout of shape "
                f"{tuple(grid.shape)}"
            )


def flash_attention_warm_up(
    sparsity_block_size: int, head_dimension: int, dtype: torch.dtype, shapes: Any, **options: Any
) -> None:
    """Has nothing to do: the kernels are compiled ahead of time, and none is tuned at run time."""
