"""What a suite is made of: rows, their measurements and their floors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

BLKSPRS = "blksprs"
TORCH_BSR = "torch-bsr"
PEERS = (BLKSPRS, TORCH_BSR)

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
        return seconds >= factor * record.value if isinstance(seconds, float) else None

    return Floor(f"{factor:g}x {peer}", holds)


class Row(ABC):
    """One workload. It makes its data only when measured, from the seed that the caller has set."""

    name: str
    floors: tuple[Floor, ...] = ()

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
