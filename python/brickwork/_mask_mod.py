"""Evaluates one of FlexAttention's mask functions a strip at a time, for C++ to assemble."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

PAIRS_PER_CALL = 2**22
"""Bounds the function's temporaries, most of which take eight bytes a pair."""


def check_kept(op: str, name: str, kept: object) -> Tensor:
    """`kept` is what the mask function `name` returned for one pair."""
    if not isinstance(kept, Tensor):
        raise TypeError(f"{op}: {name} returned a {type(kept).__name__}, expected a Tensor")
    if kept.dtype != torch.bool or kept.dim() != 0:
        raise ValueError(
            f"{op}: {name} returned {kept.dtype} of shape {tuple(kept.shape)} for one pair, expected one bool"
        )
    return kept


@dataclass(frozen=True)
class StripMaker:
    """Gives bool `[matrices, rows, keys]`, where matrix `m` is head `m % heads` of batch `m // heads`."""

    function: MaskMod
    heads: int
    keys: int
    device: torch.device

    @torch.no_grad()
    def __call__(self, first_matrix: int, matrices: int, first_row: int, rows: int) -> Tensor:
        strip = torch.empty(matrices, rows, self.keys, dtype=torch.bool, device=self.device)
        step = max(PAIRS_PER_CALL // (matrices * rows), 1)
        for first_key in range(0, self.keys, step):
            self._fill(strip[..., first_key : first_key + step], first_matrix, first_row, first_key)
        return strip

    def _fill(self, part: Tensor, first_matrix: int, first_row: int, first_key: int) -> None:
        # Imported late, as it loads the compiler. It gives the function scalars, as FlexAttention does:
        # broadcast indices would change the meaning of `table[b][q_idx]`.
        from torch.nn.attention.flex_attention import create_mask

        def shifted(matrix: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
            matrix = matrix + first_matrix
            kept = self.function(matrix // self.heads, matrix % self.heads, row + first_row, key + first_key)
            return check_kept("patterns.from_mask_mod", "fn", kept)

        matrices, rows, keys = part.shape
        part.copy_(create_mask(shifted, matrices, 1, rows, keys, self.device)[:, 0])
