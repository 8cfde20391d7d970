"""GPU products in bfloat16: large ones against cuBLAS, and those that memory limits against a copy."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.product import Operands, Product
from benchmarks.row import BLKSPRS, BLOCK_SIZES, Floor, Record, Row, Setting, faster_than, share_of_reference
from benchmarks.timing import copy_of, device_seconds

# In percent of cuBLAS's rate, for each of BLOCK_SIZES.
_FLOORS = {
    ("sdd", 0.1): (58, 48, 28, 15),
    ("sdd", 0.5): (80, 52, 30, 15),
    ("dds", 0.1): (50, 33, 17, 8),
    ("dds", 0.5): (62, 38, 18, 8),
    ("sss", 0.5): (48, 28, 13, 5),
}
# The mode and transposed operands of the other forms that a layer and its gradients need.
_OTHER_FORMS = {
    "sdd": (("dsd", ""), ("dsd", "b"), ("sdd", "a"), ("sdd", "b")),
    "dds": (("dds", "a"), ("dds", "b")),
    "sss": (),
}
_OTHER_FORMS_SHARE = 0.9


class ProductRow(Row):
    def __init__(self, product: Product, *floors: Floor, prefix: str = "") -> None:
        self.product, self.floors, self.name = product, floors, prefix + product.name

    @property
    def peers(self) -> tuple[str, ...]:
        return self.product.peers

    def time_peer(self, peer: str) -> float:
        return device_seconds(self.product.device, Operands(self.product).for_peer(peer))[0]


class AgainstDense(ProductRow):
    def measure(self) -> Record:
        operands = Operands(self.product)
        # Zeros draw less power, which would flatter the reference.
        dense = Operands(replace(self.product, mode="ddd", transposed=""))
        ours, reference = device_seconds(
            self.product.device, operands.ours(), lambda: dense.a[0] @ dense.b[0]
        )
        rate, dense_rate = operands.flops / ours, dense.dense_flops / reference
        return Record(
            ours,
            rate=f"{rate / 1e12:.3g} TFLOP/s",
            reference=f"dense {dense_rate / 1e12:.3g} TFLOP/s",
            ratio=rate / dense_rate,
        )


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

    for (mode, density), floors in _FLOORS.items():
        for product, floor in zip(products(mode, density), floors, strict=True):
            yield AgainstDense(product, share_of_reference(floor))
    for product in products("sss", 0.1):
        yield AgainstDense(product, faster_than(BLKSPRS, 3))

    for (mode, density), floors in _FLOORS.items():
        for form, transposed in _OTHER_FORMS[mode]:
            for product, floor in zip(products(form, density), floors, strict=True):
                yield AgainstDense(
                    replace(product, transposed=transposed), share_of_reference(_OTHER_FORMS_SHARE * floor)
                )
    for kind in ("banded", "skewed"):
        for product in products("sdd", 0.1):
            yield AgainstDense(replace(product, grid_kind=kind))

    for tokens in (16, 64, 256):
        for product in products("dsd", 0.1, (1, tokens, side, side)):
            yield AgainstCopy(replace(product, transposed="b"), prefix=f"inference, {tokens} rows, ")
    heads, tokens = (2, 256) if setting.small else (32, 4096)
    for width in (64, 128):
        prefix = f"attention, inner size {width}, "
        for product in products("dds", 0.125, (heads, tokens, width, tokens)):
            yield AgainstCopy(replace(product, transposed="b"), prefix=prefix)
        for product in products("sdd", 0.125, (heads, tokens, tokens, width)):
            yield AgainstCopy(product, prefix=prefix)
