"""Autocast for the operations that run in lower precision under it."""

import torch
from torch import Tensor

_CAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product. The cast returns its gradient to its dtype."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    if tensor.dtype in _CAST_DTYPES and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor
