"""An operation that memory limits, against a copy. Inputs count as read once, outputs as written once."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import brickwork as bw
from benchmarks.checks import verify
from benchmarks.data import dtype_name, make_grid
from benchmarks.row import BLKSPRS, Call, Record, Row, Setting, faster_than, share_of_reference
from benchmarks.timing import copy_of, device_seconds, reusing_outputs

_DENSITY = 0.25

Function = Callable[..., Tensor]


class MemoryRow(Row):
    """An operation on a random layout."""

    operation: str
    blksprs_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)

    def __init__(self, setting: Setting, dtype: torch.dtype, block_size: int) -> None:
        self.device, self.dtype, self.block_size = setting.device, dtype, block_size
        on_gpu = self.device.type == "cuda"
        self.shape = (2, 512, 512) if setting.small else (32 if on_gpu else 4, 4096, 4096)
        self.name = f"{self.operation}, {dtype_name(dtype)}, block {block_size}"
        if on_gpu:
            self.floors = (share_of_reference(75), *(faster_than(peer, 1) for peer in self.peers))
            self.goals = (share_of_reference(90),)

    @property
    def peers(self) -> tuple[str, ...]:
        return (BLKSPRS,) if self.device.type == "cuda" and self.dtype in self.blksprs_dtypes else ()

    @abstractmethod
    def ours(self, layout: bw.Layout) -> Function: ...

    def blksprs(self, grid: Tensor, cache: dict[str, Any]) -> Function:
        raise NotImplementedError(f"{BLKSPRS} has no {self.operation}")

    @abstractmethod
    def prepare(self, function: Function, dense: Tensor, grid: Tensor) -> tuple[Call, Tensor]:
        """The call to time, and its right result. May overwrite `dense`."""

    def moved_bytes(self, grid: Tensor) -> int:
        return 2 * self.stored_bytes(grid)

    def stored_bytes(self, grid: Tensor) -> int:
        return int(grid.sum()) * self.block_size**2 * self.dtype.itemsize

    def grid(self) -> Tensor:
        batch, rows, cols = self.shape
        return make_grid(
            "random", (batch, rows // self.block_size, cols // self.block_size), _DENSITY, self.device
        )

    def measure(self) -> Record:
        grid = self.grid()
        moved, call = self.moved_bytes(grid), self.checked(self.ours(bw.Layout(grid, self.block_size)), grid)
        if self.device.type == "cpu":
            call = reusing_outputs(call)
        ours, copy = device_seconds(self.device, call, copy_of(moved, self.device))
        return Record(
            ours,
            rate=f"{moved / ours / 1e9:.0f} GB/s",
            reference=f"copy {moved / copy / 1e9:.0f} GB/s",
            ratio=copy / ours,
        )

    def time_peer(self, peer: str) -> float:
        grid = self.grid()
        return device_seconds(self.device, self.checked(self.blksprs(grid, {}), grid))[0]

    def checked(self, function: Function, grid: Tensor) -> Call:
        call, expected = self.prepare(
            function, torch.randn(self.shape, dtype=self.dtype, device=self.device), grid
        )
        verify(call().as_subclass(Tensor), expected)
        return call
