"""Gather and scatter, as PyTorch defines them on the dense tensors."""

from brickwork._block_tensor import BlockTensor
from brickwork._checks import as_axis, check_type
from brickwork._layout import Layout
from brickwork._primitives import indexed


def gather(s: BlockTensor, dim: int, index: BlockTensor, *, check_indices: bool = True) -> BlockTensor:
    """`torch.gather` for the stored elements of `index`, whose layout the result has.

    Args:
        s: any dtype. Its absent blocks read as 0.
        dim: any axis, batch axes included.
        index: int32 or int64, of the rank of `s` and no larger than it except along `dim`.
        check_indices: waits for the device, to raise IndexError for an index out of range. Without it, and
            under graph capture, such an index reads 0.
    """
    op = "gather"
    check_type(op, "s", s, BlockTensor)
    check_type(op, "index", index, BlockTensor)
    layout, index_layout = s.layout, index.layout
    axis = as_axis(op, dim, layout._shape)
    values = indexed.gather(s.values, layout, index.values, index_layout, axis, bool(check_indices))
    return BlockTensor._wrap(values, index_layout)


def scatter(
    s: BlockTensor,
    dim: int,
    index: BlockTensor,
    out_layout: Layout,
    reduce: str = "sum",
    *,
    check_indices: bool = True,
) -> BlockTensor:
    """Sends each stored element of `s` along `dim` to where `index` says. What receives none is 0.

    On a GPU, the result may differ from run to run unless `torch.use_deterministic_algorithms(True)` is set.

    Args:
        s: any dtype.
        dim: any axis, batch axes included.
        index: int32 or int64, in a layout equal to that of `s`.
        out_layout: of the rank of `s` and no smaller than it except along `dim`. What is sent to its absent
            blocks is dropped; `Layout.from_indices` has every block that is needed.
        reduce: "sum", "max", or "overwrite", where one writer wins.
        check_indices: waits for the device, to raise IndexError for an index out of range. Without it, and
            under graph capture, its element is dropped.
    """
    op = "scatter"
    check_type(op, "s", s, BlockTensor)
    check_type(op, "index", index, BlockTensor)
    check_type(op, "out_layout", out_layout, Layout)
    if reduce not in ("sum", "max", "overwrite"):
        raise ValueError(f"{op}: reduce is {reduce!r}, expected 'sum', 'max' or 'overwrite'")
    layout = s.layout
    axis = as_axis(op, dim, layout._shape)
    if index.layout != layout:
        raise ValueError(f"{op}: index has {index.layout!r}, expected a layout equal to {layout!r} of s")
    values = indexed.scatter(reduce, s.values, out_layout, index.values, layout, axis, bool(check_indices))
    return BlockTensor._wrap(values, out_layout)
