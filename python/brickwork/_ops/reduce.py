"""Sums and maxima over the stored elements of rows or columns."""

from torch import Tensor

from brickwork._block_tensor import BlockTensor
from brickwork._checks import as_matrix_axis, check_type
from brickwork._primitives.arithmetic import reduce


def sum(s: BlockTensor, dim: int, keepdim: bool = False) -> Tensor:
    """The dense sums of each row (`dim` -1) or column (-2). Half types are summed in float32."""
    return _reduced("sum", s, dim, keepdim)


def amax(s: BlockTensor, dim: int, keepdim: bool = False) -> Tensor:
    """The dense maxima of the stored elements of each row (`dim` -1) or column (-2); -inf if it has none.

    NaN propagates. Equal maxima share the gradient evenly.
    """
    return _reduced("amax", s, dim, keepdim)


def _reduced(op: str, s: BlockTensor, dim: int, keepdim: bool) -> Tensor:
    check_type(op, "s", s, BlockTensor)
    stored, layout, transposed = s._operand()
    axis = as_matrix_axis(op, dim, s.shape)
    other_axis = -2 if axis == -1 else -1
    lines = reduce(op, stored, layout, other_axis if transposed else axis)
    return lines.unsqueeze(axis) if keepdim else lines
