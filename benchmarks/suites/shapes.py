"""Uneven work that the standard rows miss. Products and attention aim to beat their dense counterparts."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.attention import Attention, standard_attention
from benchmarks.data import make_grid
from benchmarks.memory_bound.base import MemoryRow
from benchmarks.memory_bound.lines import ColumnSum, RowSum, Softmax
from benchmarks.product import Product
from benchmarks.row import BLOCK_SIZES, Floor, Row, Setting
from benchmarks.suites import attention, matmul

_GOALS = (Floor("faster than dense", lambda record: record.details["x dense"] > 1),)


def _products(setting: Setting) -> Iterator[tuple[str, Product]]:
    def of(mode: str, m: int, k: int, n: int, transposed: str = "") -> Product:
        if setting.small:
            m, k, n = (min(size, 256) for size in (m, k, n))
        return Product(mode, 128, 0.125, (1, m, k, n), setting.device, transposed=transposed)

    yield "long sums", of("sdd", 512, 131072, 256)
    yield "long sums", of("dds", 1024, 65536, 1024, "a")
    yield "long sums", of("sdd", 128, 1048576, 64)
    yield "tall", of("sdd", 131072, 1024, 128)
    yield "tall", of("dsd", 131072, 1024, 1024, "b")
    yield "thin", of("sdd", 32768, 32768, 32)
    for side in (1024,) if setting.small else (1024, 2048):
        yield "small", of("sdd", side, side, side)
        yield "small", of("dds", side, side, side, "b")
    for product in (
        of("dds", 16384, 1024, 16384, "b"),
        of("sdd", 16384, 16384, 1024),
        of("sdd", 16384, 16384, 1024, "a"),
    ):
        yield "8 experts", replace(product, grid_kind="grouped")
    yield "global rows and columns", replace(of("sdd", 16384, 16384, 512), grid_kind="arrow")
    for mode in ("sdd", "dds"):
        square = replace(of(mode, 4096, 4096, 4096), dtype=torch.float32)
        yield "float32", square
        yield "TF32", replace(square, tf32=True)


def _attentions(setting: Setting) -> Iterator[tuple[str, Attention]]:
    standard = replace(standard_attention(setting), batch=1)
    long, short = 4 * standard.keys, max(standard.keys // 8, 256)
    arrow = replace(standard, kind="arrow", density=0.03, queries=long, keys=long)
    yield f"global rows and columns, 4 heads of {long}", replace(arrow, heads=4, key_heads=4)
    yield f"global rows and columns, 1 head of {long}", replace(arrow, heads=1, key_heads=1)
    yield f"256 queries, {long} keys", replace(standard, queries=256, keys=long)
    yield f"{short} tokens", replace(standard, queries=short, keys=short)
    yield "head dimension 256", replace(standard, dim=256)
    single = replace(standard, dtype=torch.float32, heads=4, key_heads=4, dim=64)
    yield "float32, 4 heads of dimension 64", single
    yield "float32, global rows and columns", replace(single, kind="arrow", density=0.03)
    yield f"float32, 16 queries, {long} keys", replace(single, queries=16, keys=long)


class _WithGlobalLines(MemoryRow):
    def __init__(self, setting: Setting, block_size: int) -> None:
        super().__init__(setting, torch.bfloat16, block_size)
        self.shape = (1, 512, 512) if setting.small else (1, 32768, 32768)
        self.name = f"global rows and columns, {self.name}"
        self.floors = self.goals = ()

    @property
    def peers(self) -> tuple[str, ...]:
        return ()

    def grid(self) -> Tensor:
        side = self.shape[-1] // self.block_size
        return make_grid("arrow", (1, side, side), 0.03, self.device)


class _GlobalRowSum(_WithGlobalLines, RowSum):
    pass


class _GlobalColumnSum(_WithGlobalLines, ColumnSum):
    pass


class _GlobalSoftmax(_WithGlobalLines, Softmax):
    pass


def rows(setting: Setting) -> Iterator[Row]:
    for title, product in _products(setting):
        prefix = f"{title}, {' x '.join(map(str, product.sizes[1:]))}, "
        for size in BLOCK_SIZES:
            yield matmul.WithoutPeers(replace(product, block_size=size), prefix=prefix, goals=_GOALS)
    for title, workload in _attentions(setting):
        for backward in (False, True):
            for size in BLOCK_SIZES:
                sized = replace(workload, backward=backward, block_size=size)
                yield attention.WithoutPeers(sized, f"attention, {title}, ", goals=_GOALS)
    for kind in (_GlobalRowSum, _GlobalColumnSum, _GlobalSoftmax):
        for size in BLOCK_SIZES:
            yield kind(setting, size)
