"""Row reductions, row arithmetic and outer sums."""

from blksprs.ops.misc.broadcast_ops import broadcast_add, broadcast_sub
from blksprs.ops.misc.row_wise import row_wise_add, row_wise_max, row_wise_sub, row_wise_sum

__all__ = ["broadcast_add", "broadcast_sub", "row_wise_add", "row_wise_max", "row_wise_sub", "row_wise_sum"]
