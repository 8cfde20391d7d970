"""Attention as a workload, for us and for the peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import brickwork as bw
from benchmarks.checks import verify_by_rows
from benchmarks.data import blksprs_ops, blocks_of, dense_of, make_grid
from benchmarks.peers import cudnn, flash_attention, flashinfer, flex
from benchmarks.row import BLKSPRS, CUDNN, FLASH_ATTENTION, FLASHINFER, FLEX, Call, Setting
from benchmarks.window import Window

_BACKWARD_WORK = 2.5
_QUERIES_PER_CHECK = 2048


@dataclass(frozen=True)
class Attention:
    kind: str
    """"random" for each key head, "window" of whole blocks, "exact window", "banded", "arrow", or "cache":
    random for each sequence, with few queries."""
    block_size: int
    backward: bool
    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    density: float = 0.125
    """About, and not of the windows."""

    @property
    def name(self) -> str:
        return f"{self.kind}, forward{' + backward' * self.backward}, block {self.block_size}"

    @property
    def masks_inside_blocks(self) -> bool:
        return self.causal or self.kind == "exact window"

    @property
    def peers(self) -> tuple[str, ...]:
        on_gpu = self.device.type == "cuda"
        is_whole = on_gpu and not self.masks_inside_blocks
        is_square, is_grouped = is_whole and self.kind != "cache", self.heads != self.key_heads
        has_cudnn_backward = self.dim == cudnn.FULLY_SERVED_DIM and not is_grouped
        runs = {
            FLEX: not self.backward or (on_gpu and self.block_size >= flex.SMALLEST_BACKWARD_BLOCK),
            BLKSPRS: is_square and not is_grouped and self.block_size <= 64,
            FLASHINFER: is_whole and not self.backward,
            FLASH_ATTENTION: is_square and self.block_size in flash_attention.BLOCK_SIZES,
            CUDNN: is_square
            and self.block_size in cudnn.BLOCK_SIZES
            and (has_cudnn_backward or not self.backward),
        }
        return tuple(peer for peer in runs if runs[peer])


def standard_attention(setting: Setting) -> Attention:
    batch, heads, tokens = (1, 4, 512) if setting.small else (2, 16, 8192)
    return Attention(
        "random", 128, False, setting.device, torch.bfloat16, batch, heads, heads, tokens, tokens, 128
    )


class Heads:
    """The data of an Attention. Each method that returns a call has checked its results first."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        self.window = Window.over(attention.keys)
        self.q, self.incoming = (self._random(attention.heads, attention.queries) for _ in range(2))
        self.k, self.v = (self._random(attention.key_heads, attention.keys) for _ in range(2))
        self.grid = self._make_grid()

    def _random(self, heads: int, tokens: int) -> Tensor:
        a = self.attention
        return torch.randn(a.batch, heads, tokens, a.dim, dtype=a.dtype, device=a.device)

    def _make_grid(self) -> Tensor:
        """`[batch or 1, key heads or 1, block rows, block columns]`"""
        a = self.attention
        if a.kind == "window":
            return self.window.whole_blocks(a.block_size, a.device)[None, None]
        if a.kind == "exact window":
            return self.window.touched_blocks(a.block_size, a.device)[None, None]
        rows, cols = -(-a.queries // a.block_size), a.keys // a.block_size
        if a.kind in ("banded", "arrow"):
            return make_grid(a.kind, (1, rows, cols), a.density, a.device)[None]
        heads = 1 if a.kind == "cache" else a.key_heads
        grid = torch.rand(a.batch, heads, rows, cols, device=a.device) < a.density
        grid.diagonal(cols - rows, -2, -1).fill_(True)
        return grid

    def _grid_for(self, heads: int) -> Tensor:
        grid = self.grid.expand(self.attention.batch, -1, -1, -1)
        return grid.repeat_interleave(heads // grid.shape[1], 1)

    def _keeps(self, query: Tensor, key: Tensor) -> Tensor:
        """Inside the stored blocks, if the workload masks there."""
        return key <= query if self.attention.causal else self.window.keeps(query, key)

    @property
    def density(self) -> float:
        return float(self.grid.float().mean())

    @property
    def dense_flops(self) -> float:
        return 4.0 * self.q.numel() * self.attention.keys * (1 + _BACKWARD_WORK * self.attention.backward)

    @property
    def moved_bytes(self) -> float:
        """The stored keys and values of a single block row, the queries and the result."""
        return 2 * (self.density * self.k.nbytes + self.q.nbytes)

    def _expected(self, batch: int, key_head: int, heads: slice) -> list[Tensor]:
        a = self.attention
        own = (self.q[batch, heads], self.k[batch, key_head], self.v[batch, key_head])
        q, k, v = (x.detach().float().requires_grad_(a.backward) for x in own)
        grid = self._grid_for(a.key_heads)[batch, key_head]
        keys, parts = torch.arange(a.keys, device=a.device), []
        for queries in torch.arange(a.queries, device=a.device).split(_QUERIES_PER_CHECK):
            kept = grid[queries // a.block_size][:, keys // a.block_size]
            if a.masks_inside_blocks:
                kept &= self._keeps(queries[:, None], keys)
            out = (q[:, queries] * a.dim**-0.5 @ k.mT).masked_fill_(~kept, -torch.inf).softmax(-1) @ v
            if a.backward:
                out.backward(self.incoming[batch, heads][:, queries].float())
            parts.append(out.detach())
        return [torch.cat(parts, 1), *(x.grad for x in (q, k, v) if x.grad is not None)]

    def _check(self, results: Sequence[Tensor]) -> None:
        """The first and the last key head, as all of them would take longer than the timing."""
        a = self.attention
        group = a.heads // a.key_heads
        for batch, key_head in ((0, 0), (a.batch - 1, a.key_heads - 1)):
            heads = slice(key_head * group, (key_head + 1) * group)
            for at, expected in enumerate(self._expected(batch, key_head, heads)):
                verify_by_rows(results[at][batch, heads if at < 2 else key_head], expected)

    def _call(self, attend: Callable[..., Tensor], inputs: Sequence[Tensor], incoming: Tensor) -> Call:
        """Gives the result, and then the gradients of q, k and v if the workload has a backward pass."""
        leaves = [x.detach().requires_grad_(self.attention.backward) for x in inputs]

        def call() -> Sequence[Tensor]:
            out = attend(*leaves)
            return (out, *torch.autograd.grad(out, leaves, incoming)) if self.attention.backward else (out,)

        return call

    def _checked(self, attend: Callable[..., Tensor]) -> Call:
        call = self._call(attend, (self.q, self.k, self.v), self.incoming)
        self._check(call())
        return call

    def ours(self) -> Call:
        a = self.attention
        pattern = (
            self.window.pattern(a.block_size, a.device)
            if a.kind == "exact window"
            else bw.Layout(self.grid, a.block_size, (a.queries, a.keys))
        )
        return self._checked(lambda q, k, v: bw.attention(q, k, v, pattern, causal=a.causal))

    def dense(self) -> Call:
        """The reference: every pair, with a key head for each head."""
        backend = SDPBackend.CUDNN_ATTENTION if self.q.is_cuda else SDPBackend.FLASH_ATTENTION
        if self.q.is_cuda and self.q.dtype == torch.float32:
            backend = SDPBackend.EFFICIENT_ATTENTION

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v)

        k, v = (self._random(self.attention.heads, self.attention.keys) for _ in range(2))
        return self._call(attend, (self.q, k, v), self.incoming)

    def through_blksprs_api(self, ops: Any) -> Call:
        """Operands are compressed beforehand, and the cache is on."""
        a, size = self.attention, self.attention.block_size
        grid = self._grid_for(a.heads).flatten(0, 1).contiguous()
        full = grid.new_ones(grid.shape[0], a.keys // size, a.dim // size)
        q, k, v, incoming = (
            blocks_of(x.flatten(0, 1), full, size) for x in (self.q, self.k, self.v, self.incoming)
        )
        cache: dict[str, Any] = {}

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return ops.flash_attention(q, full, k, full, v, full, grid, size, layout_cache=cache)

        call = self._call(attend, (q, k, v), incoming)
        self._check([dense_of(x.detach().as_subclass(Tensor), full).view_as(self.q) for x in call()])
        return call

    def _flex(self) -> Call:
        a = self.attention
        kept = self.grid if self.grid.shape[1] == 1 else self._grid_for(a.heads)
        keeps = self._keeps if a.masks_inside_blocks else None
        return self._checked(flex.compiled_attention(kept, a.block_size, (a.queries, a.keys), keeps))

    def for_peer(self, peer: str) -> list[Call]:
        """One call for each of the peer's ways, of which the fastest counts."""
        a, qkv = self.attention, (self.q, self.k, self.v)
        if peer == BLKSPRS:
            return [self.through_blksprs_api(blksprs_ops())]
        if peer == FLEX:
            return [self._flex()]
        if peer == FLASH_ATTENTION:
            return [self._checked(flash_attention.attention(self._grid_for(a.heads), a.block_size))]
        if peer == CUDNN:
            incoming = self.incoming if a.backward else None
            calls = cudnn.calls(*qkv, incoming, self._grid_for(a.heads), a.block_size)
        else:
            calls = flashinfer.forward_calls(*qkv, self._grid_for(a.key_heads), a.block_size)
        for call in calls:
            out, *gradients = call()
            self._check([out.reshape(self.q.shape), *gradients])
        return calls
