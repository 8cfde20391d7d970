"""The public validators and the two switches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blksprs as bs
from blksprs.utils import validation
from dropin.calls import Inputs
from dropin.cases import CASES

X, GRID = torch.ones(2, 16, 16), torch.ones(1, 1, 2)
DENSE, STRIDED = torch.ones(1, 16, 32), torch.ones(1, 2, 2).mT

GOOD = {
    "contiguous": (X, GRID),
    "dtype_float": (X.half(), X.half()),
    "dtype_float_32": (X,),
    "dtype_int": (X.int(), X.long()),
    "dtype_integral": (X.byte(), X.char(), X.short(), X.int(), X.long()),
    "dtype_supported": (X.bool(), X.double(), X.byte()),
    "same_dtype": (X.int(), X.int()),
    "binary": (X, X.bool(), 0 * X.int()),
    "dimensions": (X, GRID),
    "sparsity_layout": (GRID, GRID.bool()),
    "sparsity": (16, (X, GRID)),
    "sparsity_dense": (16, (DENSE, GRID)),
    "sparsity_block_size": (16, DENSE, (3, 0, 48)),
    "shape": (X, (2, 16, 16)),
    "divisible": (6, 3, "a", "b"),
    "indices": (torch.tensor([0, 31]), -1, DENSE.shape),
    "distribution_shape": ((1, 16, 64), DENSE.shape, -1),
    "positive_integer": (1, "n"),
    "non_negative_integer": (0, "n"),
    "positive_integer_tuple": ((1, 2), 2, "n"),
    "non_negative_integer_tuple": ((0, 2), 2, "n"),
    "triton_block_size": (16, 32),
}
BAD = [
    ("contiguous", (X, STRIDED), ValueError, "contiguous"),
    ("device", (X,), ValueError, "on GPU"),
    ("device", (X, X.to("meta")), ValueError, "same device"),
    ("dtype_float", (X.double(),), ValueError, "float16, bfloat16, or float32"),
    ("dtype_float", (X, X.half()), ValueError, "same dtype"),
    ("dtype_float_32", (X, X.half()), ValueError, "float32"),
    ("dtype_int", (X.short(),), ValueError, "int32 or int64"),
    ("dtype_integral", (X.bool(),), ValueError, "integer dtype"),
    ("dtype_supported", (X.to(torch.uint16),), ValueError, "dtype is not supported"),
    ("same_dtype", (X, X, X.int()), ValueError, "same dtype"),
    ("binary", (X, -X), ValueError, "either 0 or 1"),
    ("binary", (X + 0j,), ValueError, "complex dtype"),
    ("dimensions", (X, X[0]), ValueError, "3 dimensions"),
    ("sparsity_layout", (GRID[0],), ValueError, "exactly 3 dimensions"),
    ("sparsity_layout", (2 * GRID[0],), ValueError, "either 0 or 1"),
    ("sparsity_layout", (STRIDED,), ValueError, "contiguous"),
    ("sparsity", (16, (X[:1], GRID)), ValueError, "2 blocks"),
    ("sparsity", (32, (X, GRID)), ValueError, "block size 32"),
    ("sparsity", (16, (X, 2 * GRID)), ValueError, "either 0 or 1"),
    ("sparsity", (16, (X, GRID.to("meta"))), ValueError, "same device"),
    ("sparsity_dense", (16, (X, GRID)), ValueError, "batch dimension"),
    ("sparsity_dense", (16, (DENSE[..., 1:], GRID)), ValueError, "divisible"),
    ("sparsity_dense", (16, (DENSE.mT, GRID)), ValueError, "shape"),
    ("sparsity_dense", (0, (DENSE, GRID)), ValueError, "at least 16"),
    ("sparsity_block_size", (True,), TypeError, "integer"),
    ("sparsity_block_size", (48,), ValueError, "power of 2"),
    ("sparsity_block_size", (32, DENSE), ValueError, "divisible"),
    ("sparsity_block_size", (16, (1, 16, 17)), ValueError, "divisible"),
    ("shape", (X, (2, 16), "Mask"), ValueError, "Mask shape"),
    ("divisible", (7, 3, "width", "heads"), ValueError, "width.*divisible.*heads"),
    ("indices", (torch.tensor([0, 16]), 1, DENSE.shape), IndexError, "out of range"),
    ("indices", (torch.tensor([-1, 3]), 1, DENSE.shape), IndexError, "out of range"),
    ("distribution_shape", ((1, 16, 64), DENSE.shape, 1), ValueError, "dimension 2"),
    ("positive_integer", (0, "heads"), ValueError, "heads"),
    ("positive_integer", (True, "heads"), TypeError, "heads must be an integer"),
    ("non_negative_integer", (-1, "heads"), ValueError, "heads"),
    ("non_negative_integer", (1.0, "heads"), TypeError, "heads must be an integer"),
    ("positive_integer_tuple", ((1, 0), 2, "sizes"), ValueError, "sizes"),
    ("positive_integer_tuple", ((1, True), 2, "sizes"), TypeError, "sizes must contain integers"),
    ("non_negative_integer_tuple", ((1,), 2, "sizes"), ValueError, "sizes"),
    ("non_negative_integer_tuple", ((1, 1.0), 2, "sizes"), TypeError, "sizes must contain integers"),
    ("triton_block_size", (64, 32), ValueError, "larger"),
    ("triton_block_size", (24, 32), ValueError, "power of 2"),
]


@pytest.mark.parametrize("name", GOOD)
def test_good_arguments_pass(name):
    assert getattr(validation, f"validate_{name}")(*GOOD[name]) is None


@pytest.mark.parametrize(("name", "arguments", "error", "fragment"), BAD)
def test_bad_arguments_raise_only_while_validation_is_on(name, arguments, error, fragment):
    validate = getattr(validation, f"validate_{name}")
    with pytest.raises(error, match=fragment):
        validate(*arguments)
    bs.utils.disable_validation()
    assert validate(*arguments) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_validate_device_accepts_cuda():
    assert validation.validate_device(X.cuda(), GRID.cuda()) is None


def test_dimensions():
    assert [validation.validate_dimension(dim) for dim in range(-3, 3)] == [0, 1, 2] * 2
    assert validation.validate_dimension(-1, dimensions=2) == 1
    with pytest.raises(IndexError):
        validation.validate_dimension(2, dimensions=2)
    with pytest.raises(ValueError, match="2 dimensions"):
        validation.validate_dimensions(X, dims=2)


def test_ensure_contiguous():
    assert validation.ensure_contiguous(STRIDED).is_contiguous()
    same, copied = validation.ensure_contiguous(X, STRIDED)
    assert same is X
    assert copied.is_contiguous()
    bs.utils.disable_contiguous()
    assert validation.ensure_contiguous(STRIDED) is STRIDED


def test_the_switches_hold_in_every_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bs.utils.disable_contiguous).result()
        assert validation.ensure_contiguous(STRIDED) is STRIDED
        bs.utils.disable_validation()
        assert pool.submit(validation.validate_contiguous, STRIDED).result() is None


def test_with_both_switches_off_strided_data_is_still_right():
    bs.utils.disable_contiguous()
    bs.utils.disable_validation()
    call = CASES["matmul"](Inputs())
    call.arguments["x"] = call.arguments["x"].mT.contiguous().mT
    call.check(call.run())


def test_without_validation_a_layout_marks_whatever_is_not_zero():
    bs.utils.disable_validation()
    call = CASES["to_dense"](Inputs())
    call.arguments["sparsity_layout"] = 2 * call.arguments["sparsity_layout"]
    call.check(call.run())


@pytest.mark.parametrize("dim", range(3))
def test_without_validation_stray_indices_touch_nothing(device, dim):
    bs.utils.disable_validation()
    grid, x = torch.ones(2, 2, 2, device=device), torch.ones(8, 16, 16, device=device, requires_grad=True)
    size = 2 if dim == 0 else 32
    index = torch.tensor([size, size + 1, -1, 2**32], device=device).repeat(8, 16, 4)
    for result in (
        bs.ops.gather(x, grid, dim, index, grid, 16),
        bs.ops.scatter_reduce(x, grid, dim, index, grid, 16),
    ):
        assert not result.any()
        assert not torch.autograd.grad(result.sum(), x)[0].any()
    assert not bs.ops.scatter(x, grid, dim, index, grid, 16).any()
    assert torch.equal(bs.layouting.build_distribution_layout(index, grid, dim, (2, 32, 32), 16), grid == 0)
