"""A small text picture of a grid."""

import torch
from torch import Tensor

_MAX_ROWS = 24
_MAX_COLS = 48


def draw(grid: Tensor) -> str:
    """One character for each group of blocks: `#` if all are stored, `+` if some are, `.` if none is."""
    rows, cols = grid.shape
    step = max(-(-rows // _MAX_ROWS), -(-cols // _MAX_COLS))
    stored = grid[None].float()
    some = torch.max_pool2d(stored, step, ceil_mode=True)
    every = -torch.max_pool2d(-stored, step, ceil_mode=True)
    levels = (some + every)[0].int().tolist()
    return "\n".join(" ".join(".+#"[level] for level in row) for row in levels)
