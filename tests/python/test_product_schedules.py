"""Each way in which a GPU cuts up a product, at sizes that lead to it and that end inside blocks and tiles.

The references run on the GPU as well, where they take milliseconds.
"""

import itertools

import pytest
import torch

import brickwork as bw
from reference import BLOCK_SIZES, blocks_of, each_dtype, element_mask, poisoned_allocations

HALF_DTYPES = [torch.float16, torch.bfloat16]
ORIENTATIONS = list(itertools.product([False, True], repeat=2))


def grid_of(kind, shape, block_size, device):
    """`kind` is a density, "skewed", "patchy", "banded", or None for a dense matrix."""
    *batch, rows, cols = *shape[:-2], -(-shape[-2] // block_size), -(-shape[-1] // block_size)
    row, col = torch.arange(rows, device=device)[:, None], torch.arange(cols, device=device)
    draws = torch.rand(*batch, rows, cols, device=device)
    if kind == "skewed":
        return (draws < 0.04) | (row % 16 == 5)
    if kind == "patchy":
        return draws < torch.where((row // 50 + col // 70) % 5 == 0, 0.3, 0.07)
    if kind == "banded":
        return ((row * cols // rows - col).abs() <= cols // 20).expand_as(draws)
    return draws < (1 if kind is None else kind)


def whole_numbers(*shape, device):
    return torch.randint(-2, 3, shape, device=device).double()


class Factor:
    """A leaf for brickwork beside its float64 twin. NaN fills the padding."""

    def __init__(self, kind, shape, block_size, dtype, device, transposed):
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        self.grid = grid_of(kind, shape, block_size, device)
        self.block_size, self.is_sparse = block_size, kind is not None
        self.source = whole_numbers(*shape, device=device).requires_grad_()
        self.leaf = self.stored(self.source.detach(), torch.nan).to(dtype).requires_grad_()
        operand = self.leaf
        if self.is_sparse:
            operand = bw.BlockTensor(self.leaf, bw.Layout(self.grid, block_size, shape[-2:]))
        dense = self.source * element_mask(self.grid, block_size, shape)
        self.operand, self.dense = (operand.mT, dense.mT) if transposed else (operand, dense)

    def stored(self, dense, padding=0.0):
        return blocks_of(dense, self.grid, self.block_size, padding) if self.is_sparse else dense


def check(
    device, kinds, sizes, block_size, dtype=torch.bfloat16, transposed=(False, False), batches=((), ())
):
    """`kinds` describe a, b and the result, and `sizes` are m, k and n."""
    m, k, n = sizes
    a = Factor(kinds[0], (*batches[0], m, k), block_size, dtype, device, transposed[0])
    b = Factor(kinds[1], (*batches[1], k, n), block_size, dtype, device, transposed[1])
    expected = a.dense @ b.dense
    incoming = Factor(kinds[2], expected.shape, block_size, dtype, device, False)
    with poisoned_allocations():
        if incoming.is_sparse:
            result = bw.matmul(a.operand, b.operand, incoming.operand.layout).values
        else:
            result = bw.matmul(a.operand, b.operand)
        result.backward(incoming.leaf.detach())
    assert torch.equal(result, incoming.stored(expected).to(dtype))
    expected.backward(incoming.dense.detach())
    for factor in (a, b):
        assert torch.equal(factor.leaf.grad, factor.stored(factor.source.grad).to(dtype))


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("kind", [0.1, "skewed", "banded"])
def test_a_warp_for_each_line_of_small_blocks(gpu, dtype, kind):
    for transposed in ORIENTATIONS:
        check(gpu, (kind, None, None), (2504, 6008, 2200), 16, dtype, transposed)
        check(gpu, (None, kind, None), (1099, 1003, 1501), 16, dtype, transposed)
        check(gpu, (kind, 1.0, 1.0), (1499, 1003, 1101), 16, dtype, transposed)
    check(gpu, (kind, None, None), (700, 520, 392), 16, dtype, batches=((5,), (3, 1)))


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_long_lines_start_first(gpu, block_size):
    check(gpu, ("skewed", None, None), (4104, 1032, 8200), block_size)
    check(gpu, ("skewed", None, None), (2200, 520, 2056), block_size, batches=((6,), (6,)))


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_long_sums_are_shared(gpu, block_size):
    for transposed, dtype in zip(ORIENTATIONS, itertools.cycle(HALF_DTYPES)):
        check(gpu, (0.3, None, None), (300, 40008, 200), block_size, dtype, transposed)
        check(gpu, (None, None, 0.3), (520, 20003, 392), block_size, dtype, transposed)
        check(gpu, (0.5, 0.5, 0.7), (520, 20003, 392), block_size, dtype, transposed)
    # Every number of parts.
    for thousands in range(2, 9):
        check(gpu, (None, None, 0.3), (264, 1024 * thousands + 4, 392), block_size)
    # The gradient of the shared factor sums over the batch.
    for count in (3, 19):
        check(gpu, (None, 0.4, None), (2504, 300, 264), block_size, batches=((count,), ()))


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_a_few_long_sums_are_shared_by_all_multiprocessors(gpu, dtype, block_size):
    for transposed in ORIENTATIONS:
        check(gpu, (0.3, None, None), (150, 100_003, 70), block_size, dtype, transposed)
        check(gpu, (None, None, 0.7), (140, 50_008, 150), block_size, dtype, transposed)
        check(gpu, (0.5, 0.5, 0.7), (140, 100_008, 90), block_size, dtype, transposed)
    # The gradient of the shared factor sums over fewer terms than it has warps, and over more.
    for count, rows in ((7, 9001), (1501, 70)):
        check(gpu, (None, None, 0.7), (rows, 64, 130), block_size, dtype, batches=((count,), ()))
        check(gpu, (None, 0.7, None), (rows, 140, 130), block_size, dtype, batches=((count,), ()))


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("block_size", [*BLOCK_SIZES, 256])
def test_thin_factors_load_directly(gpu, dtype, block_size):
    for width, transposed in itertools.product([1, 7, 16, 28, 64, 100], ORIENTATIONS):
        check(gpu, (None, 0.2, None), (width, 4104, 4099), block_size, dtype, transposed)
        check(gpu, ("skewed", None, None), (2501, 6008, width), block_size, dtype, transposed)
    for batches in (((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 3), (3,))):
        check(gpu, (0.3, None, None), (1000, 2056, 16), block_size, dtype, batches=batches)


@pytest.mark.parametrize("transposed", ORIENTATIONS)
def test_long_panels(gpu, transposed):
    check(gpu, (0.1, None, None), (4104, 6008, 4200), 64, transposed=transposed)
    check(gpu, (1.0, 0.1, 1.0), (4203, 6001, 4105), 64, transposed=transposed)


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("block_size", [16, 32])
def test_sparse_results_of_a_short_inner_axis(gpu, dtype, block_size):
    for depth, transposed in itertools.product([24, 64, 101, 128], ORIENTATIONS):
        for factors in ((None, None), (1.0, 1.0)):
            batches = ((2, 3), (3,))
            check(gpu, (*factors, 0.2), (2056, depth, 2104), block_size, dtype, transposed, batches)
    check(gpu, (None, None, "banded"), (20003, 64, 20011), block_size, dtype)


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize(
    ("block_size", "kind"),
    [
        (16, 0.12),
        (16, 0.25),
        (16, "patchy"),
        (16, "banded"),
        (32, 0.12),
        (32, 0.25),
        (32, "patchy"),
        (32, "banded"),
        (64, "banded"),
    ],
)
def test_sparse_results_in_regions_or_whole_tiles(gpu, dtype, block_size, kind):
    for transposed in ORIENTATIONS:
        check(gpu, (None, None, kind), (8008, 2056, 7993), block_size, dtype, transposed)
        check(gpu, (1.0, 1.0, kind), (8008, 2056, 7993), block_size, dtype, transposed)
    for factors, inner in (((1.0, None), 2071), ((None, 1.0), 2080)):
        check(gpu, (*factors, kind), (4008, inner, 3993), block_size, dtype, batches=((2, 2), (2,)))
    check(gpu, (None, None, kind), (2040, 2008, 2011), block_size, dtype, (True, False), ((4, 4), (4,)))
    # The gradient of a weight, summed over a batch; also for one that is stored transposed.
    for transposed in ORIENTATIONS[:2]:
        check(gpu, (None, kind, None), (1001, 8008, 7993), block_size, dtype, transposed, ((3,), ()))


@pytest.mark.parametrize(("block_size", "kind"), [(64, 0.25), (128, 0.25), (128, "patchy"), (128, "skewed")])
def test_large_sparse_results_in_zones(gpu, block_size, kind):
    for transposed, dtype in zip(ORIENTATIONS[:2], HALF_DTYPES, strict=True):
        check(gpu, (None, None, kind), (16008, 4104, 15993), block_size, dtype, transposed)
    check(gpu, (1.0, 1.0, kind), (14008, 4200, 13993), block_size, batches=((2,), ()))


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("block_size", [16, 32, 64])
@pytest.mark.parametrize("density", [0.05, 0.6])
def test_two_sparse_factors(gpu, dtype, block_size, density):
    for transposed in ORIENTATIONS:
        check(gpu, (density, density, 0.8), (2057, 1803, 2075), block_size, dtype, transposed)


@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_absent_blocks_spread_no_nan_in_a_dense_enough_product(gpu, block_size, value):
    side = 2304
    a, b = (Factor(0.6, (side, side), block_size, torch.bfloat16, gpu, False) for _ in range(2))
    expected = (a.dense @ b.dense).detach().bfloat16()
    reached = torch.zeros(side, side, dtype=torch.bool, device=gpu)
    with torch.no_grad():
        a.leaf[0, 0, 0] = b.leaf[0, 0, 0] = value
    (row, inner), (other_inner, col) = (factor.grid.nonzero()[0] for factor in (a, b))
    reached[row * block_size] = b.grid[inner].repeat_interleave(block_size)
    reached[:, col * block_size] |= a.grid[:, other_inner].repeat_interleave(block_size)
    result = (a.operand @ b.operand).to_dense()
    assert torch.equal(~result.isfinite(), reached)
    assert torch.equal(result[~reached], expected[~reached])


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("density", [0.1, 0.5])
def test_a_layer_adds_its_bias_on_every_schedule(gpu, dtype, block_size, density):
    for tokens, width, out_width in (
        (4200, 6008, 4104),
        (9, 8200, 1000),
        (200, 30000, 264),
        (70, 90000, 264),
    ):
        weight = Factor(density, (out_width, width), block_size, dtype, gpu, False)
        layer = bw.nn.SparseLinear(weight.operand.layout, dtype=dtype)
        x, bias = whole_numbers(tokens, width, device=gpu), whole_numbers(out_width, device=gpu)
        with torch.no_grad():
            layer.values.copy_(weight.leaf)
            layer.bias.copy_(bias)
            assert torch.equal(layer(x.to(dtype)), (x @ weight.dense.mT + bias).to(dtype))
