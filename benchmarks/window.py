"""The standard local pattern: a causal band, and some first tokens that every query sees."""

from dataclasses import dataclass

import torch
from torch import Tensor

import brickwork as bw


@dataclass(frozen=True)
class Window:
    tokens: int
    band: int
    leading: int = 128

    @staticmethod
    def over(tokens: int) -> "Window":
        """A band of 1024 tokens, or a shorter one that still leaves blocks out of a tiny sequence."""
        return Window(tokens, min(1024, tokens // 4))

    def keeps(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & ((query - key < self.band) | (key < self.leading))

    def mask(self, device: torch.device) -> Tensor:
        at = torch.arange(self.tokens, dtype=torch.int32, device=device)
        return self.keeps(at[:, None], at)

    def pattern(self, block_size: int, device: torch.device) -> bw.Pattern:
        near = bw.patterns.window(self.tokens, block_size, self.band, device=device)
        first = bw.patterns.global_tokens(self.tokens, block_size, self.leading, device=device)
        return bw.patterns.causal(self.tokens, block_size, device=device) & (near | first)

    def whole_blocks(self, block_size: int, device: torch.device) -> Tensor:
        """The grid of the same rule applied to blocks."""
        first = torch.arange(0, self.tokens, block_size, device=device)
        return self.keeps(first[:, None], first)

    def touched_blocks(self, block_size: int, device: torch.device) -> Tensor:
        """The grid of the blocks that keep any pair."""
        first = torch.arange(0, self.tokens, block_size, device=device)
        return self.whole_blocks(block_size, device) | self.keeps(first[:, None], first + block_size - 1)
