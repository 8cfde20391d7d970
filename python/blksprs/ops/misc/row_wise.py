"""One value per row. Such columns cover only the block rows that hold a block."""

import math

import torch.nn.functional as F
from torch import Tensor

import brickwork as bw
from blksprs._checks import FLOATS
from blksprs._entry import operation
from blksprs._operands import check_alike, occupied_rows, read_data, read_sparse
from blksprs._tensor import BlksprsTensor, compressed


@operation
def row_wise_sum(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False
) -> tuple[Tensor, Tensor]:
    """The sums of the stored elements of each row, and their layout `[batch, block_rows, 1]`.

    The sums are column 0 of blocks of zeros, or with `flag_slice_only` just that column.
    """
    sparse = read_sparse(x, sparsity_layout, sparsity_block_size, FLOATS)
    return _pack_column(bw.sum(sparse, -1), sparse.layout, 0, flag_slice_only)


@operation
def row_wise_max(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False
) -> tuple[Tensor, Tensor]:
    """As `row_wise_sum`, for maxima in blocks of -inf."""
    sparse = read_sparse(x, sparsity_layout, sparsity_block_size, FLOATS)
    return _pack_column(bw.amax(sparse, -1), sparse.layout, -math.inf, flag_slice_only)


@operation
def row_wise_add(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> BlksprsTensor:
    """Adds to each stored element the value of its row in `y`, which has either form of `row_wise_sum`."""
    sparse = read_sparse(x, sparsity_layout_x, sparsity_block_size, FLOATS)
    return compressed((sparse + _unpack_column(y, sparse)).values)


@operation
def row_wise_sub(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> BlksprsTensor:
    """As `row_wise_add`, but subtracts."""
    sparse = read_sparse(x, sparsity_layout_x, sparsity_block_size, FLOATS)
    return compressed((sparse - _unpack_column(y, sparse)).values)


def _pack_column(dense: Tensor, layout: bw.Layout, fill: float, slice_only: bool) -> tuple[Tensor, Tensor]:
    grid, rows = occupied_rows(layout)
    column = dense.reshape(grid.numel(), layout.block_size, 1).index_select(0, rows)
    return column if slice_only else compressed(F.pad(column, (0, layout.block_size - 1), value=fill)), grid


def _unpack_column(packed: Tensor, sparse: bw.BlockTensor) -> Tensor:
    packed = read_data(packed, FLOATS)
    check_alike(sparse.values, packed)
    grid, rows = occupied_rows(sparse.layout)
    size = sparse.layout.block_size
    shapes = (len(rows), size, 1), (len(rows), size, size)
    if packed.shape not in shapes:
        raise ValueError(
            f"Row-wise operand y has shape {tuple(packed.shape)}, expected {shapes[0]} or {shapes[1]}"
        )
    column = packed.new_zeros(grid.numel(), size).index_copy_(0, rows, packed[..., 0])
    return column.view(*sparse.shape[:2], 1)
