"""Operations that memory limits, against a copy."""

from collections.abc import Iterator
from itertools import product

import torch

from benchmarks.memory_bound import indexed, lines, movement
from benchmarks.memory_bound.base import MemoryRow
from benchmarks.row import BLOCK_SIZES, Row, Setting, share_of_reference

_DTYPES = (torch.float32, torch.bfloat16)
_ON_CPU: tuple[type[MemoryRow], ...] = (
    movement.ToSparse,
    movement.ToDense,
    movement.Transpose,
    movement.Split,
    movement.Repeat,
    movement.Merge,
    movement.Relayout,
    movement.ChangeBlockSize,
)
_OTHERS: tuple[type[MemoryRow], ...] = (
    lines.Softmax,
    lines.CausalSoftmax,
    lines.SoftmaxBackward,
    lines.RowSum,
    lines.ColumnSum,
    lines.RowAdd,
    indexed.Gather,
    indexed.ScatterSum,
)


def rows(setting: Setting) -> Iterator[Row]:
    for kind, dtype, block_size in product(_ON_CPU + _OTHERS, _DTYPES, BLOCK_SIZES):
        yield kind(setting, dtype, block_size)
    for access, dim, dtype in product((indexed.Gather, indexed.ScatterSum), (1, 0), _DTYPES):
        yield access(setting, dtype, 32, dim)


def cpu_movement_rows(setting: Setting) -> Iterator[Row]:
    on_cpu = Setting(torch.device("cpu"), setting.small)
    for kind, dtype, block_size in product(_ON_CPU, _DTYPES, BLOCK_SIZES):
        row = kind(on_cpu, dtype, block_size)
        row.floors = (share_of_reference(60),)
        yield row
