"""Reducing rows or columns, and arithmetic that broadcasts along them. Each gives the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from brickwork import _C
from brickwork._checks import Shape
from brickwork._dispatch import define_kernel, differentiates, for_backward, needs_autograd
from brickwork._layout import Layout
from brickwork._primitives.copy import copy
from brickwork._primitives.operand import new_output

Term = tuple[Tensor, bool]
"""A tensor, and whether it is values in the result's layout. If not, it broadcasts to that layout's shape."""


def reduce(reduction: str, values: Tensor, layout: Layout, axis: int, widens: bool = False) -> Tensor:
    """The "sum" or "amax" along `axis`, -1 or -2, which is dropped. `widens` gives half types float32."""
    run = _Reduce.apply if needs_autograd(values) else _reduce_for(values)
    return run(values, layout, reduction, axis, widens)


def combine(arithmetic: str, x: Term, y: Term, layout: Layout) -> Tensor:
    """The values in `layout` of "add", "sub", "mul" or "div" of two terms of one dtype."""
    run = _Combine.apply if needs_autograd(x[0], y[0]) else _combine_for(x[0], y[0])
    return run(x[0], x[1], y[0], y[1], layout, arithmetic)


def _allocate_lines(values: Tensor, layout: Layout, _reduction: str, axis: int, widens: bool) -> Tensor:
    dtype = torch.promote_types(values.dtype, torch.float32) if widens else values.dtype
    return values.new_empty(*layout._shape[:-2], layout._shape[-2 if axis == -1 else -1], dtype=dtype)


def _run_reduce(values: Tensor, layout: Layout, reduction: str, axis: int, widens: bool) -> Tensor:
    out = _allocate_lines(values, layout, reduction, axis, widens)
    _C.reduce(out, values, layout, reduction, axis)
    return out


def _allocate_values(x: Tensor, *arguments: Any) -> Tensor:
    *_, layout, _arithmetic = arguments
    return new_output(x, layout, ())


def _run_combine(
    x: Tensor, x_sparse: bool, y: Tensor, y_sparse: bool, layout: Layout, arithmetic: str
) -> Tensor:
    out = new_output(x, layout, ())
    _C.combine(out, x, x_sparse, y, y_sparse, layout, arithmetic)
    return out


_reduce_for = define_kernel(
    "reduce(Tensor values, Layout layout, str reduction, int axis, bool widens) -> Tensor",
    _run_reduce,
    _allocate_lines,
)
_combine_for = define_kernel(
    "combine(Tensor x, bool x_sparse, Tensor y, bool y_sparse, Layout layout, str arithmetic) -> Tensor",
    _run_combine,
    _allocate_values,
)


def _spread(lines: Tensor, layout: Layout, axis: int) -> Tensor:
    """Values that repeat `lines` along `axis`. As a sum and not a copy, its own gradient stays sparse."""
    return combine("add", (lines.unsqueeze(axis), False), (lines.new_zeros(1, 1), False), layout)


def _amax_gradient(grad: Tensor, values: Tensor, result: Tensor, layout: Layout, axis: int) -> Tensor:
    is_largest = (values == _spread(result.detach().to(values.dtype), layout, axis)).to(grad.dtype)
    # Half types cannot hold every count.
    ties = reduce("sum", is_largest, layout, axis, widens=True)
    # An empty line must not divide by zero. A line with NaN does, and so passes it on as torch.amax does.
    ties = torch.where(result.isnan(), ties, ties.clamp(min=1))
    share = (grad / ties).to(grad.dtype).unsqueeze(axis)
    return combine("mul", (is_largest, True), (share, False), layout)


@differentiates("reduce")
class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, reduction: str, axis: int, widens: bool) -> Tensor:
        result = _reduce_for(values)(values, layout, reduction, axis, widens)
        if reduction == "amax":
            ctx.save_for_backward(values, result)
        ctx.layout, ctx.reduction, ctx.axis, ctx.dtype = for_backward(layout), reduction, axis, values.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.to(ctx.dtype)
        if ctx.reduction == "sum":
            return _spread(grad, ctx.layout, ctx.axis), None, None, None, None
        values, result = ctx.saved_tensors
        return _amax_gradient(grad, values, result, ctx.layout, ctx.axis), None, None, None, None


def _sum_to(values: Tensor, layout: Layout, shape: Shape | None) -> Tensor:
    """The gradient of a dense term of `shape`, or of a sparse one if that is None, from its elements'."""
    if shape is None:
        return values
    if values.is_complex():
        return torch.complex(_sum_to(values.real, layout, shape), _sum_to(values.imag, layout, shape))
    for axis in (-1, -2):
        if shape[axis] == 1:
            # Lines that are summed further must not be rounded yet, nor overflow.
            widens = shape[:-2] != layout._shape[:-2] or shape[-3 - axis] == 1
            lines = reduce("sum", values, layout, axis, widens)
            return lines.unsqueeze(axis).sum_to_size(shape).to(values.dtype)
    return copy(values, layout, False, None).sum_to_size(shape)


@differentiates("combine")
class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_sparse: bool, y: Tensor, y_sparse: bool, layout: Layout, arithmetic: str
    ) -> Tensor:
        result = _combine_for(x, y)(x, x_sparse, y, y_sparse, layout, arithmetic)
        needs_x, needs_y = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
        if arithmetic == "mul":
            ctx.save_for_backward(x if needs_y else None, y if needs_x else None)
        elif arithmetic == "div":
            ctx.save_for_backward(result if needs_y else None, y)
        ctx.x_shape = None if x_sparse else tuple(x.shape)
        ctx.y_shape = None if y_sparse else tuple(y.shape)
        ctx.layout, ctx.arithmetic = for_backward(layout), arithmetic
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, x_shape, y_shape = ctx.layout, ctx.x_shape, ctx.y_shape
        needs_x, needs_y = ctx.needs_input_grad[0], ctx.needs_input_grad[2]

        if ctx.arithmetic == "mul":
            x, y = ctx.saved_tensors
            to_x = combine("mul", (grad, True), (y.conj(), y_shape is None), layout) if needs_x else grad
            to_y = combine("mul", (grad, True), (x.conj(), x_shape is None), layout) if needs_y else grad
        elif ctx.arithmetic == "div":
            result, y = ctx.saved_tensors
            to_x = combine("div", (grad, True), (y.conj(), y_shape is None), layout)
            to_y = combine("mul", (to_x, True), (result.conj(), True), layout) if needs_y else grad
        elif layout._has_padding and ((needs_x and x_shape is None) or (needs_y and y_shape is None)):
            to_x = to_y = copy(grad, layout, False, layout)
        else:
            to_x = to_y = grad
        grad_x = _sum_to(to_x, layout, x_shape) if needs_x else None
        grad_y = _sum_to(to_y, layout, y_shape) if needs_y else None
        if grad_y is not None and ctx.arithmetic in ("sub", "div"):
            grad_y = -grad_y
        return grad_x, None, grad_y, None, None, None
