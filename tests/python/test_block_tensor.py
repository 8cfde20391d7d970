import numpy as np
import pytest
import torch
from torch.utils import _pytree

import brickwork as bw
from reference import assert_exact, dense_matrix, integers, sparse_matrix


def apply(x, function):
    return x.map(function) if isinstance(x, bw.BlockTensor) else function(x)


FORMULAS = {
    "add": lambda s, t, c: (1 + s) + t + c,
    "sub": lambda s, t, c: (2 - s) - t - c,
    "mul": lambda s, t, c: 3 * s * t * c,
    "div": lambda s, t, c: s / t / c + 2 / s,
    "pow": lambda s, t, c: s**t + s**c + 2**s + s**0.5,
    "tensor_first": lambda s, t, c: c * s + c / t + (c - s) + (c + t) + c**s,
    "unary": lambda s, t, c: -abs(s - 3 * t) * c,
    "map": lambda s, t, c: apply(s, torch.log) + apply(t, lambda values: torch.sin(values * c)),
    "transposed": lambda s, t, c: (s.mT / t.mT * c).mT,
}


@pytest.mark.parametrize("shape", [(2, 64, 48), (2, 70, 41)], ids=["whole", "partial"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_arithmetic_and_gradients_ignore_padding(device, shape, formula):
    s = sparse_matrix(torch.rand(shape, dtype=torch.float64) + 0.5, 16, torch.float64, device)
    t = sparse_matrix(torch.rand(shape, dtype=torch.float64) + 0.5, 16, torch.float64, device, s.grid)
    c = dense_matrix(torch.tensor(1.5, dtype=torch.float64), torch.float64, device)
    grad = sparse_matrix(integers(*shape), 16, torch.float64, device, s.grid)
    result = FORMULAS[formula](s.operand, t.operand, c.leaf)
    expected = FORMULAS[formula](s.source, t.source, c.source)
    torch.testing.assert_close(result.values.cpu(), s.stored(expected))
    result.values.backward(grad.leaf.detach())
    expected.backward(grad.dense.detach())
    for operand in (s, t, c):
        torch.testing.assert_close(operand.leaf.grad.cpu(), operand.expected_grad)


def test_only_one_side_is_transposed(device):
    s = sparse_matrix(integers(70, 41), 16, torch.float32, device)
    t = sparse_matrix(integers(41, 70), 16, torch.float32, device, s.grid.mT)
    assert_exact((s.operand - t.operand.mT).to_dense(), s.dense - t.dense.mT)
    assert_exact((s.operand.mT - t.operand).to_dense(), s.dense.mT - t.dense)


def test_scalars_keep_the_dtype(device):
    s = sparse_matrix(integers(40, 40), 16, torch.bfloat16, device)
    for two in (2, 2.0, np.float64(2), torch.tensor(2.0), torch.tensor(2.0, requires_grad=True)):
        result = two * s.operand
        assert result.dtype == torch.bfloat16
        assert_exact(result.to_dense(), 2 * s.dense)


def test_to_moves_the_layout_and_keeps_the_gradient(device):
    s = sparse_matrix(integers(40, 70), 16, torch.float32, "cpu")
    moved = s.operand.mT.to(device, torch.float16)
    assert (moved.dtype, moved.device, moved.layout.device) == (torch.float16, device, device)
    assert_exact(moved.to_dense(), s.dense.mT)
    moved.to_dense().sum().backward()
    assert_exact(s.leaf.grad, s.stored(torch.ones(40, 70)))
    assert moved.to("meta").layout.device == device


def test_the_values_are_the_only_leaf_of_the_tree(device):
    s = sparse_matrix(integers(40, 70), 16, torch.float32, "cpu")
    (leaf,) = _pytree.tree_leaves({"s": s.operand.mT})
    assert leaf is s.leaf
    doubled = _pytree.tree_map(lambda values: (values * 2).to(device), [s.operand.mT])[0]
    assert_exact(doubled.to_dense(), 2 * s.dense.mT)


@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        torch.relu,
        lambda s: torch.softmax(s, -1),
        lambda s: torch.cat([s, s]),
        lambda s: torch.mm(s, s),
    ],
)
def test_other_torch_functions_raise(function):
    with pytest.raises(TypeError):
        function(sparse_matrix(integers(32, 32), 16, torch.float32, "cpu").operand)
