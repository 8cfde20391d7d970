"""From the caller's tensors to checked brickwork operands. A grid is the tensor form of a layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blksprs import _checks, _switches
from blksprs._checks import SUPPORTED, Dtypes
from blksprs._tensor import plain
from brickwork import BlockTensor, Layout


def read_data(tensor: Tensor, dtypes: Dtypes = SUPPORTED, rank: int = 3) -> Tensor:
    """`tensor` as a plain one. Its strides stay, since brickwork takes any."""
    # Here and below, the conditions in front of a check only save the time of calling it.
    if type(tensor) is not Tensor:
        tensor = plain(tensor)
    if _switches.validation:
        if tensor.ndim != rank or tensor.dtype not in dtypes.members:
            _checks.check_rank(tensor, rank)
            _checks.check_dtype(tensor, dtypes)
        if not _switches.contiguous:
            _checks.check_contiguous(tensor)
    return tensor


def check_alike(first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype or first.device != second.device:
        _checks.check_same_dtype((first, second))
        _checks.check_on_device((second,), first.device)


def read_layouts(grids: Sequence[Tensor], block_size: int, device: torch.device) -> list[Layout]:
    """The layouts of grids that must be on `device`. Waits for it once."""
    _checks.check_block_size(block_size)
    for grid in grids:
        if type(grid) is not Tensor or grid.ndim != 3 or grid.device != device:
            return _read_unusual_layouts(grids, block_size, device)
    try:
        return Layout._from_grids(grids, block_size)
    except ValueError:
        pass
    return _read_unusual_layouts(grids, block_size, device)


def _read_unusual_layouts(grids: Sequence[Tensor], block_size: int, device: torch.device) -> list[Layout]:
    """Finds what is wrong, if anything, in the order and the words of blksprs."""
    grids = [plain(grid) for grid in grids]
    _checks.check_on_device(grids, device)
    if not _switches.validation:
        grids = [grid != 0 for grid in grids]
    for grid in grids:
        _checks.check_grid(grid)
    return Layout._from_grids(grids, block_size)


def check_values(values: Tensor, layout: Layout, name: str = "x") -> None:
    if values.shape != layout._values_shape:
        _checks.check_blocks(name, values.shape, layout.nnz, layout.block_size)


def join(values: Tensor, layout: Layout, name: str = "x") -> BlockTensor:
    check_values(values, layout, name)
    return BlockTensor._wrap(values, layout)


def read_sparse(
    values: Tensor, grid: Tensor, block_size: int, dtypes: Dtypes = SUPPORTED, name: str = "x"
) -> BlockTensor:
    """A compressed argument of an operation that takes no cache."""
    values = read_data(values, dtypes)
    return join(values, read_layouts((grid,), block_size, values.device)[0], name)


def regrid(layout: Layout, shape: tuple[int, ...], block_size: int) -> Layout:
    """The same grid over another shape in elements. The index knows only the grid, so it is shared."""
    return Layout._from_parts(
        (layout._masks, layout._entries, shape, block_size, layout._source_batch, layout._swapped)
    )


def occupied_rows(layout: Layout) -> tuple[Tensor, Tensor]:
    """The grid `[batch, block_rows, 1]` of the block rows that hold a block, and their flat positions."""
    grid = layout.grid.any(-1, keepdim=True)
    return grid, grid.flatten().nonzero().flatten()
