import pytest
import torch

import brickwork as bw
from reference import (
    BLOCK_SIZES,
    assert_exact,
    assert_within,
    check_exactly,
    dirty_the_allocator,
    each_dtype,
    integers,
    random_grid,
    sparse_matrix,
)

each_dim = pytest.mark.parametrize("dim", [-1, -2])


def ragged(block_size):
    return (2, 4 * block_size - 11, 4 * block_size + 5)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@each_dtype()
@each_dim
def test_sum(device, block_size, dtype, dim):
    s = sparse_matrix(integers(*ragged(block_size)), block_size, dtype, device)
    dirty_the_allocator(s.leaf)
    check_exactly(bw.sum(s.operand, dim), s.dense.sum(dim), s)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@each_dtype()
@each_dim
def test_amax_shares_its_gradient_among_ties(device, block_size, dtype, dim):
    """Half of the lines have only negative elements, and the others a maximum equal to cleared padding."""
    data = integers(*ragged(block_size)) - 3
    data[0] -= 1
    s = sparse_matrix(data, block_size, dtype, device)
    expected = s.source.masked_fill(~s.mask, -torch.inf).amax(dim)
    assert expected.isneginf().any()
    result = bw.amax(s.operand, dim)
    assert_exact(result, expected)
    grad = integers(*expected.shape)
    expected.backward(grad)
    result.backward(grad.to(result))
    assert_within(s.leaf.grad, s.expected_grad, torch.finfo(dtype).eps * s.expected_grad.abs())


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dim", [2, 3])
def test_a_transposed_operand_on_an_expanded_layout(tier_device, dtype, dim):
    s = sparse_matrix(integers(2, 3, 70, 100), 16, dtype, tier_device, random_grid((70, 100), 16))
    check_exactly(bw.sum(s.operand.mT, dim, keepdim=True), s.dense.mT.sum(dim, keepdim=True), s)
    assert_exact(
        bw.amax(s.operand.mT, dim, True), s.source.masked_fill(~s.mask, -torch.inf).mT.amax(dim, True)
    )


@each_dim
def test_nan_and_infinity_in_a_maximum(device, dim):
    data = torch.randn(32, 32, dtype=torch.float64).float().double()
    data[5], data[:, 5], data[20, 20] = -torch.inf, -torch.inf, torch.nan
    s = sparse_matrix(data, 16, torch.float32, device, torch.ones(2, 2, dtype=torch.bool))
    result, expected = bw.amax(s.operand, dim), s.source.amax(dim)
    result.sum().backward()
    expected.sum().backward()
    for actual, wanted in ((result, expected), (s.leaf.grad, s.expected_grad)):
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=0, atol=0, equal_nan=True)


@each_dim
def test_65536_halves_do_not_saturate(device, dim):
    layout = bw.Layout.full((16, 65536) if dim == -1 else (65536, 16), 16, device=device)
    ones = torch.ones(4096, 16, 16, dtype=torch.bfloat16, device=device)
    assert (bw.sum(bw.BlockTensor(ones, layout), dim) == 65536).all()
    # Float16 cannot hold the number of ties.
    ties = ones.half().requires_grad_()
    (bw.amax(bw.BlockTensor(ties, layout), dim) * 1024).sum().backward()
    assert (ties.grad == 1 / 64).all()


@pytest.mark.parametrize("shape", [(2, 48, 32), (0, 48, 32), (2, 48, 0)])
@each_dim
def test_no_blocks(device, shape, dim):
    grid = torch.zeros(shape[0], shape[1] // 16, shape[2] // 16, dtype=torch.bool)
    s = sparse_matrix(integers(*shape), 16, torch.float32, device, grid)
    largest = bw.amax(s.operand, dim)
    assert_exact(largest, torch.full_like(s.source.sum(dim), -torch.inf))
    largest.sum().backward()
    check_exactly(bw.sum(s.operand, dim), s.dense.sum(dim), s)
