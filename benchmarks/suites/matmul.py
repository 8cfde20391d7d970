"""GPU products in bfloat16: large ones against cuBLAS, and those that memory limits against a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from benchmarks.product import Operands, Product
from benchmarks.row import (
    BLKSPRS,
    BLOCK_SIZES,
    Floor,
    Record,
    Row,
    Setting,
    against_dense,
    faster_than,
    share_of_reference,
)
from benchmarks.timing import copy_of, device_seconds

# In percent of cuBLAS's rate, for each of BLOCK_SIZES.
_FLOORS = {
    ("sdd", 0.1): (58, 48, 28, 15),
    ("sdd", 0.5): (80, 52, 30, 15),
    ("dds", 0.1): (50, 33, 17, 8),
    ("dds", 0.5): (62, 38, 18, 8),
    ("sss", 0.5): (48, 28, 13, 5),
}
_GOALS = {
    ("sdd", 0.1): (75, 62, 40, 24),
    ("sdd", 0.5): (92, 75, 55, 40),
    ("dds", 0.1): (70, 55, 33, 18),
    ("dds", 0.5): (88, 70, 52, 40),
    ("sss", 0.5): (70, 48, 30, 18),
}
_VERY_SPARSE_GOALS = (6, 8, 20, 50)
"""Speed-ups over blksprs for two sparse operands at p 0.1."""
_COPY_GOALS = (share_of_reference(75),)
# The mode and transposed operands of the other forms that a layer and its gradients need.
_OTHER_FORMS = {
    "sdd": (("dsd", ""), ("dsd", "b"), ("sdd", "a"), ("sdd", "b")),
    "dds": (("dds", "a"), ("dds", "b")),
    "sss": (),
}
_OTHER_FORMS_SHARE = 0.9


@contextmanager
def _precision(name: str) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, name
    try:
        yield
    finally:
        settings.fp32_precision = before


class ProductRow(Row):
    def __init__(
        self, product: Product, *floors: Floor, prefix: str = "", goals: tuple[Floor, ...] = ()
    ) -> None:
        self.product, self.floors, self.goals, self.name = product, floors, goals, prefix + product.name

    @property
    def peers(self) -> tuple[str, ...]:
        return self.product.peers

    def time_peer(self, peer: str) -> float:
        return min(device_seconds(self.product.device, *Operands(self.product).for_peer(peer)))


class AgainstDense(ProductRow):
    def measure(self) -> Record:
        operands = Operands(self.product)
        # Zeros draw less power, which would flatter the reference.
        dense = Operands(replace(self.product, mode="ddd", transposed=""))
        with _precision("tf32" if self.product.tf32 else "ieee"):
            call, device = operands.ours(), self.product.device
            alone = device_seconds(device, call)[0] if self.peers else None
            ours, reference = device_seconds(device, call, lambda: dense.a[0] @ dense.b[0])
        return replace(against_dense(ours, operands.flops, reference, dense.dense_flops), alone=alone)


class WithoutPeers(AgainstDense):
    @property
    def peers(self) -> tuple[str, ...]:
        return ()


class AgainstCopy(ProductRow):
    def measure(self) -> Record:
        operands, device = Operands(self.product), self.product.device
        moved = operands.moved_bytes
        ours, copy = device_seconds(device, operands.ours(), copy_of(moved, device))
        rate = f"{moved / ours / 1e9:.0f} GB/s, {operands.flops / ours / 1e12:.3g} TFLOP/s"
        return Record(ours, rate=rate, reference=f"copy {moved / copy / 1e9:.0f} GB/s", ratio=copy / ours)


def rows(setting: Setting) -> Iterator[Row]:
    side = 256 if setting.small else 8192

    def products(
        mode: str, density: float, sizes: tuple[int, int, int, int] = (1, side, side, side)
    ) -> list[Product]:
        return [
            Product(mode, size, density, sizes, setting.device, all_outputs=mode == "sss")
            for size in BLOCK_SIZES
        ]

    def judged(sized: list[Product], standard: tuple[str, float], share: float) -> Iterator[Row]:
        for product, floor, goal in zip(sized, _FLOORS[standard], _GOALS[standard], strict=True):
            yield AgainstDense(
                product, share_of_reference(share * floor), goals=(share_of_reference(share * goal),)
            )

    for mode, density in _FLOORS:
        yield from judged(products(mode, density), (mode, density), 1)
    for product, goal in zip(products("sss", 0.1), _VERY_SPARSE_GOALS, strict=True):
        yield AgainstDense(product, faster_than(BLKSPRS, 3), goals=(faster_than(BLKSPRS, goal),))

    for mode, density in _FLOORS:
        for form, transposed in _OTHER_FORMS[mode]:
            sized = [replace(product, transposed=transposed) for product in products(form, density)]
            yield from judged(sized, (mode, density), _OTHER_FORMS_SHARE)
    for kind in ("banded", "skewed"):
        for product in products("sdd", 0.1):
            yield AgainstDense(replace(product, grid_kind=kind))

    for tokens in (16, 64, 256):
        for product in products("dsd", 0.1, (1, tokens, side, side)):
            yield AgainstCopy(
                replace(product, transposed="b"), prefix=f"inference, {tokens} rows, ", goals=_COPY_GOALS
            )
    heads, tokens = (2, 256) if setting.small else (32, 4096)
    for width in (64, 128):
        prefix = f"attention, inner size {width}, "
        for product in products("dds", 0.125, (heads, tokens, width, tokens)):
            yield AgainstCopy(replace(product, transposed="b"), prefix=prefix, goals=_COPY_GOALS)
        for product in products("sdd", 0.125, (heads, tokens, tokens, width)):
            yield AgainstCopy(product, prefix=prefix, goals=_COPY_GOALS)
