"""Two switches for the whole process, and validators that do nothing while validation is off."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

from torch import Tensor

from blksprs import _checks, _switches
from blksprs._tensor import plain

_Arguments = ParamSpec("_Arguments")


def disable_validation() -> None:
    """Stops the checks of data, above all that of indices, which waits for the device."""
    _switches.validation = False


def enable_validation() -> None:
    """Undoes `disable_validation`."""
    _switches.validation = True


def disable_contiguous() -> None:
    """Makes data that is not contiguous an error, while validation is on."""
    _switches.contiguous = False


def enable_contiguous() -> None:
    """Undoes `disable_contiguous`."""
    _switches.contiguous = True


def ensure_contiguous(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
    """The tensor, or a tuple of several, made contiguous unless that is switched off."""
    if _switches.contiguous:
        tensors = tuple(tensor.contiguous() for tensor in tensors)
    return tensors[0] if len(tensors) == 1 else tensors


def validate_dimension(dim: int, dimensions: int = 3) -> int:
    """The axis `dim`, counted from the front."""
    return _checks.as_axis(dim, dimensions) if _switches.validation else dim % dimensions


def _switchable(validator: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    @functools.wraps(validator)
    def switched(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if _switches.validation:
            validator(*args, **kwargs)

    return switched


@_switchable
def validate_dimensions(*tensors: Tensor, dims: int = 3) -> None:
    """Raises unless each tensor has `dims` dimensions."""
    for tensor in tensors:
        _checks.check_rank(tensor, dims)


@_switchable
def validate_contiguous(*tensors: Tensor) -> None:
    """Raises unless each tensor is contiguous."""
    for tensor in tensors:
        _checks.check_contiguous(tensor)


@_switchable
def validate_device(*tensors: Tensor) -> None:
    """Asks for one GPU, although the operations also run on the CPU."""
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise ValueError(f"Tensors must be on GPU and on the same device, got {sorted(map(str, devices))}")


def _check_dtypes(tensors: Sequence[Tensor], dtypes: _checks.Dtypes) -> None:
    for tensor in tensors:
        _checks.check_dtype(tensor, dtypes)


@_switchable
def validate_dtype_float(*tensors: Tensor) -> None:
    """All float16, all bfloat16 or all float32."""
    _check_dtypes(tensors, _checks.FLOATS)
    _checks.check_same_dtype(tensors)


@_switchable
def validate_dtype_float_32(*tensors: Tensor) -> None:
    """Raises unless each tensor is float32."""
    _check_dtypes(tensors, _checks.FLOAT32)


@_switchable
def validate_dtype_int(*tensors: Tensor) -> None:
    """int32 or int64."""
    _check_dtypes(tensors, _checks.INDICES)


@_switchable
def validate_dtype_integral(*tensors: Tensor) -> None:
    """Raises unless each tensor holds integers."""
    _check_dtypes(tensors, _checks.INTEGERS)


@_switchable
def validate_dtype_supported(*tensors: Tensor) -> None:
    """Raises unless each tensor has a dtype that the operations take."""
    _check_dtypes(tensors, _checks.SUPPORTED)


@_switchable
def validate_same_dtype(*tensors: Tensor) -> None:
    """Raises unless all tensors have one dtype."""
    _checks.check_same_dtype(tensors)


@_switchable
def validate_binary(*tensors: Tensor) -> None:
    """Raises unless each tensor holds only 0 and 1."""
    for tensor in tensors:
        _checks.check_binary(tensor)


@_switchable
def validate_sparsity_layout(*sparsity_layouts: Tensor) -> None:
    """Raises unless each is a contiguous grid of 0 and 1 with 3 dimensions."""
    for grid in sparsity_layouts:
        _checks.check_grid(grid)
        _checks.check_contiguous(grid, "Sparsity layout")


def _check_pair(tensor: Tensor, grid: Tensor, block_size: int) -> None:
    _checks.check_block_size(block_size)
    _checks.check_on_device((grid,), tensor.device)
    validate_sparsity_layout(grid)
    _checks.check_rank(tensor, 3)


@_switchable
def validate_sparsity(sparsity_block_size: int, *pairs: tuple[Tensor, Tensor]) -> None:
    """Each pair is a compressed tensor and its layout."""
    for number, (tensor, grid) in enumerate(pairs):
        _check_pair(tensor, grid, sparsity_block_size)
        _checks.check_blocks(
            f"of pair {number}", tensor.shape, int(grid.count_nonzero()), sparsity_block_size
        )


@_switchable
def validate_sparsity_dense(sparsity_block_size: int, *pairs: tuple[Tensor, Tensor]) -> None:
    """Each pair is a dense tensor and its layout."""
    for tensor, grid in pairs:
        _check_pair(tensor, grid, sparsity_block_size)
        _checks.check_dense(tensor.shape, grid.shape, sparsity_block_size)


@_switchable
def validate_sparsity_block_size(sparsity_block_size: int, *values: Tensor | Sequence[int]) -> None:
    """The block size is valid, and divides the last two sizes of each tensor or shape."""
    _checks.check_block_size(sparsity_block_size)
    for value in values:
        _checks.check_whole_blocks(value.shape if isinstance(value, Tensor) else value, sparsity_block_size)


@_switchable
def validate_shape(tensor: Tensor, expected_shape: Sequence[int], name: str = "Tensor") -> None:
    """Raises unless `tensor` has that shape."""
    _checks.check_shape(tensor.shape, expected_shape, name)


@_switchable
def validate_divisible(value: int, divisor: int, value_name: str, divisor_name: str) -> None:
    """Raises unless `value` is a multiple of `divisor`."""
    _checks.check_divisible(value, divisor, value_name, divisor_name)


@_switchable
def validate_indices(indices: Tensor, dim: int, target_size: Sequence[int]) -> None:
    """Every index lies inside axis `dim` of the shape `target_size`."""
    size = target_size[_checks.as_axis(dim, len(target_size))]
    if indices.numel() != 0:
        lowest, highest = map(int, plain(indices).aminmax())
        if lowest < 0 or highest >= size:
            raise IndexError(
                f"Indices from {lowest} to {highest} are out of range for dimension {dim} of size {size}"
            )


@_switchable
def validate_distribution_shape(index_size: Sequence[int], target_size: Sequence[int], dim: int) -> None:
    """The indices are no larger than the target, except along `dim`."""
    _checks.check_index_extent(index_size, target_size, _checks.as_axis(dim, len(target_size)))


@_switchable
def validate_positive_integer(value: int, name: str) -> None:
    """Raises unless `value` is an integer of at least 1."""
    _checks.as_count(value, name, positive=True)


@_switchable
def validate_non_negative_integer(value: int, name: str) -> None:
    """Raises unless `value` is an integer of at least 0."""
    _checks.as_count(value, name, positive=False)


@_switchable
def validate_positive_integer_tuple(values: Sequence[int], length: int, name: str) -> None:
    """Raises unless `values` are `length` integers of at least 1."""
    _checks.as_counts(values, length, name, positive=True)


@_switchable
def validate_non_negative_integer_tuple(values: Sequence[int], length: int, name: str) -> None:
    """Raises unless `values` are `length` integers of at least 0."""
    _checks.as_counts(values, length, name, positive=False)
