"""Layouts from values, scores, group sizes and numeric grids."""

import pytest
import torch
import torch.nn.functional as F

import brickwork as bw
from reference import FLOAT_DTYPES, assert_exact, each_dtype, integers, random_grid, sparse_matrix


def assert_holds(layout, grid, block_size, shape=None):
    """Also uses the index by rows and by columns, which the grid alone does not show."""
    built = bw.Layout(grid.to(layout.device), block_size, shape)
    assert (layout.shape, layout.block_size, layout.nnz) == (built.shape, block_size, grid.sum())
    assert torch.equal(layout.grid.cpu(), grid)
    values = torch.randn(layout.nnz, block_size, block_size, device=layout.device)
    assert_exact(bw.BlockTensor(values, layout).mT.values, bw.BlockTensor(values, built).mT.values)


@pytest.mark.parametrize("block_size", [None, 16, 128])
@each_dtype([torch.bfloat16, torch.float64])
def test_from_values_ignores_padding_and_negative_zeros(device, block_size, dtype):
    data = torch.where(torch.rand(2, 150, 270) < 0.0005, 1.0, -0.0).double()
    data[0, -1, -1] = torch.nan
    s = sparse_matrix(data, 32, dtype, device)
    size = block_size or 32
    grid = F.max_pool2d((s.dense != 0).float(), size, ceil_mode=True) > 0
    assert_holds(bw.Layout.from_values(s.operand, block_size), grid, size, (150, 270))
    assert_holds(bw.Layout.from_values(s.operand.mT, block_size), grid.mT, size, (270, 150))


@pytest.mark.parametrize("k", [0, 1, 9, 100])
@each_dtype()
def test_topk_puts_nan_first_and_ties_to_the_left(device, k, dtype):
    scores = integers(2, 70, 5).mT
    scores[0, 0, 50], scores[0, 1], scores[1, 2, 69] = torch.nan, -torch.inf, torch.inf
    ranking = scores.argsort(dim=-1, descending=True, stable=True)
    grid = torch.zeros(2, 5, 70, dtype=torch.bool).scatter(-1, ranking[..., :k], True)
    assert_holds(bw.Layout.topk(scores.to(device, dtype), k, 16, (75, 1110)), grid, 16, (75, 1110))


@pytest.mark.parametrize(
    ("sizes", "capacity", "block_rows"),
    [
        ([17, 0, 16, 1], None, [2, 0, 1, 1]),
        ([0, 0], None, [0, 0]),
        ([17, -5, 16, 0], 96, [2, 0, 1, 3]),
        ([17, 0, 40, 16], 48, [2, 0, 1, 0]),
    ],
    ids=["exact", "empty", "spare", "cut"],
)
@each_dtype([torch.int32, torch.int64])
def test_from_groups(device, sizes, capacity, block_rows, dtype):
    layout = bw.Layout.from_groups(torch.tensor(sizes, dtype=dtype, device=device), 32, 16, capacity)
    assert_holds(layout, torch.block_diag(*(torch.ones(rows, 2) for rows in block_rows)).bool(), 16)


def test_from_groups_whose_columns_cross_words(device):
    sizes = torch.randint(0, 40, (300,))
    layout = bw.Layout.from_groups(sizes.to(device), 16 * 7, 16)
    blocks = (torch.ones(-(-size // 16), 7) for size in sizes.tolist())
    assert_holds(layout, torch.block_diag(*blocks).bool(), 16)


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@each_dtype([torch.bool, torch.uint8, torch.int64, *FLOAT_DTYPES])
def test_from_grids(device, dtype, large):
    shapes = [(2, 80, 64), (1, 16, 16), (3, 48, 1120)] + [(0, 32, 32), (1, 16 * 9000, 32)] * large
    grids = [random_grid(shape, 16, 0.01 if shape[1] > 100 else 0.5) for shape in shapes]
    layouts = bw.Layout._from_grids([grid.to(device, dtype) for grid in grids], 16)
    for layout, grid in zip(layouts, grids, strict=True):
        assert_holds(layout, grid, 16)


@pytest.mark.parametrize("cell", [2, -1, 0.5, torch.nan])
def test_from_grids_refuses_other_numbers(device, cell):
    good, bad = torch.ones(2, 1, 3, 40, device=device)
    bad[0, -1, -1] = cell
    with pytest.raises(ValueError, match="either 0 or 1"):
        bw.Layout._from_grids([good, bad], 16)
