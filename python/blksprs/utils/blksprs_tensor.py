"""The import path of the class of compressed results."""

from blksprs._tensor import BlksprsTensor

__all__ = ["BlksprsTensor"]
