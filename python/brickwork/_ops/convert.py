"""From dense to block-sparse."""

from torch import Tensor

from brickwork._block_tensor import BlockTensor
from brickwork._checks import check_matrix, check_same, check_type, common_batch
from brickwork._layout import Layout
from brickwork._primitives.copy import copy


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
