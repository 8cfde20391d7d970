"""Gather and scatter. Indices are element coordinates, and batch numbers on axis 0."""

from typing import Any, NoReturn

import torch
from torch import Tensor

import brickwork as bw
from blksprs import _checks, _switches
from blksprs._cache import LayoutCache, fill_cache, plain_plan, plan_for
from blksprs._checks import INDICES
from blksprs._entry import eager, operation
from blksprs._operands import join, read_data
from blksprs._tensor import BlksprsTensor, compressed

_UNSUMMABLE = (torch.bool, torch.uint8, torch.int8, torch.int16)


@operation
def gather(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_idx: Tensor,
    sparsity_block_size: int,
    layout_cache: LayoutCache | None = None,
) -> BlksprsTensor:
    """`torch.gather` of the dense tensors, in the layout of `idx`. Absent blocks read as 0."""
    src, idx, axis = _read_arguments(src, idx, dim)
    grids = (sparsity_layout_src, sparsity_layout_idx)
    layout, index_layout = plan_for(
        layout_cache, "gather", plain_plan, src.device, sparsity_block_size, grids
    ).layouts
    source, index = join(src, layout, "src"), join(idx, index_layout, "idx")
    _checks.check_index_extent(index_layout._shape, layout._shape, axis)
    return compressed(bw.gather(source, axis, index, check_indices=_switches.validation).values)


@operation
def scatter_reduce(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    reduce_op: str = "sum",
    layout_cache: LayoutCache | None = None,
) -> BlksprsTensor:
    """Sends the stored elements into zeros in the target layout. `idx` has the layout of `src`.

    `reduce_op` is "sum", or "none" to let one writer win, which has no gradient. What is sent to an absent
    block is lost.
    """
    src, idx, axis = _read_arguments(src, idx, dim)
    if reduce_op not in ("sum", "none"):
        raise ValueError(f"Reduction operation {reduce_op!r} is not supported: reduce_op is 'sum' or 'none'")
    if reduce_op == "sum" and src.dtype in _UNSUMMABLE:
        raise ValueError(f"Reduction operation 'sum' does not support {src.dtype}")
    grids = (sparsity_layout_src, sparsity_layout_tgt)
    plan = plan_for(layout_cache, "scatter_reduce", plain_plan, src.device, sparsity_block_size, grids)
    layout, target = plan.layouts
    source, index = join(src, layout, "src"), join(idx, layout, "idx")
    _checks.check_index_extent(layout._shape, target._shape, axis)
    if reduce_op == "none":
        return compressed(_Overwrite.apply(src, axis, index, target))
    return compressed(bw.scatter(source, axis, index, target, check_indices=_switches.validation).values)


@operation
def scatter(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    layout_cache: LayoutCache | None = None,
) -> BlksprsTensor:
    """`scatter_reduce` with `reduce_op="none"`."""
    return scatter_reduce(
        src,
        sparsity_layout_src,
        dim,
        idx,
        sparsity_layout_tgt,
        sparsity_block_size,
        "none",
        layout_cache=layout_cache,
    )


def _read_arguments(src: Tensor, idx: Tensor, dim: int) -> tuple[Tensor, Tensor, int]:
    src, idx = read_data(src), read_data(idx, INDICES)
    _checks.check_on_device((idx,), src.device)
    return src, idx, _checks.as_axis(dim)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, values: Tensor, axis: int, index: bw.BlockTensor, target: bw.Layout) -> Tensor:
        source = join(values, index.layout)
        return bw.scatter(source, axis, index, target, "overwrite", check_indices=_switches.validation).values

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> NoReturn:
        raise ValueError("Reduction operation 'none' does not support a backward pass: use reduce_op='sum'")


@eager
def gather_build_layout_cache(
    layout_cache: LayoutCache | None, sparsity_layout_src: Tensor, sparsity_layout_idx: Tensor
) -> LayoutCache:
    """Prepares `gather` for these layouts, in `layout_cache` or a new one."""
    return fill_cache(layout_cache, "gather", plain_plan, (sparsity_layout_src, sparsity_layout_idx))


@eager
def scatter_reduce_build_layout_cache(
    layout_cache: LayoutCache | None, sparsity_layout_src: Tensor, sparsity_layout_tgt: Tensor
) -> LayoutCache:
    """Prepares `scatter_reduce` for these layouts, in `layout_cache` or a new one."""
    return fill_cache(layout_cache, "scatter_reduce", plain_plan, (sparsity_layout_src, sparsity_layout_tgt))
