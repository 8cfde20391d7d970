"""Torch modules and functions on compressed tensors."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

import brickwork as bw
from blksprs import _checks
from blksprs._cache import GridPlan, LayoutCache, plan_for, plan_with_result
from blksprs._checks import FLOATS, SUPPORTED
from blksprs._entry import eager, operation
from blksprs._operands import check_alike, join, occupied_rows, read_data, read_layouts, read_sparse
from blksprs._tensor import BlksprsTensor, compressed, plain
from brickwork._autocast import autocast

_ELEMENT_WISE_DROPOUTS = (nn.Dropout, nn.AlphaDropout, nn.Identity)


@eager
def apply_torch_linear(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    linear: nn.Linear,
    bias: Tensor | None = None,
) -> tuple[BlksprsTensor, Tensor]:
    """`linear(x)` and its layout: full with a bias, and otherwise in the block rows where `x` has a block.

    `bias` replaces that of `linear`. Autocast applies.
    """
    return apply_torch_linear_cached(x, sparsity_layout, sparsity_block_size, linear, bias)


@operation
def apply_torch_linear_cached(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    linear: nn.Linear,
    bias: Tensor | None = None,
    layout_cache: LayoutCache | None = None,
) -> tuple[BlksprsTensor, Tensor]:
    """`apply_torch_linear` with a cache, which holds layouts and nothing of the parameters."""
    x = autocast(read_data(x, FLOATS))
    weight = _read_parameter(linear.weight, x)
    bias = linear.bias if bias is None else bias
    if bias is not None:
        bias = _read_parameter(bias, x)
        _checks.check_shape(bias.shape, weight.shape[:1], "Bias")
    scalars = (tuple(weight.shape), bias is not None)
    plan = plan_for(
        layout_cache, "linear", _plan_linear, x.device, sparsity_block_size, (sparsity_layout,), *scalars
    )
    layout, out_layout = plan.layouts
    result = bw.matmul(join(x, layout), weight.mT, out_layout)
    return compressed((result if bias is None else result + bias).values), plan.grid


def _read_parameter(parameter: Tensor, x: Tensor) -> Tensor:
    parameter = autocast(plain(parameter))
    _checks.check_dtype(parameter, FLOATS)
    check_alike(x, parameter)
    return parameter


def _plan_linear(
    layouts: Sequence[bw.Layout], _grids: Sequence[Tensor], weight_shape: tuple[int, int], has_bias: bool
) -> GridPlan:
    (layout,) = layouts
    out_features, in_features = weight_shape
    for name, count in (("in_features", in_features), ("out_features", out_features)):
        _checks.check_divisible(count, layout.block_size, name, "the sparsity block size")
    if layout.shape[-1] != in_features:
        raise ValueError(f"The input has {layout.shape[-1]} features, expected the layer's {in_features}")
    rows = layout.grid.any(-1, keepdim=True) | has_bias
    return plan_with_result(layout, rows.repeat(1, 1, out_features // layout.block_size))


@eager
def apply_function_applicable_row_wise(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, function: Callable[[Tensor], Tensor]
) -> BlksprsTensor:
    """The stored elements of `function` of one dense matrix, `[1, rows, cols]`.

    That matrix stacks the block rows that hold a block, or all of them if none does. Absent blocks are zero.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    sparse = read_sparse(x, sparsity_layout, sparsity_block_size)
    # Dropping empty block rows keeps the order of the blocks, so the values fit the new layout as they are.
    grid = sparse.layout.grid.flatten(0, 1)
    if sparse.layout.nnz != 0:
        grid = grid[occupied_rows(sparse.layout)[1]]
    (stacked,) = read_layouts((grid[None],), sparsity_block_size, sparse.device)
    result = _call_checked(function, join(sparse.values, stacked).to_dense())
    return compressed(bw.to_sparse(result, stacked).values)


@eager
def apply_torch_normalisation(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, normalisation: nn.Module
) -> BlksprsTensor:
    """Normalises each row. The zeros of absent blocks count in its statistics."""
    return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, normalisation)


@eager
def apply_torch_dropout(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, dropout: nn.Module
) -> BlksprsTensor:
    """Dropout of the stored elements. Only a module that may need whole rows is given dense ones."""
    if not isinstance(dropout, _ELEMENT_WISE_DROPOUTS):
        return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, dropout)
    values = read_sparse(x, sparsity_layout, sparsity_block_size).values
    result = _call_checked(dropout, values.clone() if getattr(dropout, "inplace", False) else values)
    # A dropout that is switched off returns its input.
    return BlksprsTensor(result.clone() if result is values else result)


def _call_checked(function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
    shape, result = argument.shape, function(argument)
    if not isinstance(result, Tensor):
        raise TypeError(f"function must return a Tensor, got {type(result).__name__}")
    result = plain(result)
    _checks.check_shape(result.shape, shape, "The function's output")
    _checks.check_on_device((result,), argument.device)
    _checks.check_dtype(result, SUPPORTED)
    return result
