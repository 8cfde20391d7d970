"""Gather and scatter. Each gives the other's gradient, which never checks the indices."""

from typing import Any

import torch
from torch import Tensor

from brickwork import _C
from brickwork._dispatch import define_kernel, differentiates, for_backward, needs_autograd
from brickwork._layout import Layout
from brickwork._primitives.operand import new_output


def gather(
    values: Tensor, layout: Layout, index: Tensor, index_layout: Layout, axis: int, check: bool = False
) -> Tensor:
    """From `values` in `layout` to values in `index_layout`."""
    run = _Gather.apply if needs_autograd(values) else _gather_for(values, index)
    return run(values, layout, index, index_layout, axis, check)


def scatter(
    mode: str,
    values: Tensor,
    out_layout: Layout,
    index: Tensor,
    index_layout: Layout,
    axis: int,
    check: bool = False,
) -> Tensor:
    """From `values` in `index_layout` to values in `out_layout`, by "sum", "max" or "overwrite"."""
    run = _Scatter.apply if needs_autograd(values) else _scatter_for(values, index)
    return run(values, out_layout, index, index_layout, axis, check, mode)


def _allocate_gathered(
    values: Tensor, _layout: Layout, _index: Tensor, index_layout: Layout, *_: object
) -> Tensor:
    return new_output(values, index_layout, ())


def _run_gather(
    values: Tensor, layout: Layout, index: Tensor, index_layout: Layout, axis: int, check: bool
) -> Tensor:
    out = new_output(values, index_layout, ())
    _C.gather(out, values, layout, index, index_layout, axis, check)
    return out


def _allocate_scattered(values: Tensor, out_layout: Layout, *_: object) -> Tensor:
    return new_output(values, out_layout, ())


def _run_scatter(
    values: Tensor, out_layout: Layout, index: Tensor, index_layout: Layout, axis: int, check: bool, mode: str
) -> Tensor:
    out = new_output(values, out_layout, ())
    deterministic = torch.are_deterministic_algorithms_enabled()
    _C.scatter(out, values, out_layout, index, index_layout, axis, check, mode, deterministic)
    return out


_gather_for = define_kernel(
    "gather(Tensor values, Layout layout, Tensor index, Layout index_layout, int axis, bool check) -> Tensor",
    _run_gather,
    _allocate_gathered,
)
_scatter_for = define_kernel(
    "scatter(Tensor values, Layout out_layout, Tensor index, Layout index_layout, int axis, bool check, "
    "str mode) -> Tensor",
    _run_scatter,
    _allocate_scattered,
)


@differentiates("gather")
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, layout: Layout, index: Tensor, index_layout: Layout, axis: int, check: bool
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.layout, ctx.index_layout, ctx.axis = for_backward(layout), for_backward(index_layout), axis
        return _gather_for(values, index)(values, layout, index, index_layout, axis, check)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        summed = scatter("sum", grad, ctx.layout, index, ctx.index_layout, ctx.axis)
        return summed, None, None, None, None, None


@differentiates("scatter")
class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        out_layout: Layout,
        index: Tensor,
        index_layout: Layout,
        axis: int,
        check: bool,
        mode: str,
    ) -> Tensor:
        result = _scatter_for(values, index)(values, out_layout, index, index_layout, axis, check, mode)
        ctx.save_for_backward(index, *((values, result) if mode == "max" else ()))
        ctx.out_layout, ctx.index_layout = for_backward(out_layout), for_backward(index_layout)
        ctx.axis, ctx.mode = axis, mode
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, *compared = ctx.saved_tensors
        route = (ctx.out_layout, index, ctx.index_layout, ctx.axis)
        if ctx.mode != "max":
            return gather(grad, *route), None, None, None, None, None, None
        values, result = compared
        is_largest = values == gather(result.detach(), *route)
        # Half types cannot hold every count.
        ties = scatter("sum", is_largest.to(torch.promote_types(grad.dtype, torch.float32)), *route)
        share = gather((grad / ties.clamp(min=1)).to(grad.dtype), *route)
        return torch.where(is_largest, share, 0), None, None, None, None, None, None
