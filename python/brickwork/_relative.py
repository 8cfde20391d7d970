"""Learned relative-position terms of attention scores."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Relative:
    """Adds `q[i] . table[clamp(query_positions[i] - key_positions[j], lowest, highest) - lowest]`, unscaled,
    to the score of query i and key j.

    In every shape below, a batch or a head count of 1 broadcasts. Heads are those of the queries.

    Args:
        table: `[rows, dim]`, `[heads, rows, dim]` or `[batch, heads, rows, dim]`, with a row for each
            distance within the bounds. It has the dtype of q, and gets a gradient.
        query_positions: integers, `[queries]`, `[batch, queries]` or `[batch, heads, queries]`.
        key_positions: the same for the keys.
        bounds: `(lowest, highest)`, both included.
        query_valid: bool, in any of the shapes of the positions. The term is 0 for a query marked False.
        key_valid: the same for the keys.
    """

    __module__ = "brickwork"

    table: Tensor
    query_positions: Tensor
    key_positions: Tensor
    bounds: tuple[int, int]
    query_valid: Tensor | None = None
    key_valid: Tensor | None = None
