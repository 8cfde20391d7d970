"""Decorators for the public functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from blksprs._legacy.arguments import accept_old_keywords, accept_trailing_arguments

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Makes torch.compile break its graph at `function`: shapes here depend on the values in layouts.

    `torch.compiler.disable` would import Dynamo, which takes a second, and slow every call.
    """
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def operation(function: _Function) -> _Function:
    """An eager function whose last arguments were spelled otherwise in earlier versions."""
    return eager(accept_trailing_arguments(function))


def attention_operation(function: _Function) -> _Function:
    """As `operation`, where the cache is not the last parameter and so only keywords can be old."""
    return eager(accept_old_keywords(function))
