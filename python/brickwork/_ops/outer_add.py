"""The sum of a column and a row, in stored blocks only."""

from torch import Tensor

from brickwork._block_tensor import BlockTensor
from brickwork._checks import check_same, check_type, common_batch
from brickwork._elementwise import promote
from brickwork._layout import Layout
from brickwork._primitives.arithmetic import combine


def outer_add(x: Tensor, y: Tensor, layout: Layout) -> BlockTensor:
    """`x[..., :, None] + y[..., None, :]` in the blocks of `layout`.

    `x` is `[*batch, rows]` and `y` is `[*batch, cols]`, of any dtypes, which promote as in PyTorch. The three
    batches broadcast.
    """
    op = "outer_add"
    check_type(op, "layout", layout, Layout)
    batch, batch_name = layout._shape[:-2], "the layout"
    for name, line, size in (("x", x, layout._shape[-2]), ("y", y, layout._shape[-1])):
        check_type(op, name, line, Tensor)
        shape = tuple(line.shape)
        if shape[-1:] != (size,):
            raise ValueError(f"{op}: {name} has shape {shape}, expected (*batch, {size}) to match the layout")
        if not line.is_meta:
            check_same(op, "device", name, line.device, "the layout", layout.device)
        batch, batch_name = common_batch(op, name, shape[:-1], batch_name, batch), "x and the layout"
    layout = layout._expand(batch)
    column, row = promote("add", x.unsqueeze(-1), y.unsqueeze(-2))
    return BlockTensor._wrap(combine("add", (column, False), (row, False), layout), layout)
