"""A dropless mixture of experts, whose layout is new on every step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, one_hot

import brickwork as bw
from benchmarks.jobs.base import DENSE, HALF, OURS, CompressedWeight, Job, Model, full_grid, ops_of
from benchmarks.row import LOOP

_BLOCK = 128
_EXPERTS = 8
_TOP_K = 2


class OurExperts(Model):
    def __init__(self, layer: bw.nn.DroplessMoE) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)


class RoutedExperts(Model):
    """With the parameters of `layer`."""

    def __init__(self, layer: bw.nn.DroplessMoE) -> None:
        super().__init__()
        self.up, self.down, self.router = layer.up, layer.down, layer.router

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's experts."""
        weights, chosen = self.router(x).softmax(-1, dtype=torch.float32).topk(_TOP_K)
        return weights.to(HALF), chosen


class MaskedExperts(RoutedExperts):
    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.route(x)
        by_expert = weights.new_zeros(len(x), _EXPERTS).scatter(1, chosen, weights)
        hidden = gelu(x @ self.up.flatten(0, 1).mT).unflatten(1, (_EXPERTS, -1))
        return (hidden * by_expert[..., None]).flatten(1) @ self.down.flatten(0, 1)


class LoopOverExperts(RoutedExperts):
    """Sorts the tokens, and waits once for the experts' loads."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(HALF)
        weights, chosen = self.route(x)
        order = chosen.flatten().argsort()
        loads, tokens = one_hot(chosen.flatten(), _EXPERTS).sum(0).tolist(), order // _TOP_K
        groups = zip(x.index_select(0, tokens).split(loads), self.up, self.down, strict=True)
        rows = torch.cat([gelu(group @ up.mT) @ down for group, up, down in groups])
        return torch.zeros_like(x).index_add(0, tokens, rows * weights.flatten()[order, None])


class CompressedExperts(Model):
    def __init__(self, layer: bw.nn.DroplessMoE, ops: Any, tokens: int) -> None:
        super().__init__()
        down, device = layer.down.flatten(0, 1), layer.down.device
        grid = full_grid((1, *down.shape), _BLOCK, device)[0]
        self.up = CompressedWeight(layer.up.flatten(0, 1).mT, grid.mT, _BLOCK)
        self.down, self.router, self.ops = CompressedWeight(down, grid, _BLOCK), layer.router, ops
        self.capacity = _TOP_K * tokens + _EXPERTS * _BLOCK
        self.full = full_grid((1, self.capacity, layer.features), _BLOCK, device)
        self.expert_of_column = torch.arange(0, len(down), _BLOCK, device=device) // layer.hidden_features
        self.caches: list[dict[str, Any]] = [{}, {}]

    def _place(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each choice, and the grid of the hidden layer."""
        marks = one_hot(chosen, _EXPERTS).mT.contiguous()
        padded = (marks.sum(1) + _BLOCK - 1) // _BLOCK * _BLOCK
        ends = padded.cumsum(0)
        rows = (marks.cumsum(1) - 1 + (ends - padded)[:, None]).gather(0, chosen[None])[0]
        first_rows = torch.arange(0, self.capacity, _BLOCK, device=chosen.device)
        expert_of_row = torch.searchsorted(ends, first_rows, right=True).clamp(max=_EXPERTS - 1)
        return rows, (expert_of_row[:, None] == self.expert_of_column)[None]

    def forward(self, x: Tensor) -> Tensor:
        ops, full, x = self.ops, self.full, x.to(HALF)
        weights, chosen = self.router(x).softmax(-1, dtype=torch.float32).topk(_TOP_K)
        rows, grid = self._place(chosen.flatten())
        copies = x[:, None].expand(-1, _TOP_K, -1).flatten(0, 1)
        spread = x.new_zeros(self.capacity, x.shape[1]).index_put((rows,), copies)
        blocks = ops.to_sparse(spread[None], full, _BLOCK, layout_cache=self.caches[0])
        hidden = gelu(ops.matmul(blocks, full, self.up.values.to(HALF), self.up.grid, grid, _BLOCK))
        blocks = ops.matmul(hidden, grid, self.down.values.to(HALF), self.down.grid, full, _BLOCK)
        dense: Tensor = ops.to_dense(blocks, full, _BLOCK, layout_cache=self.caches[1])
        by_token = dense.squeeze(0).index_select(0, rows).unflatten(0, (-1, _TOP_K))
        out: Tensor = (by_token * weights.to(HALF)[..., None]).sum(1, dtype=HALF)
        return out

    def dense_gradients(self) -> Iterator[Tensor | None]:
        yield self.up.dense_gradient().mT.unflatten(0, (_EXPERTS, -1))
        yield self.down.dense_gradient().unflatten(0, (_EXPERTS, -1))
        yield self.router.weight.grad


class MixtureOfExperts(Job):
    @property
    def input_shape(self) -> tuple[int, int]:
        return (256, 128) if self.setting.small else (8192, 1024)

    def model(self, variant: str) -> Model:
        tokens, width = self.input_shape
        layer = bw.nn.DroplessMoE(
            width, 4 * width, _EXPERTS, _TOP_K, block_size=_BLOCK, device=self.setting.device
        )
        if variant in (OURS, DENSE, LOOP):
            return {OURS: OurExperts, DENSE: MaskedExperts, LOOP: LoopOverExperts}[variant](layer)
        return CompressedExperts(layer, ops_of(variant), tokens)
