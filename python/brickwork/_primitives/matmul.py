"""The matrix product. Its gradients are products of transposed operands, summed over broadcast axes."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _get_fp32_precision_getter
from torch.compiler import is_dynamo_compiling

from brickwork import _C
from brickwork._checks import Shape
from brickwork._dispatch import define_kernel, needs_autograd
from brickwork._layout import Layout
from brickwork._primitives.operand import Operand, new_output, operand_shape, transpose


def matmul(a: Operand, b: Operand, out_layout: Layout | None, out_shape: Shape) -> Tensor:
    """a b in `out_layout`, or dense. Products are summed over the batch axes that `out_shape` lacks."""
    if not needs_autograd(a[0], b[0]):
        return _kernel(*a, *b, out_layout, out_shape)
    if is_dynamo_compiling() and a[0] is b[0]:
        # Dynamo refuses a Function that gets one tensor twice.
        b = (b[0].view_as(b[0]), b[1], b[2])
    product: Tensor = _Matmul.apply(*a, *b, out_layout, out_shape)
    return product


def _allocate(
    a: Tensor,
    _a_layout: Layout | None,
    _a_transposed: bool,
    _b: Tensor,
    _b_layout: Layout | None,
    _b_transposed: bool,
    out_layout: Layout | None,
    out_shape: Shape,
) -> Tensor:
    return new_output(a, out_layout, out_shape)


def _launch(
    out: Tensor,
    a: Tensor,
    a_layout: Layout | None,
    a_transposed: bool,
    b: Tensor,
    b_layout: Layout | None,
    b_transposed: bool,
    out_layout: Layout | None,
    _out_shape: Shape,
) -> None:
    _C.matmul(
        out, a, a_layout, a_transposed, b, b_layout, b_transposed, out_layout, a.is_cuda and allows_tf32()
    )


def allows_tf32() -> bool:
    """PyTorch's older switches, such as allow_tf32, write this setting too; reading those may raise."""
    return _get_fp32_precision_getter("cuda", "matmul") == "tf32"


_kernel = define_kernel(
    "matmul(Tensor a, Layout? a_layout, bool a_transposed, Tensor b, Layout? b_layout, bool b_transposed, "
    "Layout? out_layout, SymInt[] out_shape) -> Tensor",
    _allocate,
    _launch,
)

_Storage = tuple[Layout | None, bool, Shape, bool]
"""How an operand is stored: its layout, its transposed flag, its stored shape, and whether by columns."""


def _storage_of(stored: Tensor, layout: Layout | None, transposed: bool) -> _Storage:
    by_columns = layout is None and stored.stride(-2) == 1 and stored.stride(-1) != 1
    return layout, transposed, operand_shape(stored, layout, False), by_columns


def _gradient(left: Operand, right: Operand, storage: _Storage) -> Tensor:
    """The product of `left` and `right`, stored like the operand whose gradient it is."""
    layout, transposed, shape, by_columns = storage
    if transposed != by_columns:
        left, right = transpose(right), transpose(left)
    if by_columns:
        return matmul(left, right, None, (*shape[:-2], shape[-1], shape[-2])).mT
    return matmul(left, right, layout, shape)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        a_layout: Layout | None,
        a_transposed: bool,
        b: Tensor,
        b_layout: Layout | None,
        b_transposed: bool,
        out_layout: Layout | None,
        out_shape: Shape,
    ) -> Tensor:
        # Each operand serves only the other's gradient.
        ctx.save_for_backward(a if ctx.needs_input_grad[3] else None, b if ctx.needs_input_grad[0] else None)
        ctx.a_storage = _storage_of(a, a_layout, a_transposed)
        ctx.b_storage = _storage_of(b, b_layout, b_transposed)
        ctx.out_layout = out_layout
        return _kernel(a, a_layout, a_transposed, b, b_layout, b_transposed, out_layout, out_shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        a_storage, b_storage = ctx.a_storage, ctx.b_storage
        incoming = (grad, ctx.out_layout, False)
        grad_a = None if b is None else _gradient(incoming, (b, b_storage[0], not b_storage[1]), a_storage)
        grad_b = None if a is None else _gradient((a, a_storage[0], not a_storage[1]), incoming, b_storage)
        return grad_a, None, None, grad_b, None, None, None, None
