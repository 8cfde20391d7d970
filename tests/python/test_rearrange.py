"""Split, merge, the repeats and changes of layout."""

import pytest
import torch

import brickwork as bw
from reference import (
    BLOCK_SIZES,
    FLOAT_DTYPES,
    OTHER_DTYPES,
    assert_same_bytes,
    blocks_of,
    check_exactly,
    converted,
    dirty_the_allocator,
    each_dtype,
    element_mask,
    integers,
    random_grid,
    sparse_matrix,
)


def dense_split(x, parts, dim=-1):
    pieces = torch.stack(x.tensor_split(parts, dim), -3)
    return pieces.flatten(-4, -3) if x.ndim > 2 else pieces


def dense_merge(x, parts, dim=-1):
    return torch.cat(x.unflatten(-3, (-1, parts)).unbind(-3), dim)


TWINS = {
    bw.split: dense_split,
    bw.merge: dense_merge,
    bw.repeat: torch.Tensor.repeat,
    bw.repeat_interleave: torch.repeat_interleave,
}

# The function, its arguments, and a shape in blocks. Every axis that may be ragged is.
CASES = {
    "split columns": (bw.split, (2,), (2, 3.25, 4)),
    "split rows": (bw.split, (2, 2), (2, 2, 4, 1.25)),
    "split one matrix": (bw.split, (3,), (3.25, 6)),
    "merge columns": (bw.merge, (2,), (4, 1.25, 4)),
    "merge rows": (bw.merge, (3, -2), (2, 3, 1, 3.25)),
    "repeat every axis": (bw.repeat, (2, 2, 3), (2, 1, 2)),
    "repeat into new axes": (bw.repeat, ((2, 3, 1, 1),), (3.25, 1.25)),
    "interleave": (bw.repeat_interleave, (3, 0), (2, 3.25, 1.25)),
    "interleave an inner axis": (bw.repeat_interleave, (2, 1), (2, 2, 1.25, 3.25)),
}
each_case = pytest.mark.parametrize("case", CASES)


def data_for(case, block_size=16):
    *batch, rows, cols = CASES[case][2]
    return integers(*batch, int(rows * block_size), int(cols * block_size))


def ours(case, s, **keywords):
    function, arguments, _ = CASES[case]
    return function(s, *arguments, **keywords)


def twin(case, x):
    function, arguments, _ = CASES[case]
    return TWINS[function](x, *arguments)


@each_case
@pytest.mark.parametrize(("block_size", "dtype"), list(zip(BLOCK_SIZES, FLOAT_DTYPES, strict=True)), ids=str)
def test_values_and_gradients(device, case, block_size, dtype):
    s = sparse_matrix(data_for(case, block_size), block_size, dtype, device)
    check_exactly(ours(case, s.operand), twin(case, s.dense), s, grid=twin(case, s.grid))


@each_case
def test_a_target_layout_drops_blocks_and_adds_zeros(device, case):
    s = sparse_matrix(data_for(case), 16, torch.float32, device)
    expected = twin(case, s.dense)
    grid = random_grid(expected.shape, 16)
    layout = bw.Layout(grid.to(device), 16, expected.shape)
    dirty_the_allocator(s.leaf)
    result = ours(case, s.operand, out_layout=layout)
    assert result.layout is layout
    check_exactly(result, expected, s, grid=grid)


@each_case
def test_a_transposed_operand_on_an_expanded_layout(device, case):
    data = data_for(case).mT
    s = sparse_matrix(data, 16, torch.float32, device, random_grid(data.shape[-2:], 16))
    grid = s.grid.expand(*data.shape[:-2], -1, -1).mT
    check_exactly(ours(case, s.operand.mT), twin(case, s.dense.mT), s, grid=twin(case, grid))


@each_dtype([*OTHER_DTYPES, torch.float8_e4m3fn])
def test_any_dtype_moves(device, dtype):
    for case in CASES:
        data = data_for(case).abs()
        grid = random_grid(data.shape, 16)
        s = converted(data, grid, dtype, device)
        assert_same_bytes(ours(case, s).values, blocks_of(twin(case, data), twin(case, grid), 16).to(dtype))
    wide = bw.relayout(s, bw.Layout.full(s.shape, 32, device=device))
    assert_same_bytes(wide.to_dense(), (data * element_mask(grid, 16, data.shape)).to(dtype))


def test_the_gradient_of_65536_copies_does_not_saturate(device):
    values = torch.ones(1, 16, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    s = bw.BlockTensor(values, bw.Layout.full((16, 16), 16, device=device))
    bw.repeat(s, 16, 64, 64).values.sum().backward()
    assert (values.grad == 65536).all()


@pytest.mark.parametrize("counts", [(0, 1, 1), (2, 1, 0)], ids=str)
def test_a_count_of_zero(device, counts):
    s = sparse_matrix(integers(2, 32, 48), 16, torch.float32, device)
    check_exactly(bw.repeat(s.operand, counts), s.dense.repeat(counts), s, grid=s.grid.repeat(counts))


@each_case
def test_no_blocks(device, case):
    data = data_for(case)
    s = sparse_matrix(data, 16, torch.float32, device, torch.zeros_like(random_grid(data.shape, 16)))
    check_exactly(ours(case, s.operand), twin(case, s.dense), s, grid=twin(case, s.grid))


@pytest.mark.parametrize(("block_size", "new_size"), [(16, 16), (16, 64), (128, 32), (64, 256)])
@pytest.mark.parametrize("transposed", [False, True])
@each_dtype([torch.bfloat16, torch.float32])
def test_relayout(device, block_size, new_size, transposed, dtype):
    s = sparse_matrix(integers(2, 270, 400), block_size, dtype, device)
    operand, expected = (s.operand.mT, s.dense.mT) if transposed else (s.operand, s.dense)
    grid = random_grid(expected.shape[-2:], new_size)
    result = bw.relayout(operand, bw.Layout(grid.to(device), new_size, expected.shape[-2:]))
    check_exactly(result, expected, s, grid=grid.expand(2, -1, -1))
