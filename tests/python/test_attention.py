"""Values and gradients of fused attention: its sizes, its features and its precision."""

import pytest
import torch
import torch.nn.functional as F

import brickwork as bw
from attention_reference import TOLERANCES, Case, assert_near, dense_attention, kept_pairs, with_every_feature
from helpers import deterministic_algorithms
from reference import BLOCK_SIZES, assert_exact, each_dtype

each_block_size = pytest.mark.parametrize("block_size", BLOCK_SIZES)
HALF_TYPES = [torch.float16, torch.bfloat16]


def lengths_of(case, dtype, *lengths):
    return torch.tensor(lengths, device=case.device).to(dtype)


# Each gives arguments of the call, for a batch of 2 with 4 heads and 2 key heads.
FEATURES = {
    "one layout for all": lambda c: {"pattern": c.layout()},
    "a layout for each batch": lambda c: {"pattern": c.layout(2, 1)},
    "a layout for each key head": lambda c: {"pattern": c.layout(1, 2)},
    "an expanded layout": lambda c: {"pattern": c.layout(1, 4).expand(2, 4)},
    "a transposed layout": lambda c: {"pattern": bw.Layout(*transposed_parts(c.pattern)).mT},
    "one pattern for all": lambda c: {"pattern": c.ragged_pattern()},
    "a pattern for each head": lambda c: {"pattern": c.ragged_pattern(2, 4)},
    "causal": lambda c: {"causal": True},
    "lengths": lambda c: {"lengths": lengths_of(c, torch.int32, 37, c.keys - 3)},
    "lengths out of range": lambda c: {"lengths": lengths_of(c, torch.int64, -2, 2**40)},
    "lengths in bytes": lambda c: {"lengths": lengths_of(c, torch.uint8, 0, 50), "causal": True},
    "scale": lambda c: {"scale": -0.2},
    "no scale": lambda c: {"scale": 0},
    "a full bias": lambda c: {"bias": c.leaf(2, 4, c.queries, c.keys)},
    "a shared float32 bias": lambda c: {"bias": c.leaf(c.queries, c.keys, dtype=torch.float32)},
    "a bias by columns": lambda c: {"bias": c.leaf(4, c.keys, c.queries).mT},
    "a bias for each key": lambda c: {"bias": c.leaf(2, 1, 1, c.keys, dtype=torch.float16)},
    "a constant bias": lambda c: {"bias": c.leaf(c.keys).detach()},
    "a sparse bias": lambda c: {"bias": c.sparse_bias(2, 4)},
    "a coarse shared sparse bias": lambda c: {"bias": c.sparse_bias(block_size=2 * c.block_size)},
    "a transposed sparse bias": lambda c: {"bias": c.sparse_bias(2, 1, block_size=16, transposed=True)},
    "a relative term": lambda c: {"relative": (c.relative(),)},
    "a relative term for each head": lambda c: {
        "relative": [c.relative((2, 4), (2, 4), (2, 2), torch.int16, valid=True)]
    },
    "eight relative terms": lambda c: {
        "relative": [c.relative((4,)[: i % 2], (2,), (i - 9, i), torch.int32, i > 4) for i in range(8)]
    },
}


def transposed_parts(layout):
    return layout.grid.mT, layout.block_size, layout.mT.shape


def with_feature(case, name):
    case.options = FEATURES[name](case)
    case.pattern = case.options.pop("pattern", case.pattern)
    return case


def around_blocks(device, dtype, block_size, **sizes):
    """A few blocks each way, whatever their size."""
    return Case(device, dtype, block_size, queries=2 * block_size + 7, keys=3 * block_size - 5, **sizes)


@each_block_size
@pytest.mark.parametrize("dim", [5, 16, 32, 64, 80, 96, 128, 192, 256, 320])
def test_head_dimensions(tier_device, block_size, dim):
    for dtype in (HALF_TYPES[dim // 32 % 2], torch.float32):
        around_blocks(tier_device, dtype, block_size, batch=1, heads=2, key_heads=1, dim=dim).check()


@each_dtype()
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (32, 72), (64, 1), (0, 16), (16, 0)])
def test_a_value_dimension_of_its_own(tier_device, dtype, dim, value_dim):
    Case(tier_device, dtype, dim=dim, value_dim=value_dim).check(return_lse=True)


@pytest.mark.parametrize("name", FEATURES)
def test_each_feature(tier_device, name):
    for dtype in (torch.bfloat16, torch.float32):
        with_feature(Case(tier_device, dtype), name).check()


@pytest.mark.parametrize("name", FEATURES)
def test_each_feature_in_larger_blocks_and_the_other_dtypes(device, name):
    with_feature(around_blocks(device, torch.float16, 64, dim=32), name).check(return_lse=True)
    with_feature(around_blocks(device, torch.float64, 32, dim=24), name).check(return_lse=True)


@pytest.mark.parametrize("block_size", [*BLOCK_SIZES, 256])
@each_dtype([torch.float16, torch.float32])
def test_all_features_at_once(tier_device, block_size, dtype):
    case = Case(tier_device, dtype, block_size, heads=2, queries=block_size + 30, keys=block_size + 60)
    with_every_feature(case).check(return_lse=True)


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(1, 1500, 8), (1000, 1000, 1), (150, 40, 3), (1, 1, 1)]
)
def test_causal_attention_at_any_token_counts(tier_device, dtype, queries, keys, heads):
    case = Case(tier_device, dtype, 64, 1, heads, 1, queries, keys, options={"causal": True})
    case.check(return_lse=True)


@pytest.mark.parametrize("wanted", range(6))
def test_a_gradient_for_one_input_alone(device, wanted):
    case = with_every_feature(Case(device))
    for position, leaf in enumerate(case.leaves):
        leaf.requires_grad_(position == wanted)
    case.check()


@pytest.mark.parametrize("shape", [(), (4, 1, 1), (70, 1)], ids=str)
def test_a_bias_for_whole_rows_acts_on_the_log_sum_exp_alone(tier_device, shape):
    case = Case(tier_device)
    case.options["bias"] = case.leaf(*shape)
    case.check(return_lse=True)


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_bias_for_whole_rows_gathers_no_rounding(tier_device, return_lse):
    case = Case(tier_device, torch.bfloat16)
    bias = case.leaf(case.batch, case.heads, case.queries, 1)
    out, lse = bw.attention(case.q, case.k, case.v, case.pattern, bias=bias, dropout_p=0.5, return_lse=True)
    (out.sum() + 3 * lse.nan_to_num(neginf=0).sum() if return_lse else out.sum()).backward()
    assert lse.isinf().any()
    assert_exact(bias.grad[..., 0], 3.0 * return_lse * lse.isfinite())


def test_a_lone_relative_term_needs_no_sequence():
    case = Case()
    term = case.relative()
    assert_exact(case.run(relative=term), case.run(relative=[term]))


def test_the_log_sum_exp_alone_has_gradients(device):
    case = with_every_feature(Case(device))
    (_, expected), sources = case.expected()
    incoming = torch.randn(expected.shape)
    wanted = torch.autograd.grad(expected, sources, incoming.double(), materialize_grads=True)
    grads = torch.autograd.grad(case.run(return_lse=True)[1], case.leaves, incoming.to(device))
    for actual, dense in zip(grads, wanted, strict=True):
        assert_near(actual, dense, TOLERANCES[torch.float32])


def test_a_layout_chosen_from_the_data(device):
    case = Case(device, torch.bfloat16, 32, queries=256, keys=256)
    case.pattern = bw.Layout.topk(torch.randn(2, 4, 8, 8, device=device), 3, 32)
    case.check()


@each_dtype(HALF_TYPES)
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (32, 128), (64, 128), (128, 64)])
def test_half_types_err_at_most_twice_as_much_as_pytorch(tier_device, dtype, block_size, dim):
    case = Case(tier_device, dtype, block_size, 1, 2, 2, 384, 384, dim)
    sizes = (384, block_size)
    case.pattern = (bw.patterns.causal(*sizes) & bw.patterns.window(*sizes, 200)).to(tier_device)
    incoming = case.leaf(*case.q.shape).detach()
    (expected, _), sources = case.expected()
    exact = expected, *torch.autograd.grad(expected, sources, incoming.cpu().double())

    def errors(out):
        results = out, *torch.autograd.grad(out, case.leaves, incoming)
        return [(y.cpu().double() - wanted).detach().abs() for y, wanted in zip(results, exact, strict=True)]

    theirs = errors(F.scaled_dot_product_attention(*case.leaves, kept_pairs(case.pattern).to(tier_device)))
    for error, limit in zip(errors(case.run()), theirs, strict=True):
        assert error.mean() <= 2 * limit.mean()
        assert error.max() <= 2 * limit.max()


def batches_for_long_sums(device):
    """A GPU cuts the sums of one batch into parts, and leaves those of many whole."""
    return (1, 256) if device.type == "cuda" else (1,)


def test_many_equal_queries_keep_their_digits(tier_device):
    """Each addition rounds the same way, so one chain over all queries would drift."""
    incoming = torch.randn(80)
    layout = bw.Layout.full((4495, 1), 64, device=tier_device)
    for batches in batches_for_long_sums(tier_device):
        q = torch.randn(4, 4495, 80, device=tier_device).expand(batches, -1, -1, -1)
        k, v = torch.randn(2, batches, 1, 1, 80, device=tier_device)
        out = bw.attention(q, k, v.requires_grad_(), layout)
        (grad_v,) = torch.autograd.grad(out, v, incoming.to(tier_device).expand_as(out))
        assert_near(grad_v, (4 * 4495 * incoming.double()).expand_as(v), TOLERANCES[torch.float32])


def test_many_equal_keys_keep_their_digits(tier_device):
    """Some queries' scores rise halfway, so their sums up to there must fade."""
    q, k, v, incoming = (torch.randn(1, 1, tokens, 80) for tokens in (17, 2, 2, 17))
    k, v = k.repeat_interleave(9000, 2), v.repeat_interleave(9000, 2)
    layout = bw.Layout.full((17, 18000), 64, device=tier_device)
    exact = q.double().requires_grad_()
    expected = torch.nn.functional.scaled_dot_product_attention(exact, k.double(), v.double())
    expected.backward(incoming.double())
    for batches in batches_for_long_sums(tier_device):
        ours, *others, grad = (x.to(tier_device).expand(batches, -1, -1, -1) for x in (q, k, v, incoming))
        out = bw.attention(ours.requires_grad_(), *others, layout)
        out.backward(grad)
        assert_near(out, expected.expand_as(out), TOLERANCES[torch.float32])
        assert_near(ours.grad, exact.grad.expand_as(out), TOLERANCES[torch.float32])


@each_dtype(HALF_TYPES)
@pytest.mark.parametrize("block_size", [32, 64])
@pytest.mark.parametrize("kind", ["causal", "global tokens", "lengths"])
def test_wide_bands(gpu, dtype, block_size, kind):
    """On Hopper these are long and wide enough for two consumers to share a tile. Global rows are cut."""
    case = Case(gpu, dtype, block_size, 2, 7, 1 if block_size == 64 else 7, 4203, 4203, 72, 128)
    case.pattern = bw.patterns.window(4203, block_size, 1000, device=gpu)
    if kind == "global tokens":
        case.pattern = bw.patterns.window(4203, block_size, 500, device=gpu)
        case.pattern |= bw.patterns.global_tokens(4203, block_size, 120, device=gpu)
    case.options = {"causal": kind == "causal"}
    if kind == "lengths":
        case.options["lengths"] = lengths_of(case, torch.int32, 4100, 1234)
    sources = [x.detach().double().requires_grad_() for x in case.leaves]
    out, lse = case.run(return_lse=True)
    expected, expected_lse = dense_attention(*sources, case.pattern.to_mask(), **case.options)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-3)
    incoming = torch.randn_like(out)
    actual = [out, *torch.autograd.grad(out, case.leaves, incoming)]
    for got, wanted in zip(
        actual, [expected, *torch.autograd.grad(expected, sources, incoming)], strict=True
    ):
        assert_near(got, wanted.cpu(), TOLERANCES[dtype])


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize("has_features", [False, True])
def test_deterministic_algorithms_repeat_every_bit(tier_device, dtype, block_size, has_features):
    case = Case(tier_device, dtype, block_size, queries=300, keys=400)
    if has_features:
        with_every_feature(case).options["bias"] = case.leaf(300, 400, dtype=torch.float32)
    incoming = case.leaf(*case.q.shape).detach()

    def results():
        out = case.run()
        return out, *torch.autograd.grad(out, case.leaves, incoming)

    with deterministic_algorithms():
        first = results()
        for _ in range(2):
            torch.testing.assert_close(results(), first, rtol=0, atol=0)


def test_deterministic_algorithms_are_right(tier_device):
    with deterministic_algorithms():
        with_every_feature(Case(tier_device, torch.float16)).check(return_lse=True)
        Case(tier_device, torch.bfloat16).check()


def test_tf32_only_where_pytorch_allows_it(gpu):
    # TF32 keeps 10 bits after the point. With a single key, the output is v.
    q, layout = torch.zeros(1, 1, 16, 64, device=gpu), bw.Layout.full((16, 1), 16, device=gpu)
    v = torch.full((1, 1, 1, 64), 1 + 2**-14, device=gpu)
    assert (bw.attention(q, v, v, layout) == 1 + 2**-14).all()
    torch.set_float32_matmul_precision("high")
    try:
        assert (bw.attention(q, v, v, layout) == 1).all()
    finally:
        torch.set_float32_matmul_precision("highest")
