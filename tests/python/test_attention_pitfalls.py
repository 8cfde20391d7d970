"""Fused attention on odd memory, extreme values and extreme sizes, and its refusals."""

from dataclasses import replace

import pytest
import torch

import brickwork as bw
from attention_reference import TOLERANCES, Case, assert_near, dense_attention, with_every_feature
from examples.train_lm import peak_bytes
from helpers import misaligned
from reference import BLOCK_SIZES, assert_exact, dirty_the_allocator, each_dtype

each_kernel_dtype = each_dtype([torch.float16, torch.float32])

VIEWS = {
    "tokens before heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "by columns": lambda x: x.mT.contiguous().mT,
    "misaligned": misaligned,
    "every other element": lambda x: torch.stack([x, x], -1)[..., 1],
    "part of a wider tensor": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "one for the whole batch": lambda x: x[:1].expand(x.shape),
    "one token for all": lambda x: x[:, :, :1].expand(x.shape),
    "one feature for all": lambda x: (x[..., :1] / 4).expand(x.shape),  # Keeps the scores of a usual size.
    "lazily negated": torch._neg_view,
}


def with_gradients(case):
    """The gradient of a sum has no strides."""
    out = case.run()
    return out, *torch.autograd.grad(out.sum(), case.leaves)


@each_kernel_dtype
@pytest.mark.parametrize("view", VIEWS)
def test_views(tier_device, dtype, view):
    case = Case(tier_device, dtype)
    case.q, case.k, case.v = (VIEWS[view](x.detach()).requires_grad_() for x in case.leaves)
    case.check()


def test_a_gradient_without_strides(tier_device):
    case = Case(tier_device, torch.float16)
    out = case.run()
    expected = out, *torch.autograd.grad(out, case.leaves, torch.ones_like(out))
    torch.testing.assert_close(with_gradients(case), expected)


@pytest.mark.parametrize("value_dim", [64, 32])
@pytest.mark.parametrize("view", ["tokens before heads", "by columns"])
def test_results_lie_in_memory_as_their_inputs_do(device, view, value_dim):
    case = Case(device, value_dim=value_dim)
    case.q, case.k, case.v = (VIEWS[view](x.detach()).requires_grad_() for x in case.leaves)
    for y in with_gradients(case):
        assert y.stride() == VIEWS[view](y).stride()


@each_kernel_dtype
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_the_padding_of_blocks_takes_no_weight(tier_device, dtype, block_size):
    ones = torch.ones(1, 2, 100, 64, dtype=dtype, device=tier_device)
    out = bw.attention(0 * ones, ones, ones, bw.Layout.full((100, 100), block_size, device=tier_device))
    assert_near(out, ones.cpu().double(), torch.finfo(torch.float32).eps)


@each_kernel_dtype
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_omitted_blocks_have_no_effect(tier_device, dtype, block_size):
    """Only the first block column and all but one block row are kept."""
    tokens = 5 * block_size
    case = Case(tier_device, dtype, block_size, 1, 2, 1, tokens, tokens)
    grid = torch.zeros(5, 5, dtype=torch.bool, device=tier_device)
    grid[[0, 2, 3, 4], 0] = True
    case.pattern = bw.Layout(grid, block_size)
    expected = with_gradients(case)
    assert not expected[0][:, :, block_size : 2 * block_size].any()
    case.q.data[:, :, block_size : 2 * block_size] = torch.nan
    case.k.data[:, :, block_size:] = case.v.data[:, :, block_size:] = torch.nan
    torch.testing.assert_close(with_gradients(case), expected)


@each_kernel_dtype
@pytest.mark.parametrize("has_features", [False, True])
def test_tokens_past_the_lengths_have_no_effect(tier_device, dtype, has_features):
    case = Case(tier_device, dtype, 32)
    if has_features:
        with_every_feature(case)
    case.options["lengths"] = torch.tensor([37, 64], device=tier_device)
    expected = with_gradients(case)
    for x in (case.q, case.k, case.v):
        x.data[0, :, 37:], x.data[1, :, 64:] = torch.nan, torch.inf
    torch.testing.assert_close(with_gradients(case), expected)


@each_kernel_dtype
def test_a_layout_without_blocks(tier_device, dtype):
    case = with_every_feature(Case(tier_device, dtype))
    case.pattern = ~bw.Layout.full((70, 100), 16, device=tier_device)
    for x in case.leaves:
        dirty_the_allocator(x)
    assert not any(y.any() for y in with_gradients(case))
    assert (case.run(return_lse=True)[1] == -torch.inf).all()


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_inputs(tier_device, empty):
    case = Case(tier_device, torch.float16, **{empty: 0})
    case.check(return_lse=True)
    case.options = {"bias": case.leaf(1, 4, 1, 1), "relative": [case.relative()], "causal": True}
    case.check()


@each_dtype()
def test_huge_equal_scores_give_the_mean(tier_device, dtype):
    case = Case(tier_device, dtype, options={"scale": 1.0})
    case.q.data[...], case.k.data[...] = 64, -64
    (expected, _), sources = case.expected()
    out = case.run()
    assert_near(out, expected, TOLERANCES[dtype])
    (grad,), (wanted,) = (
        torch.autograd.grad(out.sum(), case.v),
        torch.autograd.grad(expected.sum(), sources[2]),
    )
    assert_near(grad, wanted, TOLERANCES[dtype])


@each_dtype()
@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_equal_scores_give_the_gradients_of_q_and_k(tier_device, dtype, sign):
    """The first features alone make the scores. Of every other, q or k is 0, and gets a gradient."""
    case = Case(tier_device, dtype, options={"scale": 1.0})
    case.q.data[..., 32:] = case.k.data[..., :32] = 0
    case.q.data[..., 0], case.k.data[..., 0] = 512, sign * 512
    (expected, _), sources = case.expected()
    incoming = torch.randn(expected.shape).to(dtype)
    grads = torch.autograd.grad(case.run(), case.leaves, incoming.to(tier_device))
    wanted = torch.autograd.grad(expected, sources, incoming.double())
    # Otherwise the first feature would set the tolerance of all.
    units = torch.tensor([512.0] + [1.0] * 63, dtype=torch.float64)
    for actual, reference in zip(grads[:2], wanted[:2], strict=True):
        assert_near(actual.cpu() / units, reference / units, TOLERANCES[dtype])


@each_kernel_dtype
def test_a_bias_of_minus_infinity_masks(tier_device, dtype):
    case = Case(tier_device, dtype)
    case.options["bias"] = bias = case.leaf(70, 100)
    bias.data[torch.rand(70, 100) < 0.3] = bias.data[5] = bias.data[40:, :64] = -torch.inf
    case.check(return_lse=True)


@each_dtype([torch.float16, torch.bfloat16])
def test_half_precision_sums_do_not_saturate(tier_device, dtype):
    many, few = (torch.ones(1, 1, count, 64, dtype=dtype, device=tier_device) for count in (65536, 2))
    layout = bw.Layout.full((2, 65536), 128, device=tier_device)
    assert_exact(bw.attention(0 * few, many, many, layout), few)
    out = bw.attention(0 * many, few, few.requires_grad_(), layout.mT)
    assert (torch.autograd.grad(out.sum(), few)[0] == 32768).all()


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys"])
def test_more_than_65536_on_one_axis(device, axis):
    sizes = {"batch": 1, "heads": 1, "key_heads": 1, "queries": 2, "keys": 2, "dim": 8}
    sizes[axis] = 65537 * (16 if axis in ("queries", "keys") else 1)
    case = Case(device, torch.float16, **sizes | {"key_heads": sizes["heads"]})
    grid = case.pattern.grid
    grid.view(-1)[100:-100] = False
    case.pattern = bw.Layout(grid, 16, case.pattern.shape)
    case.check()


def test_1025_blocks_in_a_row_and_in_a_column(tier_device):
    for queries, keys in ((3, 1025 * 16), (1025 * 16, 3)):
        case = Case(tier_device, torch.float16, 16, 1, 1, 1, queries, keys)
        case.pattern = bw.Layout.full((queries, keys), 16, device=tier_device)
        case.check()


@each_dtype([torch.bfloat16, torch.float32])
def test_a_few_blocks_that_lie_thousands_apart(tier_device, dtype):
    """Each carries much of the weight, so none can be lost within the tolerance."""
    grid = torch.zeros(1, 2100, dtype=torch.bool, device=tier_device)
    grid[0, [0, 1030, 2099]] = True
    for layout in (bw.Layout(grid, 16), bw.Layout(grid.mT, 16)):
        case = Case(tier_device, dtype, 16, 1, 1, 1, *layout.shape, dim=16)
        case.pattern = layout
        case.check()


def test_positions_past_32768(device):
    tokens, tail = 32768 + 100, 200
    case = Case(device, torch.float16, 64, 1, 1, 1, tokens, tokens, 16)
    positions = torch.arange(tokens, device=device)
    term = replace(case.relative(), query_positions=positions, key_positions=positions)
    window = bw.patterns.window(tokens, 64, 50, device=device)
    out = bw.attention(case.q, case.k, case.v, window, causal=True, relative=term)
    q, k, v = (x.detach()[:, :, -tail:].cpu().double() for x in case.leaves)
    term = bw.Relative(term.table.detach().cpu().double(), positions[-tail:], positions[-tail:], term.bounds)
    expected, _ = dense_attention(q, k, v, bw.patterns.window(tail, 64, 50).to_mask(), True, relative=[term])
    assert_near(out[:, :, 50 - tail :], expected[:, :, 50:], TOLERANCES[torch.float16])


@pytest.mark.parametrize("lowest", [-(2**63), -1, 2**63 - 3])
def test_positions_and_bounds_at_the_ends_of_int64(tier_device, lowest):
    """Positions are clamped to within 2^62, so that no distance overflows."""
    case = Case(tier_device, torch.float64)
    ends = torch.tensor([-(2**63), 0, 2**63 - 1], device=tier_device)
    positions = [ends[torch.arange(tokens) % 3] for tokens in (case.queries, case.keys)]
    table, bounds = case.leaf(3, case.dim, spread=0.125), (lowest, lowest + 2)
    case.options["relative"] = [bw.Relative(table, *positions, bounds)]
    actual = with_gradients(case)
    case.options["relative"] = [
        bw.Relative(table, *(x.clamp(1 - 2**62, 2**62 - 1) for x in positions), bounds)
    ]
    case.check()
    torch.testing.assert_close(actual, with_gradients(case))


def test_offsets_past_2_to_the_31(device):
    case = Case(device, torch.float16, heads=2, queries=100)
    step, size = 2**31 + 64, case.q[0].numel()
    # On a CPU, only the pages that are touched take memory.
    memory = torch.empty(step + 3 * size, dtype=torch.float16, device=device)
    case.q, case.k, case.v = (
        memory.as_strided(x.shape, (step, *x.stride()[1:]), i * size)
        .copy_(x.detach())
        .detach()
        .requires_grad_()
        for i, x in enumerate(case.leaves)
    )
    case.check()


def test_memory_is_linear_in_the_tokens(device):
    def peak(tokens):
        case = Case(device, torch.bfloat16, 128, 1, 1, 1, tokens, tokens, 32, options={"dropout_p": 0.1})
        case.pattern = bw.patterns.causal(tokens, 128, device=device)
        case.options["bias"] = case.leaf(tokens)
        return peak_bytes(lambda: with_gradients(case), device)

    short, long = peak(2048), peak(8192)
    assert 4 * 8192 * 32 * 2 <= long <= 4.5 * short
    # The kept scores alone would take twice this.
    assert long < 8192**2 // 2


def test_each_gradient_has_the_dtype_of_its_input_under_autocast(device):
    case = with_every_feature(Case(device, torch.bfloat16))
    expected = with_gradients(case)
    case.q, case.k = (x.detach().float().requires_grad_() for x in (case.q, case.k))
    case.options["relative"] = [
        replace(term, table=term.table.detach().float().requires_grad_()) for term in case.options["relative"]
    ]
    with torch.autocast(device.type, torch.bfloat16):
        out = case.run()
    grads = torch.autograd.grad(out.sum(), case.leaves)
    assert [y.dtype for y in (out, *grads)] == [torch.bfloat16, *(x.dtype for x in case.leaves)]
    torch.testing.assert_close([y.bfloat16() for y in (out, *grads)], expected)


def test_overwritten_lengths_are_noticed():
    case = with_every_feature(Case())
    out = case.run()
    case.options["lengths"] -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def term_with(**changes):
    return lambda c: {"relative": [replace(c.relative(), **changes)]}


REFUSALS = [
    (TypeError, "q is of type list", lambda c: {"q": []}),
    (TypeError, "pattern is of type Tensor, expected a Pattern or a Layout", lambda c: {"pattern": c.q}),
    (TypeError, "causal is of type int", lambda c: {"causal": 1}),
    (TypeError, "lengths is of type list", lambda c: {"lengths": [1, 2]}),
    (TypeError, "bias is of type float", lambda c: {"bias": 1.0}),
    (TypeError, "scale is of type Tensor", lambda c: {"scale": torch.ones(())}),
    (TypeError, "dropout_p is of type str", lambda c: {"dropout_p": "0.1"}),
    (TypeError, "relative is of type Tensor", lambda c: {"relative": c.q}),
    (TypeError, "a term in relative is of type Tensor", lambda c: {"relative": [c.q]}),
    (TypeError, "relative bounds is of type float", term_with(bounds=(0, 1.5))),
    (TypeError, "key_valid is of type bool", term_with(key_valid=True)),
    (ValueError, r"k has shape \(2, 100, 64\), expected \[batch, heads", lambda c: {"k": c.k[0]}),
    (ValueError, "k has batch size 1, expected 2", lambda c: {"k": c.k[:1]}),
    (ValueError, "q has 3 heads, expected a multiple of the 2", lambda c: {"q": c.q[:, :3]}),
    (ValueError, "v has head count 1, expected 2", lambda c: {"v": c.v[:, :1]}),
    (ValueError, "v has token count 99, expected 100", lambda c: {"v": c.v[:, :, 1:]}),
    (ValueError, "k has head dimension 32, expected 64", lambda c: {"k": c.k[..., :32]}),
    (ValueError, "v has dtype float16, expected float32", lambda c: {"v": c.v.half()}),
    (ValueError, "q has dtype int32, expected float16", lambda c: {"q": c.q.int()}),
    (ValueError, "v has device meta", lambda c: {"v": c.v.to("meta")}),
    (ValueError, r"pattern has matrix shape \(100, 70\)", lambda c: {"pattern": c.pattern.mT}),
    (ValueError, r"pattern has batch shape \(2, 8\)", lambda c: {"pattern": c.layout(2, 8)}),
    (ValueError, "a single axis is ambiguous", lambda c: {"pattern": c.layout(2)}),
    (ValueError, "lengths has shape", lambda c: {"lengths": torch.ones(3, dtype=torch.int32)}),
    (ValueError, "lengths has dtype torch.float32", lambda c: {"lengths": torch.ones(2)}),
    (ValueError, "bias has shape .* broadcasts", lambda c: {"bias": torch.ones(3, 70, 100)}),
    (ValueError, "bias has dtype bool", lambda c: {"bias": torch.ones(100, dtype=torch.bool)}),
    (ValueError, "bias has matrix shape", lambda c: {"bias": c.sparse_bias().mT}),
    (ValueError, "dropout probability is 1.5", lambda c: {"dropout_p": 1.5}),
    (ValueError, "dropout probability is nan", lambda c: {"dropout_p": torch.nan}),
    (ValueError, "relative has 9 terms", lambda c: {"relative": [c.relative()] * 9}),
    (ValueError, r"relative bounds are \(7, -5\)", term_with(bounds=(7, -5))),
    (ValueError, r"expected \(lowest, highest\)", term_with(bounds=(1, 2, 3))),
    (ValueError, r"relative table has shape .*, expected \(2, 4, 12, 64\)", term_with(bounds=(-5, 6))),
    (ValueError, r"relative table has shape \(64,\)", term_with(table=torch.ones(64))),
    (ValueError, "relative table has dtype float16", term_with(table=torch.ones(13, 64).half())),
    (ValueError, "tables has device meta", term_with(table=torch.ones(13, 64, device="meta"))),
    (ValueError, "key_positions has shape", term_with(key_positions=torch.arange(70))),
    (ValueError, "query_positions has dtype torch.float32", term_with(query_positions=torch.ones(70))),
    (ValueError, "query_valid has dtype float32, expected bool", term_with(query_valid=torch.ones(70))),
]


@pytest.mark.parametrize(("error", "message", "change"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_refusals(error, message, change):
    case = Case()
    arguments = {"q": case.q, "k": case.k, "v": case.v, "pattern": case.pattern} | change(case)
    with pytest.raises(error, match=f"^attention: .*{message}"):
        bw.attention(**arguments)


@pytest.mark.parametrize("name", ["k", "pattern", "lengths", "bias"])
def test_an_argument_on_another_device(gpu, name):
    case = with_every_feature(Case(gpu))
    arguments = {"q": case.q, "k": case.k, "v": case.v, "pattern": case.pattern} | case.options
    with pytest.raises(ValueError, match=f"attention: {name} has device cpu"):
        bw.attention(**arguments | {name: arguments[name].to("cpu")})
