"""Seeded inputs for a call, and the comparison of its results with dense float64."""

from dataclasses import dataclass, field

import torch

import blksprs as bs
from reference import assert_exact, assert_within, blocks_of, element_mask, integers


def bare(tensor):
    return tensor.as_subclass(torch.Tensor)


@dataclass
class Inputs:
    """Makes operands, and keeps each leaf beside the float64 tensor that it stands for."""

    device: torch.device | str = "cpu"
    dtype: torch.dtype = torch.float32
    size: int = 16
    grid_shape: tuple = (2, 4, 6)
    density: float = 0.6
    grid_dtype: torch.dtype = torch.bool
    leaves: list = field(default_factory=list)

    def grid(self, *shape):
        """Random, with an empty block row and an empty block column."""
        grid = torch.rand(shape or self.grid_shape) < self.density
        grid[:, 1:2] = grid[:, :, 2:3] = False
        return grid

    def layout(self, grid):
        return grid.to(self.device, self.grid_dtype, copy=True)

    def shape(self, grid):
        return grid.shape[0], grid.shape[1] * self.size, grid.shape[2] * self.size

    def mask(self, grid):
        return element_mask(grid, self.size, self.shape(grid))

    def blocks(self, dense, grid):
        return blocks_of(dense, grid, self.size)

    def dense(self, *shape, stored=lambda dense: dense, unit=1):
        """A leaf of small multiples of `unit`, and its float64 source."""
        data = integers(*shape) * unit
        if self.dtype in (torch.bool, torch.uint8):
            data = (data > 0).double()
        leaf = stored(data).to(self.device, self.dtype, copy=True).contiguous()
        if self.dtype.is_floating_point:
            self.leaves.append((leaf.requires_grad_(), data.requires_grad_(), stored))
        return leaf, data

    def sparse(self, grid, unit=1):
        """Compressed values, and the dense view of their source."""
        leaf, data = self.dense(*self.shape(grid), stored=lambda dense: self.blocks(dense, grid), unit=unit)
        return leaf, torch.where(self.mask(grid), data, 0)

    def indices(self, dense, grid, dtype=torch.int32):
        return self.blocks(dense, grid).to(self.device, dtype)


@dataclass
class Call:
    """A function with its arguments by name, in order, and what it must return.

    `grid` is the layout of the result, or None if that is a plain tensor. With `returns_grid` it is a second
    result. `roundings` bounds the error, in units of the dtype's epsilon.
    """

    inputs: Inputs
    function: object
    arguments: dict
    expected: torch.Tensor
    grid: torch.Tensor | None = None
    returns_grid: bool = False
    has_gradient: bool = True
    roundings: int = 0

    def run(self, *trailing, **keywords):
        return self.function(*self.arguments.values(), *trailing, **keywords)

    def values_of(self, result):
        return result[0] if self.returns_grid else result

    @property
    def leaves(self):
        return [leaf for leaf, _, _ in self.inputs.leaves] if self.has_gradient else []

    def check(self, result):
        """Classes, values and gradients."""
        values, expected = self.values_of(result), self.expected
        is_compressed = self.grid is not None and expected.shape[-1] != 1
        assert type(values) is (bs.BlksprsTensor if is_compressed else torch.Tensor)
        if self.returns_grid:
            assert type(result[1]) is torch.Tensor
            assert result[1].is_contiguous()
            assert torch.equal(result[1].cpu().bool(), self.grid)
        if is_compressed and self.grid.shape[1]:
            expected = blocks_of(expected, self.grid, expected.shape[1] // self.grid.shape[1])
        elif is_compressed:
            expected = expected.reshape(0, *values.shape[1:])
        assert values.dtype == (torch.bool if expected.dtype == torch.bool else self.inputs.dtype)
        self._compare(values, expected)
        if self.leaves:
            self._check_gradients(values, expected)

    def _check_gradients(self, values, expected):
        incoming = integers(*expected.shape)
        sources = [source for _, source, _ in self.inputs.leaves]
        wanted = torch.autograd.grad(expected, sources, incoming, retain_graph=True)
        actual = torch.autograd.grad(values, self.leaves, incoming.to(values.device, values.dtype))
        for got, dense, (_, _, stored) in zip(actual, wanted, self.inputs.leaves, strict=True):
            self._compare(got, stored(dense))

    def _compare(self, actual, expected):
        if self.roundings:
            bound = self.roundings * torch.finfo(actual.dtype).eps * (1 + expected.detach().abs())
            assert_within(bare(actual), expected.detach(), bound)
        else:
            assert_exact(bare(actual), expected)
