"""One attention layer from separate operations, with relative scores, dropout and padded sequences."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

import brickwork as bw
from benchmarks.data import blocks_of
from benchmarks.jobs.base import DENSE, HALF, OURS, Job, Model, full_grid, ops_of
from benchmarks.window import Window

_BLOCK = 32
_HEAD_DIM = 64
_DISTANCES = 128
_DROPOUT = 0.1


class RelativeAttention(Model):
    """Adds `q_i . table[min(i - j, _DISTANCES - 1)]` to each score. Subclasses supply `attend`."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.heads = width // _HEAD_DIM
        self.table = torch.nn.Parameter(torch.randn(_HEAD_DIM, _DISTANCES, device=device))
        self.project = torch.nn.Linear(width, 3 * width, bias=False, device=device)
        self.mix = torch.nn.Linear(width, width, device=device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError

    def drop(self, weights: Tensor) -> Tensor:
        return dropout(weights, _DROPOUT, self.training)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.transpose(1, 2) for part in self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        )
        out: Tensor = self.mix(self.attend(q * _HEAD_DIM**-0.5, k, v).transpose(1, 2).flatten(2))
        return out


def _distances(mask: Tensor, dtype: torch.dtype) -> Tensor:
    at = torch.arange(mask.shape[-1], dtype=dtype, device=mask.device)
    return (at[:, None] - at).clamp_(0, _DISTANCES - 1)


class MaskedAttention(RelativeAttention):
    def __init__(self, width: int, mask: Tensor) -> None:
        super().__init__(width, mask.device)
        self.excluded, self.index = ~mask[:, None], _distances(mask, torch.int64)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # PyTorch sums this gradient in its own dtype, which is fast but too coarse to check others against.
        by_distance = (q @ self.table).to(HALF if self.training else torch.float32)
        scores = q @ k.mT + by_distance.gather(-1, self.index.expand(*q.shape[:2], -1, -1))
        return self.drop(scores.masked_fill_(self.excluded, -torch.inf).softmax(-1, dtype=HALF)) @ v


class OurAttention(RelativeAttention):
    def __init__(self, width: int, mask: Tensor) -> None:
        super().__init__(width, mask.device)
        batch, tokens, _ = mask.shape
        self.pattern = bw.patterns.from_mask(mask[:, None], _BLOCK)
        self.layout = self.pattern.layout.expand(batch, self.heads)
        self.index = bw.to_sparse(_distances(mask, torch.int32).expand(self.layout.shape), self.layout)
        self.by_distance = bw.Layout.full((batch, self.heads, tokens, _DISTANCES), _BLOCK, device=mask.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        relative = bw.gather(bw.matmul(q, self.table, self.by_distance), -1, self.index, check_indices=False)
        weights = bw.softmax(bw.matmul(q, k.mT, self.layout) + relative, pattern=self.pattern)
        return bw.matmul(weights.map(self.drop), v)


class CompressedAttention(RelativeAttention):
    def __init__(self, width: int, mask: Tensor, ops: Any) -> None:
        super().__init__(width, mask.device)
        masks = mask.repeat_interleave(self.heads, 0)
        matrices, tokens, _ = masks.shape
        self.grid = masks.view(matrices, tokens // _BLOCK, _BLOCK, -1, _BLOCK).any(4).any(2)
        self.excluded = ~blocks_of(masks, self.grid, _BLOCK)
        self.index = blocks_of(_distances(mask, torch.int32).expand_as(masks), self.grid, _BLOCK)
        self.by_token, self.by_key, self.by_distance, self.table_grid = (
            full_grid((matrices, *shape), _BLOCK, mask.device)
            for shape in ((tokens, _HEAD_DIM), (_HEAD_DIM, tokens), (tokens, _DISTANCES), self.table.shape)
        )
        self.ops = ops
        self.caches: dict[str, dict[str, Any]] = defaultdict(dict)

    def _run(self, op: str, result: str, *arguments: Any) -> Tensor:
        out: Tensor = getattr(self.ops, op)(*arguments, _BLOCK, layout_cache=self.caches[result])
        return out

    def _compress(self, name: str, x: Tensor, grid: Tensor) -> Tensor:
        return self._run("to_sparse", name, x.contiguous().flatten(0, 1), grid)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        run, grid, by_token, shape = self._run, self.grid, self.by_token, q.shape
        table = self._compress("table", self.table.to(HALF).expand(*shape[:2], -1, -1), self.table_grid)
        q, v = self._compress("q", q, by_token), self._compress("v", v, by_token)
        scores = run(
            "matmul", "scores", q, by_token, self._compress("k", k.mT, self.by_key), self.by_key, grid
        )
        by_distance = run("matmul", "by distance", q, by_token, table, self.table_grid, self.by_distance)
        # The Triton library needs float32 for its softmax, and for the sums in the gradient of a gather.
        scores = scores + run(
            "gather", "relative", by_distance.float(), self.by_distance, 2, self.index, grid
        )
        weights = run("softmax", "weights", scores.masked_fill(self.excluded, -torch.inf), grid)
        out = run("matmul", "out", self.drop(weights.to(HALF)), grid, v, by_token, by_token)
        return run("to_dense", "dense", out, by_token).view(shape)


class UnfusedAttention(Job):
    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (2, 512, 128) if self.setting.small else (4, 4096, 512)

    def _mask(self) -> Tensor:
        """A window within each sequence, each a tenth shorter than the last. Padding sees only itself."""
        batch, tokens, _ = self.input_shape
        at = torch.arange(tokens, device=self.setting.device)
        is_live = at[:, None] < (tokens - tokens // 10 * at[:batch])[:, None, None]
        return (Window.over(tokens).mask(at.device) & is_live) | (at[:, None] == at)

    def model(self, variant: str) -> Model:
        width, mask = self.input_shape[2], self._mask()
        if variant in (OURS, DENSE):
            return (OurAttention if variant == OURS else MaskedAttention)(width, mask)
        return CompressedAttention(width, mask, ops_of(variant))
