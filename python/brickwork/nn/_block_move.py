"""Moving a parameter's blocks to another layout, with its gradient and its optimiser state."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brickwork._checks import check_type
from brickwork._layout import Layout


def is_sharded(x: Tensor) -> bool:
    # Importing DTensor is slow, and none exists until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def whole(x: Tensor) -> Tensor:
    """`x`, gathered if it is sharded. Every rank must then call this."""
    return x.full_tensor() if is_sharded(x) else x  # type: ignore[attr-defined]


def overwrite(x: Tensor, data: Tensor) -> None:
    """Copies the whole `data` into `x`, or this rank's part of it."""
    if is_sharded(x):
        from torch.distributed.tensor import distribute_tensor

        data = distribute_tensor(data, x.device_mesh, x.placements, src_data_rank=None)  # type: ignore[attr-defined]
    x.copy_(data)


class BlockMove:
    """Takes what has an entry for each block of `old`, such as Adam's moments, to the blocks of `new`."""

    def __init__(self, old: Layout, new: Layout) -> None:
        before, after = old.grid, new.grid.to(old.device)
        # The blocks that stay, as numbered in each layout.
        self._leaving, self._arriving = after[before].nonzero()[:, 0], before[after].nonzero()[:, 0]
        self._count = new.nnz

    def __call__(self, x: Tensor, fill: float = 0) -> Tensor:
        blocks = whole(x)
        moved = blocks.new_full((self._count, *blocks.shape[1:]), fill)
        moved[self._arriving.to(x.device)] = blocks[self._leaving.to(x.device)]
        return moved


def state_by_block(op: str, optimizer: Optimizer, values: Tensor) -> dict[str, float]:
    """The keys of the state of `values` that must move, each with what a new block starts from."""
    check_type(op, "optimizer", optimizer, Optimizer)
    group = next((g for g in optimizer.param_groups if any(p is values for p in g["params"])), None)
    if group is None:
        raise ValueError(
            f"{op}: optimizer does not hold this layer's values, expected the one that trains them"
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(f"{op}: optimizer is an LBFGS, expected one that keeps a state for each parameter")
    starts = {"step_size": group["lr"]} if isinstance(optimizer, torch.optim.Rprop) else {}
    if isinstance(optimizer, torch.optim.Adagrad):
        starts = {"sum": optimizer.defaults["initial_accumulator_value"]}
    # A wrapper such as ZeroRedundancyOptimizer keeps the state in an inner optimiser.
    if isinstance(getattr(optimizer, "optim", None), Optimizer):
        raise ValueError(
            f"{op}: optimizer is a {type(optimizer).__name__}, expected one that holds its own state"
        )
    state: dict[str, Any] = optimizer.state.get(values, {})
    moving = {}
    for key, item in state.items():
        if isinstance(item, Tensor) and item.ndim == 3 and len(item) == len(values):
            moving[key] = float(starts.get(key, 0))
        elif not (
            item is None or isinstance(item, (int, float)) or (isinstance(item, Tensor) and item.numel() == 1)
        ):
            raise ValueError(
                f"{op}: the optimiser's state {key!r} is not laid out by block, "
                f"expected a scalar or a tensor of shape ({len(values)}, *, *)"
            )
    return moving
