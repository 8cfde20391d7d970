"""What the jobs share: the training step, its check, and weights for the blksprs API."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.checks import reject
from benchmarks.data import blksprs_ops, blocks_of, dense_of, drop_in_ops
from benchmarks.row import BLKSPRS, Setting

OURS = "ours"
DROP_IN = "drop-in"
DENSE = "dense"

HALF = torch.bfloat16


class Model(torch.nn.Module):
    def dense_gradients(self) -> Iterator[Tensor | None]:
        """In the order and the shapes of the dense twin's."""
        return (parameter.grad for parameter in self.parameters())


@dataclass(frozen=True)
class Job(ABC):
    setting: Setting

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """Also that of the result."""

    @abstractmethod
    def model(self, variant: str) -> Model:
        """OURS, DROP_IN, DENSE or a peer. After one seed, all variants compute the same function."""


def ops_of(variant: str) -> Any:
    """One program serves the Triton library and our package of its name."""
    return blksprs_ops() if variant == BLKSPRS else drop_in_ops()


class CompressedWeight(torch.nn.Module):
    """A matrix that is learnt in the form that the blksprs API multiplies, which is its best case."""

    def __init__(self, dense: Tensor, grid: Tensor, block_size: int) -> None:
        super().__init__()
        self.grid = grid[None].contiguous()
        self.values = torch.nn.Parameter(blocks_of(dense.detach()[None], self.grid, block_size))

    def dense_gradient(self) -> Tensor:
        assert self.values.grad is not None
        return dense_of(self.values.grad.as_subclass(Tensor), self.grid)[0]


def full_grid(shape: tuple[int, ...], block_size: int, device: torch.device) -> Tensor:
    batch, rows, cols = shape
    return torch.ones(batch, rows // block_size, cols // block_size, dtype=torch.bool, device=device)


class Training:
    """A variant of a job with its data and its optimiser."""

    def __init__(self, job: Job, variant: str) -> None:
        torch.manual_seed(0)
        self.x, self.target = torch.randn(2, *job.input_shape, device=job.setting.device)
        self.model = job.model(variant)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def _forward_and_backward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, HALF):
            out: Tensor = self.model(x)
        torch.nn.functional.mse_loss(out.float(), self.target).backward()
        return out.detach()

    def step(self) -> None:
        self._forward_and_backward(self.x)
        self.optimiser.step()
        self.optimiser.zero_grad()

    def results(self) -> list[Tensor | None]:
        """The output and all gradients, without dropout."""
        self.model.eval()
        x = self.x.detach().requires_grad_()
        return [self._forward_and_backward(x), x.grad, *self.model.dense_gradients()]


def check(job: Job, variant: str) -> None:
    """Against the dense twin. Both round to bfloat16 after every layer, so each tensor may be 3% off."""
    pairs = zip(Training(job, variant).results(), Training(job, DENSE).results(), strict=True)
    for at, (actual, expected) in enumerate(pairs):
        if actual is None or expected is None or actual.shape != expected.shape:
            raise AssertionError(f"result {at} is missing, or differs in shape from the dense twin's")
        error = float((actual.float() - expected).norm() / expected.float().norm())
        if not error <= 0.03:
            reject(f"result {at} is {error:.1%} away from the dense twin's")
