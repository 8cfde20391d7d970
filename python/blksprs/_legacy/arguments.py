"""Decorators that translate old arguments, and leave the current signature visible."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def accept_trailing_arguments(function: _Function) -> _Function:
    """Takes `triton_block_size` and `lut`, by name or position, where `layout_cache` or the end is now."""
    names = list(inspect.signature(function).parameters)
    takes_cache = "layout_cache" in names
    fixed = names.index("layout_cache") if takes_cache else len(names)
    # The flag of softmax came later, and took the place of the old arguments.
    has_late_flag = "flag_fused" in names
    unambiguous = fixed - has_late_flag

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= unambiguous and "lut" not in kwargs and "triton_block_size" not in kwargs:
            return function(*args, **kwargs)
        if (
            len(args) == fixed + 1
            and takes_cache
            and type(args[-1]) is dict
            and not (kwargs or has_late_flag)
        ):
            return function(*args)
        has_flag = has_late_flag and len(args) > unambiguous and isinstance(args[unambiguous], bool)
        end = unambiguous + has_flag
        kwargs.pop("triton_block_size", None)
        cache = _only_cache(
            function, (*args[end:], kwargs.pop("lut", None), kwargs.pop("layout_cache", None))
        )
        if takes_cache:
            kwargs["layout_cache"] = cache
        return function(*args[:end], **kwargs)

    return cast(_Function, translated)


def accept_old_keywords(function: _Function) -> _Function:
    """Takes `triton_block_size` and `lut` by name."""

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("triton_block_size", None)
        if kwargs.get("lut") is not None:
            kwargs["layout_cache"] = _only_cache(function, (kwargs["lut"], kwargs.get("layout_cache")))
        kwargs.pop("lut", None)
        return function(*args, **kwargs)

    return cast(_Function, translated)


def _only_cache(function: Callable[..., Any], trailing: Sequence[object]) -> dict[str, Any] | None:
    cache = None
    for argument in trailing:
        if argument is None:
            continue
        if isinstance(argument, dict):
            if cache is not None and cache is not argument:
                raise TypeError(f"{function.__name__}() got two different layout caches")
            cache = argument
        elif isinstance(argument, bool) or not isinstance(argument, Integral):
            raise TypeError(
                f"{function.__name__}() got a trailing {type(argument).__name__}, "
                "expected a layout cache (dict), a Triton block size (int) or None"
            )
    return cache


def _accept_keywords(function: _Function, **current_names: str) -> _Function:
    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        old = {current: kwargs.pop(name) for name, current in current_names.items() if name in kwargs}
        return function(*args, **old, **kwargs)

    return cast(_Function, translated)


def accept_lut(builder: _Function) -> _Function:
    """For a cache builder."""
    return _accept_keywords(builder, lut="layout_cache")


def accept_lut_indices(flow: _Function) -> _Function:
    return _accept_keywords(flow, sparsity_lut="layout_indices", sparsity_reverse_lut="packed_indices")


def accept_triton_block_sizes(benchmark: _Function) -> _Function:
    """Takes the list that once came fifth, and hands its entries to the input generator."""

    @functools.wraps(benchmark)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= 4 or callable(args[4]):
            return benchmark(*args, **kwargs)
        labels, generator, sizes, block_sizes, hints, *functions = args
        if len(hints) != len(sizes):
            raise ValueError(
                "Matrix sizes and sparsity block sizes must be as many as the Triton block sizes"
            )
        remaining = iter(hints)
        return benchmark(
            labels, lambda *pair: generator(*pair, next(remaining)), sizes, block_sizes, *functions, **kwargs
        )

    return cast(_Function, translated)
