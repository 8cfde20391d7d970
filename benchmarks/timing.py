"""Medians of repeated calls. Calls that are compared take turns, and so share clocks and temperature."""

import functools
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.row import Call

_ROUNDS = 11
_FLUSH_BYTES = 256 * 2**20
_FASTEST_CLOCK_HZ = 2.5e9


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_seconds(device: torch.device, *calls: Call) -> list[float]:
    """The time of each call's kernels. On a GPU that is between CUDA events, from a flushed L2."""
    if device.type != "cuda":
        return wall_seconds(device, *calls)
    # The GPU idles until the host has queued the whole call, so that no launch time lies between the events.
    head_starts = [int(_FASTEST_CLOCK_HZ * (2 * _launch_seconds(device, call) + 100e-6)) for call in calls]
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, cycles, pairs in zip(calls, head_starts, events, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(cycles)
            _flush_buffer(device).zero_()
            start.record()
            call()
            end.record()
            pairs.append((start, end))
    synchronize(device)
    return [statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3 for pairs in events]


def wall_seconds(device: torch.device, *calls: Call) -> list[float]:
    """The time of each call until the device is idle again."""

    def finish(call: Call) -> None:
        call()
        synchronize(device)

    return host_seconds(device, *(functools.partial(finish, call) for call in calls), repeats=1)


def host_seconds(device: torch.device, *calls: Call, repeats: int = 200) -> list[float]:
    """The time that each call keeps the host busy. `repeats` launches must fit in the device's queue."""
    rounds = [[_elapsed(device, call, repeats) for call in calls] for _ in range(_ROUNDS + 1)]
    return [statistics.median(samples[1:]) for samples in zip(*rounds, strict=True)]


def copy_of(moved_bytes: float, device: torch.device) -> Call:
    """A plain copy whose reads and writes come to `moved_bytes`."""
    source = torch.rand(int(moved_bytes) // 8, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


class _ReusedOutputs(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._outputs: dict[tuple[Any, ...], Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.new_empty:
            return function(*args, **(kwargs or {}))
        sizes = args[1:]
        if sizes not in self._outputs:
            self._outputs[sizes] = function(*args)
        return self._outputs[sizes]


def reusing_outputs(call: Call) -> Call:
    """Makes `call` write to the same memory each time, as `copy_of` does.

    PyTorch keeps no CPU memory for reuse, and faulting in a new output takes longer than filling it.
    """
    mode = _ReusedOutputs()

    def reusing() -> Any:
        with mode:
            return call()

    return reusing


def _elapsed(device: torch.device, call: Call, repeats: int) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _launch_seconds(device: torch.device, call: Call) -> float:
    """Also warms the call up."""
    return min(_elapsed(device, call, 1) for _ in range(3))


@functools.cache
def _flush_buffer(device: torch.device) -> Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
