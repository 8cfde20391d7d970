"""Calls of the three forms of attention, beside their dense float64 results."""

import torch

import blksprs as bs
from attention_reference import TOLERANCES, assert_near
from dropin.calls import Call, bare
from reference import masked_softmax

NAMES = [
    *(f"flash_attention/{variant}" for variant in ("plain", "narrow", "mask", "bias", "lengths", "all")),
    "flash_attention_relative_embedding/plain",
    "flash_attention_relative_embedding/all",
    "flash_attention_relative_embeddings/plain",
    "flash_attention_relative_embeddings/all",
]
BOUNDS = [(-3, 4), (0, 0), (-9, -2)]


class AttentionCall(Call):
    """The cache is not the last parameter here, so all that is optional goes by keyword."""

    def run(self, layout_cache=None, **keywords):
        required = 8 if self.function is bs.ops.flash_attention else 12 + ("relation_min" in self.arguments)
        pairs = list(self.arguments.items())
        keywords |= dict(pairs[required:]) | ({} if layout_cache is None else {"layout_cache": layout_cache})
        return self.function(*(value for _, value in pairs[:required]), **keywords)

    def _compare(self, actual, expected):
        assert_near(bare(actual), expected, TOLERANCES[actual.dtype])


def relative_terms(make, name, is_partly_valid, q, keys):
    """The arguments, and what they add to the scores."""
    batch, queries, dim = q.shape
    bounds = BOUNDS if name.endswith("embeddings") else BOUNDS[:1]
    rows = [highest - lowest + 1 for lowest, highest in bounds]
    embeddings, table = make.dense(batch, sum(rows), dim, unit=1 / 16)
    relations = [torch.randint(12, (len(bounds), batch, tokens)) for tokens in (queries, keys)]
    is_partly_valid &= len(bounds) > 1
    validity = [torch.rand(x.shape) < (0.7 if is_partly_valid else 1) for x in relations]
    scores = 0
    for r, ((lowest, highest), own) in enumerate(zip(bounds, table.split(rows, 1), strict=True)):
        row = (relations[0][r, :, :, None] - relations[1][r, :, None]).clamp(lowest, highest) - lowest
        scores = scores + (q @ own.mT).gather(2, row) * validity[0][r, :, :, None] * validity[1][r, :, None]

    sides = ("query", "key")
    arguments = {
        f"{side}_relations": (x if len(bounds) > 1 else x[0]).to(make.device)
        for side, x in zip(sides, relations, strict=True)
    }
    if len(bounds) == 1:
        lowest, highest = bounds[0]
        return arguments | {
            "relative_embedding": embeddings,
            "relation_min": lowest,
            "relation_max": highest,
        }, scores
    arguments |= {"relative_embeddings": embeddings, "relation_bounds": bounds}
    if is_partly_valid:
        arguments |= {
            f"{side}_relation_validity": x.to(make.device) for side, x in zip(sides, validity, strict=True)
        }
    return arguments, scores


def attention(make, name, variant):
    """In "narrow", q, k, v and the result are one full column of blocks."""
    batch, rows, cols = make.grid_shape
    has_lengths = variant in ("lengths", "all")
    cols = rows if has_lengths else cols
    scores_grid = make.grid(batch, rows, cols)
    if variant == "narrow":
        grids = [torch.ones(batch, count, 1, dtype=torch.bool) for count in (rows, cols, cols, rows)]
    else:
        shapes = (rows, 2), (cols, 2), (cols, 3), (rows, 3)
        grids = [torch.rand(batch, *shape) < 1.3 * make.density for shape in shapes]
    arguments, dense = {}, []
    for role, grid, unit in zip("qkv", grids, (1 / 2, 1 / 2, 1 / 4), strict=False):
        arguments[role], source = make.sparse(grid, unit)
        arguments[f"sparsity_layout_{role}"] = make.layout(grid)
        dense.append(source)
    q, k, v = dense
    arguments |= {"attention_layout": make.layout(scores_grid), "sparsity_block_size": make.size}
    scores, permitted = q @ k.mT * (0.125 if variant == "all" else q.shape[2] ** -0.5), make.mask(scores_grid)

    if name != "flash_attention":
        more, added = relative_terms(make, name, variant == "all", q, k.shape[1])
        arguments, scores = arguments | more, scores + added
    elif variant in ("bias", "all"):
        grid = torch.rand(scores_grid.shape) < make.density
        bias, added = make.sparse(grid, 1 / 2)
        arguments |= {"attention_bias": bias, "sparsity_layout_bias": make.layout(grid)}
        scores = scores + added
    if variant in ("mask", "all"):
        grid = torch.rand(scores_grid.shape) < make.density
        excluded = torch.rand(scores.shape) < 0.5
        mask = make.blocks(excluded, grid).to(make.device, torch.bool if variant == "all" else make.dtype)
        arguments |= {"attention_mask": mask, "sparsity_layout_mask": make.layout(grid)}
        permitted = permitted & ~(excluded & make.mask(grid))
    if has_lengths:
        tokens = torch.arange(q.shape[1])
        lengths = torch.randint(len(tokens) // 2, len(tokens) + 1, (batch,))
        arguments["causal_lengths"] = lengths.to(make.device)
        permitted = permitted & (tokens <= tokens[:, None]) & (tokens[:, None] < lengths[:, None, None])
    if variant == "all":
        arguments["scale"] = 0.125
    # Always given, since its default was another in 2.3 to 2.5.
    arguments["sparsity_layout_o"] = make.layout(grids[3])
    expected = masked_softmax(scores, permitted) @ v
    return AttentionCall(make, getattr(bs.ops, name), arguments, expected, grids[3])
