"""Builders of layouts. All return bool tensors."""

from blksprs.layouting.causal import (
    build_causal_self_attention_layout,
    build_causal_self_attention_mask,
    build_causal_window_self_attention_layout,
    build_causal_window_self_attention_mask,
)
from blksprs.layouting.distribution_layout import build_distribution_layout
from blksprs.layouting.sparsity_layout import (
    build_sparsity_layout,
    build_sparsity_layout_adaption,
    build_sparsity_layout_full,
    build_sparsity_layout_matmul,
    build_sparsity_layout_matmul_fast,
    build_sparsity_layout_matmul_outer,
)

__all__ = [
    "build_causal_self_attention_layout",
    "build_causal_self_attention_mask",
    "build_causal_window_self_attention_layout",
    "build_causal_window_self_attention_mask",
    "build_distribution_layout",
    "build_sparsity_layout",
    "build_sparsity_layout_adaption",
    "build_sparsity_layout_full",
    "build_sparsity_layout_matmul",
    "build_sparsity_layout_matmul_fast",
    "build_sparsity_layout_matmul_outer",
]
