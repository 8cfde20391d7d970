"""The class BlksprsTensor."""

import copy
import pickle

import pytest
import torch

import blksprs as bs
from dropin.calls import Inputs, bare
from dropin.cases import CASES


@pytest.mark.parametrize("wrap", [bs.BlksprsTensor, bs.BlksprsTensor.wrap])
def test_wrapping_shares_storage_and_gradient(wrap):
    source = torch.ones(3, dtype=torch.float64, requires_grad=True)
    wrapped = wrap(source)
    assert (type(wrapped), type(source)) == (bs.BlksprsTensor, torch.Tensor)
    assert wrapped.data_ptr() == source.data_ptr()
    (3 * wrapped).sum().backward()
    assert source.grad.tolist() == [3] * 3


def test_torch_operations_keep_the_class():
    x = bs.BlksprsTensor(torch.ones(2, 2))
    results = [x + 1, torch.ones(2) * x, x > 0, x[0], x.sum(), x.to(torch.int8), x.detach(), *x.max(0)]
    assert {type(result) for result in results} == {bs.BlksprsTensor}


def test_repr():
    source = torch.arange(4.0).view(2, 2)
    assert repr(bs.BlksprsTensor(source)) == str(bs.BlksprsTensor(source)) == f"BlksprsTensor({source!r})"
    assert f"{bs.BlksprsTensor(source).sum():.2f}" == "6.00"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    for x in (bs.BlksprsTensor(torch.arange(4)), CASES["matmul"](Inputs()).run().detach()):
        twin = duplicate(x)
        assert type(twin) is bs.BlksprsTensor
        assert torch.equal(twin, x)
        assert twin.data_ptr() != x.data_ptr()


def test_deep_copies_of_parameters_and_of_results():
    parameter = torch.nn.Parameter(bs.BlksprsTensor(torch.ones(2)))
    doubled = 2 * parameter
    doubled.sum().backward()
    first, second, result = copy.deepcopy([parameter, parameter, doubled])
    assert first is second
    assert isinstance(first, torch.nn.Parameter)
    assert (first.is_leaf, first.requires_grad, first.grad.tolist(), result.tolist()) == (
        True,
        True,
        [2, 2],
        [2, 2],
    )


def test_a_result_may_be_modified_in_place():
    call = CASES["matmul"](Inputs())
    call.expected = 2 * call.expected
    call.check(call.run().mul_(2))


def test_wrap_vanishes_under_the_compiler():
    torch.compiler.reset()
    result = torch.compile(lambda x: bs.BlksprsTensor.wrap(x) + 1, backend="eager", fullgraph=True)(
        torch.ones(2)
    )
    assert type(result) is torch.Tensor
    assert bare(result).tolist() == [2, 2]
