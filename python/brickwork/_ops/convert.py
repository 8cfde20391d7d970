"""Into a layout, from a dense tensor or from another layout."""

from torch import Tensor

from brickwork._block_tensor import BlockTensor
from brickwork._checks import check_broadcasts, check_matrix, check_same, check_type, common_batch
from brickwork._layout import Layout
from brickwork._primitives.copy import copy
from brickwork._primitives.operand import operand_shape


def to_sparse(x: Tensor, layout: Layout) -> BlockTensor:
    """Copies the blocks of `x`, `[*batch, rows, cols]` of any dtype, that `layout` stores.

    The batches of `x` and `layout` broadcast. The gradient is zero in the dropped blocks.
    """
    op = "to_sparse"
    check_type(op, "x", x, Tensor)
    check_type(op, "layout", layout, Layout)
    if not x.is_meta:
        check_same(op, "device", "x", x.device, "the layout", layout.device)
    shape = tuple(x.shape)
    if shape != layout._shape:
        check_matrix(op, "x", shape)
        check_same(op, "matrix shape", "x", shape[-2:], "the layout", layout._shape[-2:])
        layout = layout._expand(common_batch(op, "x", shape[:-2], "the layout", layout._shape[:-2]))
        x = x.expand(layout._shape)
    return BlockTensor._wrap(copy(x, None, False, layout), layout)


def relayout(s: BlockTensor, layout: Layout) -> BlockTensor:
    """Copies `s`, of any dtype, into `layout`, which has its shape and any block size.

    Elements that only `layout` stores are zero. Those that it lacks are dropped, and their gradient is zero.
    """
    op = "relayout"
    check_type(op, "s", s, BlockTensor)
    check_type(op, "layout", layout, Layout)
    operand = s._operand()
    shape = operand_shape(*operand)
    check_same(op, "device", "layout", layout.device, "s", operand[1].device)
    check_same(op, "matrix shape", "layout", layout._shape[-2:], "s", shape[-2:])
    if layout._shape != shape:
        check_broadcasts(op, "layout", layout._shape, shape)
        layout = layout._expand(shape[:-2])
    return BlockTensor._wrap(copy(*operand, layout), layout)
