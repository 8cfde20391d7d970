"""Modules with block-sparse weights or block-sparse attention."""

from brickwork.nn._attention import SparseAttention
from brickwork.nn._linear import SparseLinear

__all__ = ["SparseAttention", "SparseLinear"]
