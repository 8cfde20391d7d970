"""Odd ways for a tensor to lie in memory, with poison all around it."""

import torch


def poison_of(dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def repeating(choose, x, axes=None):
    """Now and then, `x` with one slice in place of all along an axis, or along one of the first `axes`."""
    if x.numel() == 0 or x.ndim == 0 or not choose.chance("repeats", 10):
        return x
    return x.narrow(choose.integer("repeating axis", 0, (axes or x.ndim) - 1), 0, 1).expand(x.shape)


def arranged(choose, x):
    """A copy with drawn strides and alignment, which keeps any stride of 0."""
    kind = choose.pick("memory", ["plain", "plain", "plain", "aligned", "aligned", "misaligned", "any"])
    distinct = x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())]
    order, strides, step = list(range(x.ndim)), [0] * x.ndim, 1
    if kind in ("aligned", "any") and x.ndim > 1:
        order.append(order.pop(choose.pick("innermost axis", [-1, -1, -2, -2, 0])))
        order.insert(0, order.pop(choose.integer("outermost axis", 0, x.ndim - 2)))
    if kind == "any":
        step = choose.integer("step", 1, 2)
    for axis in reversed(order):
        strides[axis] = step
        step *= max(distinct.shape[axis], 1)
        if axis == order[-1] and kind == "aligned":
            step += -step % 8 + choose.pick("gap", [0, 8])
        elif axis == order[-1] and kind == "any":
            step += choose.integer("gap", 0, 3)
    offset = choose.integer("offset", 1, 7) if kind in ("misaligned", "any") else 64
    memory = x.new_full((offset + step + 64,), poison_of(x.dtype))
    view = memory.as_strided(distinct.shape, strides, offset)
    if kind == "any" and x.is_floating_point() and choose.chance("lazily negated", 4):
        view = torch._neg_view(view)
    return view.copy_(distinct).expand(x.shape)
