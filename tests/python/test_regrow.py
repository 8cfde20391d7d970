"""Changing a layer's layout during training, against a dense layer with a mask."""

import copy

import pytest
import torch

import brickwork as bw
from reference import assert_exact, element_mask, random_grid

SHAPE = (70, 100)
OPTIMIZERS = {
    "SGD": (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), {}),
    "AdamW": (lambda p: torch.optim.AdamW(p, 0.01, amsgrad=True), {}),
    "fused Adam": (lambda p: torch.optim.Adam(p, 0.01, fused=True), {}),
    "Adagrad": (lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.5), {"sum": 0.5}),
    "Rprop": (lambda p: torch.optim.Rprop(p, 0.03), {"step_size": 0.03}),
}


def make_layer(device="cpu"):
    return bw.nn.SparseLinear(
        bw.Layout(random_grid(SHAPE, 16).to(device), 16, SHAPE), False, dtype=torch.float64
    )


def mask_of(layer):
    return element_mask(layer.layout.grid, 16, SHAPE)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_with_a_masked_dense_weight(device, name):
    make_optimizer, starts = OPTIMIZERS[name]
    layer = make_layer(device)
    dense = torch.nn.Parameter(layer.weight.to_dense().detach())
    ours, theirs = make_optimizer(layer.parameters()), make_optimizer([dense])
    changes = [
        lambda: layer.regrow(0.3, optimizer=ours),
        lambda: layer.prune(density=0.2, optimizer=ours),
        lambda: layer.relayout(layer.layout | make_layer(device).layout, optimizer=ours),
        lambda: layer.regrow(1, torch.randn(5, 7), optimizer=ours),
        lambda: None,
    ]
    for change in changes:
        for step in range(2):
            x, target = (torch.randn(9, n, dtype=torch.float64, device=device) for n in SHAPE[::-1])
            (layer(x) - target).square().mean().backward()
            (x @ (dense * mask_of(layer)).T - target).square().mean().backward()
            # The change comes between the backward pass and the step, so the gradient must move too.
            if step == 1:
                before = mask_of(layer)
                change()
                fresh = ~(before & mask_of(layer))
                for key, item in {
                    "weight": dense.detach(),
                    "grad": dense.grad,
                    **theirs.state[dense],
                }.items():
                    if item.shape == SHAPE:
                        item.masked_fill_(fresh, starts.get(key, 0))
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            torch.testing.assert_close(layer.weight.to_dense(), dense.detach(), rtol=1e-9, atol=1e-12)


def test_a_factored_state_moves_by_block():
    layer = make_layer()
    optimizer = torch.optim.Adafactor(layer.parameters())
    layer(torch.randn(9, 100, dtype=torch.float64)).square().sum().backward()
    optimizer.step()
    before, rows = layer.layout.grid, optimizer.state[layer.values]["row_var"].clone()
    layer.prune(density=0.2, optimizer=optimizer)
    assert_exact(optimizer.state[layer.values]["row_var"], rows[layer.layout.grid[before]])
    optimizer.step()


def test_the_weakest_blocks_give_way_to_the_best_absent_ones(device):
    grid = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 0]], dtype=torch.bool, device=device)
    layer = bw.nn.SparseLinear(bw.Layout(grid, 16))
    layer.values.detach().copy_(torch.tensor([3.0, 1, -4, 2])[:, None, None])
    layer.regrow(0.5, torch.tensor([[9, 9, 1], [9, 5, 2], [9, 3, 6]]))
    assert layer.layout.grid.int().tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert layer.values[:, 0, 0].tolist() == [3, -4, 0, 0]


def test_random_growth_follows_the_generator_and_keeps_the_count():
    layer = make_layer()
    first, same, other = (
        copy.deepcopy(layer).regrow(0.5, generator=torch.Generator().manual_seed(seed)).layout
        for seed in (1, 1, 2)
    )
    assert first == same != other
    assert (first.nnz, (first & ~layer.layout).nnz) == (layer.layout.nnz, round(layer.layout.nnz / 2))
    assert bw.nn.SparseLinear(bw.Layout.full(SHAPE, 16)).regrow(0.5).layout.density == 1


def with_flat_state(layer):
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.state[layer.values]["scales"] = torch.ones(7)
    return optimizer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer.regrow(1.5), "regrow: fraction is 1.5"),
        (lambda layer: layer.regrow(0.5, torch.ones(7, 5)), r"scores has shape \(7, 5\), expected \(5, 7\)"),
        (lambda layer: layer.relayout(bw.Layout.full((70, 96), 16)), r"layout has shape \(70, 96\)"),
        (lambda layer: layer.relayout(bw.Layout.full(SHAPE, 32)), "layout has block size 32, expected 16"),
        (
            lambda layer: layer.regrow(0.5, optimizer=torch.optim.SGD(make_layer().parameters())),
            "does not hold",
        ),
        (lambda layer: layer.regrow(0.5, optimizer=torch.optim.LBFGS(layer.parameters())), "is an LBFGS"),
        (
            lambda layer: layer.prune(density=0.1, optimizer=with_flat_state(layer)),
            "'scales' is not laid out",
        ),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    layer = make_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        call(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_pruning_a_model_keeps_what_is_shared_and_what_is_not_plain():
    twice, tied, embedding = torch.nn.Linear(32, 32), torch.nn.Linear(32, 40), torch.nn.Embedding(40, 32)
    tied.weight = embedding.weight
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.Sequential(embedding, twice, encoder, twice, tied).eval()
    tokens = torch.randint(40, (2, 9))
    with torch.no_grad():
        expected = model(tokens)
        layers = bw.nn.prune_model(model, 16, density=1, where=lambda name: name != "2.linear2")
        torch.testing.assert_close(model(tokens), expected)
    assert list(layers) == ["1", "2.linear1"]
    assert model[1] is model[3] is layers["1"]
    with pytest.raises(ValueError, match="prune_model: found no linear layer to prune inside Linear"):
        bw.nn.prune_model(tied, 16, density=0.5)
