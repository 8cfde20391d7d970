"""Softmax, reductions and arithmetic."""

import math
import operator

import torch
import torch.nn.functional as F

import brickwork as bw
from properties import steps
from properties.trial import Twin, holds, largest, sparse_result


@holds(100)
def test_softmax(trial):
    scale = trial.choose.pick("scale", [1.0, 0.125, 3.0, -2.0, 0.0])
    result = steps.softmax(trial, trial.sparse("s", trial.shape()), scale)
    # A weight below the least normal number has lost digits.
    weight = largest(result.dense, torch.finfo(trial.dtype).smallest_normal)
    trial.check(result, exact=False, relative=True, unit=3 * abs(scale) * weight)


@holds(80)
def test_reductions(trial):
    s, dim, keepdim = (
        trial.sparse("s", trial.shape()),
        trial.choose.pick("dim", [-1, -2]),
        trial.choose.chance("keepdim"),
    )
    if trial.choose.chance("amax"):
        padded = F.pad(
            s.dense.masked_fill(~s.blocks.mask, -torch.inf), [0, dim == -1, 0, dim == -2], value=-torch.inf
        )
        result = Twin(trial.run(bw.amax, s.given, dim, keepdim), padded.amax(dim, keepdim))
        trial.check(result, exact_gradients=False)
    else:
        trial.check(Twin(trial.run(bw.sum, s.given, dim, keepdim), s.dense.sum(dim, keepdim)))


def divisors(trial):
    """Quotients of whole numbers stay exact."""

    def make(shape):
        x = trial.numbers(shape)
        return (2 ** x.abs().clamp(max=2)).copysign(x)

    return make


@holds(120)
def test_arithmetic(trial):
    shape = trial.shape()
    function = trial.choose.pick("operator", [operator.add, operator.sub, operator.mul, operator.truediv])
    reflected, makers = trial.choose.chance("reflected"), [None, None]
    if function is operator.truediv:
        makers[not reflected] = divisors(trial)
    s, mask = (s := trial.sparse("s", shape, makers[0])), s.blocks.mask
    kind = trial.choose.pick("other operand", ["column", "row", "matrix", "element", "sparse"])
    if kind == "sparse":
        other = trial.sparse("other", s.blocks, makers[1])
    else:
        matrix = (
            shape[-2] if kind in ("column", "matrix") else 1,
            shape[-1] if kind in ("row", "matrix") else 1,
        )
        own = (*trial.broadcast(shape[:-2]), *matrix)
        other = trial.dense("other", own, makers[1], terms=max(math.prod(shape) / max(math.prod(own), 1), 1))
    x, y = (other, s) if reflected else (s, other)
    expected = function(torch.where(mask, x.dense, 1), torch.where(mask, y.dense, 1))
    result = sparse_result(trial.run(function, x.given, y.given), expected, s.blocks.grid)
    trial.check(result)


@holds(40)
def test_outer_add(trial):
    *batch, rows, cols = trial.shape()
    blocks = trial.blocks((*trial.broadcast(batch), rows, cols))
    x, y = (
        trial.dense(name, (*trial.broadcast(batch), size), terms=max(math.prod(batch) * others, 1))
        for name, size, others in (("x", rows, cols), ("y", cols, rows))
    )
    common = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1], blocks.layout.shape[:-2])
    expected = (x.dense[..., None] + y.dense[..., None, :]).expand(*common, -1, -1)
    result = trial.run(bw.outer_add, x.given, y.given, blocks.layout)
    trial.check(sparse_result(result, expected, blocks.expand(common).grid))
