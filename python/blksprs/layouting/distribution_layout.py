"""The layout that a gather reads or a scatter writes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blksprs import _checks, _switches
from blksprs._checks import INDICES, INTEGERS
from blksprs._entry import operation
from blksprs._operands import read_sparse
from brickwork import BlockTensor, Layout


@operation
def build_distribution_layout(
    indices: Tensor,
    sparsity_layout_indices: Tensor,
    dim: int,
    size_target: Sequence[int],
    sparsity_block_size: int,
) -> Tensor:
    """The blocks of a dense tensor of shape `size_target` that the stored indices address along `dim`."""
    index = read_sparse(indices, sparsity_layout_indices, sparsity_block_size, INTEGERS, "indices")
    axis = _checks.as_axis(dim)
    shape = _checks.as_counts(size_target, 3, "size_target", positive=False)
    _checks.check_whole_blocks(shape, sparsity_block_size)
    _checks.check_index_extent(index.shape, shape, axis)
    if not _switches.validation:
        return _grid_without_strays(index, axis, shape)
    if index.dtype not in INDICES.members:
        index = index.to(torch.int32)
    return Layout.from_indices(index, axis, shape).grid


def _grid_without_strays(index: BlockTensor, axis: int, shape: tuple[int, ...]) -> Tensor:
    """Sends indices out of range to one more line of blocks, and cuts that off."""
    size = shape[axis]
    index = index.to(torch.int64).map(lambda values: values.masked_fill((values < 0) | (values > size), size))
    grid = Layout.from_indices(index, axis, (*shape[:axis], size + 1, *shape[axis + 1 :])).grid
    return grid.narrow(axis, 0, grid.shape[axis] - 1).contiguous()
