"""What attention derives from its layouts. All three of its forms share one plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from blksprs import _checks
from blksprs._cache import LayoutCache, Plan, early_plan, plan_for
from blksprs._tensor import plain
from brickwork import Layout

_OPERATION = "flash_attention"
_OUTPUT_KEY = "sparsity_layout_o"

Grids = dict[str, Tensor | None]
"""By role, in this order: "attention", "q", "k", "v", "o", "mask" and "bias"."""


@dataclass(eq=False)
class AttentionPlan(Plan):
    """`roles` names the layouts. "partial" is that of the mask's blocks within the attention layout."""

    roles: tuple[str, ...]
    out_grid: Tensor | None
    validated: dict[str, Any] = field(default_factory=dict)
    """Identifies the tensors whose values have passed validation, which waits for the device."""

    def returned_grids(self) -> tuple[Tensor, ...]:
        return () if self.out_grid is None else (self.out_grid,)

    @cached_property
    def by_role(self) -> dict[str, Layout]:
        """With one head in each batch. Read only once the block size is known."""
        return {role: _with_head_axis(layout) for role, layout in zip(self.roles, self.layouts, strict=True)}

    @cached_property
    def has_full_tensors(self) -> bool:
        """Whether q, k, v and the output store every block, and at least one."""
        layouts = [self.by_role[role] for role in ("q", "k", "v", "o")]
        return all(0 < layout.nnz == math.prod(layout._grid_shape) for layout in layouts)


def attention_plan(
    cache: LayoutCache | None, device: torch.device, block_size: int, grids: Grids
) -> AttentionPlan:
    given, roles = _given(grids)
    plan = plan_for(cache, _OPERATION, _plan, device, block_size, given, roles)
    if cache is not None:
        cache[_OUTPUT_KEY] = plan.out_grid
    return plan


def fill_attention_cache(cache: LayoutCache, grids: Grids) -> None:
    given, roles = _given(grids)
    cache[_OUTPUT_KEY] = early_plan(cache, _OPERATION, _plan, given, roles).out_grid


def _given(grids: Grids) -> tuple[list[Tensor], tuple[str, ...]]:
    if grids["attention"] is None:
        raise TypeError("The attention layout must be a Tensor, got None")
    roles = tuple([role for role, grid in grids.items() if grid is not None])
    return [grid for grid in grids.values() if grid is not None], roles


def _with_head_axis(layout: Layout) -> Layout:
    batch, rows, cols = layout._shape
    return layout._view((batch, 1, rows, cols), (*layout._source_batch, 1), layout._swapped)


def _plan(layouts: Sequence[Layout], grids: Sequence[Tensor], roles: tuple[str, ...]) -> AttentionPlan:
    by_role = dict(zip(roles, layouts, strict=True))
    _check_shapes({role: layout._grid_shape for role, layout in by_role.items()})
    out_grid = None
    if "o" in by_role:
        out_grid = plain(grids[roles.index("o")])
    elif "v" in by_role:
        by_role["o"] = by_role["attention"] @ by_role["v"]
        out_grid = by_role["o"].grid
    if "mask" in by_role:
        by_role["partial"] = by_role["attention"] & by_role["mask"]
    return AttentionPlan(list(by_role.values()), tuple(by_role), out_grid)


def _check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    batch, queries, keys = scores = shapes["attention"]
    dim, value_dim = shapes.get("q", shapes.get("k", scores))[2], shapes.get("v", shapes.get("o", scores))[2]
    expected = {
        "q": (batch, queries, dim),
        "k": (batch, keys, dim),
        "v": (batch, keys, value_dim),
        "o": (batch, queries, value_dim),
    }
    for role, shape in shapes.items():
        if shape != expected.get(role, scores):
            name = f"For an attention layout of shape {scores}, the sparsity_layout_{role}"
            _checks.check_shape(shape, expected.get(role, scores), name)
