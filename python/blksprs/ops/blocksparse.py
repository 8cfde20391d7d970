"""The import path of the classes of blksprs 0.2b4."""

from blksprs._legacy.modules import (
    BaseBlocksparse,
    BlocksparseMatmulSSS,
    BlocksparseSoftmax,
    BlocksparseToDense,
    BlocksparseTools,
    BlocksparseToSparse,
    BlocksparseTranspose,
)

__all__ = [
    "BaseBlocksparse",
    "BlocksparseMatmulSSS",
    "BlocksparseSoftmax",
    "BlocksparseToDense",
    "BlocksparseToSparse",
    "BlocksparseTools",
    "BlocksparseTranspose",
]
