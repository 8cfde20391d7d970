"""Comparisons with the right result, which come before any timing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


def reject(fault: str) -> None:
    """For a result whose values are wrong."""
    if (faults := _noted.get()) is None:
        raise AssertionError(fault)
    faults.append(fault)


@contextmanager
def noting_faults() -> Iterator[list[str]]:
    """Lets wrong values through, as a floor may need the time of a peer that gives them."""
    faults: list[str] = []
    token = _noted.set(faults)
    try:
        yield faults
    finally:
        _noted.reset(token)


def verify(actual: Tensor, expected: Tensor) -> None:
    """Allows each element a bfloat16 rounding and 1% of the typical size, far less than one block adds."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the result has shape {actual.shape}, expected {expected.shape}")
    expected = expected.detach().float()
    slack = 0.01 * torch.linalg.vector_norm(expected) / max(expected.numel(), 1) ** 0.5
    right = (actual.detach() - expected).abs_() <= expected.abs().mul_(2**-7).add_(slack)
    if not right.all():
        reject(f"{int((~right).sum())} of {right.numel()} elements are wrong")


def verify_by_rows(actual: Tensor, expected: Tensor) -> None:
    """For results whose size varies along the rows, as attention's does. Allows each 16 rows 2% of their
    norm, where one block of 16 among 4096 keys adds 6%."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the result has shape {actual.shape}, expected {expected.shape}")
    groups = (-1, min(16, expected.shape[-2]) * expected.shape[-1])
    error, size = (x.reshape(groups).norm(dim=1) for x in (actual.detach() - expected, expected))
    right = error <= 0.02 * size
    if not right.all():
        reject(f"{int((~right).sum())} of {right.numel()} groups of rows are wrong")
