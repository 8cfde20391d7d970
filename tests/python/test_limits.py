"""Sizes past the limits of a launch grid and of 32-bit offsets."""

import pytest
import torch

import brickwork as bw
from reference import assert_exact

MANY = 65537


@pytest.mark.parametrize(
    "grid_shape", [(MANY, 1, 1), (1, MANY, 1), (1, 1, MANY)], ids=["batches", "rows", "columns"]
)
def test_more_blocks_on_an_axis_than_a_launch_grid_has(tier_device, grid_shape):
    layout = bw.Layout(torch.ones(grid_shape, dtype=torch.bool, device=tier_device), 16)
    values = torch.zeros(MANY, 16, 16, dtype=torch.bfloat16, device=tier_device)
    values[-1] = 1
    s = bw.BlockTensor(values.requires_grad_(), layout)
    dense = s.to_dense().detach()
    assert dense[-1, -16:, -16:].sum() == dense.sum() == 256
    assert bw.Layout.from_dense(dense, 16).nnz == 1
    assert torch.equal(bw.to_sparse(dense, layout).values, values)

    x = values.new_ones(layout.shape[-1], 16).requires_grad_()
    product = s @ x
    assert (product[-1, -16:] == 16).all()
    assert product.count_nonzero() == 256
    product.sum().backward()
    assert (values.grad == 16).all()
    assert (x.grad[-16:] == 16).all()
    assert x.grad.count_nonzero() == 256

    weights = bw.softmax(s, scale=100).values.detach()
    assert_exact(weights[-1], torch.full((16, 16), 1 / 16))
    assert weights[0, 0, 0].item() == pytest.approx(0 if grid_shape[-1] == MANY else 1 / 16, abs=1e-30)


def test_more_than_2_to_the_31_elements(gpu):
    blocks, size = 725, 725 * 64
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    layout = bw.Layout.full((size, size), 64, device=gpu)
    values = torch.zeros(blocks * blocks, 64, 64, dtype=torch.bfloat16, device=gpu)
    values[-1] = 1
    s = bw.BlockTensor(values, layout)
    x = torch.ones(size, 64, dtype=torch.bfloat16, device=gpu)

    def assert_only_the_end_is(tensor, end, value):
        assert (end == value).all()
        assert torch.linalg.vector_norm(tensor, 1, dtype=torch.float32) == value * end.numel()

    dense = s.to_dense()
    assert_only_the_end_is(dense, dense[-64:, -64:], 1)
    assert torch.equal(bw.to_sparse(dense, layout).values, values)
    for product in (s @ x, s.mT @ x, (x.mT @ s).mT, bw.matmul(dense, x)):
        assert_only_the_end_is(product, product[-64:], 64)
    del dense

    x[:-64] = 0
    outer = bw.matmul(x, x.mT, layout).values
    assert_only_the_end_is(outer, outer[-1], 64)
    del outer

    weights = bw.softmax(bw.BlockTensor(values.requires_grad_(), layout), scale=100).values
    assert_exact(weights[-1], torch.full((64, 64), 1 / 64))
    assert_exact(weights[0], torch.full((64, 64), 1 / size))
    incoming = torch.zeros_like(values)
    incoming[-1, :, 0] = 1
    weights.backward(incoming)
    assert_exact(values.grad[-1, :, 0], torch.full((64,), 100 / 64 * (1 - 1 / 64), dtype=torch.float64))
    assert not values.grad[0].any()


def test_offsets_past_2_to_the_31_in_a_dense_operand(tier_device):
    """Untouched CPU memory costs nothing."""
    pitch = 2**26
    memory = torch.empty(47 * pitch + 32, dtype=torch.bfloat16, device=tier_device)
    x = memory.as_strided((48, 32), (pitch, 1)).copy_(torch.randint(-3, 4, (48, 32)))
    s = bw.to_sparse(x, bw.Layout.full((48, 32), 16, device=tier_device))
    assert_exact(s.to_dense(), x.contiguous())
    assert_exact(s.mT @ x, x.double().mT @ x.double())
    assert_exact(x @ s.mT, x.double() @ x.double().mT)


def check_the_last_block_moves(layout):
    """For a full `layout`. Only its last block is set, so any offset that wraps around shows."""
    size, device = layout.block_size, layout.device
    values = torch.zeros(layout.nnz, size, size, dtype=torch.bfloat16, device=device)
    values[-1] = 1
    s = bw.BlockTensor(values, layout)

    def assert_only_the_last_block_is_set(result):
        assert (result.values[-1] == 1).all()
        assert not result.values[:-1].any()

    for dim in (-1, -2):
        for lines, value in ((bw.sum(s, dim).flatten(), size), (bw.amax(s, dim).flatten(), 1)):
            assert (lines[-size:] == value).all()
            assert not lines[:-size].any()
    assert_only_the_last_block_is_set(s * bw.amax(s, -1, keepdim=True))
    assert_only_the_last_block_is_set(bw.BlockTensor(s.mT.values, layout.mT))
    assert_only_the_last_block_is_set(bw.split(s, layout.shape[-1] // size))
    assert bw.Layout.from_values(s).nnz == 1

    # Every block points at the last block column, where the last block row alone holds ones.
    index = torch.empty_like(values, dtype=torch.int32)
    index[:] = torch.arange(layout.shape[-1] - size, layout.shape[-1], device=device)
    places = bw.BlockTensor(index, layout)
    assert_only_the_last_block_is_set(bw.scatter(s, -1, places, layout))
    gathered, last_row = bw.gather(s, -1, places).values, layout.shape[-1] // size
    assert (gathered[-last_row:] == 1).all()
    assert not gathered[:-last_row].any()


@pytest.mark.parametrize(
    "grid_shape", [(MANY, 1, 1), (1, MANY, 1), (1, 1, MANY)], ids=["batches", "rows", "columns"]
)
def test_moving_more_blocks_on_an_axis_than_a_launch_grid_has(device, grid_shape):
    check_the_last_block_moves(bw.Layout(torch.ones(grid_shape, dtype=torch.bool, device=device), 16))


def test_moving_more_than_2_to_the_31_elements(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    check_the_last_block_moves(bw.Layout.full((725 * 64, 725 * 64), 64, device=gpu))
