"""A plot of run times. Needs matplotlib: `pip install brickwork[plot]`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from blksprs._legacy.arguments import accept_triton_block_sizes

_SECONDS_PER_POINT = 0.1
_MIN_RUNS = 5


@accept_triton_block_sizes
def benchmark(
    method_labels: Sequence[str],
    func_input_generator: Callable[..., Mapping[str, Any]],
    matrix_sizes: Sequence[int],
    sparsity_block_sizes: Sequence[int],
    *funcs_test_subject: Callable[..., object],
    y_lim_top: float | None = None,
) -> None:
    """Plots median times over the matrix sizes, in bands from the 20th to the 80th percentile.

    `func_input_generator(matrix_size, block_size)` returns the keyword arguments for all the functions.
    """
    if len(matrix_sizes) != len(sparsity_block_sizes):
        raise ValueError("Matrix sizes and sparsity block sizes must have the same length")
    if len(method_labels) != len(funcs_test_subject):
        raise ValueError("Method labels and benchmark functions must have the same length")
    from matplotlib import pyplot

    curves: list[list[list[float]]] = [[] for _ in funcs_test_subject]
    for size, block_size in zip(matrix_sizes, sparsity_block_sizes, strict=True):
        arguments = func_input_generator(size, block_size)
        for curve, function in zip(curves, funcs_test_subject, strict=True):
            curve.append(_percentiles_in_ms(function, arguments))

    _, axes = pyplot.subplots()
    for label, curve in zip(method_labels, curves, strict=True):
        low, median, high = ([point[position] for point in curve] for position in range(3))
        (line,) = axes.plot(matrix_sizes, median, label=label)
        axes.fill_between(matrix_sizes, low, high, color=line.get_color(), alpha=0.2)
    axes.set(xlabel="matrix size", ylabel="ms", ylim=(0, y_lim_top))
    axes.legend()
    pyplot.show()


def _percentiles_in_ms(function: Callable[..., object], arguments: Mapping[str, Any]) -> list[float]:
    def run() -> float:
        start = time.perf_counter()
        function(**arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    # The first call may compile, allocate or fill a cache.
    run()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS_PER_POINT
    while len(times) < _MIN_RUNS or time.perf_counter() < end:
        times.append(run())
    times.sort()
    return [times[round(share * (len(times) - 1))] for share in (0.2, 0.5, 0.8)]
