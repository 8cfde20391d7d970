"""A pattern as a table of bit masks, and for each block of the grid its slot in that table."""

import torch
from torch import Tensor

DROPPED, KEPT, FIRST_PARTIAL = 0, 1, 2


def mask_table(size: int, kept: Tensor, masked: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    """The slots, shaped like the grid `kept`, and the masks, `[slots, size, size // 8]`.

    `masked` holds the grid of the partly kept blocks among `kept`, and their bits.
    """
    slots = kept.to(torch.int32)
    masks = torch.zeros(FIRST_PARTIAL, size, size // 8, dtype=torch.uint8, device=kept.device)
    masks[KEPT] = 0xFF
    if masked is not None:
        partial, bits = masked
        masks = torch.cat([masks, bits.view(-1, size, size // 8)])
        slots.masked_scatter_(
            partial, torch.arange(FIRST_PARTIAL, len(masks), dtype=torch.int32, device=kept.device)
        )
    return slots, masks
