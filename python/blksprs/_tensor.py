"""The class of compressed results, and the ways into and out of it."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily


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

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not _is_alias_check_active():
            return super().__torch_function__(func, types, args, kwargs)
        with _pop_mode_temporarily():
            return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BlksprsTensor({plain(self)!r})"

    def __format__(self, format_spec: str) -> str:
        # PyTorch formats a scalar, such as a loss, as a number only if its class is exactly Tensor.
        return format(self.item(), format_spec) if self.dim() == 0 else super().__format__(format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> BlksprsTensor:
        copy = compressed(deepcopy(plain(self).detach(), memo))
        copy.requires_grad_(self.requires_grad)
        if self.is_leaf:
            copy.grad = deepcopy(self.grad, memo)
        copy.__dict__.update(deepcopy(self.__dict__, memo))
        return copy


torch.serialization.add_safe_globals([BlksprsTensor])


def _is_alias_check_active() -> bool:
    """PyTorch 2.11 first runs each compiled graph in a mode that fails on subclasses such as ours."""
    return (
        _len_torch_dispatch_stack() != 0
        and type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"
    )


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
