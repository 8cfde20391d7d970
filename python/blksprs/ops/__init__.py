"""Operations on compressed tensors, each given with its layout and the block size.

Some functions share the name of their module. Every such module is imported here first, and Python binds a
submodule only on its first import, so the attribute stays the function.
"""

from blksprs.ops import flow, misc
from blksprs.ops.conversion import (
    adapt_layout,
    from_blksprs,
    is_row_striped_layout,
    to_blksprs,
    to_dense,
    to_dense_row_striped,
    to_dense_shaped,
    to_sparse,
    to_sparse_row_striped,
    to_sparse_shaped,
)
from blksprs.ops.distribution import gather, scatter, scatter_reduce
from blksprs.ops.flash_attention import (
    flash_attention,
    flash_attention_build_layout_cache,
    flash_attention_warm_up,
)
from blksprs.ops.matmul import matmul
from blksprs.ops.partitioning import merge, split
from blksprs.ops.relative_flash_attention import (
    flash_attention_relative_embedding,
    flash_attention_relative_embeddings,
)
from blksprs.ops.repeat import repeat, repeat_interleave
from blksprs.ops.softmax import softmax, softmax_fused
from blksprs.ops.transpose import transpose

__all__ = [
    "adapt_layout",
    "flash_attention",
    "flash_attention_build_layout_cache",
    "flash_attention_relative_embedding",
    "flash_attention_relative_embeddings",
    "flash_attention_warm_up",
    "flow",
    "from_blksprs",
    "gather",
    "is_row_striped_layout",
    "matmul",
    "merge",
    "misc",
    "repeat",
    "repeat_interleave",
    "scatter",
    "scatter_reduce",
    "softmax",
    "softmax_fused",
    "split",
    "to_blksprs",
    "to_dense",
    "to_dense_row_striped",
    "to_dense_shaped",
    "to_sparse",
    "to_sparse_row_striped",
    "to_sparse_shaped",
    "transpose",
]
