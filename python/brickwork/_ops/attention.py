"""Fused block-sparse attention."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from brickwork._autocast import autocast
from brickwork._block_tensor import BlockTensor, as_operand
from brickwork._checks import as_real, as_shape, check_type, wrong_type
from brickwork._layout import Layout
from brickwork._pattern import Pattern
from brickwork._primitives.attention import Options
from brickwork._primitives.attention import attention as attention_primitive
from brickwork._relative import Relative

_OP = "attention"
_SEED_LIMIT = 2**62


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
    bias: Tensor | BlockTensor | None = None,
    relative: Relative | Sequence[Relative] = (),
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
    bias: Tensor | BlockTensor | None = None,
    relative: Relative | Sequence[Relative] = (),
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
    bias: Tensor | BlockTensor | None = None,
    relative: Relative | Sequence[Relative] = (),
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.mT + bias + relative) @ v` over the pairs of `pattern`, without storing scores.

    Args:
        q: `[batch, heads, queries, dim]`, in float16, bfloat16, float32 or float64. Autocast applies.
        k: `[batch, key_heads, keys, dim]`. Head `h` uses key head `h // (heads // key_heads)`.
        v: `[batch, key_heads, keys, value_dim]`.
        pattern: the pairs that attend; for a Layout, all in its blocks. Its batch shape is `()` or
            `(batch or 1, heads or key_heads or 1)`.
        causal: also drops the pairs with `j > i + keys - queries`.
        lengths: integers, `[batch]`. Also drops the queries and keys from there on, whatever they hold.
        bias: of any float dtype. A Tensor broadcasts to the scores; of a BlockTensor only the batch does, and
            its absent blocks add 0.
        relative: up to 8 learned relative-position terms.
        scale: by default `dim ** -0.5`.
        dropout_p: the share of weights to drop, seeded from PyTorch's generator for the device.
        return_lse: whether to return the log-sum-exp of each row's scores too.

    Returns:
        `[batch, heads, queries, value_dim]` in the memory order of `q`, and with `return_lse` also float32
        `[batch, heads, queries]`. A row without a pair gives 0 and -inf.
    """
    if not (type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 4):
        _check_heads(q=q, k=k, v=v)
    if _is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if isinstance(pattern, Pattern):
        layout, pairs = None, pattern
    elif isinstance(pattern, Layout):
        layout, pairs = pattern, None
    else:
        raise wrong_type(_OP, "pattern", pattern, "a Pattern or a Layout")
    if type(causal) is not bool or type(return_lse) is not bool:
        check_type(_OP, "causal", causal, bool)
        check_type(_OP, "return_lse", return_lse, bool)
    if scale is not None:
        scale = as_real(_OP, "scale", scale)
    dropout_p = as_real(_OP, "dropout_p", dropout_p)

    values, bias_layout, transposed = (None, None, False) if bias is None else as_operand(_OP, "bias", bias)
    indices = [None if lengths is None else _integers("lengths", lengths), None]
    tables: list[Tensor] = []
    bounds: tuple[int, ...] = ()
    if type(relative) is not tuple or len(relative) != 0:
        for term in _terms(relative):
            tables.append(_table(term.table))
            indices += _term_indices(term)
            bounds += _bounds(term.bounds)
    if dropout_p != 0:
        # On the device, so that each replay of a CUDA graph draws its own.
        indices[1] = torch.randint(_SEED_LIMIT, (1,), device=q.device)

    options = Options(layout, pairs, bias_layout, transposed, bounds, causal, scale, dropout_p)
    results = attention_primitive(q, k, v, values, tables, indices, options, return_lse)
    return (results[0], results[1]) if return_lse else results[0]


def _check_heads(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        check_type(_OP, name, x, Tensor)
        if x.ndim != 4:
            raise ValueError(
                f"{_OP}: {name} has shape {tuple(x.shape)}, expected [batch, heads, tokens, dim]"
            )


def _integers(name: str, x: Tensor) -> Tensor:
    """`x` in a dtype that the kernels read."""
    check_type(_OP, name, x, Tensor)
    if x.dtype in (torch.int32, torch.int64):
        return x.resolve_neg()
    if x.dtype == torch.bool or x.is_floating_point() or x.is_complex():
        raise ValueError(f"{_OP}: {name} has dtype {x.dtype}, expected an integer dtype")
    return x.long()


def _terms(relative: Relative | Sequence[Relative]) -> Sequence[Relative]:
    if isinstance(relative, Relative):
        return (relative,)
    if not isinstance(relative, Sequence):
        raise wrong_type(_OP, "relative", relative, "a Relative or a sequence of them")
    for term in relative:
        check_type(_OP, "a term in relative", term, Relative)
    return relative


def _table(table: Tensor) -> Tensor:
    name = "relative table"
    check_type(_OP, name, table, Tensor)
    if not 2 <= table.ndim <= 4:
        raise ValueError(
            f"{_OP}: {name} has shape {tuple(table.shape)}, "
            "expected [rows, dim], [heads, rows, dim] or [batch, heads, rows, dim]"
        )
    return autocast(table)[(None,) * (4 - table.ndim)]


def _per_head(name: str, x: Tensor) -> Tensor:
    check_type(_OP, name, x, Tensor)
    if not 1 <= x.ndim <= 3:
        raise ValueError(
            f"{_OP}: {name} has shape {tuple(x.shape)}, "
            "expected [tokens], [batch, tokens] or [batch, heads, tokens]"
        )
    if x.ndim == 1:
        return x[None, None]
    return x[:, None] if x.ndim == 2 else x


def _term_indices(term: Relative) -> list[Tensor | None]:
    return [
        _per_head("query_positions", _integers("query_positions", term.query_positions)),
        _per_head("key_positions", _integers("key_positions", term.key_positions)),
        None if term.query_valid is None else _per_head("query_valid", term.query_valid),
        None if term.key_valid is None else _per_head("key_valid", term.key_valid),
    ]


def _bounds(given: tuple[int, int]) -> tuple[int, ...]:
    bounds = as_shape(_OP, "relative bounds", given)
    if len(bounds) != 2:
        raise ValueError(f"{_OP}: relative bounds are {bounds}, expected (lowest, highest)")
    return bounds
