"""Layouts and patterns as arguments of torch.library operators, which take only tensors and numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

from brickwork._layout import Layout
from brickwork._pattern import Pattern


class Schema:
    """A signature such as "softmax(Tensor values, Layout layout, Pattern? pattern) -> Tensor"."""

    def __init__(self, signature: str) -> None:
        head, outputs = signature.split(" -> ")
        self.name, parameters = head.removesuffix(")").split("(", 1)
        typed = [parameter.split() for parameter in parameters.split(",")]
        self.names = tuple(name for _, name in typed)
        self._types = tuple(kind.removesuffix("?") for kind, _ in typed)
        flat = ", ".join(_declare(kind, name) for kind, name in typed)
        self.flat_signature = f"{self.name}({flat}) -> {outputs}"

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for kind, argument in zip(self._types, arguments, strict=True):
            if kind == "Layout":
                flat.extend(_flatten_layout(argument))
            elif kind == "Pattern":
                flat.extend(_flatten_pattern(argument))
            else:
                flat.append(argument)
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        items = iter(flat)
        return [_READERS.get(kind, next)(items) for kind in self._types]


def _declare(kind: str, name: str) -> str:
    if kind.startswith("Layout"):
        return f"Tensor? {name}_masks, Tensor? {name}_entries, SymInt[] {name}_sizes"
    if kind.startswith("Pattern"):
        return f"{_declare('Layout', name)}, {_declare('Layout', name + '_partial')}, Tensor? {name}_bits"
    return f"{kind} {name}"


def _flatten_layout(layout: Layout | None) -> list[Any]:
    if layout is None:
        return [None, None, []]
    sizes = [layout._block_size, int(layout._swapped), *layout._source_batch, *layout._shape]
    return [layout._masks, layout._entries, sizes]


def _flatten_pattern(pattern: Pattern | None) -> list[Any]:
    if pattern is None:
        return [*_flatten_layout(None), *_flatten_layout(None), None]
    return [*_flatten_layout(pattern._layout), *_flatten_layout(pattern._partial), pattern._bits]


def _read_layout(items: Iterator[Any]) -> Layout | None:
    masks, entries, sizes = next(items), next(items), next(items)
    if masks is None:
        return None
    block_size, swapped, *shapes = sizes
    batch_rank = len(shapes) // 2 - 1
    source_batch, shape = tuple(shapes[:batch_rank]), tuple(shapes[batch_rank:])
    return Layout._from_parts((masks, entries, shape, block_size, source_batch, bool(swapped)))


def _read_pattern(items: Iterator[Any]) -> Pattern | None:
    layout, partial, bits = _read_layout(items), _read_layout(items), next(items)
    return None if layout is None or partial is None else Pattern._join(layout, partial, bits)


_READERS: dict[str, Any] = {"Layout": _read_layout, "Pattern": _read_pattern}
