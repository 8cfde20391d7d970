"""The product of two compressed tensors."""

from collections.abc import Sequence

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from blksprs import _checks
from blksprs._cache import LayoutCache, Plan, fill_cache, plan_for
from blksprs._checks import FLOATS
from blksprs._entry import eager, operation
from blksprs._operands import check_alike, check_values, read_data
from blksprs._tensor import BlksprsTensor, compressed
from brickwork import Layout
from brickwork._autocast import autocast
from brickwork._primitives.matmul import matmul as matmul_primitive


@operation
def matmul(
    x: Tensor,
    sparsity_layout_x: Tensor,
    y: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
    sparsity_block_size: int,
    layout_cache: LayoutCache | None = None,
) -> BlksprsTensor:
    """The blocks of `x @ y` that the output layout marks. Autocast applies, and batches do not broadcast."""
    x, y = read_data(x, FLOATS), read_data(y, FLOATS)
    if _is_any_autocast_enabled():
        x, y = autocast(x), autocast(y)
    check_alike(x, y)
    grids = (sparsity_layout_x, sparsity_layout_y, sparsity_layout_output)
    plan = plan_for(layout_cache, "matmul", _plan, x.device, sparsity_block_size, grids)
    x_layout, y_layout, out_layout = plan.layouts
    check_values(x, x_layout)
    check_values(y, y_layout, "y")
    return compressed(matmul_primitive((x, x_layout, False), (y, y_layout, False), out_layout, ()))


def _plan(layouts: Sequence[Layout], grids: Sequence[Tensor]) -> Plan:
    x_shape, y_shape, out_shape = grids[0].shape, grids[1].shape, grids[2].shape
    batch, rows, inner = x_shape
    cols = y_shape[2]
    if y_shape != (batch, inner, cols) or out_shape != (batch, rows, cols):
        _checks.check_product(x_shape, y_shape)
        _checks.check_shape(out_shape, (batch, rows, cols), "Output sparsity layout")
    return Plan(layouts)


@eager
def matmul_build_layout_cache(
    layout_cache: LayoutCache | None,
    sparsity_layout_x: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
) -> LayoutCache:
    """Prepares `matmul` for these layouts, in `layout_cache` or a new one."""
    grids = (sparsity_layout_x, sparsity_layout_y, sparsity_layout_output)
    return fill_cache(layout_cache, "matmul", _plan, grids)
