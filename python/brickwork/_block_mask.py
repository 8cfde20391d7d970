"""FlexAttention's BlockMask, to and from grids and bit masks.

A BlockMask lists full blocks, which keep every pair, and partial ones, in which its `mask_mod` decides.
Its module is imported late, as that loads the compiler.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from brickwork._checks import Shape, as_count, as_shape, check_same, check_type, padded_to
from brickwork._limits import as_block_size, check_grid_size, check_indices
from brickwork._mask_mod import PAIRS_PER_CALL, MaskMod, check_kept
from brickwork._mask_table import DROPPED, mask_table

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Pair = tuple[int, int]


def write(
    shape: Shape, size: int, kept: Tensor, masked: tuple[Tensor, Tensor] | None, new_size: int
) -> BlockMask:
    """`masked` holds the grid of the partly kept blocks among `kept`, and their bits."""
    from torch.nn.attention.flex_attention import BlockMask

    op = "to_block_mask"
    if len(shape) not in (2, 4):
        raise ValueError(f"{op}: the shape is {shape}, expected (queries, keys) or (B, H, queries, keys)")
    new_size = as_count(op, "block_size", new_size)
    check_grid_size(op, shape, new_size, kept.device)
    tokens, kept = (shape[-2], shape[-1]), _with_heads(kept)
    partial = torch.zeros_like(kept) if masked is None else _with_heads(masked[0])
    listed, full = _regrid(kept, kept & ~partial, tokens, (size, size), new_size)
    return BlockMask.from_kv_blocks(
        *_as_lists(listed & ~full),
        *_as_lists(full),
        BLOCK_SIZE=new_size,
        mask_mod=_lookup(size, kept, masked),
        seq_lengths=tokens,
    )


def read(op: str, mask: BlockMask, block_size: int | None) -> tuple[Shape, int, Tensor, Tensor, Tensor]:
    """The shape, the block size, the grids of listed and of masked blocks, and the bits of the latter."""
    from torch.nn.attention.flex_attention import BlockMask

    check_type(op, "mask", mask, BlockMask)
    shape = as_shape(op, "the shape of mask", mask.shape)
    height, width = as_shape(op, "BLOCK_SIZE", mask.BLOCK_SIZE)
    if len(shape) > 4 or min(height, width) < 1:
        raise ValueError(
            f"{op}: mask has shape {shape} and blocks of {(height, width)}, expected at most 4 dimensions "
            "and blocks that are not empty"
        )
    size = as_block_size(op, min(height, width) if block_size is None else block_size)
    shape, tokens = padded_to(shape, 4), (shape[-2], shape[-1])
    check_grid_size(op, shape, min(size, height, width), mask.kv_indices.device)
    grid_shape = (*shape[:2], -(-tokens[0] // height), -(-tokens[1] // width))
    partial = _as_grid(op, "kv", mask.kv_num_blocks, mask.kv_indices, grid_shape)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _as_grid(op, "full_kv", mask.full_kv_num_blocks, mask.full_kv_indices, grid_shape)

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        cell = (batch, head, query // height, key // width)
        return full[cell] | (
            partial[cell] & check_kept(op, "mask_mod", mask.mask_mod(batch, head, query, key))
        )

    listed, whole = _regrid(partial | full, full, tokens, (height, width), size)
    masked = listed & ~whole
    return shape, size, listed, masked, _evaluate(keeps, masked.nonzero(), tokens, size)


def _with_heads(grid: Tensor) -> Tensor:
    return grid.view(padded_to(tuple(grid.shape), 4))


def _as_lists(grid: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count, and its columns with the marked ones first."""
    columns = grid.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return grid.sum(-1, dtype=torch.int32).contiguous(), columns.int().contiguous()


def _as_grid(op: str, name: str, counts: Tensor, columns: Tensor, shape: Shape) -> Tensor:
    check_same(op, "shape", f"{name}_num_blocks", padded_to(tuple(counts.shape), 3), "the mask", shape[:3])
    check_same(op, "rows", f"{name}_indices", padded_to(tuple(columns.shape[:-1]), 3), "the mask", shape[:3])
    counts, columns = counts.reshape(shape[:3]), _with_heads(columns)
    room = columns.shape[-1]
    check_indices(op, f"entries of {name}_num_blocks", counts, room + 1)
    # Past its count, a row may hold anything.
    used = torch.arange(room, device=columns.device) < counts[..., None]
    batch, head, row, _ = used.nonzero().unbind(1)
    cols = columns[used]
    check_indices(op, f"entries of {name}_indices", cols, shape[3])
    grid = torch.zeros(shape, dtype=torch.bool, device=columns.device)
    grid[batch, head, row, cols.long()] = True
    return grid


def _regrid(some: Tensor, every: Tensor, tokens: Pair, sizes: Pair, new_size: int) -> tuple[Tensor, Tensor]:
    """At `new_size`: the blocks that overlap one of `some`, and those that overlap only ones of `every`."""
    gaps = ~every
    for axis, length, size in zip((2, 3), tokens, sizes, strict=True):
        if size != new_size:
            first = torch.arange(0, length, new_size, device=some.device)
            spans = first // size, ((first + new_size).clamp(max=length) - 1) // size
            some, gaps = _any_within(some, axis, *spans), _any_within(gaps, axis, *spans)
    return some, ~gaps


def _any_within(grid: Tensor, axis: int, first: Tensor, last: Tensor) -> Tensor:
    totals = grid.cumsum(axis, dtype=torch.int32)
    return grid.index_select(axis, first) | (
        totals.index_select(axis, last) > totals.index_select(axis, first)
    )


def _lookup(size: int, kept: Tensor, masked: tuple[Tensor, Tensor] | None) -> MaskMod:
    """Exact for every pair, as uncompiled FlexAttention ignores the lists of blocks."""
    batches, heads, rows, cols = kept.shape
    slots, masks = (x.flatten() for x in mask_table(size, kept, masked))
    table = None if masked is None else masks

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        cell = query // size * cols + key // size
        if batches > 1:
            cell = cell + batch * (heads * rows * cols)
        if heads > 1:
            cell = cell + head * (rows * cols)
        if table is None:
            return slots[cell] != DROPPED
        byte = table[(slots[cell].long() * size + query % size) * (size // 8) + key % size // 8]
        return (byte.int() >> (key % 8).int()) & 1 != 0

    return mask_mod


@torch.no_grad()
def _evaluate(keeps: MaskMod, cells: Tensor, tokens: Pair, size: int) -> Tensor:
    """The bit masks of the blocks at `cells`, which is `[blocks, 4]`."""
    from torch.nn.attention.flex_attention import create_mask

    bits = torch.empty(len(cells), size, size // 8, dtype=torch.uint8, device=cells.device)
    weights = 2 ** torch.arange(8, dtype=torch.uint8, device=cells.device)
    step = max(PAIRS_PER_CALL // size**2, 1)

    def evaluate(part: Tensor) -> Tensor:
        def in_block(block: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
            batch, head, row, col = part[block].unbind()
            # The padding of edge blocks repeats the last token, which captured tensors can be indexed with.
            query, key = (row * size + i).clamp(max=tokens[0] - 1), (col * size + j).clamp(max=tokens[1] - 1)
            return keeps(batch, head, query, key)

        return create_mask(in_block, len(part), 1, size, size, cells.device)[:, 0]

    for first in range(0, len(cells), step):
        pairs = evaluate(cells[first : first + step])
        bits[first : first + step] = (pairs.unflatten(2, (-1, 8)) * weights).sum(3, dtype=torch.uint8)
    return bits.flatten()
