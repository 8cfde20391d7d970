"""What a suite is made of: rows, their measurements and their floors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

BLKSPRS = "blksprs"
TORCH_BSR = "torch-bsr"
FLEX = "flex"
LOOP = "loop"
"""Over the experts of a mixture, in plain PyTorch."""
STK = "stk"
CUSPARSE = "cusparse"
FLASHINFER = "flashinfer"
FLASH_ATTENTION = "flash-attn-4"
CUDNN = "cudnn-bsa"
PEERS = (BLKSPRS, TORCH_BSR, STK, CUSPARSE, FLEX, FLASH_ATTENTION, CUDNN, FLASHINFER, LOOP)

BLOCK_SIZES = (128, 64, 32, 16)

Call = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    small: bool
    """Tiny sizes, which only show that the benchmark works."""


@dataclass
class Record:
    """What was measured for one row."""

    value: float
    unit: str = "s"
    rate: str = ""
    reference: str = ""
    ratio: float | None = None
    """Of our figure to the reference's, as the row defines it."""
    peers: dict[str, float | str] = field(default_factory=dict)
    """Seconds, or the reason why there are none."""
    peer_faults: dict[str, str] = field(default_factory=dict)
    """What is wrong with the results of peers that were timed all the same."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """The most GPU memory that was in use, for "ours", the reference and the peers."""
    details: dict[str, float] = field(default_factory=dict)
    """Other figures that a floor or a goal needs."""
    alone: float | None = None
    """Our seconds without a reference in turn, whose heat lowers the clock. That is how peers are timed."""

    @property
    def beside_peers(self) -> float:
        return self.value if self.alone is None else self.alone


def against_dense(seconds: float, flops: float, dense_seconds: float, dense_flops: float) -> Record:
    rate, dense_rate = flops / seconds, dense_flops / dense_seconds
    return Record(
        seconds,
        rate=f"{rate / 1e12:.3g} TFLOP/s",
        reference=f"dense {dense_rate / 1e12:.3g} TFLOP/s",
        ratio=rate / dense_rate,
        details={"density": flops / dense_flops, "x dense": dense_seconds / seconds},
    )


@dataclass(frozen=True)
class PeerResult:
    seconds: float | str
    """Or the reason why there are none."""
    peak_bytes: int | None = None
    fault: str | None = None

    def add_to(self, record: Record, peer: str) -> None:
        record.peers[peer] = self.seconds
        if self.peak_bytes is not None:
            record.peak_bytes[peer] = self.peak_bytes
        if self.fault is not None:
            record.peer_faults[peer] = self.fault


@dataclass(frozen=True)
class Floor:
    label: str
    holds: Callable[[Record], bool | None]
    """None if a figure that it needs is missing."""


def share_of_reference(percent: float) -> Floor:
    return Floor(
        f"{percent:.3g}%", lambda record: None if record.ratio is None else 100 * record.ratio >= percent
    )


def faster_than(peer: str, factor: float) -> Floor:
    def holds(record: Record) -> bool | None:
        seconds = record.peers.get(peer)
        return seconds >= factor * record.beside_peers if isinstance(seconds, float) else None

    return Floor(f"{factor:g}x {peer}", holds)


class Row(ABC):
    """One workload. It makes its data only when measured, from the seed that the caller has set."""

    name: str
    floors: tuple[Floor, ...] = ()
    goals: tuple[Floor, ...] = ()
    """Harder than the floors, and not always met."""

    @property
    def peers(self) -> tuple[str, ...]:
        """The peers that can run it."""
        return ()

    @abstractmethod
    def measure(self) -> Record:
        """Checks our result, then times it."""

    def time_peer(self, peer: str) -> float:
        """The same for one of `peers`, in that peer's process. Returns seconds."""
        raise NotImplementedError(f"{self.name} has no peer {peer}")

    def measure_peer(self, peer: str) -> PeerResult:
        """For a row that measures more of a peer than its time."""
        return PeerResult(self.time_peer(peer))
