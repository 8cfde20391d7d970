"""Grids, and references made with PyTorch alone."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import brickwork as bw


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_grid(kind: str, shape: tuple[int, int, int], density: float, device: torch.device) -> Tensor:
    """A bool grid `[batch, rows, cols]` with about `density` of its cells set."""
    batch, rows, cols = shape
    row, col = torch.arange(rows, device=device)[:, None], torch.arange(cols, device=device)
    if kind in ("banded", "arrow", "grouped"):
        kept = (row - col).abs() <= density * cols / 2
        if kind == "arrow":
            # The first rows and columns are full, as those of global tokens are.
            kept |= (128 * row < rows) | (128 * col < cols)
        if kind == "grouped":
            # Each group of rows has columns of its own, and the later groups have more rows.
            groups = round(1 / density)
            kept = groups * row**2 // rows**2 == groups * col // cols
        return kept.expand(batch, -1, -1).contiguous()
    chance = torch.full((rows, 1), density, device=device)
    if kind == "skewed":
        # One row in 16 is full, and the others share the rest.
        chance = torch.where(row % 16 == 0, 1.0, (16 * density - 1) / 15)
    return torch.rand(shape, device=device) < chance


def listed(grid: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count, and its columns with the stored ones first."""
    columns = grid.int().argsort(dim=-1, descending=True, stable=True)
    return grid.sum(-1, dtype=torch.int32).contiguous(), columns.int().contiguous()


def _by_blocks(dense: Tensor, block_size: int) -> Tensor:
    return dense.unflatten(2, (-1, block_size)).unflatten(1, (-1, block_size)).transpose(2, 3)


def blocks_of(dense: Tensor, grid: Tensor, block_size: int) -> Tensor:
    return _by_blocks(dense, block_size)[grid].contiguous()


def dense_of(blocks: Tensor, grid: Tensor) -> Tensor:
    batch, rows, cols = grid.shape
    size = blocks.shape[-1]
    dense = blocks.new_zeros(batch, rows * size, cols * size)
    _by_blocks(dense, size)[grid] = blocks
    return dense


def fill_absent(dense: Tensor, grid: Tensor, block_size: int, value: float = 0) -> Tensor:
    """Changes `dense` in place."""
    _by_blocks(dense, block_size).masked_fill_(~grid[..., None, None], value)
    return dense


def blksprs_ops() -> Any:
    """The operations of the Triton library, with its validation off. Only its own process can import it."""
    blksprs = importlib.import_module("blksprs")
    blksprs.utils.disable_validation()
    return blksprs.ops


def drop_in_ops() -> Any:
    """The operations of our own package of that name, with its validation on."""
    blksprs = importlib.import_module("blksprs")
    if Path(str(blksprs.__file__)).parents[1] != Path(bw.__file__).parents[1]:
        raise ImportError(f"{blksprs.__file__} hides the blksprs beside {bw.__file__}")
    return blksprs.ops
