"""A matrix product as a workload, for us and for the peers."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import brickwork as bw
from benchmarks.checks import verify
from benchmarks.data import blksprs_ops, blocks_of, fill_absent, make_grid
from benchmarks.peers import cusparse, stk
from benchmarks.row import BLKSPRS, CUSPARSE, STK, TORCH_BSR, Call

_WORDS = {"d": "dense", "s": "sparse"}


@dataclass(frozen=True)
class Product:
    mode: str
    """One letter each for a, b and the result: d for dense, s for sparse."""
    block_size: int
    density: float
    sizes: tuple[int, int, int, int]
    """batch, m, k, n"""
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    transposed: str = ""
    """Which of a and b are stored as their transposes."""
    grid_kind: str = "random"
    all_outputs: bool = False
    tf32: bool = False

    @property
    def name(self) -> str:
        a, b = (_WORDS[self.mode[at]] + ".mT" * (name in self.transposed) for at, name in enumerate("ab"))
        result = " -> all blocks" if self.all_outputs else " -> sparse" * (self.mode[2] == "s")
        return f"{a} x {b}{result}, {self.grid_kind} p {self.density}, block {self.block_size}"

    @property
    def peers(self) -> tuple[str, ...]:
        is_whole = not any(size % self.block_size for size in self.sizes[1:])
        is_plain, is_single = is_whole and not self.transposed, self.sizes[0] == 1
        has_bsr = is_plain and is_single and self.mode in ("sdd", "dds")
        if self.device.type == "cpu":
            return (TORCH_BSR,) * (has_bsr and self.mode == "sdd" and self.dtype == torch.float32)
        runs = {
            BLKSPRS: is_plain,
            TORCH_BSR: has_bsr,
            STK: is_whole and is_single and self.block_size == stk.BLOCK_SIZE and self.mode.count("s") == 1,
            CUSPARSE: is_single and self.mode in ("sdd", "dsd"),
        }
        return tuple(peer for peer in runs if runs[peer])


class Operands:
    """The data of a Product. Each method that returns a call has checked its result first."""

    def __init__(self, product: Product) -> None:
        self.product = product
        batch, m, k, n = product.sizes
        shapes = ((batch, m, k), (batch, k, n), (batch, m, n))
        self.grids = [self._grid(at, shape) for at, shape in enumerate(shapes)]
        self.a, self.b = (self._dense(at, shapes[at]) for at in range(2))

    def _grid(self, at: int, shape: tuple[int, int, int]) -> Tensor:
        product = self.product
        cells = (shape[0], -(-shape[1] // product.block_size), -(-shape[2] // product.block_size))
        if product.mode[at] == "d" or (at == 2 and product.all_outputs):
            return torch.ones(cells, dtype=torch.bool, device=product.device)
        return make_grid(product.grid_kind, cells, product.density, product.device)

    def _dense(self, at: int, shape: tuple[int, int, int]) -> Tensor:
        product = self.product
        x = torch.randn(shape, dtype=product.dtype, device=product.device)
        if product.mode[at] == "s":
            fill_absent(x, self.grids[at], product.block_size)
        return x.mT.contiguous().mT if "ab"[at] in product.transposed else x

    @property
    def dense_flops(self) -> float:
        return 2.0 * self.a.numel() * self.b.shape[-1]

    @property
    def flops(self) -> float:
        """Counts only pairs of stored blocks that contribute to a stored block."""
        a, b, out = (grid.float() for grid in self.grids)
        return self.dense_flops * float((a @ b * out).mean()) / a.shape[-1]

    @property
    def moved_bytes(self) -> float:
        """Each operand read once, and the result written once."""
        batch, m, k, n = self.product.sizes
        shares = (float(grid.float().mean()) for grid in self.grids)
        elements = sum(share * size for share, size in zip(shares, (m * k, k * n, m * n), strict=True))
        return batch * elements * self.a.element_size()

    @functools.cached_property
    def _expected(self) -> Tensor:
        return self.a.float() @ self.b.float()

    def _checked(self, call: Call, result: Tensor, as_blocks: bool) -> Call:
        expected = self._expected
        verify(result, blocks_of(expected, self.grids[2], self.product.block_size) if as_blocks else expected)
        return call

    def _our_operand(self, at: int, x: Tensor) -> Tensor | bw.BlockTensor:
        if self.product.mode[at] == "d":
            return x
        if "ab"[at] in self.product.transposed:
            return bw.to_sparse(x.mT, bw.Layout(self.grids[at].mT, self.product.block_size)).mT
        return bw.to_sparse(x, bw.Layout(self.grids[at], self.product.block_size))

    def ours(self) -> Call:
        a, b = self._our_operand(0, self.a), self._our_operand(1, self.b)
        sparse = self.product.mode[2] == "s"
        layout = bw.Layout(self.grids[2], self.product.block_size) if sparse else None
        result: Any = bw.matmul(a, b, layout)
        return self._checked(lambda: bw.matmul(a, b, layout), result.values if sparse else result, sparse)

    def through_blksprs_api(self, ops: Any, cache: dict[str, Any] | None) -> Call:
        """Dense operands are converted beforehand."""
        matmul, size, (a_grid, b_grid, out_grid) = ops.matmul, self.product.block_size, self.grids
        a, b = blocks_of(self.a, a_grid, size), blocks_of(self.b, b_grid, size)

        def call() -> Any:
            return matmul(a, a_grid, b, b_grid, out_grid, size, layout_cache=cache)

        return self._checked(call, call().as_subclass(Tensor), as_blocks=True)

    def _torch_bsr(self) -> Call:
        from torch.sparse import _triton_ops

        size, a, b = self.product.block_size, self.a[0], self.b[0]
        if self.product.mode == "dds":
            sampled_addmm = _triton_ops.sampled_addmm
            ones = fill_absent(a.new_ones(1, a.shape[0], b.shape[1]), self.grids[2], size)
            wanted = ones[0].to_sparse_bsr((size, size))
            result = sampled_addmm(wanted, a, b, beta=0, skip_checks=True).values()
            return self._checked(
                lambda: sampled_addmm(wanted, a, b, beta=0, skip_checks=True), result, as_blocks=True
            )
        sparse = a.to_sparse_bsr((size, size))
        multiply: Any = _triton_ops.bsr_dense_mm if a.is_cuda else torch.matmul
        return self._checked(lambda: multiply(sparse, b), multiply(sparse, b)[None], as_blocks=False)

    def _stk(self) -> Call:
        mode = self.product.mode
        call = stk.product(mode, self.a[0], self.b[0], self.grids[mode.index("s")][0])
        return self._checked(call, call() if mode == "dds" else call()[None], as_blocks=mode == "dds")

    def _cusparse(self) -> list[Call]:
        """Only its left operand can be sparse, so dense x sparse runs transposed."""
        a, b, size = self.a[0], self.b[0], self.product.block_size
        if self.product.mode == "sdd":
            calls = cusparse.products(a, self.grids[0][0], size, b)
            return [self._checked(call, call()[None], as_blocks=False) for call in calls]
        calls = cusparse.products(b.mT, self.grids[1][0].mT, size, a.mT)
        return [self._checked(call, call().mT[None], as_blocks=False) for call in calls]

    def for_peer(self, peer: str) -> list[Call]:
        """One call for each of the peer's ways, of which the fastest counts."""
        if peer == BLKSPRS:
            return [self.through_blksprs_api(blksprs_ops(), {})]
        if peer == CUSPARSE:
            return self._cusparse()
        return [self._stk() if peer == STK else self._torch_bsr()]
