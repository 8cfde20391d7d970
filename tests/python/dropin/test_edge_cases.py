"""Special values and sizes, and the places where the Triton library goes wrong."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import blksprs as bs
from dropin.calls import Inputs, bare
from dropin.cases import CASES, causal_pairs
from reference import assert_exact, each_dtype


def full(*shape, device="cpu"):
    return torch.ones(shape, dtype=torch.bool, device=device)


@pytest.mark.parametrize("fill", [math.inf, -math.inf, -2.5])
def test_fill_values(fill):
    dense = bs.ops.to_dense(torch.ones(1, 16, 16).half(), torch.tensor([[[1, 0]]]), 16, fill_value=fill)
    assert dense[0, 0, 15:17].tolist() == [1, fill]


def test_results_never_share_storage_with_inputs():
    x, grid = torch.ones(1, 16, 16), torch.ones(1, 1, 1, dtype=torch.int16)
    copies = [
        bs.ops.to_sparse(x, grid, 16),
        bs.ops.to_dense(x, grid, 16),
        bs.ops.adapt_layout(x, grid, 16, 16)[0],
    ]
    for values, result_grid in (
        bs.ops.transpose(x, grid, 16),
        bs.ops.split(x, grid, 1, 2, 16),
        bs.ops.merge(x, grid, 1, 2, 16),
        bs.ops.repeat(x, grid, (1, 1, 1), 16),
        bs.ops.repeat_interleave(x, grid, 1, 16),
    ):
        assert result_grid.dtype == grid.dtype
        copies += [values, result_grid]
    assert not {copy.data_ptr() for copy in copies} & {x.data_ptr(), grid.data_ptr()}
    assert bs.ops.repeat(x, grid, (1, 1, 1), 16, grid)[1].dtype == torch.bool


def test_adapting_to_smaller_blocks_drops_those_of_zeros():
    x, grid = torch.zeros(1, 32, 32), full(1, 1, 1)
    x[0, 0, 16], x[0, 16, 0] = torch.nan, -0.0
    values, found = bs.ops.adapt_layout(x, grid, 32, 16)
    assert found.tolist() == [[[False, True], [False, False]]]
    assert values[0, 0, 0].isnan()
    assert torch.equal(bs.layouting.build_sparsity_layout(x, 16), found)
    target = torch.ones(1, 2, 2)
    assert bs.ops.adapt_layout(x, grid, 32, 16, target)[1] is target


@pytest.mark.parametrize("repeats", [0, (0, 1, 1), (2, 0, 1), (1, 1, 0)], ids=str)
def test_repeating_zero_times(repeats):
    x, grid = torch.ones(2, 16, 16, requires_grad=True), full(1, 1, 2)
    values, repeated = (bs.ops.repeat if repeats else bs.ops.repeat_interleave)(x, grid, repeats, 16)
    assert (values.shape, repeated.shape) == ((0, 16, 16), grid.repeat(repeats or (0, 1, 1)).shape)
    assert torch.equal(torch.autograd.grad(values.sum(), x)[0], torch.zeros_like(x))


def test_nan_does_not_cross_an_absent_block(device):
    x, y = torch.ones(2, 16, 16, device=device), torch.ones(1, 16, 16, device=device)
    x[1] = torch.nan
    grids = [torch.tensor(cells, device=device) for cells in ([[[1, 1]]], [[[1], [0]]], [[[1]]])]
    assert (bs.ops.matmul(x, grids[0], y, grids[1], grids[2], 16) == 16).all()


def test_rows_of_special_values(device):
    x, grid = torch.zeros(2, 16, 16, device=device), torch.tensor([[[1, 0, 1]]], device=device)
    x[0, 0, 0], x[1, 1, 0], x[:, 2], x[0, 3] = torch.nan, torch.inf, -torch.inf, -torch.inf
    weights = bare(bs.ops.softmax(x, grid, 16))
    assert weights[:, :3].isnan().all()
    assert weights[:, 3, 0].tolist() == [0, 1 / 16]
    maxima = bs.ops.misc.row_wise_max(x, grid, 16, True)[0][0, :4, 0].cpu()
    torch.testing.assert_close(maxima, torch.tensor([torch.nan, torch.inf, -torch.inf, 0]), equal_nan=True)


@pytest.mark.parametrize("name", ["matmul", "softmax/fused", "transpose", "gather/1", "row_wise_sum"])
def test_blocks_of_256(device, name):
    call = CASES[name](Inputs(device, size=256, grid_shape=(1, 1, 2), density=1))
    call.check(call.run())


@pytest.mark.parametrize("shape", [(65537, 1, 1), (1, 65537, 1), (1, 1, 65537)], ids=str)
def test_more_blocks_on_an_axis_than_a_launch_has(device, shape):
    grid = torch.zeros(shape, device=device)
    grid.view(-1)[[0, -1]] = 1
    x = torch.randn(2, 16, 16, device=device)
    transposed, transposed_grid = bs.ops.transpose(x, grid, 16)
    assert_exact(bare(transposed), x.mT)
    sums = bs.ops.misc.row_wise_sum(
        bs.ops.softmax(transposed, transposed_grid, 16), transposed_grid, 16, True
    )[0]
    torch.testing.assert_close(sums, torch.ones_like(sums))


def test_softmax_of_a_very_long_row_is_right_and_repeatable(device):
    x, grid = torch.randn(8193, 16, 16, device=device), full(1, 1, 8193, device=device)
    weights = bare(bs.ops.softmax_fused(x, grid, 16))
    expected = x.double().exp() / x.double().exp().sum((0, 2), keepdim=True)
    torch.testing.assert_close(weights.double(), expected, rtol=1e-5, atol=0)
    assert torch.equal(bare(bs.ops.softmax(x, grid, 16, False)), weights)


def test_half_precision_sums_do_not_saturate(device):
    x, grid = torch.ones(256, 16, 16, dtype=torch.bfloat16, device=device), full(1, 1, 256, device=device)
    one, index = full(1, 1, 1, device=device), torch.zeros_like(x, dtype=torch.int32)
    leaf = x[:1].clone().requires_grad_()
    for sums in (
        bs.ops.misc.row_wise_sum(x, grid, 16)[0],
        bs.ops.scatter_reduce(x, grid, 2, index, one, 16),
        torch.autograd.grad(bs.ops.gather(leaf, one, 2, index, grid, 16).sum(), leaf)[0],
        torch.autograd.grad(bs.ops.repeat_interleave(leaf, one, 4096, 16)[0].sum(), leaf)[0],
    ):
        assert (sums[0, :, 0] == 4096).all()


@each_dtype([torch.float64, torch.int32, torch.int64])
def test_sums_and_differences_in_wide_dtypes(dtype):
    for name in ("scatter_reduce/1", "broadcast_sub"):
        call = CASES[name](Inputs(dtype=dtype))
        call.check(call.run())


@each_dtype([torch.int8, torch.uint8, torch.int16])
def test_a_distribution_layout_from_narrow_indices(dtype):
    call = CASES["build_distribution_layout/2"](Inputs())
    call.arguments["indices"] = call.arguments["indices"].to(dtype)
    call.check(call.run())


def test_one_writer_wins_a_collision(device):
    x, one = torch.arange(1.0, 17, device=device).repeat(1, 16, 1), full(1, 1, 1, device=device)
    result = bare(bs.ops.scatter(x, one, 2, torch.zeros_like(x, dtype=torch.int64), one, 16))
    assert torch.isin(result[..., 0], x).all()
    assert not result[..., 1:].any()


def test_bools_add_as_or(device):
    bits = torch.arange(16, device=device)[None] % 2 == 1
    result = bare(bs.ops.misc.broadcast_add(bits, bits, full(1, 1, 1, device=device), 16))
    assert torch.equal(result.view(torch.uint8), (bits[:, :, None] | bits[:, None]).to(torch.uint8))


def test_float32_products_keep_their_precision_by_default(device):
    x, one = torch.full((1, 16, 16), 1 + 2**-14, device=device), full(1, 1, 1, device=device)
    assert torch.equal(bare(bs.ops.matmul(x, one, torch.eye(16, device=device)[None], one, one, 16)), x)


@each_dtype([torch.float16, torch.bfloat16])
def test_softmax_follows_matmul_under_autocast(device, dtype):
    x = torch.ones(1, 16, 16, device=device, requires_grad=True)
    y, one = x.detach().half().requires_grad_(), full(1, 1, 1, device=device)
    with torch.autocast(device.type, dtype):
        scores = bs.ops.matmul(x, one, y, one, one, 16)
        weights = bs.ops.softmax(scores, one, 16)
    weights.sum().backward()
    assert (scores.dtype, weights.dtype, x.grad.dtype, y.grad.dtype) == (
        dtype,
        torch.float32,
        x.dtype,
        y.dtype,
    )
    assert (weights == 1 / 16).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_a_cuda_device_that_is_not_current():
    for build in CASES.values():
        call = build(Inputs("cuda:1"))
        call.check(call.run())


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize("window", [None, 1, 2, 16, 17, 18, 31, 40, 10**30])
def test_causal_layout_and_mask_permit_exactly_the_window(size, window):
    lengths, layouting = [70, 0, 48, 5], bs.layouting
    if window is None:
        grid = layouting.build_causal_self_attention_layout(lengths, size)
        mask, mask_grid = layouting.build_causal_self_attention_mask(lengths, grid, size)
    else:
        grid = layouting.build_causal_window_self_attention_layout(lengths, size, window)
        mask, mask_grid = layouting.build_causal_window_self_attention_mask(lengths, grid, size, window)
    permitted, expected_grid = causal_pairs(lengths, size, window and min(window, 100))
    assert torch.equal(grid, expected_grid)
    blocks = grid[..., None, None].repeat(1, 1, 1, size, size)
    blocks[mask_grid] &= ~bare(mask)
    assert torch.equal(blocks.transpose(2, 3).reshape(permitted.shape), permitted)


def test_a_window_mask_refuses_a_wider_layout_and_follows_a_narrower_one():
    build = bs.layouting.build_causal_window_self_attention_mask
    with pytest.raises(ValueError, match="outside"):
        build([64], bs.layouting.build_causal_self_attention_layout([64], 16), 16, 17)
    mask, grid = build([64], ~full(1, 4, 4), 16, 17)
    assert (mask.shape, grid.sum()) == ((0, 16, 16), 0)


@pytest.mark.parametrize("lengths", [[], [0, 0], torch.zeros(0, dtype=torch.uint8)], ids=str)
def test_no_tokens_give_an_empty_causal_layout(lengths):
    grid = bs.layouting.build_causal_self_attention_layout(lengths, 16)
    mask, mask_grid = bs.layouting.build_causal_self_attention_mask(lengths, grid, 16)
    assert grid.shape == mask_grid.shape == (len(lengths), 0, 0)
    assert mask.shape == (0, 16, 16)


def test_a_mask_is_on_the_device_of_its_layout(device):
    grid = bs.layouting.build_causal_self_attention_layout([20], 16)
    results = bs.layouting.build_causal_self_attention_mask([20], grid.to(device), 16)
    assert [x.device.type for x in (grid, *results)] == ["cpu", device.type, device.type]


def test_the_shape_helpers_on_a_matrix_and_on_nothing():
    flat, shape = bs.utils.do_shape_blocksparse(torch.ones(3, 4).T)
    assert (flat.shape, flat.is_contiguous(), shape) == ((1, 4, 3), True, torch.Size([4, 3]))
    assert bs.utils.undo_shape_blocksparse(flat[..., :2], shape).shape == (4, 2)
    flat, shape = bs.utils.do_shape_blocksparse(torch.ones(2, 3, 0, 4))
    assert (flat.shape, bs.utils.undo_shape_blocksparse(flat, shape).shape) == ((6, 0, 4), shape)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_linear_layer_without_outputs():
    x, layer = torch.ones(1, 16, 16, requires_grad=True), torch.nn.Linear(16, 0)
    values, grid = bs.utils.apply_torch_linear(x, full(1, 1, 1), 16, layer)
    assert (values.shape, grid.shape) == ((0, 16, 16), (1, 1, 0))
    assert torch.equal(torch.autograd.grad(values.sum(), x)[0], torch.zeros_like(x))


def largest_allocation(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return max(event.cpu_memory_usage for event in profiler.events())


def test_linear_and_dropout_copy_neither_weights_nor_absent_blocks():
    grid = torch.zeros(64, 1, 64)
    grid[..., 0] = 1
    x, layer = torch.ones(64, 16, 16, requires_grad=True), torch.nn.Linear(1024, 16)
    assert x.nbytes == layer.weight.nbytes
    for work in (
        lambda: bs.utils.apply_torch_linear(x, grid, 16, layer)[0].sum().backward(),
        lambda: bs.utils.apply_torch_dropout(x, grid, 16, torch.nn.Dropout()).sum().backward(),
    ):
        # Either copy would be 64 times as large.
        assert x.nbytes <= largest_allocation(work) <= 8 * x.nbytes


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout(device, inplace):
    x = torch.ones(16, 16, 16, device=device, requires_grad=True)
    result = bs.utils.apply_torch_dropout(
        x, full(1, 4, 4, device=device), 16, torch.nn.Dropout(0.75, inplace)
    )
    assert result.unique().tolist() == [0, 4]
    assert 0.7 < (result == 0).float().mean() < 0.8
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)
    assert (x == 1).all()


def test_dropout_of_channels_drops_whole_rows():
    grid = full(1, 4, 4)
    result = bs.utils.apply_torch_dropout(torch.ones(16, 16, 16), grid, 16, torch.nn.Dropout1d())
    assert bs.ops.to_dense(result, grid, 16).sum(-1).unique().tolist() == [0, 128]


@pytest.mark.parametrize(
    ("cells", "rows"), [([[[0, 1], [0, 0]], [[1, 1], [1, 0]]], 3), ([[[0, 0]] * 2] * 2, 4)]
)
def test_a_row_function_sees_the_occupied_rows_once(cells, rows):
    grid, seen = torch.tensor(cells), []

    def function(dense):
        seen.append((type(dense), dense.shape, dense.sum()))
        return dense.long()

    x = bs.BlksprsTensor(torch.ones(grid.sum(), 16, 16))
    assert bs.utils.apply_function_applicable_row_wise(x, grid, 16, function).dtype == torch.int64
    assert seen == [(torch.Tensor, (1, rows * 16, 32), x.numel())]
