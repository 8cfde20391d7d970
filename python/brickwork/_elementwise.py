"""Element-wise maths on the values of a layout, with the padding of edge blocks kept out of it."""

from collections.abc import Callable

import torch
from torch import Tensor

from brickwork._checks import check_same, check_type
from brickwork._layout import Layout
from brickwork._primitives.copy import copy

Scalar = complex | Tensor
"""A Python number, or a tensor without dimensions."""


def apply(
    op: str, function: Callable[..., Tensor], layout: Layout, values: Tensor, *others: Scalar
) -> Tensor:
    """`function(values, *others)`, where each of `others` is a scalar or more values of `layout`."""
    if layout._has_padding and torch.is_grad_enabled():
        others = tuple(_shield(other, layout, values) for other in others)
        values = _clear_padding(values, layout)
    result = function(values, *others)
    check_type(op, "the result", result, Tensor)
    check_same(op, "shape", "the result", result.shape, "the values", values.shape)
    check_same(op, "device", "the result", result.device, "the values", values.device)
    return _clear_padding(result, layout) if layout._has_padding else result


def promote(op: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors with dimensions, in the dtype of PyTorch's result for `op`."""
    dtype = torch.promote_types(x.dtype, y.dtype)
    if op == "div" and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return x.to(dtype), y.to(dtype)


def _clear_padding(values: Tensor, layout: Layout) -> Tensor:
    """Clears it in the gradient too, where even zeros may have turned into 0 / 0."""
    return copy(values, layout, False, layout)


def _shield(other: Scalar, layout: Layout, values: Tensor) -> Scalar:
    """`other` in a form whose gradient takes nothing from the padding."""
    if not isinstance(other, Tensor) or not other.requires_grad:
        return other
    if other.ndim == 0:
        other = other.to(values.device, torch.result_type(values, other)).expand(values.shape)
    return _clear_padding(other, layout)
