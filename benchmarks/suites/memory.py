"""Operations that memory limits, against a copy. Inputs count as read once, outputs as written once."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import brickwork as bw
from benchmarks.data import blksprs_ops, blocks_of, dtype_name, fill_absent, make_grid, verify
from benchmarks.row import BLKSPRS, BLOCK_SIZES, Call, Record, Row, Setting, faster_than, share_of_reference
from benchmarks.timing import copy_of, device_seconds

_DENSITY = 0.25

Function = Callable[[Tensor], Tensor]


class MemoryRow(Row):
    """An operation of one tensor, by default the values of a random layout."""

    operation: str
    blksprs_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)

    def __init__(self, setting: Setting, dtype: torch.dtype, block_size: int) -> None:
        self.device, self.dtype, self.block_size = setting.device, dtype, block_size
        self.shape = (2, 512, 512) if setting.small else (32, 4096, 4096)
        self.name = f"{self.operation}, {dtype_name(dtype)}, block {block_size}"
        self.floors = (share_of_reference(75), *(faster_than(peer, 1) for peer in self.peers))

    @property
    def peers(self) -> tuple[str, ...]:
        return (BLKSPRS,) if self.device.type == "cuda" and self.dtype in self.blksprs_dtypes else ()

    @abstractmethod
    def ours(self, layout: bw.Layout) -> Function: ...

    @abstractmethod
    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function: ...

    @abstractmethod
    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        """The call to time, and its right result. May overwrite `dense`."""

    @abstractmethod
    def moved_elements(self, stored: int, dense: int) -> int: ...

    def measure(self) -> Record:
        grid = self._grid()
        layout = bw.Layout(grid, self.block_size)
        moved = (
            self.moved_elements(layout.nnz * self.block_size**2, layout.shape.numel()) * self.dtype.itemsize
        )
        ours, copy = device_seconds(
            self.device, self._checked(self.ours(layout), grid), copy_of(moved, self.device)
        )
        return Record(
            ours,
            rate=f"{moved / ours / 1e9:.0f} GB/s",
            reference=f"copy {moved / copy / 1e9:.0f} GB/s",
            ratio=copy / ours,
        )

    def time_peer(self, peer: str) -> float:
        grid = self._grid()
        return device_seconds(self.device, self._checked(self.blksprs(grid, {}), grid))[0]

    def _grid(self) -> Tensor:
        batch, rows, cols = self.shape
        return make_grid(
            "random", (batch, rows // self.block_size, cols // self.block_size), _DENSITY, self.device
        )

    def _checked(self, function: Function, grid: Tensor) -> Call:
        call, expected = self.prepare(
            function, torch.randn(self.shape, dtype=self.dtype, device=self.device), grid
        )
        verify(call().as_subclass(Tensor), expected)
        return call


class ToSparse(MemoryRow):
    operation = "to_sparse"

    def ours(self, layout: bw.Layout) -> Function:
        return lambda x: bw.to_sparse(x, layout).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda x: ops.to_sparse(x, grid, self.block_size, layout_cache=cache)

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        return lambda: function(dense), blocks_of(dense, grid, self.block_size)

    def moved_elements(self, stored: int, dense: int) -> int:
        return 2 * stored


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

    def moved_elements(self, stored: int, dense: int) -> int:
        return stored + dense


class Softmax(MemoryRow):
    operation = "softmax"
    blksprs_dtypes = (torch.float32,)

    def ours(self, layout: bw.Layout) -> Function:
        return lambda values: bw.softmax(bw.BlockTensor(values, layout)).values

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        ops = blksprs_ops()
        return lambda values: ops.softmax(values, grid, self.block_size, layout_cache=cache)

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        values = blocks_of(dense, grid, self.block_size)
        return lambda: function(values), blocks_of(self._weights(dense, grid), grid, self.block_size)

    def moved_elements(self, stored: int, dense: int) -> int:
        return 2 * stored

    def _weights(self, dense: Tensor, grid: Tensor) -> Tensor:
        return fill_absent(dense, grid, self.block_size, -torch.inf).softmax(-1, dtype=torch.float32)


class SoftmaxBackward(Softmax):
    operation = "softmax backward"

    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        values = blocks_of(dense, grid, self.block_size).requires_grad_()
        result, weights = function(values), self._weights(dense, grid)
        incoming = dense.normal_()
        expected = weights * (incoming - (weights * incoming).sum(-1, keepdim=True))
        grad = blocks_of(incoming, grid, self.block_size)
        return lambda: torch.autograd.grad(result, values, grad, retain_graph=True)[0], blocks_of(
            expected, grid, self.block_size
        )

    def moved_elements(self, stored: int, dense: int) -> int:
        return 3 * stored


def rows(setting: Setting) -> Iterator[Row]:
    for kind in (ToSparse, ToDense, Softmax, SoftmaxBackward):
        for dtype in (torch.float32, torch.bfloat16):
            for block_size in BLOCK_SIZES:
                yield kind(setting, dtype, block_size)
