"""Splitting, merging and repeating. These move whole blocks of any dtype."""

from collections.abc import Sequence

from brickwork import _C, _traced_layouts
from brickwork._block_tensor import BlockTensor
from brickwork._checks import Shape, as_axis, as_integer, as_matrix_axis, as_sizes, check_type
from brickwork._index import build_index, is_traced
from brickwork._layout import Layout
from brickwork._primitives.rearrange import rearrange


def split(s: BlockTensor, parts: int, dim: int = -1, *, out_layout: Layout | None = None) -> BlockTensor:
    """Cuts the columns (`dim` -1) or the rows (-2) into equal `parts` of whole blocks.

    Part `p` of matrix `b` becomes matrix `b * parts + p` of the last batch axis, which is added if there is
    none. With `out_layout`, the result is in that layout and none is built.
    """
    return _along_matrix("split", s, parts, dim, out_layout)


def merge(s: BlockTensor, parts: int, dim: int = -1, *, out_layout: Layout | None = None) -> BlockTensor:
    """The inverse of `split`: joins each run of `parts` matrices side by side (`dim` -1) or stacked (-2)."""
    return _along_matrix("merge", s, parts, dim, out_layout)


def repeat(s: BlockTensor, *counts: int | Sequence[int], out_layout: Layout | None = None) -> BlockTensor:
    """Tiles `s` as `Tensor.repeat` does. Rows or columns that repeat must be whole blocks.

    With `out_layout`, the result is in that layout and none is built.
    """
    check_type("repeat", "s", s, BlockTensor)
    return _rearranged("repeat", s, as_sizes("repeat", "counts", counts), 0, out_layout)


def repeat_interleave(
    s: BlockTensor, count: int, dim: int = 0, *, out_layout: Layout | None = None
) -> BlockTensor:
    """Repeats each entry of the batch axis `dim` in place, as `Tensor.repeat_interleave` does.

    With `out_layout`, the result is in that layout and none is built.
    """
    op = "repeat_interleave"
    check_type(op, "s", s, BlockTensor)
    axis = as_axis(op, dim, s.shape)
    if axis >= -2:
        raise ValueError(f"{op}: dim is {dim}, expected a batch axis of shape {tuple(s.shape)}")
    return _rearranged(op, s, (as_integer(op, "count", count),), axis, out_layout)


def _along_matrix(op: str, s: BlockTensor, parts: int, dim: int, out_layout: Layout | None) -> BlockTensor:
    check_type(op, "s", s, BlockTensor)
    return _rearranged(op, s, (as_integer(op, "parts", parts),), as_matrix_axis(op, dim, s.shape), out_layout)


def _rearranged(op: str, s: BlockTensor, counts: Shape, axis: int, out_layout: Layout | None) -> BlockTensor:
    layout = s.layout
    if out_layout is None and is_traced():
        out_layout = Layout._from_parts(_traced_layouts.rearranged(layout, op, counts, axis))
    elif out_layout is None:
        out_layout = Layout._from_parts(build_index(_C.layout_rearranged, layout, op, counts, axis))
    else:
        check_type(op, "out_layout", out_layout, Layout)
    return BlockTensor._wrap(rearrange(s.values, layout, out_layout, op, counts, axis), out_layout)
