"""Fused attention, with any choice of its features."""

import math
from dataclasses import replace

import torch

import brickwork as bw
from attention_reference import dense_attention
from properties import steps
from properties.memory import arranged
from properties.trial import Twin, holds
from reference import FLOAT_DTYPES

HEAD_DIMENSIONS = [16, 64, 64, 64, 128, 128, 128, 32, 80, 96, 192, 256, 8, 24, 1, 50, 300]
INTEGERS = [torch.int64, torch.int32, torch.int64, torch.int16]


def draw_heads(trial):
    """The batch, the heads and the key heads."""
    batch, key_heads = trial.batch(2)
    group = trial.choose.pick("group", [1, 1, 2, 3, 4, 8])
    if batch * key_heads * group > max(trial.scale.matrices, 8 if trial.scale.one_side else 4):
        batch, key_heads = min(batch, 1), max(key_heads // group, 1)
        group = min(group, 2) if trial.scale.name == "large" else group
    return batch, key_heads * group, key_heads


def draw_tokens(trial, name, shape, spread, terms=1):
    """Only whole heads repeat. Equal tokens or features cancel a gradient's terms, so that its size says
    nothing of its rounding. test_attention_pitfalls.py has those strides."""
    return trial.dense(name, shape, lambda s: trial.numbers(s, spread=spread), terms, repeating_axes=2)


def draw_mask(trial, batch, heads, key_heads, tokens):
    own = ()
    if trial.choose.chance("batched pattern") and heads:
        own = (
            trial.choose.pick("pattern batch", [batch, 1]),
            trial.choose.pick("pattern heads", [heads, key_heads, 1]),
        )
    if trial.choose.chance("partly kept blocks", 3):
        return steps.draw_pattern(trial, (*own, *tokens), trial.block_size)
    blocks = trial.blocks((*own, *tokens), wait=not trial.choose.chance("uncounted", 4))
    return blocks.layout, blocks.mask


def draw_integers(trial, shape, lowest, highest):
    """Now and then, some lie far outside."""
    dtype = trial.choose.pick("integer dtype", INTEGERS)
    x = torch.randint(lowest, highest + 1, shape)
    if trial.choose.chance("extreme integers", 4):
        far = min(torch.iinfo(dtype).max, 2**61)
        x = torch.where(torch.rand(shape) < 0.3, (2 * (x % 2) - 1) * far, x)
    return arranged(trial.choose, x.to(trial.device, dtype))


def draw_bias(trial, scores, terms):
    dtype = trial.choose.pick("bias dtype", [trial.dtype] * 3 + FLOAT_DTYPES)
    drops = trial.choose.chance("the bias drops pairs", 4)

    def make(shape):
        x = trial.numbers(shape, dtype, spread=2)
        return x.masked_fill(x < -1.5, -torch.inf) if drops else x

    if trial.choose.chance("sparse bias"):
        shape = (*trial.broadcast(scores[:2]), *scores[2:])
        blocks = trial.blocks(shape, trial.any_block_size())
        return trial.sparse("bias", blocks, make, terms / max(math.prod(shape[:-1]), 1))
    shape = trial.broadcast(scores)
    return trial.dense("bias", shape, make, terms / max(math.prod(shape[:-1]), 1))


def draw_relative(trial, scores, dim, terms):
    """The term, and its twin."""
    batch, heads, *tokens = scores
    lowest = trial.choose.integer("lowest distance", -20, 3)
    rows = trial.choose.integer("table rows", 1, 30)
    own = trial.choose.pick("table batch", [(), (heads,), (1,), (batch, heads), (batch, 1)])
    table = trial.dense("table", (*own, rows, dim), lambda s: trial.numbers(s, spread=dim**-0.5), terms)
    shapes = [
        (*trial.choose.pick("token batch", [(), (batch,), (batch, heads), (1, heads)]), n) for n in tokens
    ]
    positions = [draw_integers(trial, shape, 0, 25) for shape in shapes]
    valid = [
        arranged(trial.choose, torch.rand(shape, device=trial.device) < 0.7)
        if trial.choose.chance("validity", 3)
        else None
        for shape in shapes
    ]
    term = bw.Relative(table.given, *positions, (lowest, lowest + rows - 1), *valid)
    return term, replace(term, table=table.dense)


def dropout_factors(trial, scores, rate, seed):
    """With equal scores and one-hot values, the output shows which weights are kept."""
    batch, heads, queries, keys = scores
    q, k = (torch.zeros(batch, heads, n, 1, device=trial.device) for n in (queries, keys))
    v = torch.eye(keys, device=trial.device).expand(batch, heads, -1, -1)
    torch.manual_seed(seed)
    kept = (
        bw.attention(q, k, v, bw.Layout.full((queries, keys), 16, device=trial.device), dropout_p=rate) != 0
    )
    torch.manual_seed(seed)
    return kept.double() / (1 - rate)


def check_attention(trial, has_score_terms):
    choose, trial.whole_numbers = trial.choose, False
    (batch, heads, key_heads), tokens = draw_heads(trial), trial.sides(2)
    if choose.chance("self-attention", 3) and not trial.scale.one_side:
        tokens[1] = tokens[0]
    dim = choose.pick("head dimension", HEAD_DIMENSIONS)
    value_dim = (
        choose.pick("value dimension", HEAD_DIMENSIONS) if choose.chance("own value dimension", 5) else dim
    )
    scores = (batch, heads, *tokens)
    # Sharp scores let each block of a long row matter.
    q = draw_tokens(trial, "q", (batch, heads, tokens[0], dim), 4)
    sharers = max(heads * tokens[0] / max(key_heads * tokens[1], 1), 1)
    k = draw_tokens(trial, "k", (batch, key_heads, tokens[1], dim), 1.5, sharers)
    v = draw_tokens(trial, "v", (*k.shape[:3], value_dim), 2, sharers)
    pattern, mask = draw_mask(trial, batch, heads, key_heads, tokens)
    options = {"causal": choose.chance("causal", 3)}
    if choose.chance("has lengths", 3):
        options["lengths"] = draw_integers(trial, (batch,), -1, max(tokens) + 2)
    if choose.chance("has a scale", 4):
        options["scale"] = choose.pick("scale", [0.5, 1.5, -1.0, 0.0]) * dim**-0.5

    given, wide = {}, {}
    # The rounding of each result's row enters every term of a summed gradient.
    terms = max(batch * heads * tokens[0] * value_dim / 16, 1)
    if has_score_terms and choose.chance("has a bias"):
        bias = draw_bias(trial, scores, terms)
        given["bias"], wide["bias"] = bias.given, bias.dense
    if has_score_terms and (not given or choose.chance("has relative terms", 3)):
        pairs = [draw_relative(trial, scores, dim, 4 * terms) for _ in range(choose.integer("terms", 1, 2))]
        given["relative"], wide["relative"] = zip(*pairs, strict=True)
    if tokens[1] <= 600 and choose.chance("dropout", 5):
        given["dropout_p"] = choose.pick("rate", [0.5, 0.75])
        wide["weight_factors"] = dropout_factors(
            trial, scores, given["dropout_p"], choose.integer("seed", 0, 9)
        )

    with_lse = choose.chance("log-sum-exp", 3)
    results = trial.run(
        bw.attention, q.given, k.given, v.given, pattern, return_lse=with_lse, **options, **given
    )
    expected = dense_attention(q.dense, k.dense, v.dense, mask, **options, **wide)
    trial.check(*map(Twin, results if with_lse else [results], expected), exact=False)


@holds(160)
def test_attention_over_a_pattern(trial):
    check_attention(trial, has_score_terms=False)


@holds(80)
def test_attention_with_score_terms(trial):
    check_attention(trial, has_score_terms=True)
