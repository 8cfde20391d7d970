"""Shapes and memory of operands."""

from torch import Tensor

from brickwork._checks import Shape
from brickwork._layout import Layout

Operand = tuple[Tensor, Layout | None, bool]


def operand_shape(stored: Tensor, layout: Layout | None, transposed: bool) -> Shape:
    # Slicing a tuple is several times faster than slicing a torch.Size.
    shape = tuple(stored.shape) if layout is None else layout._shape
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def transpose(operand: Operand) -> Operand:
    stored, layout, transposed = operand
    return stored, layout, not transposed


def new_output(like: Tensor, layout: Layout | None, dense_shape: Shape) -> Tensor:
    """Uninitialised values for `layout`, or a dense tensor if that is None."""
    # PyTorch parses separate sizes faster than a tuple.
    if layout is None:
        return like.new_empty(*dense_shape)
    return like.new_empty(layout.nnz, layout._block_size, layout._block_size)
