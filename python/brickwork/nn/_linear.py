"""A linear layer with a block-sparse weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from brickwork._block_tensor import BlockTensor
from brickwork._checks import check_same, check_type
from brickwork._index import DeviceLike
from brickwork._layout import Layout
from brickwork._ops.matmul import matmul
from brickwork._ops.prune import prune
from brickwork._primitives.copy import copy

_OP = "SparseLinear"


class SparseLinear(torch.nn.Module):
    """`x @ weight.mT + bias`, with a block-sparse weight of shape `[out_features, in_features]`.

    The parameters are `values` and `bias`. The state dict also holds the layout's bool `grid`, and loading it
    replaces the layout and resizes `values`.

    Args:
        layout: of the weight, without batch dimensions.
        bias: whether to learn a bias.
        device: of the parameters; by default the layout's, or meta under `torch.device("meta")`.
        dtype: of the parameters.
    """

    __module__ = "brickwork.nn"

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        layout: Layout,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_type(_OP, "layout", layout, Layout)
        if len(layout.shape) != 2:
            raise ValueError(
                f"{_OP}: layout has shape {tuple(layout.shape)}, expected (out_features, in_features)"
            )
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else layout.device
        self.out_features, self.in_features = layout.shape
        self.values = torch.nn.Parameter(torch.empty(layout._values_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", torch.nn.Parameter(self.values.new_empty(self.out_features)) if bias else None
        )
        self._place(layout)
        self.reset_parameters()

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear, block_size: int, *, density: float) -> Self:
        """A copy of `linear` with only the strongest blocks of its weight, as `prune` picks them."""
        check_type(f"{_OP}.from_dense", "linear", linear, torch.nn.Linear)
        weight = prune(linear.weight.detach(), block_size, density=density)
        # On meta, nothing is initialised and no random numbers are drawn.
        layer = cls(weight.layout, bias=False, device="meta")
        layer.values = torch.nn.Parameter(weight.values, linear.weight.requires_grad)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> BlockTensor:
        """`values` in `layout`, sharing their memory and gradient."""
        return BlockTensor._wrap(self.values, self.layout)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises as `torch.nn.Linear` does, with the mean number of stored inputs as the fan-in."""
        fan_in = self.in_features * self.layout.density
        bound = 1 / math.sqrt(fan_in) if fan_in > 0 else 0.0
        self.values.uniform_(-bound, bound)
        if self.layout._has_padding:
            self.values.copy_(copy(self.values, self.layout, False, self.layout))
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)

    @torch.no_grad()
    def prune(self, *, density: float) -> Self:
        """Drops the weakest blocks in place, until at most the share `density` of the whole grid is left.

        `values` remains the same Parameter but shrinks, so reset any optimiser state that it has.
        """
        weight = prune(self.weight, self.layout.block_size, density=density)
        self._replace_values(weight.values)
        self._place(weight.layout)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., in_features]` to `[..., out_features]`."""
        check_type(_OP, "x", x, Tensor)
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"{_OP}: x has shape {tuple(x.shape)}, expected (..., {self.in_features})")
        batch = x.shape[:-1]
        y = matmul(x.reshape(math.prod(batch), self.in_features), self.weight.mT)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.view(*batch, self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block_size={self.layout.block_size}, "
            f"density={self.layout.density:.3g}"
        )

    def _place(self, layout: Layout) -> None:
        """Sets the layout, beside the values unless they are on meta, where an index would be lost."""
        self.layout = layout if self.values.is_meta else layout.to(self.values.device)

    def _replace_values(self, values: Tensor) -> None:
        """Keeps the Parameter, which optimisers refer to."""
        self.values.grad = None
        # Autograd remembers a leaf's shape while any graph lives, and forgets it only if the dtype changes.
        self.values.data = values.new_empty(
            0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64
        )
        self.values.data = values

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place(self.layout)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "grid"] = self.layout.grid

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # `state_dict` is this module's own copy.
        grid = state_dict.pop(prefix + "grid", None)
        if grid is None:
            missing_keys.append(prefix + "grid")
        else:
            try:
                self._load_layout(grid, state_dict.get(prefix + "values"))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}grid: {error}")
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._place(self.layout)

    def _load_layout(self, grid: Tensor, values: Tensor | None) -> None:
        """Changes nothing unless the grid, the values and this layer's shape agree."""
        if values is None or values.ndim != 3 or grid.ndim != 2:
            raise ValueError(f"{_OP}: expected a grid of 2 dimensions together with values of 3")
        layout = Layout(grid, values.shape[-1], (self.out_features, self.in_features))
        check_same(_OP, "shape", "values", tuple(values.shape), "the grid", layout._values_shape)
        if values.shape != self.values.shape:
            self._replace_values(self.values.new_empty(values.shape))
        self._place(layout)
