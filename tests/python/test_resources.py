"""Threads, streams, the GIL, and memory that runs out or leaks."""

import ctypes
import functools
import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from torch.overrides import TorchFunctionMode

import blksprs as bs
import brickwork as bw
from brickwork import _C
from brickwork._mask_mod import StripMaker
from brickwork._primitives.exclusions import pattern_without
from helpers import misaligned
from operations import EVERY_OPERATION, apply, assert_same, exact_inputs, outcome

THREADS = 4
TRIVIAL = {"are_plain", "version", "built_tiers", "available_tiers", "active_tier", "force_tiers"}
NATIVE = [name for name in dir(_C) if not name.startswith("_") and name not in TRIVIAL]


def build_layouts(scores):
    """With every builder, from square `scores`. Returns their grids, and some masks."""
    grid, device, tokens = scores > 0, scores.device, 16 * len(scores)
    a, b = bw.Layout(grid, 16), bw.Layout.topk(scores, 3, 16)
    s = bw.to_sparse(scores, bw.Layout.from_dense(scores, 16))
    ids = grid.flatten()[:tokens].cumsum(0) // 50
    near = bw.patterns.window(tokens, 16, 40, device=device) | bw.patterns.global_tokens(
        tokens, 16, 5, device=device
    )
    pattern = bw.patterns.causal(tokens, 16, device=device) & near
    layouts = [
        (a | b) & ~b.mT,
        b @ b,
        bw.Layout.from_values(s, 32),
        bw.Layout.from_indices(s.to(torch.int32) * 0, -1, s.shape),
        bw.Layout.from_groups(grid.sum(0), 32, 16),
        bw.Layout.full(a.shape, 16, device=device),
        bw.Layout.random(a.shape, 16, 0.1, torch.Generator().manual_seed(0), device=device),
        bw.Layout(grid.expand(2, 1, 2, -1, -1), 16).expand(2, 2, 2),
        bw.repeat(s, 2, 1, 1).layout,
        *bw.Layout._from_grids([grid], 16),
        pattern.layout,
        bw.patterns.strided(tokens, 16, 100, device=device).layout,
        bw.patterns.documents(ids, 16).layout,
    ]
    assert a.mT == bw.Layout(grid.mT, 16)
    patterns = [
        bw.patterns.from_mask(grid, 16),
        bw.patterns.from_mask_mod(lambda b, h, i, j: i >= j, grid.shape, 16, device=device),
        pattern_without(s.layout, s.values > 0, s.layout, s.layout),
    ]
    return [layout.grid for layout in layouts], [pattern.to_mask() for pattern in patterns]


def everything(values, given, scores):
    return [outcome(name, values, given) for name in EVERY_OPERATION], build_layouts(scores)


def test_threads_and_streams_share_layouts(tier_device):
    values, given = exact_inputs(tier_device, rows=200, cols=128)
    jobs = [(misaligned(values + i), given, torch.randn(70, 70, device=tier_device)) for i in range(THREADS)]
    expected, start = [everything(*job) for job in jobs], threading.Barrier(THREADS)
    on_gpu = tier_device.type == "cuda"

    def work(job):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            start.wait()
            return [everything(*job) for _ in range(3 if on_gpu else 1)]

    torch.get_device_module(tier_device).synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work, jobs))
    torch.get_device_module(tier_device).synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert_same(repeats, [wanted] * len(repeats))


def test_kernels_of_several_streams_overlap(gpu):
    """All streams wait for one event, so that their queued kernels are let loose together."""
    values, given = exact_inputs(gpu, rows=2048, cols=128)
    names = ["dense x sparse", "sampled product", "attention", "softmax"]
    jobs = [values + i for i in range(THREADS)]
    expected = [[outcome(name, job, given) for name in names] for job in jobs]
    streams = [torch.cuda.Stream() for _ in jobs]
    # The first round fills each stream's pool.
    for _ in range(2):
        results = []
        torch.cuda._sleep(200_000_000)
        for stream, job in zip(streams, jobs, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                results.append([outcome(name, job, given) for name in names])
        torch.cuda.synchronize()
        assert_same(results, expected)


class AroundScratch(TorchFunctionMode):
    """Enters `context()` around each allocation that C++ asks PyTorch for."""

    def __init__(self, context):
        super().__init__()
        self.context = context

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with self.context() if function is torch.empty else nullcontext():
            return function(*args, **(kwargs or {}))


def wrap_native_calls(monkeypatch, wrapper):
    """`wrapper` gets each function of the extension, and then the arguments of its call."""
    for name in NATIVE:
        monkeypatch.setattr(_C, name, functools.partial(wrapper, getattr(_C, name)))


def test_native_calls_release_the_gil(monkeypatch):
    """The interpreter never hands the GIL over here, so the watcher runs only where a call lets go of it."""
    calls, running, seen, done = {}, [None], set(), threading.Event()

    def record(function, *arguments):
        # PyTorch lets go of the GIL inside a callback, which must not count.
        arguments = [marked()(x) if isinstance(x, StripMaker) else x for x in arguments]
        calls[function.__name__] = functools.partial(function, *arguments)
        return function(*arguments)

    @contextmanager
    def marked(name=None):
        running.append(name)
        yield
        running.pop()

    def watch():
        while not done.wait(1e-5):
            seen.add(running[-1])

    wrap_native_calls(monkeypatch, record)
    everything(*exact_inputs("cpu", rows=256, cols=256), torch.randn(512, 512))
    watcher, interval, deadline = (
        threading.Thread(target=watch),
        sys.getswitchinterval(),
        time.monotonic() + 120,
    )
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for name, call in calls.items():
            # PyTorch lets go of the GIL while it allocates, which must not count.
            with AroundScratch(marked), marked(name):
                while name not in seen and time.monotonic() < deadline:
                    call()
    finally:
        done.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert set(NATIVE) == set(calls) <= seen


@pytest.mark.parametrize("name", [*EVERY_OPERATION, "builders"])
def test_any_scratch_may_be_refused(device, monkeypatch, name):
    """Refuses the first allocation, then the second, and so on, until the call gets through."""
    values, given = exact_inputs(device)
    values, scores = (
        misaligned(values) if device.type == "cuda" else values.mT,
        torch.randn(40, 40, device=device),
    )

    def call():
        return build_layouts(scores) if name == "builders" else outcome(name, values, given)

    @contextmanager
    def rationed():
        if next(requests) == 0:
            raise torch.OutOfMemoryError("refused")
        yield

    def with_rationed_scratch(function, *arguments):
        with AroundScratch(rationed):
            return function(*arguments)

    expected = call()
    wrap_native_calls(monkeypatch, with_rationed_scratch)
    for allowed in itertools.count():
        requests = itertools.count(-allowed)
        try:
            actual = call()
            break
        except torch.OutOfMemoryError:
            continue
    assert next(requests) == 0
    assert allowed > 0 or name not in ("builders", "softmax", "gather", "attention with score terms")
    assert_same(actual, expected)


@contextmanager
def room_for(size):
    """Limits this process alone."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    ballast = []
    try:
        # Live tensors may hold on to large segments of earlier tests, whose gaps would be room too.
        with suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2 * size, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_gpu_memory_is_the_usual_error(gpu):
    layout = bw.Layout.full((8192, 4096), 64, device=gpu)
    values = torch.ones(layout.nnz, 64, 64, dtype=torch.bfloat16, device=gpu)
    # The results are small, but a misaligned operand needs 64 MiB of scratch.
    s, x = bw.BlockTensor(misaligned(values), layout), values.new_ones(4096, 16)
    keys, few = s.values.view(1, 1, -1, 64), bw.Layout.full((1, 2**19), 64, device=gpu)
    calls = {
        "an output": (lambda: bw.BlockTensor(values, layout).to_dense(), 1),
        "an index": (lambda: bw.Layout.full((2**15, 2**15), 16, device=gpu).grid, True),
        "a product's scratch": (lambda: s @ x, 4096),
        "a reduction's scratch": (lambda: bw.sum(s, -1), 4096),
        "attention's scratch": (lambda: bw.attention(keys[:, :, :1], keys, keys, few), 1),
    }
    for name, (call, expected) in calls.items():
        before = torch.cuda.memory_allocated()
        with room_for(2**23), pytest.raises(torch.OutOfMemoryError):
            call()
        assert torch.cuda.memory_allocated() == before, name
        assert (call() == expected).all(), name


class MallocInfo(ctypes.Structure):
    NAMES = (
        "arena",
        "ordblks",
        "smblks",
        "hblks",
        "hblkhd",
        "usmblks",
        "fsmblks",
        "uordblks",
        "fordblks",
        "keepcost",
    )
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES]


def memory_in_use(device):
    """Bytes from malloc, Python's small objects, and bytes on the GPU, after a collection."""
    gc.collect()
    # It keeps up to 4096 names of attributes alive.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    query = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc's mallinfo2")
    query.restype = MallocInfo
    heap, on_gpu = query(), torch.cuda.memory_allocated() if device.type == "cuda" else 0
    return torch.tensor([heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), on_gpu])


@pytest.fixture
def one_thread():
    """PyTorch wakes its threads even for tiny softmaxes and sorts, which is slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
def test_a_new_layout_on_every_step_leaks_nothing(device):
    _, given = exact_inputs(device, rows=32, cols=32)
    pool = torch.ones(8, 16, 16, dtype=torch.bfloat16, device=device)
    names, first = [*EVERY_OPERATION, "drop-in"], given.index.values[:1]

    def run(steps):
        for step in range(steps):
            grid = torch.rand(2, 2, 2, device=device) < 0.6
            given.layout = bw.Layout(grid, 16)
            leaf, name = pool[: given.layout.nnz].requires_grad_(), names[step % len(names)]
            given.index = bw.BlockTensor(first.expand(leaf.shape), given.layout)
            given.causal = bw.patterns.window(32, 16, 1 + step % 32, device=device)
            result = (
                bs.ops.matmul(leaf, grid, leaf, grid, grid, 16)
                if name == "drop-in"
                else apply(name, leaf, given)
            )
            result.sum().backward()

    # Memory that only the collector frees would pile up on a GPU.
    gc.disable()
    try:
        run(300)
        in_use, collected = [memory_in_use(device)], []
        for _ in range(4):
            run(90 * len(names))
            collected.append(gc.collect())
            in_use.append(memory_in_use(device))
    finally:
        gc.enable()
    # A leak shows in every quarter, unlike the loading of a kernel or what earlier tests left behind. Each
    # operation runs 90 times in one.
    assert min(collected) < 150, collected
    growth = torch.stack(in_use).diff(dim=0)
    assert (growth.amin(0) < torch.tensor([2**12, 50, 2**12])).all(), growth
