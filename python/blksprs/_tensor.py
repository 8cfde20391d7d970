"""The class of compressed results, and the ways into and out of it."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


class BlksprsTensor(Tensor):
    """Marks a tensor as compressed, `[blocks, block_size, block_size]`, and holds nothing else.

    `BlksprsTensor(tensor)` shares the storage and the gradient of `tensor`. Torch operations keep the class.
    """

    __module__ = "blksprs"

    def __new__(cls, tensor: Tensor) -> BlksprsTensor:
        return tensor.as_subclass(cls)

    @staticmethod
    def wrap(tensor: Tensor) -> Tensor:
        """`BlksprsTensor(tensor)`, or `tensor` itself while Dynamo traces."""
        return tensor if is_dynamo_compiling() else BlksprsTensor(tensor)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BlksprsTensor({plain(self)!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> BlksprsTensor:
        copy = compressed(deepcopy(plain(self).detach(), memo))
        copy.requires_grad_(self.requires_grad)
        if self.is_leaf:
            copy.grad = deepcopy(self.grad, memo)
        copy.__dict__.update(deepcopy(self.__dict__, memo))
        return copy


torch.serialization.add_safe_globals([BlksprsTensor])


def plain(tensor: Tensor) -> Tensor:
    """`tensor` outside the subclass, in which even reading an attribute costs microseconds."""
    if type(tensor) is Tensor:
        return tensor
    if isinstance(tensor, BlksprsTensor):
        return tensor.as_subclass(Tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Expected a Tensor, got {type(tensor).__name__}")
    return tensor


def compressed(result: Tensor) -> BlksprsTensor:
    """Hands over `result`, which nobody else may hold, as a BlksprsTensor."""
    if type(result) is not Tensor:
        return BlksprsTensor(result)
    # An alias would cost a microsecond and a node in the graph, and would limit in-place use as views do.
    result.__class__ = BlksprsTensor
    return result  # type: ignore[return-value]
