"""Layouts of given data, and of matrix products."""

import torch
from torch import Tensor

from blksprs import _checks
from blksprs._entry import eager, operation
from blksprs._operands import read_data, read_layouts, read_sparse
from blksprs._tensor import plain
from brickwork import Layout


@operation
def build_sparsity_layout(x: Tensor, sparsity_block_size: int) -> Tensor:
    """The blocks of the dense `x` that hold anything but zero. NaN counts."""
    return Layout.from_dense(_read_dense(x, sparsity_block_size), sparsity_block_size).grid


@eager
def build_sparsity_layout_full(x: Tensor, sparsity_block_size: int) -> Tensor:
    """Every block of the dense `x`."""
    x = _read_dense(x, sparsity_block_size)
    batch, rows, cols = x.shape
    return x.new_ones(batch, rows // sparsity_block_size, cols // sparsity_block_size, dtype=torch.bool)


@operation
def build_sparsity_layout_adaption(
    x: Tensor, sparsity_layout_from: Tensor, sparsity_block_size_from: int, sparsity_block_size_to: int
) -> Tensor:
    """The blocks of the new size in which the compressed `x` holds anything but zero."""
    _checks.check_block_size(sparsity_block_size_to)
    source = read_sparse(x, sparsity_layout_from, sparsity_block_size_from)
    return Layout.from_values(source, sparsity_block_size_to).grid


@eager
def build_sparsity_layout_matmul(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks of a product to which a pair of stored blocks contributes."""
    x, y = _read_factors(sparsity_layout_x, sparsity_layout_y)
    return (x @ y).grid


@eager
def build_sparsity_layout_matmul_fast(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks of a product whose row of x and column of y both hold a block."""
    x, y = _read_factors(sparsity_layout_x, sparsity_layout_y)
    return x.grid.any(2, keepdim=True) & y.grid.any(1, keepdim=True)


@eager
def build_sparsity_layout_matmul_outer(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks of a product whose row of x or column of y holds a block."""
    x, y = _read_factors(sparsity_layout_x, sparsity_layout_y)
    return x.grid.any(2, keepdim=True) | y.grid.any(1, keepdim=True)


def _read_dense(x: Tensor, block_size: int) -> Tensor:
    x = read_data(x)
    _checks.check_block_size(block_size)
    _checks.check_whole_blocks(x.shape, block_size)
    return x


def _read_factors(x_grid: Tensor, y_grid: Tensor) -> list[Layout]:
    layouts = read_layouts((x_grid, y_grid), _checks.MIN_BLOCK_SIZE, plain(x_grid).device)
    _checks.check_product(x_grid.shape, y_grid.shape)
    return layouts
