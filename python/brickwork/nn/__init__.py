"""Modules with block-sparse weights or block-sparse attention."""

from brickwork.nn._attention import SparseAttention
from brickwork.nn._linear import SparseLinear
from brickwork.nn._moe import DroplessMoE
from brickwork.nn._pruning import prune_model

__all__ = ["DroplessMoE", "SparseAttention", "SparseLinear", "prune_model"]
