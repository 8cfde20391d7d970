"""One training step with AdamW under bfloat16 autocast, in both APIs, beside its dense twin."""

import gc
from collections.abc import Iterator

import torch

from benchmarks.jobs.base import DENSE, DROP_IN, OURS, Job, Training, check
from benchmarks.jobs.experts import MixtureOfExperts
from benchmarks.jobs.mlp import PrunedMlp
from benchmarks.jobs.transformer import Transformer
from benchmarks.jobs.unfused_attention import UnfusedAttention
from benchmarks.row import BLKSPRS, FLEX, LOOP, Floor, PeerResult, Record, Row, Setting, faster_than
from benchmarks.timing import wall_seconds


def _needs_no_more_memory(record: Record) -> bool | None:
    peaks = record.peak_bytes
    return peaks[OURS] <= peaks[BLKSPRS] if BLKSPRS in peaks else None


_MEMORY_FLOOR = Floor(f"memory of {BLKSPRS}", _needs_no_more_memory)
_THREE_TIMES_DENSE = Floor("3x dense", lambda record: record.ratio is not None and record.ratio >= 3)


def _train(job: Job, variant: str) -> tuple[float, int | None]:
    """The seconds of a step and, on a GPU, its peak memory with the model, the data and the optimiser."""
    device = job.setting.device
    gc.collect()
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else None
    training = Training(job, variant)
    (seconds,) = wall_seconds(device, training.step)
    if before is None:
        return seconds, None
    torch.cuda.reset_peak_memory_stats(device)
    training.step()
    return seconds, torch.cuda.max_memory_allocated(device) - before


class JobRow(Row):
    def __init__(self, name: str, job: Job, variant: str, goal: Floor, other_peer: str | None = None) -> None:
        self.workload, self.variant, self.other_peer, self.goals = job, variant, other_peer, (goal,)
        self.name = name if variant == OURS else f"{variant}, {name}"
        self.floors = (_MEMORY_FLOOR,) if variant == OURS else (faster_than(BLKSPRS, 2), _MEMORY_FLOOR)

    @property
    def peers(self) -> tuple[str, ...]:
        peers = (BLKSPRS,) if self.other_peer is None else (BLKSPRS, self.other_peer)
        return tuple(peer for peer in peers if self.workload.setting.device.type == "cuda" or peer == LOOP)

    def measure(self) -> Record:
        check(self.workload, self.variant)
        (ours, our_peak), (dense, dense_peak) = (_train(self.workload, who) for who in (self.variant, DENSE))
        peaks = {who: peak for who, peak in ((OURS, our_peak), (DENSE, dense_peak)) if peak is not None}
        return Record(ours, reference=f"dense {dense * 1e3:.2f} ms", ratio=dense / ours, peak_bytes=peaks)

    def measure_peer(self, peer: str) -> PeerResult:
        check(self.workload, peer)
        return PeerResult(*_train(self.workload, peer))


def rows(setting: Setting) -> Iterator[Row]:
    # The last figure is the drop-in API's goal, as a speed-up over blksprs.
    for name, job, goal, other_peer, drop_in_goal in (
        ("Transformer", Transformer(setting), faster_than(FLEX, 1), FLEX, 3),
        ("pruned MLP", PrunedMlp(setting), _THREE_TIMES_DENSE, None, 7),
        ("mixture of experts", MixtureOfExperts(setting), faster_than(LOOP, 2), LOOP, 3),
        ("unfused attention", UnfusedAttention(setting), _THREE_TIMES_DENSE, None, 7),
    ):
        yield JobRow(name, job, OURS, goal, other_peer)
        yield JobRow(name, job, DROP_IN, faster_than(BLKSPRS, drop_in_goal))
