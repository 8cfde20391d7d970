"""Softmax along the rows of a block-sparse matrix."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from brickwork import _C
from brickwork._dispatch import define_kernel, differentiates, for_backward, needs_autograd
from brickwork._layout import Layout
from brickwork._pattern import Pattern


def softmax(values: Tensor, layout: Layout, scale: float, pattern: Pattern | None) -> Tensor:
    run = _Softmax.apply if needs_autograd(values) else _forward_for(values)
    return run(values, layout, scale, pattern)


def _allocate(values: Tensor, *_: object) -> Tensor:
    return torch.empty_like(values, memory_format=torch.contiguous_format)


def _run_forward(values: Tensor, layout: Layout, scale: float, pattern: Pattern | None) -> Tensor:
    out = _allocate(values)
    _C.softmax(out, values, layout, scale, pattern)
    return out


def _run_backward(grad: Tensor, result: Tensor, layout: Layout, scale: float) -> Tensor:
    out = _allocate(grad)
    _C.softmax_backward(out, grad, result, layout, scale)
    return out


_forward_for = define_kernel(
    "softmax(Tensor values, Layout layout, float scale, Pattern? pattern) -> Tensor", _run_forward, _allocate
)
_backward_for = define_kernel(
    "softmax_backward(Tensor grad, Tensor result, Layout layout, float scale) -> Tensor",
    _run_backward,
    _allocate,
)


@differentiates("softmax")
class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, scale: float, pattern: Pattern | None) -> Tensor:
        result = _forward_for(values)(values, layout, scale, pattern)
        ctx.save_for_backward(result)
        ctx.layout, ctx.scale = for_backward(layout), scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result,) = ctx.saved_tensors
        run = _SoftmaxGradient.apply if needs_autograd(grad, result) else _backward_for(grad, result)
        return run(grad, result, ctx.layout, ctx.scale), None, None, None


@differentiates("softmax_backward")
class _SoftmaxGradient(torch.autograd.Function):
    """Refuses a second derivative. `once_differentiable` would miss the one that runs through `result`."""

    @staticmethod
    def forward(_ctx: Any, grad: Tensor, result: Tensor, layout: Layout, scale: float) -> Tensor:
        return _backward_for(grad, result)(grad, result, layout, scale)

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> NoReturn:
        raise NotImplementedError("softmax: the second derivative is not implemented")
