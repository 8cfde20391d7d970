"""Conversions, changes of layout and rearrangements."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

import brickwork as bw
from benchmarks.data import blksprs_ops, blocks_of, fill_absent
from benchmarks.memory_bound.base import Function, MemoryRow
from benchmarks.row import Call


class ToSparse(MemoryRow):
    operation = "to_sparse"

    def ours(self, layout: bw.Layout) -> Function:
        return lambda x: bw.to_sparse(x, layout).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda x: ops.to_sparse(x, grid, self.block_size, layout_cache=cache)

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        return lambda: function(dense), blocks_of(dense, grid, self.block_size)


class ToDense(MemoryRow):
    operation = "to_dense"

    def ours(self, layout: bw.Layout) -> Function:
        return lambda values: bw.BlockTensor(values, layout).to_dense()

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.to_dense(values, grid, self.block_size, layout_cache=cache)

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        values = blocks_of(dense, grid, self.block_size)
        return lambda: function(values), fill_absent(dense, grid, self.block_size)

    def moved_bytes(self, grid: Tensor) -> int:
        return self.stored_bytes(grid) + self.stored_bytes(torch.ones_like(grid))


class Rearranged(MemoryRow):
    @abstractmethod
    def rearrange(self, x: Tensor) -> Tensor:
        """A dense tensor or a grid."""

    def out_layout(self, layout: bw.Layout) -> bw.Layout:
        return bw.Layout(self.rearrange(layout.grid), self.block_size)

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        values = blocks_of(dense, grid, self.block_size)
        return lambda: function(values), blocks_of(
            self.rearrange(dense), self.rearrange(grid), self.block_size
        )


class Transpose(Rearranged):
    operation = "transpose"

    def rearrange(self, x: Tensor) -> Tensor:
        return x.mT

    def ours(self, layout: bw.Layout) -> Function:
        return lambda values: bw.BlockTensor(values, layout).mT.values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.transpose(values, grid, self.block_size, layout_cache=cache)[0]


class Split(Rearranged):
    operation = "split"

    def rearrange(self, x: Tensor) -> Tensor:
        return torch.stack(x.chunk(4, -1), 1).flatten(0, 1)

    def ours(self, layout: bw.Layout) -> Function:
        out = self.out_layout(layout)
        return lambda values: bw.split(bw.BlockTensor(values, layout), 4, out_layout=out).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.split(values, grid, 4, 2, self.block_size, layout_cache=cache)[0]


class Merge(Rearranged):
    operation = "merge"

    def rearrange(self, x: Tensor) -> Tensor:
        return torch.cat((x[0::2], x[1::2]), -1)

    def ours(self, layout: bw.Layout) -> Function:
        out = self.out_layout(layout)
        return lambda values: bw.merge(bw.BlockTensor(values, layout), 2, out_layout=out).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.merge(values, grid, 2, 2, self.block_size, layout_cache=cache)[0]


class Repeat(Rearranged):
    operation = "repeat"
    counts = (2, 1, 1)

    def rearrange(self, x: Tensor) -> Tensor:
        return x.repeat(self.counts)

    def ours(self, layout: bw.Layout) -> Function:
        out = self.out_layout(layout)
        return lambda values: bw.repeat(bw.BlockTensor(values, layout), self.counts, out_layout=out).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.repeat(values, grid, self.counts, self.block_size, layout_cache=cache)[0]

    def moved_bytes(self, grid: Tensor) -> int:
        return 3 * self.stored_bytes(grid)


class Relayout(MemoryRow):
    """Into a layout that also has the right-hand neighbour of every block."""

    operation = "relayout"

    def target(self, grid: Tensor) -> tuple[Tensor, int]:
        """A grid that covers `grid`, and its block size."""
        return grid | grid.roll(1, -1), self.block_size

    def ours(self, layout: bw.Layout) -> Function:
        out = bw.Layout(*self.target(layout.grid))
        return lambda values: bw.relayout(bw.BlockTensor(values, layout), out).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops, (out_grid, out_size) = blksprs_ops(), self.target(grid)
        return lambda values: ops.adapt_layout(values, grid, self.block_size, out_size, out_grid)[0]

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        values = blocks_of(dense, grid, self.block_size)
        return lambda: function(values), blocks_of(
            fill_absent(dense, grid, self.block_size), *self.target(grid)
        )

    def moved_bytes(self, grid: Tensor) -> int:
        out_grid, out_size = self.target(grid)
        return self.stored_bytes(grid) + int(out_grid.sum()) * out_size**2 * self.dtype.itemsize


class ChangeBlockSize(Relayout):
    """To half the block size, or from the smallest to twice that."""

    operation = "change of block size"

    def target(self, grid: Tensor) -> tuple[Tensor, int]:
        if self.block_size == 16:
            return grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).any(4).any(2), 32
        return grid.repeat_interleave(2, 1).repeat_interleave(2, 2), self.block_size // 2
