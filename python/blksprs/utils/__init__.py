"""Shape helpers, torch modules on compressed tensors, and the switches."""

from blksprs.utils import blksprs_tensor, processing, tools, validation
from blksprs.utils.processing import (
    apply_function_applicable_row_wise,
    apply_torch_dropout,
    apply_torch_linear,
    apply_torch_linear_cached,
    apply_torch_normalisation,
)
from blksprs.utils.tools import do_shape_blocksparse, undo_shape_blocksparse
from blksprs.utils.validation import (
    disable_contiguous,
    disable_validation,
    enable_contiguous,
    enable_validation,
)

__all__ = [
    "apply_function_applicable_row_wise",
    "apply_torch_dropout",
    "apply_torch_linear",
    "apply_torch_linear_cached",
    "apply_torch_normalisation",
    "blksprs_tensor",
    "disable_contiguous",
    "disable_validation",
    "do_shape_blocksparse",
    "enable_contiguous",
    "enable_validation",
    "processing",
    "tools",
    "undo_shape_blocksparse",
    "validation",
]
