"""Reading and cutting a pattern by its blocks, in memory proportional to the grid and the partial blocks."""

import torch
from torch import Tensor

from brickwork._index import build_index
from brickwork._layout import Layout
from brickwork._mask_table import DROPPED, FIRST_PARTIAL, mask_table
from brickwork._pattern import Pattern


def layout_of(pattern: Pattern | Layout) -> Layout:
    return pattern.layout if isinstance(pattern, Pattern) else pattern


class PatternBlocks:
    def __init__(self, pattern: Pattern | Layout) -> None:
        layout = layout_of(pattern)
        self.shape, self.block_size = layout.shape, layout.block_size
        masked = (pattern._partial.grid, pattern._bits) if isinstance(pattern, Pattern) else None
        self._slots, self._masks = mask_table(self.block_size, layout.grid, masked)

    def keeps(self, batch: tuple[Tensor, ...], i: Tensor, j: Tensor) -> Tensor:
        """Whether the pairs are kept. The indices broadcast, and `batch` has one for each batch axis."""
        size = self.block_size
        slots = self._slots.to(i.device)[(*batch, i // size, j // size)]
        byte = self._masks.to(i.device)[slots, i % size, j % size // 8]
        return (byte >> (j % 8).to(torch.uint8)) & 1 != 0

    def select(self, rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Pattern:
        """The pattern of these block rows and block columns, whose last ones end at `shape`."""
        slots = self._slots.index_select(-2, rows).index_select(-1, cols)
        is_partial = slots >= FIRST_PARTIAL
        bits = build_index(lambda: self._masks[slots[is_partial]].flatten())
        layout, partial = (Layout(grid, self.block_size, shape) for grid in (slots != DROPPED, is_partial))
        return Pattern._join(layout, partial, bits)

    def first(self, tokens: int) -> Pattern:
        """The pattern among the first `tokens` queries and keys."""
        blocks = torch.arange(-(-tokens // self.block_size), device=self._slots.device)
        return self.select(blocks, blocks, (tokens, tokens))
