"""Outer sums and differences of two batches of vectors."""

import torch
from torch import Tensor

import brickwork as bw
from blksprs import _checks
from blksprs._entry import operation
from blksprs._operands import check_alike, read_data, read_layouts
from blksprs._tensor import BlksprsTensor, compressed
from brickwork._autocast import autocast


@operation
def broadcast_add(
    x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int
) -> BlksprsTensor:
    """`x[b, i] + y[b, j]` in the blocks of the layout. Autocast applies, and bools add as OR."""
    x, y, layout = _read_arguments(x, y, sparsity_layout_output, sparsity_block_size)
    return compressed(bw.outer_add(x, y, layout).values)


@operation
def broadcast_sub(
    x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int
) -> BlksprsTensor:
    """`x[b, i] - y[b, j]` in the blocks of the layout. Autocast applies."""
    x, y, layout = _read_arguments(x, y, sparsity_layout_output, sparsity_block_size)
    if x.dtype == torch.bool:
        raise ValueError("Subtraction does not support bool tensors")
    return compressed(bw.outer_add(x, -y, layout).values)


def _read_arguments(x: Tensor, y: Tensor, grid: Tensor, block_size: int) -> tuple[Tensor, Tensor, bw.Layout]:
    x, y = autocast(read_data(x, rank=2)), autocast(read_data(y, rank=2))
    check_alike(x, y)
    (layout,) = read_layouts((grid,), block_size, x.device)
    if len(x) != len(y):
        raise ValueError(f"Tensors must have the same batch dimension, got {len(x)} and {len(y)}")
    _checks.check_dense((*x.shape, y.shape[1]), grid.shape, block_size)
    return x, y, layout
