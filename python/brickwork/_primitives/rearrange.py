"""Splitting, merging and repeating whole blocks. The adjoint sums the copies of each block."""

from typing import Any

import torch
from torch import Tensor

from brickwork import _C
from brickwork._checks import Shape
from brickwork._dispatch import define_kernel, differentiates, for_backward, needs_autograd
from brickwork._layout import Layout
from brickwork._primitives.operand import new_output


def rearrange(
    values: Tensor,
    layout: Layout,
    out_layout: Layout,
    kind: str,
    counts: Shape,
    axis: int,
    adjoint: bool = False,
) -> Tensor:
    """From `values` in `layout` to values in `out_layout`; `kind` names the public function."""
    run = _Rearrange.apply if needs_autograd(values) else _kernel_for(values)
    return run(values, layout, out_layout, kind, counts, axis, adjoint)


def _allocate(values: Tensor, _layout: Layout, out_layout: Layout, *_: object) -> Tensor:
    return new_output(values, out_layout, ())


def _run(
    values: Tensor, layout: Layout, out_layout: Layout, kind: str, counts: Shape, axis: int, adjoint: bool
) -> Tensor:
    out = new_output(values, out_layout, ())
    _C.rearrange(out, values, layout, out_layout, kind, tuple(counts), axis, adjoint)
    return out


_kernel_for = define_kernel(
    "rearrange(Tensor values, Layout layout, Layout out_layout, str kind, SymInt[] counts, int axis, "
    "bool adjoint) -> Tensor",
    _run,
    _allocate,
)


@differentiates("rearrange")
class _Rearrange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        layout: Layout,
        out_layout: Layout,
        kind: str,
        counts: Shape,
        axis: int,
        adjoint: bool,
    ) -> Tensor:
        ctx.back = (for_backward(out_layout), for_backward(layout), kind, counts, axis, not adjoint)
        return _kernel_for(values)(values, layout, out_layout, kind, counts, axis, adjoint)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rearrange(grad, *ctx.back), None, None, None, None, None, None
