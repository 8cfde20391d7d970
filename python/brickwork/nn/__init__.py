"""Modules with block-sparse weights."""

from brickwork.nn._linear import SparseLinear

__all__ = ["SparseLinear"]
