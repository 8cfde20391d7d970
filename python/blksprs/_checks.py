"""The checks behind the operations and the public validators. They ignore the switches."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

MIN_BLOCK_SIZE = 16


class Dtypes(NamedTuple):
    members: frozenset[torch.dtype]
    description: str


FLOATS = Dtypes(frozenset({torch.float16, torch.bfloat16, torch.float32}), "float16, bfloat16, or float32")
FLOAT32 = Dtypes(frozenset({torch.float32}), "float32")
INDICES = Dtypes(frozenset({torch.int32, torch.int64}), "an integer dtype, int32 or int64")
INTEGERS = Dtypes(INDICES.members | {torch.uint8, torch.int8, torch.int16}, "an integer dtype (integral)")
SUPPORTED = Dtypes(
    FLOATS.members | INTEGERS.members | {torch.float64, torch.bool},
    "bool, uint8, a signed integer, or a float of 16 to 64 bits",
)


def check_dtype(tensor: Tensor, dtypes: Dtypes) -> None:
    if tensor.dtype not in dtypes.members:
        raise ValueError(f"Tensor dtype is not supported: got {tensor.dtype}, expected {dtypes.description}")


def check_same_dtype(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors[1:]:
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"Tensors must have the same dtype, got {tensors[0].dtype} and {tensor.dtype}")


def check_on_device(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"Tensors must be on the same device, got {device} and {tensor.device}")


def check_rank(tensor: Tensor, rank: int) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"Tensor must have {rank} dimensions, got shape {tuple(tensor.shape)}")


def check_contiguous(tensor: Tensor, name: str = "Tensor") -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def check_shape(shape: Sequence[int], expected: Sequence[int], name: str) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(f"{name} shape is {tuple(shape)}, expected shape {tuple(expected)}")


def check_binary(tensor: Tensor) -> None:
    if tensor.is_complex():
        raise ValueError(f"Binary values cannot have a complex dtype, got {tensor.dtype}")
    if tensor.dtype != torch.bool and not ((tensor == 0) | (tensor == 1)).all():
        raise ValueError("Every value of a sparsity layout or other binary tensor must be either 0 or 1")


def check_grid(grid: Tensor) -> None:
    check_binary(grid)
    if grid.dim() != 3:
        raise ValueError(f"Sparsity layout must have exactly 3 dimensions, got shape {tuple(grid.shape)}")


def check_block_size(block_size: int) -> None:
    if type(block_size) is not int and (type(block_size) is bool or not isinstance(block_size, int)):
        raise TypeError(f"Sparsity block size must be an integer, got {type(block_size).__name__}")
    if block_size < MIN_BLOCK_SIZE:
        raise ValueError(f"Sparsity block size must be at least {MIN_BLOCK_SIZE}, got {block_size}")
    if block_size & (block_size - 1):
        raise ValueError(f"Sparsity block size must be a power of 2, got {block_size}")


def check_divisible(value: int, divisor: int, value_name: str, divisor_name: str) -> None:
    if divisor == 0 or value % divisor != 0:
        raise ValueError(f"{value_name} ({value}) must be divisible by {divisor_name} ({divisor})")


def check_whole_blocks(shape: Sequence[int], block_size: int) -> None:
    for size in shape[-2:]:
        check_divisible(size, block_size, "Tensor size", "the sparsity block size")


def check_blocks(name: str, shape: Sequence[int], count: int, block_size: int) -> None:
    if tuple(shape) != (count, block_size, block_size):
        raise ValueError(
            f"Compressed tensor {name} has shape {tuple(shape)}, expected the {count} blocks of its sparsity "
            f"layout at sparsity block size {block_size}"
        )


def check_dense(shape: Sequence[int], grid_shape: Sequence[int], block_size: int) -> None:
    batch, rows, cols = grid_shape
    if shape[0] != batch:
        raise ValueError(
            f"Tensor has batch dimension {shape[0]}, expected the {batch} of its sparsity layout"
        )
    check_whole_blocks(shape, block_size)
    check_shape(shape, (batch, rows * block_size, cols * block_size), "For its sparsity layout, the tensor's")


def check_product(x_grid_shape: Sequence[int], y_grid_shape: Sequence[int]) -> None:
    for name, x_axis, y_axis in (("Batch", 0, 0), ("Inner", 2, 1)):
        if x_grid_shape[x_axis] != y_grid_shape[y_axis]:
            raise ValueError(
                f"{name} dimensions of the sparsity layouts must match, "
                f"got shapes {tuple(x_grid_shape)} and {tuple(y_grid_shape)}"
            )


def check_index_extent(index_shape: Sequence[int], target_shape: Sequence[int], indexed_axis: int) -> None:
    for axis, (size, limit) in enumerate(zip(index_shape, target_shape, strict=True)):
        if axis != indexed_axis and size > limit:
            raise ValueError(f"Indices have size {size} in dimension {axis}, expected at most {limit}")


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def as_integer(value: Any, name: str) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return int(value)


def as_axis(dim: int, rank: int = 3) -> int:
    axis = as_integer(dim, "Dimension")
    if not -rank <= axis < rank:
        raise IndexError(f"Dimension out of range: got {axis}, expected {-rank} to {rank - 1}")
    return axis % rank


def as_count(value: int, name: str, *, positive: bool) -> int:
    count = as_integer(value, name)
    if count < (1 if positive else 0):
        raise ValueError(
            f"{name} must be a {'positive' if positive else 'non-negative'} integer, got {count}"
        )
    return count


def as_counts(values: Sequence[int], length: int, name: str, *, positive: bool) -> tuple[int, ...]:
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must contain integers in a tuple, got {type(values).__name__}")
    if len(values) != length:
        raise ValueError(f"{name} must contain exactly {length} values, got {len(values)}")
    if not all(map(_is_integer, values)):
        raise TypeError(f"{name} must contain integers, got {values}")
    if min(values, default=1) < (1 if positive else 0):
        kind = "positive" if positive else "non-negative"
        raise ValueError(f"{name} must contain {kind} integers, got {values}")
    return tuple(map(int, values))
