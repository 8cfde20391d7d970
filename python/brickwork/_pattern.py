"""Which pairs of tokens attend, exactly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from brickwork import _C
from brickwork._checks import FORMAT_VERSION, check_format
from brickwork._index import DeviceLike, build_index
from brickwork._layout import Layout, LayoutParts

PatternParts = tuple[LayoutParts, LayoutParts, Tensor]


class Pattern:
    """Which (query, key) pairs are kept: a layout, plus bit masks for its partly kept blocks. Immutable.

    Build one with the functions of `brickwork.patterns`, and combine them with `&` and `|`.
    """

    __module__ = "brickwork"

    # The binding reads these by name. They are the fields of the C++ PatternView.
    _layout: Layout
    _partial: Layout
    _bits: Tensor

    def __init__(self) -> None:
        raise TypeError("Pattern: build one with brickwork.patterns, for example with from_mask")

    @staticmethod
    def _join(layout: Layout, partial: Layout, bits: Tensor) -> Pattern:
        pattern = object.__new__(Pattern)
        pattern._layout, pattern._partial, pattern._bits = layout, partial, bits
        return pattern

    @staticmethod
    def _from_parts(parts: PatternParts) -> Pattern:
        return Pattern._join(Layout._from_parts(parts[0]), Layout._from_parts(parts[1]), parts[2])

    @property
    def layout(self) -> Layout:
        """The blocks that keep any pair. It also tells the pattern's shape, block size and device."""
        return self._layout

    def to_mask(self) -> Tensor:
        """A new bool tensor `[*batch, queries, keys]`, True where a pair is kept."""
        mask = torch.empty(self._layout.shape, dtype=torch.bool, device=self._layout.device)
        _C.write_mask(mask, self)
        return mask

    def to(self, device: DeviceLike) -> Pattern:
        """This pattern on `device`; itself if it is there already."""
        layout = self._layout.to(device)
        if layout is self._layout:
            return self
        return Pattern._join(layout, self._partial.to(device), build_index(self._bits.to, layout.device))

    def __or__(self, other: Pattern) -> Pattern:
        """The pairs that either pattern keeps. Batches broadcast."""
        if not isinstance(other, Pattern):
            return NotImplemented
        return Pattern._from_parts(build_index(_C.pattern_union, self, other))

    def __and__(self, other: Pattern) -> Pattern:
        """The pairs that both patterns keep. Batches broadcast."""
        if not isinstance(other, Pattern):
            return NotImplemented
        return Pattern._from_parts(build_index(_C.pattern_intersection, self, other))

    def __repr__(self) -> str:
        return f"Pattern({self._layout!r}, partly_kept_blocks={self._partial.nnz})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "layout": self._layout,
            "partial": self._partial,
            "bits": self._bits,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Pattern", state)
        self._layout, self._partial = state["layout"], state["partial"]
        self._bits = build_index(state["bits"].clone)
