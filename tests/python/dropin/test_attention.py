"""What is particular to attention. Its cases also run in the tests of every function."""

import importlib
import inspect

import numpy as np
import pytest
import torch

import blksprs as bs
import brickwork as bw
from dropin.calls import Inputs, bare
from dropin.cases import ATTENTION, CASES
from dropin.test_errors import assert_refused
from helpers import capture
from reference import assert_exact, each_dtype

ALL, MASKED = "flash_attention/all", "flash_attention/mask"
SINGULAR, PLURAL = "flash_attention_relative_embedding/all", "flash_attention_relative_embeddings/all"
each_form = pytest.mark.parametrize("name", [ALL, SINGULAR, PLURAL])


def results(call, cache=None):
    out = bare(call.run(cache))
    return out.detach(), *torch.autograd.grad(out.sum(), call.leaves)


def layouts_of(call):
    return {key: x for key, x in call.arguments.items() if "layout" in key}


def test_the_order_of_the_parameters():
    def names(function):
        parameters = inspect.signature(function).parameters.values()
        listed = " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        return listed.replace("sparsity_layout", "SL").replace("sparsity_block_size", "S")

    first = "q SL_q k SL_k v SL_v attention_layout S"
    assert names(bs.ops.flash_attention) == (
        f"{first} scale attention_mask SL_mask attention_bias SL_bias layout_cache SL_o causal_lengths"
    )
    assert names(bs.ops.flash_attention_relative_embedding) == (
        f"{first} query_relations key_relations relative_embedding relation_min relation_max"
    )
    assert names(bs.ops.flash_attention_relative_embeddings) == (
        f"{first} query_relations key_relations relative_embeddings relation_bounds"
    )
    assert names(bs.ops.flash_attention_build_layout_cache) == (
        "attention_layout SL_q SL_k SL_v n_seq_blocks_q n_seq_blocks_k n_head_blocks SL_o n_head_blocks_v "
        "layout_cache SL_mask SL_bias S"
    )
    call = CASES[ALL](Inputs())
    given = call.arguments | {"layout_cache": {}}
    call.check(call.function(*(given[name] for name in inspect.signature(call.function).parameters)))


@each_form
def test_each_tier(tier_device, name):
    call = CASES[name](Inputs(tier_device, torch.float16, size=32))
    call.check(call.run())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.float32, 1e-5)])
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim"),
    [(3, 3, 2, 2), (1, 17, 1, 2), (17, 1, 2, 2), (2, 2, 3, 2), (3, 3, 4, 4), (3, 3, 1, 3)],
)
def test_full_layouts_at_block_64(tier_device, dtype, tolerance, queries, keys, dim, value_dim):
    """A GPU reads and writes these in place. The sizes count blocks."""
    shapes = {"q": (queries, dim), "k": (keys, dim), "v": (keys, value_dim), "o": (queries, value_dim)}
    full = {
        role: torch.ones(2, *shape, dtype=torch.bool, device=tier_device) for role, shape in shapes.items()
    }
    dense = {role: torch.randn(2, 64 * rows, 64 * cols).to(dtype) for role, (rows, cols) in shapes.items()}
    blocks = {role: bs.ops.to_sparse(x.to(tier_device), full[role], 64) for role, x in dense.items()}
    grid = torch.rand(2, queries, keys) < 0.8
    grid[..., 0] = True
    q, k, v = leaves = [blocks[role].detach().requires_grad_() for role in "qkv"]
    out = bs.ops.flash_attention(q, full["q"], k, full["k"], v, full["v"], grid.to(tier_device), 64)
    actual = out, *torch.autograd.grad(out, leaves, blocks["o"])

    q, k, v = leaves = [dense[role].double().requires_grad_() for role in "qkv"]
    mask = grid.repeat_interleave(64, 1).repeat_interleave(64, 2)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    expected = out, *torch.autograd.grad(out, leaves, dense["o"].double())
    for role, got, wanted in zip("oqkv", actual, expected, strict=True):
        got = bare(bs.ops.to_dense(got, full[role], 64)).cpu().double()
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


@pytest.mark.parametrize("name", ATTENTION)
def test_the_default_output_layout_is_the_product_and_lies_in_the_cache(device, name):
    call, cache = CASES[name](Inputs(device, density=0.4)), {}
    call.run(cache)
    assert cache["sparsity_layout_o"] is call.arguments.pop("sparsity_layout_o")
    scores, values = (call.arguments[key].cpu().float() for key in ("attention_layout", "sparsity_layout_v"))
    call.grid = scores @ values > 0
    call.check(call.run())
    call.run(cache)
    grid = cache["sparsity_layout_o"]
    assert (type(grid), grid.dtype) == (torch.Tensor, torch.bool)
    grid.logical_not_()
    call.check(call.run(cache))
    assert torch.equal(cache["sparsity_layout_o"].cpu(), call.grid)


@each_dtype([torch.bool, torch.float16, torch.bfloat16, torch.float32])
def test_a_warm_cache_follows_the_values_of_the_mask(device, dtype):
    call, cache = CASES[MASKED](Inputs(device)), {}
    # The negative zeros that this gives exclude nothing.
    wanted = torch.where(call.arguments["attention_mask"] != 0, 1.0, -0.0).to(dtype)
    call.arguments["attention_mask"] = mask = torch.ones_like(wanted)
    call.run(cache)
    mask.data.copy_(wanted)
    call.check(call.run(cache))


def test_mask_blocks_may_exclude_all_or_nothing(tier_device):
    call = CASES["flash_attention/plain"](Inputs(tier_device))
    grid = call.arguments["attention_layout"]
    call.arguments |= {
        "attention_layout": torch.ones_like(grid),
        "attention_mask": ~grid.view(-1, 1, 1).expand(-1, 16, 16),
        "sparsity_layout_mask": torch.ones_like(grid),
    }
    call.check(call.run())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@each_dtype([torch.float16, torch.float32])
def test_exclusion_overrides_the_bias(tier_device, poison, dtype):
    call = CASES[MASKED](Inputs(tier_device, torch.float16))
    excluded = call.arguments["attention_mask"] != 0
    bias = torch.where(excluded, poison, 0.0).to(dtype).requires_grad_()
    call.arguments |= {"attention_bias": bias, "sparsity_layout_bias": call.arguments["sparsity_layout_mask"]}
    call.check(call.run())
    (grad,) = torch.autograd.grad(call.run().sum(), bias)
    assert grad.dtype == dtype
    assert grad.isfinite().all()
    assert grad.any()
    assert not grad[excluded].any()


def two_blocks(device, **more):
    """q, k and v of 32 tokens, and a function in which all attend to all."""
    q, k, v = (torch.randn(2, 16, 16, device=device, requires_grad=True) for _ in range(3))
    column, square = torch.ones(1, 2, 1, device=device), torch.ones(1, 2, 2, device=device)
    if "attention_bias" in more:
        more["sparsity_layout_bias"] = square
    return (q, k, v), lambda: bare(
        bs.ops.flash_attention(q, column, k, column, v, column, square, 16, **more)
    )


@pytest.mark.parametrize("place", ["q", "k", "bias", "scale nan", "scale inf"])
def test_nan_spreads_as_in_the_dense_formula(tier_device, place):
    scale = float(place.split()[1]) if "scale" in place else 0.25
    bias = torch.zeros(4, 16, 16, device=tier_device, requires_grad=True)
    (q, k, v), attend = two_blocks(tier_device, scale=scale, attention_bias=bias)
    if "scale" not in place:
        {"q": q, "k": k, "bias": bias}[place].data[1, 3, 5] = torch.nan
    scores = q.view(32, 16) @ k.view(32, 16).T * scale + bias.view(2, 2, 16, 16).transpose(1, 2).reshape(
        32, 32
    )
    both = attend(), (scores.softmax(-1) @ v.view(32, 16)).view(2, 16, 16)
    actual, expected = (
        (y, *torch.autograd.grad(y, (q, k, v, bias), torch.ones_like(y).cumsum(2) / 16)) for y in both
    )
    assert expected[0].isnan().any()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_rows_of_minus_infinity_give_zeros(tier_device):
    bias = torch.full((4, 16, 16), -torch.inf, device=tier_device, requires_grad=True)
    leaves, attend = two_blocks(tier_device, attention_bias=bias)
    out = attend()
    assert not any(y.any() for y in (out, *torch.autograd.grad(out.sum(), (*leaves, bias))))


def test_padding_has_no_effect(tier_device):
    (q, k, v), attend = two_blocks(tier_device, causal_lengths=torch.tensor([20], device=tier_device))
    expected = attend()
    q.data[1, 4:] = k.data[1, 4:] = v.data[1, 4:] = torch.nan
    assert_exact(attend(), expected)


def test_65536_equal_keys_give_exactly_1(device):
    ones = torch.ones(1024, 64, 64, dtype=torch.float16, device=device)
    one, column = torch.ones(1, 1, 1, device=device), torch.ones(1, 1024, 1, device=device)
    assert_exact(
        bare(bs.ops.flash_attention(ones[:1], one, ones, column, ones, column, column.mT, 64)), ones[:1]
    )


def test_a_head_width_of_0_gives_the_mean():
    v, none, column = torch.randn(2, 16, 16), torch.ones(1, 2, 0), torch.ones(1, 2, 1)
    out = bs.ops.flash_attention(v[:0], none, v[:0], none, v, column, torch.ones(1, 2, 2), 16)
    torch.testing.assert_close(bare(out), v.mean((0, 1)).expand(2, 16, 16))


@each_form
def test_small_integer_dtypes_and_numpy_scales(name):
    call = CASES[name](Inputs())
    call.arguments |= {
        key: x.to(torch.uint8) for key, x in call.arguments.items() if key.endswith(("ions", "ths"))
    }
    call.arguments["scale"] = np.float32(call.arguments["scale"])
    call.check(call.run())


@pytest.mark.parametrize(("name", "hint"), [(SINGULAR, True), (PLURAL, [True] * 3)])
def test_hints_change_nothing(name, hint):
    call = CASES[name](Inputs())
    call.check(
        call.run(key_relations_are_unique=hint, key_relations_repeat=4, score_precalculation="complete")
    )
    assert bs.ops.flash_attention_warm_up(16, 64, torch.float16, [(2, 4, 4)], causal=True) is None


@each_form
def test_autocast_casts_all_but_the_mask_and_the_bias(device, name):
    call = CASES[name](Inputs(device))
    if name == ALL:
        call.arguments["attention_bias"].data += 100.3
    with torch.autocast(device.type, torch.bfloat16):
        actual = results(call)
    cast = ("q", "k", "v", "relative_embedding", "relative_embeddings")
    call.arguments |= {key: x.bfloat16() for key, x in call.arguments.items() if key in cast}
    torch.testing.assert_close(actual, results(call))


@each_form
def test_a_second_derivative_raises(name):
    call = CASES[name](Inputs())
    grads = torch.autograd.grad(call.run().sum(), call.leaves, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grads[0].sum().backward()


@each_form
def test_old_keywords(name):
    call, cache = CASES[name](Inputs()), {}
    call.check(call.run(lut=cache, triton_block_size=16))
    assert "sparsity_layout_o" in cache
    call.check(call.run(cache, lut=cache))
    with pytest.raises(TypeError, match="two different layout caches"):
        call.run(cache, lut={})


@each_form
@pytest.mark.parametrize(("suffix", "keyword"), [("layout_cache", "layout_cache"), ("lut", "lut")])
def test_the_builder_fills_the_cache_for_any_block_size(name, suffix, keyword, monkeypatch):
    build = getattr(bs.ops, f"flash_attention_build_{suffix}")
    assert build is getattr(
        importlib.import_module("blksprs.ops.flash_attention"), f"flash_attention_build_{suffix}"
    )
    call = CASES[name](Inputs(size=32))
    cache = build(**layouts_of(call))
    before = dict(cache)
    monkeypatch.delattr(bw.Layout, "_from_grids")
    counts = {"n_seq_blocks_q": 4, "n_seq_blocks_k": 4, "n_head_blocks": 2, "n_head_blocks_v": 3}
    assert build(**layouts_of(call), **counts, **{keyword: cache}, sparsity_block_size=32) is cache
    call.check(call.run(cache))
    assert all(cache[key] is value for key, value in before.items())
    for key, count in counts.items():
        with pytest.raises(ValueError, match=key):
            build(**layouts_of(call), **{key: count + 1, keyword: cache})


def test_the_builder_takes_any_of_the_layouts():
    call = CASES[ALL](Inputs())
    scores, values = call.arguments["attention_layout"], call.arguments["sparsity_layout_v"]
    call.check(call.run(bs.ops.flash_attention_build_layout_cache(scores, n_head_blocks=2)))
    cache = bs.ops.flash_attention_build_layout_cache(scores, sparsity_layout_v=values)
    assert torch.equal(cache["sparsity_layout_o"], bs.layouting.build_sparsity_layout_matmul(scores, values))
    with pytest.raises(ValueError, match="sparsity_layout_v"):
        bs.ops.flash_attention_build_layout_cache(scores, sparsity_layout_v=values[:, 1:])


def test_values_are_validated_again_only_once_they_change(monkeypatch):
    """Validating them waits for the device."""
    call, cache = CASES[ALL](Inputs()), {}
    call.arguments["attention_mask"] = call.arguments["attention_mask"].float()
    call.run(cache)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", None)
        patch.setattr(torch.Tensor, "__bool__", None)
        call.run(cache)
    for key, fragment in (("attention_mask", "0 or 1"), ("causal_lengths", "between zero and 64")):
        call.arguments[key] += 100
        for _ in range(2):
            with pytest.raises(ValueError, match=fragment):
                call.run(cache)


@pytest.mark.skipif(not bw.info()["cuda"]["available"], reason="needs a GPU and a build with CUDA")
def test_a_cuda_graph_follows_the_mask_and_the_lengths():
    call, cache = CASES[ALL](Inputs("cuda")), {}
    bs.utils.disable_validation()
    graph, captured = capture(lambda: results(call, cache))
    before = results(call, cache)[0]
    call.arguments["attention_mask"].logical_not_()
    call.arguments["causal_lengths"].sub_(5)
    graph.replay()
    torch.testing.assert_close(captured, results(call))
    assert not torch.equal(captured[0], before)


@each_form
def test_layouts_of_other_shapes(name):
    for key in layouts_of(CASES[name](Inputs())):
        for axis in range(3):
            # No block is added, so the values still fit.
            longer = {key: lambda x, axis=axis: torch.cat([x, torch.zeros_like(x)], axis)}
            assert_refused(name, ValueError, "shape", **longer)


def integers(*values):
    return torch.tensor(values)


COMMON_REFUSALS = [
    (ValueError, "same dtype", {"v": torch.Tensor.half}),
    (ValueError, "same device", {"k": lambda x: x.to("meta")}),
    (TypeError, "layout must be a Tensor", {"sparsity_layout_k": None}),
    (TypeError, "scale must be a real number", {"scale": torch.ones(())}),
    (TypeError, "scale must be a real number", {"scale": "1"}),
    (TypeError, "scale must be a real number", {"scale": 1j}),
    (ValueError, "provided together", {"attention_mask": None}),
    (ValueError, "provided together", {"sparsity_layout_mask": None}),
    (ValueError, "0 or 1", {"attention_mask": lambda x: x * 0.5}),
    (ValueError, "dtype is not supported", {"attention_mask": torch.Tensor.int}),
    (ValueError, "blocks", {"attention_mask": lambda x: x[1:]}),
    (ValueError, "same device", {"attention_mask": lambda x: x.to("meta")}),
    (TypeError, "causal_lengths must be a Tensor", {"causal_lengths": [1, 2]}),
    (TypeError, "integral", {"causal_lengths": torch.Tensor.float}),
    (TypeError, "integral", {"causal_lengths": torch.Tensor.bool}),
    (ValueError, "one-dimensional", {"causal_lengths": lambda x: x[None]}),
    (ValueError, "causal_lengths shape", {"causal_lengths": integers(1, 2, 3)}),
    (ValueError, "between zero and 64", {"causal_lengths": integers(64, 65)}),
    (ValueError, "between zero and 64", {"causal_lengths": integers(-1, 0)}),
    (ValueError, "same device", {"causal_lengths": lambda x: x.to("meta")}),
]
RELATIVE_REFUSALS = [
    (TypeError, "integral", {"query_relations": torch.Tensor.float}),
    (TypeError, "integral", {"key_relations": torch.Tensor.bool}),
    (ValueError, "query_relations", {"query_relations": lambda x: x[None]}),
    (ValueError, "key_relations shape", {"key_relations": lambda x: x[..., 1:]}),
    (ValueError, "same device", {"key_relations": lambda x: x.to("meta")}),
]
REFUSALS = [
    *((name, *row) for name in (ALL, SINGULAR, PLURAL) for row in COMMON_REFUSALS),
    *((name, *row) for name in (SINGULAR, PLURAL) for row in RELATIVE_REFUSALS),
    (MASKED, ValueError, "as many queries as keys", {"causal_lengths": integers(1, 2)}),
    (ALL, ValueError, "provided together", {"attention_bias": None}),
    (ALL, ValueError, "provided together", {"sparsity_layout_bias": None}),
    (ALL, ValueError, "float16, bfloat16, or float32", {"attention_bias": torch.Tensor.double}),
    (ALL, ValueError, "blocks", {"attention_bias": lambda x: x[1:]}),
    (SINGULAR, TypeError, "must be an integer", {"relation_min": -3.0}),
    (SINGULAR, ValueError, "minimum first", {"relation_min": 5}),
    (SINGULAR, TypeError, "bool", {"key_relations_are_unique": 1}),
    (PLURAL, ValueError, "same dtype", {"relative_embeddings": torch.Tensor.half}),
    (PLURAL, ValueError, "embeddings shape", {"relative_embeddings": lambda x: x[:, 1:]}),
    (PLURAL, ValueError, "3 dimensions", {"relative_embeddings": lambda x: x[0]}),
    (PLURAL, TypeError, "must be a sequence", {"relation_bounds": 3}),
    (PLURAL, TypeError, "must be an integer", {"relation_bounds": [(False, True)]}),
    (PLURAL, ValueError, "must be a pair", {"relation_bounds": [(0, 1, 2)]}),
    (PLURAL, ValueError, "must be a pair", {"relation_bounds": (0, 1)}),
    (PLURAL, ValueError, "between 1 and 8", {"relation_bounds": []}),
    (PLURAL, ValueError, "between 1 and 8", {"relation_bounds": [(0, 0)] * 9}),
    (PLURAL, ValueError, "provided together", {"key_relation_validity": None}),
    (PLURAL, TypeError, "dtype bool", {"key_relation_validity": torch.Tensor.int}),
    (PLURAL, ValueError, "query_relation_validity shape", {"query_relation_validity": lambda x: x[1:]}),
    (PLURAL, TypeError, "must be a sequence", {"key_relations_are_unique": True}),
    (PLURAL, TypeError, "bool", {"key_relations_are_unique": [1, 1, 1]}),
    (PLURAL, ValueError, "each of the 3", {"key_relations_are_unique": [True]}),
]


@pytest.mark.parametrize(("name", "error", "fragment", "changes"), REFUSALS)
def test_refusals(name, error, fragment, changes):
    assert_refused(name, error, fragment, **changes)
