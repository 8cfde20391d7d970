"""Fused attention with learned relative-position terms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blksprs import _checks
from blksprs._attention import Terms, attend, read_integers
from blksprs._cache import LayoutCache
from blksprs._checks import FLOATS
from blksprs._entry import attention_operation
from blksprs._operands import check_alike, read_data
from blksprs._tensor import BlksprsTensor, plain
from brickwork._autocast import autocast

_MAX_TERMS = 8


@attention_operation
def flash_attention_relative_embedding(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embedding: Tensor,
    relation_min: int,
    relation_max: int,
    *,
    key_relations_are_unique: bool = False,
    causal_lengths: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: LayoutCache | None = None,
    sparsity_layout_o: Tensor | None = None,
    key_relations_repeat: Any = None,
    score_precalculation: str = "referenced_blocks",
) -> BlksprsTensor:
    """`flash_attention_relative_embeddings` with one term, whose relations are `[batch, tokens]`."""
    return flash_attention_relative_embeddings(
        q,
        sparsity_layout_q,
        k,
        sparsity_layout_k,
        v,
        sparsity_layout_v,
        attention_layout,
        sparsity_block_size,
        _of_one_term(query_relations, "query_relations"),
        _of_one_term(key_relations, "key_relations"),
        relative_embedding,
        ((relation_min, relation_max),),
        key_relations_are_unique=(key_relations_are_unique,),
        causal_lengths=causal_lengths,
        scale=scale,
        attention_mask=attention_mask,
        sparsity_layout_mask=sparsity_layout_mask,
        layout_cache=layout_cache,
        sparsity_layout_o=sparsity_layout_o,
    )


@attention_operation
def flash_attention_relative_embeddings(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embeddings: Tensor,
    relation_bounds: Sequence[tuple[int, int]],
    *,
    key_relations_are_unique: Sequence[bool] | None = None,
    causal_lengths: Tensor | None = None,
    query_relation_validity: Tensor | None = None,
    key_relation_validity: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: LayoutCache | None = None,
    sparsity_layout_o: Tensor | None = None,
    key_relations_repeat: Any = None,
    score_precalculation: str = "referenced_blocks",
) -> BlksprsTensor:
    """`flash_attention` with up to 8 terms in place of a bias.

    A term adds, unscaled, the product of a query and the embedding of `query_relation - key_relation`,
    clamped to the term's bounds, where both are valid. Relations and validity are `[terms, batch, tokens]`,
    and the embeddings `[batch, rows, dim]`, one term after another. The hints `key_relations_are_unique`,
    `key_relations_repeat` and `score_precalculation` have no effect.
    """
    bounds = _read_bounds(relation_bounds)
    if key_relations_are_unique is not None:
        _check_hints(key_relations_are_unique, len(bounds))
    per_token = {
        "query_relations": read_integers(query_relations, "query_relations"),
        "key_relations": read_integers(key_relations, "key_relations"),
    }
    if (query_relation_validity is None) != (key_relation_validity is None):
        raise ValueError("query_relation_validity and key_relation_validity must be provided together")
    validities = {
        "query_relation_validity": query_relation_validity,
        "key_relation_validity": key_relation_validity,
    }
    per_token |= {name: _read_validity(x, name) for name, x in validities.items() if x is not None}
    grids = {
        "attention": attention_layout,
        "q": sparsity_layout_q,
        "k": sparsity_layout_k,
        "v": sparsity_layout_v,
        "o": sparsity_layout_o,
        "mask": sparsity_layout_mask,
    }
    return attend(
        q,
        k,
        v,
        grids,
        sparsity_block_size,
        layout_cache,
        scale=scale,
        mask=attention_mask,
        lengths=causal_lengths,
        read_terms=partial(_terms, autocast(read_data(relative_embeddings, FLOATS)), per_token, bounds),
    )


def _of_one_term(given: Tensor, name: str) -> Tensor:
    relations = read_integers(given, name)
    if relations.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, got shape {tuple(relations.shape)}")
    return relations[None]


def _as_sequence(value: object, name: str) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, (str, bytes)):
        raise TypeError(f"{name} must be a sequence, got {type(value).__name__}")
    return value


def _read_bounds(given: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    if not 1 <= len(_as_sequence(given, "relation_bounds")) <= _MAX_TERMS:
        raise ValueError(f"relation_bounds must hold between 1 and {_MAX_TERMS} pairs, got {len(given)}")
    bounds = []
    for pair in given:
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ValueError(f"Each relation bound must be a pair (minimum, maximum), got {pair!r}")
        lowest, highest = (_checks.as_integer(bound, "A relation bound") for bound in pair)
        if not -(2**63) <= lowest <= highest < 2**63:
            raise ValueError(f"Relation bounds must fit int64 with the minimum first, got {pair!r}")
        bounds.append((lowest, highest))
    return bounds


def _check_hints(hints: Sequence[bool], count: int) -> None:
    name = "key_relations_are_unique"
    if len(_as_sequence(hints, name)) != count:
        raise ValueError(f"{name} must hold one value for each of the {count} relations, got {len(hints)}")
    if not all(isinstance(hint, bool) for hint in hints):
        raise TypeError(f"{name} must hold only bool values, got {hints!r}")


def _read_validity(given: Tensor, name: str) -> Tensor:
    validity = plain(given)
    if validity.dtype != torch.bool:
        raise TypeError(f"{name} must have dtype bool, got {validity.dtype}")
    return validity


def _terms(
    embeddings: Tensor, per_token: dict[str, Tensor], bounds: list[tuple[int, int]], q: Tensor, k: Tensor
) -> Terms:
    batch, _, queries, dim = q.shape
    sizes = [highest - lowest + 1 for lowest, highest in bounds]
    check_alike(q, embeddings)
    _checks.check_shape(embeddings.shape, (batch, sum(sizes), dim), "Relative embeddings")
    _checks.check_on_device(per_token.values(), q.device)
    for name, tensor in per_token.items():
        tokens = queries if name.startswith("query") else k.shape[2]
        _checks.check_shape(tensor.shape, (len(bounds), batch, tokens), name)

    indices: list[Tensor | None] = []
    for of_term in zip(*(tensor[:, :, None].unbind() for tensor in per_token.values()), strict=True):
        indices += (*of_term, None, None)[:4]
    tables = embeddings[:, None].split(sizes, 2) if len(sizes) > 1 else (embeddings[:, None],)
    return Terms(tables, indices, sum(bounds, ()))
