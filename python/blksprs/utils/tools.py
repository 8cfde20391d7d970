"""Between any number of batch axes and the one that the operations take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blksprs._tensor import plain


def do_shape_blocksparse(x: Tensor) -> tuple[Tensor, torch.Size]:
    """`x` contiguous and with one batch axis, and the shape that it had."""
    x = plain(x)
    shape = x.shape
    _check_matrices(shape)
    if len(shape) != 3:
        x = x.reshape(math.prod(shape[:-2]), *shape[-2:])
    return x.contiguous(), shape


def undo_shape_blocksparse(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` with the batch axes of `shape`. Its rows and columns stay."""
    x = plain(x)
    if x.dim() != 3:
        raise ValueError(f"Tensor must have exactly 3 dimensions, got shape {tuple(x.shape)}")
    _check_matrices(shape)
    if math.prod(shape[:-2]) != x.shape[0]:
        raise ValueError(f"Tensor has batch dimension {x.shape[0]}, which does not fill shape {tuple(shape)}")
    return x if len(shape) == 3 else x.reshape(*shape[:-2], *x.shape[1:])


def _check_matrices(shape: Sequence[int]) -> None:
    if len(shape) < 2:
        raise ValueError(f"Shape must have at least 2 dimensions, got {tuple(shape)}")
