"""Builders of attention patterns. Query i is a row and key j a column; `&` and `|` combine patterns."""

from collections.abc import Callable

import torch

from brickwork import _C, _checks, _index
from brickwork._pattern import Pattern, PatternParts

__all__ = ["causal", "from_mask", "global_tokens", "window"]


def causal(n: int, block_size: int, *, device: _index.DeviceLike | None = None) -> Pattern:
    """Keeps j <= i among `n` tokens."""
    return _build("patterns.causal", _C.pattern_causal, device, n=n, block_size=block_size)


def window(n: int, block_size: int, size: int, *, device: _index.DeviceLike | None = None) -> Pattern:
    """Keeps |i - j| < `size` among `n` tokens."""
    return _build("patterns.window", _C.pattern_window, device, n=n, block_size=block_size, size=size)


def global_tokens(n: int, block_size: int, count: int, *, device: _index.DeviceLike | None = None) -> Pattern:
    """Keeps the first `count` rows and the first `count` columns among `n` tokens."""
    return _build(
        "patterns.global_tokens", _C.pattern_global_tokens, device, n=n, block_size=block_size, count=count
    )


def from_mask(mask: torch.Tensor, block_size: int) -> Pattern:
    """Keeps the pairs where `mask`, bool `[*batch, queries, keys]`, is True, as PyTorch's attention does."""
    op = "patterns.from_mask"
    _checks.check_type(op, "mask", mask, torch.Tensor)
    block_size = _checks.as_integer(op, "block_size", block_size)
    return Pattern._from_parts(_index.build_index(_C.pattern_from_mask, mask, block_size))


def _build(
    op: str, builder: Callable[..., PatternParts], device: _index.DeviceLike | None, **integers: int
) -> Pattern:
    arguments = [_checks.as_integer(op, name, value) for name, value in integers.items()]
    place = _index.index_device(op, device)
    return Pattern._from_parts(_index.build_index(lambda: builder(*arguments, place)))
