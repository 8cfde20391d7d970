"""Sizes past the limits of a launch grid and of 32-bit offsets."""

import os

import pytest
import torch
import torch.nn.functional as F

import brickwork as bw
from attention_reference import TOLERANCES, assert_near
from brickwork._primitives.routing import collect, match, route, spread
from reference import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

MANY = 65537


def need_memory(device, gibibytes):
    """On a CPU these tests take minutes, so they run only when asked for."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    elif os.environ.get("LARGE_CPU_TESTS") == "1":
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        pytest.skip("set LARGE_CPU_TESTS=1 to run on tensors of more than 2^31 elements")
    if free < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of memory on {device}")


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
    need_memory(gpu, 20)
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
    assert_only_the_last_block_is_set(
        bw.merge(bw.split(s, layout.shape[-1] // size), layout.shape[-1] // size)
    )
    assert_only_the_last_block_is_set(bw.repeat(s, 1, 1, 1))
    assert_only_the_last_block_is_set(
        bw.relayout(bw.relayout(s, bw.Layout.full(s.shape, 2 * size, device=device)), layout)
    )
    assert_only_the_last_block_is_set(
        bw.outer_add(bw.amax(s, -1) - 1, bw.amax(s, -2), layout).map(torch.relu_)
    )
    assert bw.Layout.from_values(s).nnz == bw.Layout.from_dense(s.to_dense(), size).nnz == 1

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


def test_moving_more_than_2_to_the_31_elements(device):
    need_memory(device, 36)
    check_the_last_block_moves(bw.Layout.full((725 * 64, 725 * 64), 64, device=device))


@pytest.mark.parametrize(
    "grid_shape", [(MANY, 1, 1), (1, MANY, 1), (1, 1, MANY)], ids=["batches", "rows", "columns"]
)
def test_builders_past_the_size_of_a_launch_grid(device, grid_shape):
    scores = torch.zeros(grid_shape, device=device)
    scores[-1, -1, -1] = 1
    last, everything = bw.Layout(scores > 0, 16), bw.Layout.topk(scores, MANY, 16)
    assert (
        everything.nnz,
        (~last | last).nnz,
        (last.mT @ last if grid_shape[2] == 1 else last @ last.mT).nnz,
    ) == (MANY, MANY, 1)
    assert torch.equal((everything & last).mT.grid, scores.mT > 0)
    assert bw.Layout.topk(scores, 1, 16).grid[-1, -1, -1]
    check_a_pattern_of_one_pair(last.shape, 16, device)


def check_a_pattern_of_one_pair(shape, block_size, device):
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    mask.view(-1)[-1] = True
    pattern = bw.patterns.from_mask(mask, block_size)
    assert pattern.layout.nnz == 1
    assert torch.equal((pattern | pattern).to_mask(), mask)


def test_a_pattern_of_more_than_2_to_the_31_pairs(device):
    need_memory(device, 8)
    side = 725 * 64
    check_a_pattern_of_one_pair((side, side), 64, device)
    # Every block has a bit mask.
    pattern, v = bw.patterns.strided(side, 64, 3, device=device), torch.zeros(1, 1, side, 16, device=device)
    assert torch.equal(pattern.to_mask()[-1], torch.arange(side, device=device) % 3 == (side - 1) % 3)
    if device.type == "cuda":
        v[:, :, (side - 1) % 3 :: 3] = 1
        assert_exact(bw.attention(*[0 * v.bfloat16()] * 2, v.bfloat16(), pattern), v)


EXPORTS = ["to_torch_bsr", "to_torch_csr", "to_torch_coo"]


def check_a_round_trip(layout, export):
    """For a full `layout`. Each block holds one element, and the last block another value than the rest."""
    size = layout.block_size
    values = torch.zeros(layout.nnz, size, size, dtype=torch.bfloat16, device=layout.device)
    values[:, -1, -2], values[-1, -1, -2] = 1, 2
    x = getattr(bw.BlockTensor(values, layout), export)()
    assert x.shape == layout.shape
    if export == "to_torch_bsr":
        assert_exact(x.col_indices().flatten(), layout.grid.nonzero()[:, -1])
    else:
        columns = x.indices()[-1] if export == "to_torch_coo" else x.col_indices().flatten()
        assert_exact(columns, layout.grid.nonzero()[:, -1] * size + size - 2)
        assert_exact(x.values().flatten(), values[:, -1, -2])
    s = bw.from_torch(x, size)
    assert s.layout == layout
    assert torch.equal(s.values, values)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    "grid_shape", [(MANY, 1, 1), (1, MANY, 1), (1, 1, MANY)], ids=["batches", "rows", "columns"]
)
def test_exchanging_more_blocks_on_an_axis_than_a_launch_grid_has(device, grid_shape, export):
    check_a_round_trip(bw.Layout(torch.ones(grid_shape, dtype=torch.bool, device=device), 16), export)


@pytest.mark.parametrize("export", EXPORTS)
def test_exchanging_more_than_2_to_the_31_elements(device, export):
    need_memory(device, 16)
    check_a_round_trip(bw.Layout.full((725 * 64, 725 * 64), 64, device=device), export)


def test_pruning_more_than_2_to_the_31_elements(device):
    """The rows overlap in memory, which leaves ones in a corner of the last block alone."""
    need_memory(device, 16)
    side = 725 * 64
    line = torch.zeros(2 * side - 1, dtype=torch.bfloat16, device=device)
    line[-64:] = 1
    weight = line.as_strided((side, side), (1, 1)).requires_grad_()
    pruned = bw.prune(weight, 64, density=1 / 725**2)
    assert pruned.layout.grid.nonzero().tolist() == [[724, 724]]
    assert_exact(pruned.values[0], weight[-64:, -64:])
    (grad,) = torch.autograd.grad(pruned.values.sum(), weight)
    assert (grad[-64:, -64:] == 1).all()
    assert count_nonzero(grad) == 64 * 64


def count_nonzero(x):
    """In parts, since a GPU would make a copy of eight bytes an element."""
    return sum(int(part.count_nonzero()) for part in x.chunk(64))


def test_a_layer_with_more_than_2_to_the_31_weights(device):
    need_memory(device, 16)
    side = 725 * 64
    layer = bw.nn.SparseLinear(bw.Layout.full((side, side), 64, device=device), device="meta")
    values = torch.zeros(725**2, 64, 64, dtype=torch.bfloat16, device=device)
    values[-1] = 1
    x, bias = values.new_ones(2, side), (torch.arange(side, device=device) % 7).bfloat16()
    leaves = [leaf.requires_grad_() for leaf in (x, values, bias)]
    result = torch.func.functional_call(layer, {"values": values, "bias": bias}, x)
    is_last = (torch.arange(side, device=device) >= side - 64).bfloat16().expand(2, side)
    assert_exact(result, bias + 64 * is_last)
    grad_x, grad_values, grad_bias = torch.autograd.grad(result, leaves, is_last)
    assert_exact(grad_x, 64 * is_last)
    assert_exact(grad_bias, 2 * is_last[0])
    assert (grad_values[-725:] == 2).all()
    assert count_nonzero(grad_values) == 725 * 64 * 64


def test_a_layer_on_more_than_2_to_the_31_elements(device):
    """Only the last token is set. The input also serves as the incoming gradient."""
    need_memory(device, 16)
    layer = bw.nn.SparseLinear(bw.Layout.full((64, 64), 64, device=device), dtype=torch.bfloat16)
    for parameter in layer.parameters():
        parameter.detach().copy_(torch.randint(-1, 2, parameter.shape))
    x = torch.zeros(2**25 + 1, 64, dtype=torch.bfloat16, device=device)
    x[-1] = 1
    result = layer(x.requires_grad_())
    grad_x, grad_values, grad_bias = torch.autograd.grad(result, [x, *layer.parameters()], x.detach())
    weight, product = layer.values[0].detach().double(), result.detach().sub_(layer.bias.detach())
    for actual, last in ((product, weight.sum(1)), (grad_x, weight.sum(0))):
        assert_exact(actual[-1], last)
        assert count_nonzero(actual) == last.count_nonzero()
    assert (grad_values == 1).all()
    assert (grad_bias == 1).all()


def test_routing_more_than_2_to_the_31_elements(device):
    """The three passes of a mixture of experts, which are each other's gradients.

    The first token alone takes the second expert, so it gets the last row, and the last token the one before.
    """
    need_memory(device, 16)
    count, features = 2**21 + 17, 1024
    chosen = torch.zeros(count, 1, dtype=torch.int64, device=device)
    tokens = torch.zeros(count, features, dtype=torch.bfloat16, device=device)
    chosen[0], tokens[0], tokens[-1] = 1, 1, 2
    weights = torch.full((count, 1), 3.0, device=device)
    loads, *routes = route(chosen, 2, 16)
    assert loads.tolist() == [count - 1, 1]
    rows = spread(tokens, weights, *routes)
    assert_exact(rows[count - 2 : count], 3 * tokens[[-1, 0]])
    assert count_nonzero(rows) == 2 * features
    assert_exact(match(tokens, rows, *routes), 3 * features * tokens[:, :1].double() ** 2)
    del tokens
    collected = collect(rows, weights, *routes)
    assert_exact(collected[[0, -1]], torch.tensor([[9], [18]]).expand(2, features))
    assert count_nonzero(collected) == 2 * features


@pytest.mark.parametrize("long_side", ["queries", "keys"])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_head_of_more_than_2_to_the_31_elements(gpu, long_side, dim):
    """Only the last block of the long side takes part, so the call equals one on that block alone."""
    need_memory(gpu, 32)
    tokens = 2**31 // dim + 128
    short = [
        torch.randn(1, 1, 128, dim, dtype=torch.bfloat16, device=gpu, requires_grad=True) for _ in range(3)
    ]
    is_long = [long_side == "queries", *[long_side == "keys"] * 2]
    inputs = [F.pad(x, (0, 0, long * (tokens - 128), 0)) for x, long in zip(short, is_long, strict=True)]
    last = bw.Layout(torch.arange(tokens // 128, device=gpu)[:, None] == tokens // 128 - 1, 128)
    out = bw.attention(*inputs, last if long_side == "queries" else last.mT)
    expected = bw.attention(*short, bw.Layout.full((128, 128), 128, device=gpu))
    actual = [out, *torch.autograd.grad(out, inputs, out.detach())]
    for got, wanted in zip(
        actual, [expected, *torch.autograd.grad(expected, short, expected.detach())], strict=True
    ):
        assert_near(got[:, :, -128:], wanted.cpu().double(), TOLERANCES[torch.bfloat16])
        assert not got[:, :, :-128].any()


def flipped_index(s):
    index = torch.arange(31, -1, -1, dtype=torch.int32, device=s.device)
    return bw.BlockTensor(index.expand(s.values.shape).contiguous(), s.layout)


def attend(q, keys, **options):
    return bw.attention(q, keys, keys, bw.patterns.causal(q.shape[2], 32, device=q.device), **options)


def attend_with_a_bias(x, bias):
    q = x.detach()[None, ..., :8]
    return attend(q, q, bias=bias)


def attend_with_a_table(x):
    """The scratch of the relative scores is as large as x."""
    q, positions = x[None, ..., :8], torch.arange(64, device=x.device)
    table = torch.arange(512, device=x.device).view(64, 8).remainder(3).to(x.dtype) / 8
    return attend(q, q.detach(), relative=bw.Relative(table, positions, positions, (0, 63)))


# From dense [matrices, 64, 64], and its memory seen as blocks of 32. Each treats pairs of matrices alike.
BATCHED = {
    "to_dense": lambda x, s: s.to_dense(),
    "to_sparse": lambda x, s: bw.to_sparse(x, s.layout),
    "transpose": lambda x, s: s.mT,
    "relayout": lambda x, s: bw.relayout(s, bw.Layout.full((64, 64), 64, device=x.device)),
    "sparse_x_dense": lambda x, s: s @ x,
    "sparse_x_sparse": lambda x, s: s.mT @ s,
    "sampled_product": lambda x, s: bw.matmul(x, x.mT, s.layout),
    "softmax": lambda x, s: bw.softmax(s, pattern=bw.patterns.causal(64, 32, device=x.device)),
    "row_sum": lambda x, s: bw.sum(s, -1),
    "column_amax": lambda x, s: bw.amax(s, -2),
    "times_a_row": lambda x, s: s * x[:, :1],
    "outer_add": lambda x, s: bw.outer_add(x[:, 0], x[:, 1], s.layout),
    "split": lambda x, s: bw.split(s, 2),
    "merge": lambda x, s: bw.merge(s, 2),
    "repeat_columns": lambda x, s: bw.repeat(s, 1, 1, 2),
    "repeat_interleave": lambda x, s: bw.repeat_interleave(s, 2),
    "gather": lambda x, s: bw.gather(s, -1, flipped_index(s)),
    "scatter": lambda x, s: bw.scatter(s, -2, flipped_index(s), s.layout),
    "attention_heads": lambda x, s: attend(*[x.view(-1, 2, 16, 128)] * 2),
    "attention_dense_bias": lambda x, s: attend_with_a_bias(x, x),
    "attention_sparse_bias": lambda x, s: attend_with_a_bias(x, s),
    "attention_relative": lambda x, s: attend_with_a_table(x),
}


def by_pairs(name, x):
    """The result and the gradient, with a row for each pair of matrices."""
    layout = bw.Layout.full(x.requires_grad_().shape, 32, device=x.device)
    result = BATCHED[name](x, bw.BlockTensor(x.view(-1, 32, 32), layout))
    result = result.values if isinstance(result, bw.BlockTensor) else result
    (gradient,) = torch.autograd.grad(result, x, result.detach())
    return result.detach().reshape(len(x) // 2, -1), gradient.reshape(len(x) // 2, -1)


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_of_more_than_2_to_the_31_elements(device, name):
    """It is also longer than a launch grid. The first, the last and all other pairs equal a batch of 3."""
    need_memory(device, 40)
    short = torch.randint(-2, 3, (3, 2, 64, 64), device=device).bfloat16()
    long = short[1].repeat(2**18 + 2, 1, 1, 1)
    long[0], long[-1] = short[0], short[-1]
    tolerance = TOLERANCES[torch.bfloat16] if name.startswith("attention") else 0
    for actual, expected in zip(
        by_pairs(name, long.flatten(0, 1)), by_pairs(name, short.flatten(0, 1)), strict=True
    ):
        assert_near(actual[[0, 1, -1]], expected.cpu().double(), tolerance)
        assert torch.equal(actual[1:-2].view(torch.int64), actual[2:-1].view(torch.int64))


def stored(x, size):
    return bw.to_sparse(x, bw.Layout.full(x.shape[-2:], size, device=x.device))


def masked_softmax_of(x, size):
    return bw.softmax(stored(x, size), pattern=bw.patterns.from_mask(x > 0, size))


def attend_to_itself(x, size):
    q, keys = x[None, None], x[None, None, -48:]
    return bw.attention(q, keys, keys, bw.patterns.from_mask(x > 0, size), bias=stored(x, size))


def attend_to_all(x, size):
    """Each query finds itself among the keys, up to the last."""
    keys, step = x[None, None], len(x) // 20
    q = keys[:, :, (len(x) - 1) % step :: step]
    return bw.attention(q, keys, keys, bw.Layout.full((q.shape[2], len(x)), size, device=x.device), scale=1.0)


def rolled_index(x, size):
    return stored(
        torch.arange(len(x), dtype=torch.int32, device=x.device).roll(7)[:, None].expand(x.shape), size
    )


# From a dense matrix of 48 columns, and a block size that must not matter.
AT_ANY_BLOCK_SIZE = {
    "transpose": lambda x, size: bw.BlockTensor((s := stored(x, size).mT).values, s.layout),
    "relayout": lambda x, size: bw.relayout(stored(x, size), bw.Layout.full(x.shape, 64, device=x.device)),
    "sparse_x_dense": lambda x, size: stored(x, size) @ x[:48],
    "sparse_x_sparse": lambda x, size: (s := stored(x, size)).mT @ s,
    "softmax": masked_softmax_of,
    "reductions": lambda x, size: torch.cat([bw.sum(s := stored(x, size), -2), bw.amax(s, -1)]),
    "times_a_row": lambda x, size: stored(x, size) * x[:1],
    "repeat": lambda x, size: bw.repeat(stored(x, size), 1, 1, 1),
    "gather": lambda x, size: bw.gather(stored(x, size), 0, rolled_index(x, size)),
    "scatter": lambda x, size: bw.scatter(s := stored(x, size), 0, rolled_index(x, size), s.layout),
    "attention_with_masks": attend_to_itself,
    "attention_to_all": attend_to_all,
}


@pytest.mark.parametrize("name", AT_ANY_BLOCK_SIZE)
@pytest.mark.parametrize("size", [1024, 32768])
def test_the_largest_block_sizes(device, name, size):
    """Three of the largest blocks hold more than 2^31 elements."""
    if size == 32768:
        need_memory(device, 48)
    x = torch.randint(-2, 3, (2 * size + 40, 48), device=device).bfloat16().requires_grad_()
    outcomes = []
    for block_size in (size, 16):
        result = AT_ANY_BLOCK_SIZE[name](x, block_size)
        result = result.to_dense() if isinstance(result, bw.BlockTensor) else result
        incoming = (torch.arange(result.numel(), device=device).view(result.shape) % 5 - 2).to(result.dtype)
        outcomes.append((result.detach(), *torch.autograd.grad(result, x, incoming)))
        del result
    for actual, expected in zip(*outcomes, strict=True):
        assert_near(
            actual,
            expected.cpu().double(),
            TOLERANCES[x.dtype] if "atten" in name or name == "softmax" else 0,
        )
