"""The API of the Triton library blksprs, run by brickwork on CPUs and NVIDIA GPUs."""

from blksprs import layouting, ops, utils
from blksprs._legacy.names import add_old_names, version
from blksprs.utils.blksprs_tensor import BlksprsTensor

__all__ = ["BlksprsTensor", "layouting", "ops", "utils", "version"]
__version__ = "2.6.0"
"""The level of the API. The version of the code is `brickwork.__version__`."""

add_old_names()
