"""Arithmetic between a BlockTensor and a dense tensor, and outer_add."""

import operator

import pytest
import torch

import brickwork as bw
from reference import (
    BLOCK_SIZES,
    FLOAT_DTYPES,
    OTHER_DTYPES,
    assert_exact,
    blocks_of,
    check_exactly,
    converted,
    dense_matrix,
    each_dtype,
    element_mask,
    integers,
    random_grid,
    sparse_matrix,
)

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
each_operator = pytest.mark.parametrize("function", OPERATORS, ids=lambda function: function.__name__)


def powers_of_two(*shape):
    """Quotients of these are exact."""
    return 2.0 ** torch.randint(3, shape, dtype=torch.float64) * (2 * torch.randint(2, shape) - 1)


def check_both_orders(function, shape, dense_shape, block_size, dtype, device, transposed=False):
    for apply in (function, lambda x, y: function(y, x)):
        s = sparse_matrix(powers_of_two(*shape), block_size, dtype, device)
        dense = dense_matrix(powers_of_two(*dense_shape), dtype, device)
        operand, source, grid = (x.mT if transposed else x for x in (s.operand, s.source, s.grid))
        check_exactly(apply(operand, dense.leaf), apply(source, dense.source), s, dense, grid=grid)


@each_operator
@pytest.mark.parametrize(
    "dense_shape", [(2, 70, 1), (2, 1, 100), (70, 1), (100,), (2, 1, 1), (1,), (70, 100)], ids=str
)
def test_every_way_to_broadcast(device, function, dense_shape):
    check_both_orders(function, (2, 70, 100), dense_shape, 16, torch.float32, device)


@each_operator
@pytest.mark.parametrize(("block_size", "dtype"), list(zip(BLOCK_SIZES, FLOAT_DTYPES, strict=True)), ids=str)
def test_rows_and_columns(tier_device, function, block_size, dtype):
    rows, cols = 2 * block_size - 3, 2 * block_size
    for dense_shape in ((2, rows, 1), (2, 1, cols)):
        check_both_orders(function, (2, rows, cols), dense_shape, block_size, dtype, tier_device)


@each_operator
@pytest.mark.parametrize("dense_shape", [(100, 1), (70,), (2, 100, 70)], ids=str)
def test_a_transposed_operand(device, function, dense_shape):
    check_both_orders(function, (2, 70, 100), dense_shape, 16, torch.float64, device, transposed=True)


@each_operator
@pytest.mark.parametrize(
    ("sparse_dtype", "dense_dtype"),
    [(torch.float16, torch.bfloat16), (torch.int32, torch.int64), (torch.bool, torch.float16)],
    ids=str,
)
def test_types_promote_as_in_pytorch(device, function, sparse_dtype, dense_dtype):
    if sparse_dtype == torch.bool and function is operator.sub:
        sparse_dtype = torch.uint8
    data, row = integers(40, 50).abs(), powers_of_two(50).to(dense_dtype)
    grid = random_grid(data.shape, 16)
    result = function(converted(data, grid, sparse_dtype, device), row.to(device))
    expected = function(data.to(sparse_dtype), row)
    assert result.dtype == expected.dtype
    assert_exact(result.values, blocks_of(expected, grid, 16))


def test_each_gradient_has_the_dtype_of_its_input(device):
    s = sparse_matrix(integers(40, 50), 16, torch.bfloat16, device)
    column = dense_matrix(integers(40, 1), torch.float32, device)
    check_exactly(s.operand * column.leaf, s.source * column.source, s, column, grid=s.grid)


@each_dtype([torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dense_shape", [(5, 1, 1), (1,), (70, 1), (100,)], ids=str)
def test_a_half_gradient_is_rounded_only_after_its_last_sum(tier_device, dtype, dense_shape):
    s = sparse_matrix(integers(5, 70, 100), 16, dtype, tier_device)
    dense = dense_matrix(integers(*dense_shape), dtype, tier_device)
    incoming = torch.randint(-255, 256, (5, 70, 100)) * element_mask(s.grid, 16, (5, 70, 100))
    (s.operand + dense.leaf).values.backward(blocks_of(incoming, s.grid, 16).to(tier_device, dtype))
    assert torch.equal(dense.leaf.grad.cpu(), incoming.double().sum_to_size(dense_shape).to(dtype))


@each_operator
def test_complex_gradients(device, function):
    x = (powers_of_two(20, 40) * (1 + 1j)).to(device).requires_grad_()
    row = (powers_of_two(40) * (1 - 1j)).to(device).requires_grad_()
    grid = random_grid(x.shape, 16)
    layout, mask = bw.Layout(grid.to(device), 16, x.shape), element_mask(grid, 16, x.shape).to(device)
    grad = torch.randn_like(x)
    results = function(bw.to_sparse(x, layout), row).to_dense(), function(x, row) * mask
    torch.testing.assert_close(
        *([z.cpu() for z in (y, *torch.autograd.grad(y, (x, row), grad))] for y in results)
    )


@pytest.mark.parametrize(("block_size", "dtype"), list(zip(BLOCK_SIZES, FLOAT_DTYPES, strict=True)), ids=str)
def test_outer_add(device, block_size, dtype):
    rows, cols = 4 * block_size - 3, 4 * block_size + 5
    x, y = dense_matrix(integers(2, rows), dtype, device), dense_matrix(integers(2, cols), dtype, device)
    grid = random_grid((2, rows, cols), block_size)
    result = bw.outer_add(x.leaf, y.leaf, bw.Layout(grid.to(device), block_size, (rows, cols)))
    check_exactly(result, x.source[:, :, None] + y.source[:, None], x, y, grid=grid)


def test_outer_add_broadcasts_three_batches_and_takes_one_tensor_twice(device):
    x, grid = dense_matrix(integers(3, 70), torch.float32, device), random_grid((2, 1, 1, 70, 70), 16)
    result = bw.outer_add(x.leaf[:, None], x.leaf, bw.Layout(grid.to(device), 16, (70, 70)))
    expected = (x.source[:, None, :, None] + x.source[:, None]).expand(2, -1, -1, -1, -1)
    check_exactly(result, expected, x, grid=grid.expand(2, 3, 3, -1, -1))


@each_dtype(OTHER_DTYPES)
def test_outer_add_wraps_integers_and_ors_bools(device, dtype):
    x, y = ((torch.randint(2, (size,)) * 100).to(dtype) for size in (40, 50))
    grid = random_grid((40, 50), 16)
    result = bw.outer_add(x.to(device), y.to(device), bw.Layout(grid.to(device), 16, (40, 50)))
    assert result.dtype == dtype
    assert_exact(result.values, blocks_of(x[:, None] + y, grid, 16))


@pytest.mark.parametrize("batch", [0, 2])
def test_no_blocks(device, batch):
    grid = torch.zeros(batch, 2, 3, dtype=torch.bool)
    s = sparse_matrix(integers(batch, 32, 48), 16, torch.float32, device, grid)
    row = dense_matrix(integers(48), torch.float32, device)
    check_exactly(s.operand * row.leaf, s.source * row.source, s, row, grid=grid)
