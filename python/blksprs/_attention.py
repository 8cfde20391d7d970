"""The call that the three forms of attention share."""

import weakref
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from blksprs import _checks, _switches
from blksprs._attention_plan import AttentionPlan, Grids, attention_plan
from blksprs._cache import LayoutCache
from blksprs._checks import FLOATS, INDICES, Dtypes
from blksprs._operands import check_alike, check_values, read_data
from blksprs._tensor import BlksprsTensor, compressed, plain
from brickwork import Layout
from brickwork._autocast import autocast
from brickwork._primitives.attention import Options, attention
from brickwork._primitives.copy import copy
from brickwork._primitives.exclusions import pattern_without

_PANEL = 64
"""The block size at which GPU kernels read and write full layouts in place."""
_MASKS = Dtypes(FLOATS.members | {torch.bool}, "bool, float16, bfloat16, or float32")


class Terms(NamedTuple):
    """Relative terms, as the primitive takes them."""

    tables: Sequence[Tensor] = ()
    indices: Sequence[Tensor | None] = ()
    bounds: tuple[int, ...] = ()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grids: Grids,
    block_size: int,
    cache: LayoutCache | None,
    *,
    scale: float | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    bias: Tensor | None = None,
    read_terms: Callable[[Tensor, Tensor], Terms] | None = None,
) -> BlksprsTensor:
    """`read_terms` gets the dense q and k, `[batch, 1, tokens, dim]`."""
    q, k, v = read_data(q, FLOATS), read_data(k, FLOATS), read_data(v, FLOATS)
    if _is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_alike(q, k)
    check_alike(q, v)
    if scale is not None:
        if not isinstance(scale, Real):
            raise TypeError(f"scale must be a real number, got {type(scale).__name__}")
        scale = float(scale)
    _check_grids_given(grids, mask=mask, bias=bias)

    plan = attention_plan(cache, q.device, block_size, grids)
    layouts = plan.by_role
    blocks, pattern = layouts["attention"], None
    if bias is not None:
        bias = _read_scores(bias, FLOATS, layouts["bias"], "attention_bias")
    if lengths is not None:
        lengths = _read_lengths(plan, lengths, blocks)
    if mask is not None:
        excluded = _read_scores(mask, _MASKS, layouts["mask"], "attention_mask")
        if excluded.dtype != torch.bool:
            _validate_once(plan, "mask", mask, lambda: _checks.check_binary(excluded))
        if layouts["partial"].nnz > 0:
            pattern = pattern_without(blocks, excluded, layouts["mask"], layouts["partial"])

    in_panels = block_size == _PANEL and q.is_cuda and read_terms is None and plan.has_full_tensors
    q, k, v = (_dense(x, layouts[role], role, in_panels) for x, role in ((q, "q"), (k, "k"), (v, "v")))
    tables, indices, bounds = Terms() if read_terms is None else read_terms(q, k)
    layout, causal = blocks if pattern is None else None, lengths is not None
    options = Options(layout, pattern, layouts.get("bias"), False, bounds, causal, scale, 0.0, in_panels)
    (out,) = attention(q, k, v, bias, tables, (lengths, None, *indices), options, False)
    return compressed(_blocks(out, layouts["o"], in_panels))


def read_integers(tensor: Tensor, name: str) -> Tensor:
    """In a dtype that the kernels read."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    tensor = plain(tensor)
    if tensor.dtype in INDICES.members:
        return tensor.resolve_neg()
    if tensor.dtype == torch.bool or tensor.is_floating_point() or tensor.is_complex():
        raise TypeError(f"{name} must have an integral dtype, got {tensor.dtype}")
    return tensor.long()


def _check_grids_given(grids: Grids, **optional: Tensor | None) -> None:
    for role in ("q", "k", "v"):
        if grids[role] is None:
            raise TypeError(f"The {role} layout must be a Tensor, got None")
    for role, values in optional.items():
        if (values is None) != (grids.get(role) is None):
            raise ValueError(f"attention_{role} and sparsity_layout_{role} must be provided together")


def _read_scores(given: Tensor, dtypes: Dtypes, layout: Layout, name: str) -> Tensor:
    values = read_data(given, dtypes)
    _checks.check_on_device((values,), layout.device)
    check_values(values, layout, name)
    return values


def _read_lengths(plan: AttentionPlan, given: Tensor, blocks: Layout) -> Tensor:
    name = "causal_lengths"
    lengths = read_integers(given, name)
    batch, _, queries, keys = blocks._shape
    if lengths.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {tuple(lengths.shape)}")
    _checks.check_shape(lengths.shape, (batch,), name)
    _checks.check_on_device((lengths,), blocks.device)
    if queries != keys:
        raise ValueError(f"{name} needs as many queries as keys, got {queries} and {keys}")

    def check_range() -> None:
        for length in lengths.tolist():
            if not 0 <= length <= queries:
                raise ValueError(f"{name} must be between zero and {queries}, got {length}")

    _validate_once(plan, name, given, check_range)
    return lengths


def _validate_once(plan: AttentionPlan, name: str, tensor: Tensor, check: Callable[[], None]) -> None:
    """Runs `check`, which waits for the device, unless it has passed these very values."""
    if not _switches.validation:
        return
    # Inference tensors have no version counter.
    version = None if tensor.is_inference() else tensor._version
    known = plan.validated.get(name)
    if version is None or known is None or known[0]() is not tensor or known[1] != version:
        check()
        plan.validated[name] = (weakref.ref(tensor), version)


def _lies_like_dense(layout: Layout) -> bool:
    """Whether the blocks form one full column, and so follow each other as the rows of a dense tensor do."""
    batch, _, rows, cols = layout._shape
    return cols == layout._block_size and layout.nnz * cols == batch * rows


def _dense(values: Tensor, layout: Layout, name: str, in_panels: bool) -> Tensor:
    check_values(values, layout, name)
    if in_panels:
        return values.contiguous().view(layout._shape)
    return values.reshape(layout._shape) if _lies_like_dense(layout) else copy(values, layout, False, None)


def _blocks(dense: Tensor, layout: Layout, in_panels: bool) -> Tensor:
    if in_panels or _lies_like_dense(layout):
        return dense.contiguous().view(layout._values_shape)
    return copy(dense, None, False, layout)
