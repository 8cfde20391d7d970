"""Fused attention: on a GPU against dense cuDNN, and on the CPU against the peak rate of multiply-adds."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.attention import Attention, Heads, standard_attention
from benchmarks.data import drop_in_ops, dtype_name
from benchmarks.row import (
    BLKSPRS,
    BLOCK_SIZES,
    FLEX,
    Call,
    Floor,
    Record,
    Row,
    Setting,
    against_dense,
    faster_than,
    share_of_reference,
)
from benchmarks.suites.cpu_matmul import peak_gflops
from benchmarks.timing import copy_of, device_seconds

# By kind and backward pass, for each of BLOCK_SIZES: the floor, and the goal in percent of cuDNN's rate.
_FLOORS = {
    ("random", False): (*[(FLEX, 1.15)] * 3, (FLEX, 1.0)),
    ("window", False): ((FLEX, 1.15),) * 4,
    ("random", True): (*[(FLEX, 1.05)] * 3, (BLKSPRS, 8.0)),
    ("window", True): (*[(FLEX, 1.15)] * 3, (BLKSPRS, 8.0)),
}
_GOALS = {
    ("random", False): (85, 80, 45, 30),
    ("window", False): (85, 82, 72, 62),
    ("random", True): (78, 72, 42, 26),
    ("window", True): (78, 72, 62, 52),
}
_DROP_IN_FLOOR = faster_than(BLKSPRS, 4)
_CPU_FLOOR = Floor("dense SDPA's rate", lambda record: record.details["share of dense SDPA's rate"] >= 1)
_CPU_FLOAT32_GOAL = share_of_reference(65)


class AttentionRow(Row):
    def __init__(
        self,
        workload: Attention,
        prefix: str = "",
        floors: tuple[Floor, ...] = (),
        goals: tuple[Floor, ...] = (),
    ) -> None:
        self.workload, self.name, self.floors, self.goals = workload, prefix + workload.name, floors, goals

    @property
    def peers(self) -> tuple[str, ...]:
        return self.workload.peers

    def time_peer(self, peer: str) -> float:
        return min(device_seconds(self.workload.device, *Heads(self.workload).for_peer(peer)))


class AgainstDense(AttentionRow):
    def call_on(self, heads: Heads) -> Call:
        return heads.ours()

    def measure(self) -> Record:
        heads = Heads(self.workload)
        call, device = self.call_on(heads), self.workload.device
        alone = device_seconds(device, call)[0] if self.peers else None
        ours, dense = device_seconds(device, call, heads.dense())
        record = against_dense(ours, heads.density * heads.dense_flops, dense, heads.dense_flops)
        return replace(record, alone=alone)


class WithoutPeers(AgainstDense):
    @property
    def peers(self) -> tuple[str, ...]:
        return ()


class Variant(AgainstDense):
    @property
    def peers(self) -> tuple[str, ...]:
        return tuple(peer for peer in self.workload.peers if peer != BLKSPRS)


class DropIn(AgainstDense):
    @property
    def peers(self) -> tuple[str, ...]:
        return (BLKSPRS,) * (BLKSPRS in self.workload.peers)

    def call_on(self, heads: Heads) -> Call:
        return heads.through_blksprs_api(drop_in_ops())


class AgainstCopy(AttentionRow):
    def measure(self) -> Record:
        heads, device = Heads(self.workload), self.workload.device
        moved = heads.moved_bytes
        ours, copy = device_seconds(device, heads.ours(), copy_of(moved, device))
        rate, copy_rate = f"{moved / ours / 1e9:.0f} GB/s", f"copy {moved / copy / 1e9:.0f} GB/s"
        return Record(ours, rate=rate, reference=copy_rate, ratio=copy / ours)


class AgainstPeak(AttentionRow):
    def measure(self) -> Record:
        heads = Heads(self.workload)
        ours, dense = device_seconds(self.workload.device, heads.ours(), heads.dense())
        rate, dense_rate = heads.density * heads.dense_flops / ours / 1e9, heads.dense_flops / dense / 1e9
        peak = peak_gflops()[dtype_name(self.workload.dtype)]
        return Record(
            ours,
            rate=f"{rate:.0f} GFLOP/s",
            reference=f"peak {peak:.0f}, dense SDPA {dense_rate:.0f} GFLOP/s",
            ratio=rate / peak,
            details={"share of dense SDPA's rate": rate / dense_rate},
        )


def _at_each_size(attention: Attention) -> list[Attention]:
    return [replace(attention, block_size=size) for size in BLOCK_SIZES]


def rows(setting: Setting) -> Iterator[Row]:
    standard = standard_attention(setting)
    batch, heads, tokens = standard.batch, standard.heads, standard.keys
    for (kind, backward), floors in _FLOORS.items():
        sizes = _at_each_size(replace(standard, kind=kind, backward=backward))
        for attention, floor, goal in zip(sizes, floors, _GOALS[kind, backward], strict=True):
            yield AgainstDense(attention, floors=(faster_than(*floor),), goals=(share_of_reference(goal),))
    for kind, backward in _FLOORS:
        for attention in _at_each_size(replace(standard, kind=kind, backward=backward)):
            yield DropIn(attention, "drop-in, ", (_DROP_IN_FLOOR,) * (BLKSPRS in attention.peers))

    long, few_heads = 4 * tokens, heads // 2
    variants = {
        "head dimension 64, ": replace(standard, dim=64),
        "causal, ": replace(standard, kind="window", causal=True),
        "4 heads to a key head, ": replace(standard, key_heads=heads // 4),
        f"{long} tokens, ": replace(
            standard, batch=1, heads=few_heads, key_heads=few_heads, queries=long, keys=long
        ),
        "": replace(standard, kind="exact window"),
    }
    for prefix, variant in variants.items():
        for backward in (False, True):
            for attention in _at_each_size(replace(variant, backward=backward)):
                yield Variant(attention, prefix)
    cache = replace(standard, kind="cache", batch=4 * batch, heads=2 * heads, key_heads=few_heads, keys=long)
    for prefix, queries in (("1 query, ", 1), ("16 queries, ", 16)):
        for attention in _at_each_size(replace(cache, queries=queries)):
            yield AgainstCopy(attention, prefix)


def cpu_rows(setting: Setting) -> Iterator[Row]:
    tokens = 512 if setting.small else 4096
    for dtype in (torch.float32, torch.bfloat16):
        goals = (_CPU_FLOAT32_GOAL,) * (dtype == torch.float32)
        for kind, backward in _FLOORS:
            standard = Attention(kind, 128, backward, torch.device("cpu"), dtype, 1, 4, 4, tokens, tokens, 64)
            for attention in _at_each_size(standard):
                yield AgainstPeak(attention, f"{dtype_name(dtype)}, ", (_CPU_FLOOR,), goals)
