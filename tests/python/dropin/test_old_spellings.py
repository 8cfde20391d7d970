"""Programs written for blksprs 0.2b4 to 2.4."""

import inspect
import math

import pytest
import torch

import blksprs as bs
from blksprs.ops import blocksparse, flow
from blksprs.utils import layout_utils, tools
from dropin.calls import Inputs, bare
from dropin.cases import ATTENTION, CACHED, CASES
from reference import assert_exact

CACHE_LAST = [name for name in CACHED if name not in ATTENTION]
WITHOUT_CACHE = [
    name
    for name in CASES
    if name.startswith(
        ("adapt", "row_wise", "broadcast", "build_distribution", "build_sparsity_layout_adaption")
    )
] + ["build_sparsity_layout"]


@pytest.mark.parametrize("name", CACHE_LAST + WITHOUT_CACHE)
def test_a_tile_hint_is_ignored(name):
    call = CASES[name](Inputs())
    for result in (call.run(16), call.run(None), call.run(triton_block_size=16)):
        call.check(result)


@pytest.mark.parametrize("name", CACHE_LAST)
def test_every_spelling_of_the_cache_fills_it(name):
    call = CASES[name](Inputs())
    for spelling in (
        lambda cache: call.run(cache),
        lambda cache: call.run(lut=cache),
        lambda cache: call.run(16, cache),
        lambda cache: call.run(None, cache),
        lambda cache: call.run(16, lut=cache),
        lambda cache: call.run(16, layout_cache=cache),
        lambda cache: call.run(cache, lut=cache),
        lambda cache: call.run(triton_block_size=None, lut=None, layout_cache=cache),
    ):
        cache = {"sparsity_lut": torch.zeros(1)}
        call.check(spelling(cache))
        assert len(cache) > 1


@pytest.mark.parametrize("name", CACHE_LAST)
def test_two_caches_or_a_stray_argument_are_refused(name):
    call = CASES[name](Inputs())
    for trailing, keywords in [
        (({}, {}), {}),
        (({},), {"lut": {}}),
        ((), {"lut": {}, "layout_cache": {}}),
        (("16",), {}),
        ((True,), {}),
        ((), {"layout_cache": []}),
    ]:
        with pytest.raises(TypeError):
            call.run(*trailing, **keywords)


def test_the_fourth_argument_of_softmax():
    call = CASES["softmax/fused"](Inputs())
    del call.arguments["flag_fused"]
    for trailing in ((), (False,), (16,), (None,), (True, 16)):
        cache = {}
        call.check(call.run(*trailing))
        call.check(call.run(*trailing, cache))
        assert cache
    call.check(call.run(16, flag_fused=False))
    with pytest.raises(TypeError, match="flag_fused"):
        call.run(True, flag_fused=False)


def test_signatures_show_the_current_spelling():
    for name in CACHE_LAST:
        call = CASES[name](Inputs())
        assert list(inspect.signature(call.function).parameters) == [*call.arguments, "layout_cache"]


def test_old_names():
    assert bs.version() == tools.version() == bs.__version__
    assert bs.layouting.build_full_sparsity_layout is bs.layouting.build_sparsity_layout_full
    assert layout_utils.build_full_sparsity_layout is bs.layouting.build_sparsity_layout_full
    assert (tools.get_triton_block_size(256), tools.get_triton_block_size(32, limit=64)) == (128, 32)


def test_exp(device):
    x = torch.randn(3, 16, 16, device=device, requires_grad=True)
    result = bs.ops.misc.exp(x, 16, triton_block_size=16)
    assert type(result) is bs.BlksprsTensor
    result.sum().backward()
    for actual in (bare(result), x.grad):
        torch.testing.assert_close(actual, x.double().exp().float())


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("flow_pull_forward", "flow_forward"),
        ("flow_pull_forward", "flow_forward_pull"),
        ("flow_push_forward", "flow_forward_push"),
    ],
)
def test_flow(name, old):
    call = CASES[name](Inputs())
    assert not call.run().requires_grad
    call.check(getattr(flow, old)(None, *call.arguments.values(), 16))
    renamed = {"layout_indices": "sparsity_lut", "packed_indices": "sparsity_reverse_lut"}
    call.check(call.function(**{renamed.get(key, key): x for key, x in call.arguments.items()}))


CLASSES = {
    "matmul": (
        blocksparse.BlocksparseMatmulSSS,
        "x y sparsity_layout_x sparsity_layout_y sparsity_layout_output",
    ),
    "softmax_fused": (blocksparse.BlocksparseSoftmax, "x sparsity_layout"),
    "transpose": (blocksparse.BlocksparseTranspose, "x sparsity_layout"),
    "to_dense": (blocksparse.BlocksparseToDense, "x sparsity_layout fill_value"),
    "to_sparse": (blocksparse.BlocksparseToSparse, "x sparsity_layout"),
}


@pytest.mark.parametrize("name", CLASSES)
def test_classes(device, name):
    kind, keys = CLASSES[name]
    call, module = CASES[name](Inputs(device)), kind(16, device, 8)
    assert isinstance(module, blocksparse.BaseBlocksparse)
    assert (module.sparsity_block_size, module.device, module.triton_block_size) == (16, device, 8)
    x, *others = (call.arguments[key] for key in keys.split())
    result = module(x, *others)
    values = call.values_of(result)
    assert type(values) is torch.Tensor
    values = values if call.grid is None else bs.BlksprsTensor(values)
    call.check((values, result[1]) if call.returns_grid else values)
    for bad in (x.half(), x[0], x[1:], x.mT.contiguous().mT):
        with pytest.raises(AssertionError):
            module(bad, *others)
    kind.disable_validation()
    assert_exact(call.values_of(module(x.mT.contiguous().mT, *others)), bare(values))


def test_a_finite_fill_joins_the_denominator():
    softmax = blocksparse.BlocksparseSoftmax(16, "cpu")
    weights = softmax(torch.zeros(1, 16, 16), torch.tensor([[[0, 1, 0]]]), fill_value=math.log(2))
    torch.testing.assert_close(weights, torch.full((1, 16, 16), 1 / (16 + 32 * 2)))


def test_transposing_without_shuffling():
    x, grid = torch.randn(3, 16, 16), torch.tensor([[[0, 1], [1, 1]]])
    values, result_grid = blocksparse.BlocksparseTranspose(16, "cpu")(x, grid, shuffle_blocks=False)
    assert torch.equal(values, x.mT)
    assert torch.equal(result_grid, grid.mT)


def test_tools():
    helpers, x, grid = blocksparse.BlocksparseTools, torch.randn(2, 3, 16, 32), torch.ones(6, 1, 2)
    flat = helpers.do_shape_blocksparse(x)
    values = helpers.slow_to_sparse(flat, grid, 16)
    assert type(values) is torch.Tensor
    assert torch.equal(values[1], x[0, 0, :, 16:])
    assert torch.equal(helpers.undo_shape_blocksparse(helpers.slow_to_dense(values, grid, 16), x.shape), x)
    assert blocksparse.BaseBlocksparse.get_triton_block_size(256) == 128
