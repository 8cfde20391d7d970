"""Two layers whose weights keep a tenth of their blocks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

import brickwork as bw
from benchmarks.data import dense_of, fill_absent
from benchmarks.jobs.base import DENSE, HALF, OURS, CompressedWeight, Job, Model, full_grid, ops_of

_BLOCK = 32
_DENSITY = 0.1


class MaskedLinear(Model):
    def __init__(self, grid: Tensor) -> None:
        super().__init__()
        rows, cols = (_BLOCK * blocks for blocks in grid.shape)
        self.mask = fill_absent(grid.new_ones(1, rows, cols), grid[None], _BLOCK)[0]
        self.weight = torch.nn.Parameter(
            torch.randn(rows, cols, device=grid.device) / (_DENSITY * cols) ** 0.5
        )
        self.bias = torch.nn.Parameter(0.1 * torch.randn(rows, device=grid.device))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight * self.mask, self.bias)


class OurLinear(Model):
    def __init__(self, grid: Tensor) -> None:
        super().__init__()
        twin = MaskedLinear(grid)
        # On meta it draws no random numbers, so the next layer gets those of its twin.
        self.layer = bw.nn.SparseLinear(bw.Layout(grid, _BLOCK), device="meta")
        self.layer.values = torch.nn.Parameter(bw.to_sparse(twin.weight.detach(), self.layer.layout).values)
        self.layer.bias = twin.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.layer.forward(x)

    def dense_gradients(self) -> Iterator[Tensor | None]:
        values, bias = super().dense_gradients()
        yield None if values is None else dense_of(values, self.layer.layout.grid[None])[0]
        yield bias


class CompressedLinear(Model):
    """Takes and gives compressed tensors of full layouts."""

    def __init__(self, grid: Tensor, ops: Any, tokens: int) -> None:
        super().__init__()
        twin = MaskedLinear(grid)
        self.weight, self.bias = CompressedWeight(twin.weight.mT, grid.mT, _BLOCK), twin.bias
        self.out_grid, self.in_grid = (
            full_grid((1, tokens, size), _BLOCK, grid.device) for size in twin.mask.shape
        )
        self.ops, self.cache = ops, dict[str, Any]()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.values.to(HALF)
        y: Tensor = self.ops.matmul(
            x, self.in_grid, weight, self.weight.grid, self.out_grid, _BLOCK, layout_cache=self.cache
        )
        by_block_rows = y.view(self.out_grid.shape[1], -1, _BLOCK, _BLOCK)
        return (by_block_rows + self.bias.to(HALF).view(-1, 1, _BLOCK)).flatten(0, 1)

    def dense_gradients(self) -> Iterator[Tensor | None]:
        yield self.weight.dense_gradient().mT
        yield self.bias.grad


class TwoLayers(Model):
    def __init__(self, first: Model, second: Model) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.second(gelu(self.first(x)))
        return out

    def dense_gradients(self) -> Iterator[Tensor | None]:
        yield from self.first.dense_gradients()
        yield from self.second.dense_gradients()


class CompressedLayers(TwoLayers):
    def __init__(self, first: CompressedLinear, second: CompressedLinear) -> None:
        super().__init__(first, second)
        self.ops, self.grid = first.ops, first.in_grid
        self.caches: list[dict[str, Any]] = [{}, {}]

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.ops.to_sparse(x.to(HALF)[None], self.grid, _BLOCK, layout_cache=self.caches[0])
        out: Tensor = self.ops.to_dense(
            super().forward(blocks), self.grid, _BLOCK, layout_cache=self.caches[1]
        )
        return out.squeeze(0)


class PrunedMlp(Job):
    @property
    def input_shape(self) -> tuple[int, int]:
        return (128, 256) if self.setting.small else (8192, 4096)

    def model(self, variant: str) -> Model:
        tokens, width = self.input_shape
        cells = (4 * width // _BLOCK, width // _BLOCK)
        up, down = (
            torch.rand(shape, device=self.setting.device) < _DENSITY for shape in (cells, cells[::-1])
        )
        if variant == DENSE:
            return TwoLayers(MaskedLinear(up), MaskedLinear(down))
        if variant == OURS:
            return TwoLayers(OurLinear(up), OurLinear(down))
        return CompressedLayers(*(CompressedLinear(grid, ops_of(variant), tokens) for grid in (up, down)))
