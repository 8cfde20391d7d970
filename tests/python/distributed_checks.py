"""What each rank of test_distributed.py runs. Every rank also computes the one-process result, to compare."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import brickwork as bw
from attention_reference import TOLERANCES, Case, assert_near, kept_pairs

TOKENS = 150


def check_sharded(case, **options):
    """Against dense float64 attention over all tokens."""
    attend = bw.distributed.ShardedAttention(
        case.pattern, causal=case.options.get("causal", False), **options
    )
    (expected, _), sources = case.expected()
    incoming = torch.randn(expected.shape).to(case.dtype)
    wanted = [expected, *torch.autograd.grad(expected, sources, incoming.double())]
    local = [x.detach()[:, :, attend.tokens].clone() for x in case.leaves]
    if "lengths" in case.options:
        past_the_end = (
            torch.arange(TOKENS, device=case.device)[attend.tokens] >= case.options["lengths"][:, None]
        )
        local = [x.masked_fill(past_the_end[:, None, :, None], torch.nan) for x in local]
    out = attend(
        *(x.requires_grad_() for x in local), **{k: x for k, x in case.options.items() if k != "causal"}
    )
    grads = torch.autograd.grad(out, local, incoming[:, :, attend.tokens].to(case.device))
    for actual, whole in zip([out, *grads], wanted, strict=True):
        assert actual.dtype == case.dtype
        assert_near(actual, whole[:, :, attend.tokens], TOLERANCES[case.dtype])
    return attend


def sharded_attention(device, _folder):
    for dtype in (torch.float64, torch.bfloat16):
        for options in (
            {},
            {"causal": True, "scale": 0.2},
            {"causal": True, "lengths": [70, 149]},
            {"lengths": [0, 99]},
        ):
            case = Case(
                device, dtype, queries=TOKENS, keys=TOKENS, dim=32, value_dim=24, options=dict(options)
            )
            if "lengths" in options:
                case.options["lengths"] = torch.tensor(options["lengths"], device=device)
            window = bw.patterns.window(TOKENS, 16, 20, device=device)
            anchors = bw.patterns.global_tokens(TOKENS, 16, 3, device=device)
            for pattern in (case.layout(2, 4), case.ragged_pattern(1, 2), window | anchors):
                case.pattern = pattern
                check_sharded(case)


def uneven_shards_and_subgroups(device, _folder):
    ranks = dist.get_world_size()
    case = Case(device, torch.float64, queries=TOKENS, keys=TOKENS, options={"causal": True})
    case.pattern = case.ragged_pattern()
    sizes = [16] * (ranks - 1) + [TOKENS - 16 * (ranks - 1)]
    assert check_sharded(case, sizes=sizes).sizes == tuple(sizes)
    members = list(range(ranks))[-2:]
    group = dist.new_group(members)
    if dist.get_rank() in members:
        assert len(check_sharded(case, group=group).sizes) == len(members)


def only_visited_blocks_travel(device, _folder):
    window = bw.patterns.window(1600, 16, 17, device=device)
    attend = bw.distributed.ShardedAttention(window, causal=True)
    visited = kept_pairs(window).tril()[attend.tokens].any(0).nonzero()[:, 0]
    assert torch.equal(attend._key_positions.cpu(), visited)
    assert len(visited) <= attend.sizes[dist.get_rank()] + 16


class SelfAttention(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(x, x, x)


def bad_input(device, _folder):
    attend = bw.distributed.ShardedAttention(bw.patterns.causal(96, 16, device=device))
    own = torch.ones(1, 1, 96, 8, device=device)[:, :, attend.tokens]
    with pytest.raises(NotImplementedError, match="would lose the gradient"):
        torch.export.export(SelfAttention(attend), (own,))
    window, rank = bw.patterns.window(TOKENS, 16, 20, device=device), dist.get_rank()
    with pytest.raises(ValueError, match=r"sizes are \(149,\), expected"):
        bw.distributed.ShardedAttention(window, sizes=[149])
    with pytest.raises(ValueError, match="pattern has row count 32, expected 48"):
        bw.distributed.ShardedAttention(bw.Layout.full((32, 48), 16, device=device))
    with pytest.raises(ValueError, match=r"q has shape \(1, 1, 7, 8\), expected \[batch, heads, \d+, dim\]"):
        bw.distributed.ShardedAttention(window)(*torch.ones(3, 1, 1, 7, 8, device=device))
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="rank 1 has tokens, block size and sizes"):
            bw.distributed.ShardedAttention(bw.patterns.causal(100 + rank, 16, device=device))


def make_model():
    """Block counts that no number of ranks divides, and partly used blocks."""
    grid = torch.zeros(16, dtype=torch.bool).index_fill_(0, torch.randperm(16)[:7], True).view(4, 4)
    return torch.nn.Sequential(
        bw.nn.SparseLinear(bw.Layout(grid, 16, (56, 56))),
        bw.nn.SparseAttention(56, 2, bw.patterns.window(40, 16, 9), causal=True),
        bw.nn.DroplessMoE(56, 16, 4, 2, block_size=16),
    ).double()


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def train_beside(wrapped, model, twin, device):
    """`twin` takes the whole batch alone. The first layer swaps blocks on the way."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5, momentum=0.9) for m in (model, twin)]
    for step in range(4):
        x, scores = torch.randn(ranks, 2, 40, 56, dtype=torch.float64).to(device), torch.rand(4, 4)
        wrapped(x[rank]).square().mean().backward()
        twin(x.flatten(0, 1)).square().mean().backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=1e-9, atol=1e-13)
        for m, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            if step == 1:
                m[0].regrow(0.4, scores, optimizer=optimizer)
    torch.testing.assert_close({name: whole(x) for name, x in model.state_dict().items()}, twin.state_dict())


def ddp(device, _folder):
    torch.manual_seed(0)
    twin = make_model().to(device)
    torch.manual_seed(dist.get_rank())
    model = make_model().to(device)
    model[0].prune(density=(7 - dist.get_rank()) / 16)
    bw.distributed.broadcast_layouts(model)
    torch.manual_seed(0)
    train_beside(DistributedDataParallel(model, gradient_as_bucket_view=True), model, twin, device)


def shard(model, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp(device, _folder):
    # FSDP itself moves the model to the device.
    model = make_model()
    twin = copy.deepcopy(model).to(device)
    train_beside(shard(model, device), model, twin, device)
    with pytest.raises(ValueError, match="got 4 blocks for sharded values, expected the 7"):
        model[0].prune(density=0.25)


def fsdp_from_meta_and_checkpoints(device, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved = make_model()
    twin = copy.deepcopy(saved).to(device)
    dcp.save(get_model_state_dict(shard(saved, device)), checkpoint_id=folder / "checkpoint")

    model = shard(make_model().to("meta"), device).to_empty(device=device)
    assert model[0].layout != twin[0].layout
    model[0].reset_parameters()
    values, layout = whole(model[0].values), model[0].layout
    assert values.any()
    assert torch.equal(values, bw.relayout(bw.BlockTensor(values, layout), layout).values)

    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_model_state_dict(model, state)
    # Shards of different sizes have drawn different amounts.
    torch.manual_seed(0)
    train_beside(model, model, twin, device)


WITHOUT_FSDP = [sharded_attention, uneven_shards_and_subgroups, only_visited_blocks_travel, bad_input, ddp]
CHECKS = [*WITHOUT_FSDP, fsdp, fsdp_from_meta_and_checkpoints]


def main(folder, backend, device, rank, ranks, *names):
    torch.set_num_threads(1)
    folder, device = Path(folder), torch.empty(0, device=device).device
    dist.init_process_group(
        backend, (folder / "store").as_uri(), timedelta(seconds=120), world_size=int(ranks), rank=int(rank)
    )
    for name in names:
        torch.manual_seed(0)
        globals()[name](device, folder)
        (folder / f"{name}.{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # FSDP's mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)
