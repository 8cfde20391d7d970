"""An old import path of `build_sparsity_layout_full`."""

from blksprs.layouting import build_sparsity_layout_full as build_full_sparsity_layout

__all__ = ["build_full_sparsity_layout"]
