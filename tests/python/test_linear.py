import copy
import io

import pytest
import torch
import torch.nn.functional as F

import brickwork as bw
from reference import assert_exact, blocks_of, dense_matrix, element_mask, integers, random_grid


def make_layer(device="cpu", density=0.5, block_size=16, bias=True):
    grid = random_grid((70, 100), block_size, density)
    return bw.nn.SparseLinear(bw.Layout(grid.to(device), block_size, (70, 100)), bias)


def graded_blocks(ranks):
    """A matrix whose 16 x 16 blocks have norms in the order of `ranks`, with mixed signs."""
    signs = torch.randint(0, 2, (*ranks.shape[:-2], ranks.shape[-2] * 16, ranks.shape[-1] * 16)) * 2.0 - 1
    return element_mask(ranks + 1, 16, signs.shape) * signs


def test_prune_keeps_the_strongest_blocks_of_each_matrix(device):
    ranks = torch.stack([torch.randperm(12), torch.randperm(12)]).view(2, 3, 4)
    weight = dense_matrix(graded_blocks(ranks).double(), torch.bfloat16, device)
    for density, count in ((0, 0), (0.25, 3), (0.4, 5), (1, 12)):
        pruned = bw.prune(weight.leaf, 16, density=density)
        assert_exact(pruned.layout.grid, ranks >= 12 - count)
        assert_exact(pruned.values, blocks_of(weight.source, ranks >= 12 - count, 16))
    quarter = bw.prune(weight.leaf, 16, density=0.25)
    assert bw.prune(quarter, 16, density=0.5).layout == quarter.layout
    quarter.values.sum().backward()
    assert_exact(weight.leaf.grad, element_mask(ranks >= 9, 16, weight.leaf.shape))


def test_prune_ignores_padding_and_breaks_ties_in_order(device):
    values = torch.full((3, 16, 16), torch.nan, device=device)
    values[:2], values[2, :, :4] = 1, 1
    s = bw.BlockTensor(values, bw.Layout.full((16, 36), 16, device=device))
    assert bw.prune(s, 16, density=1 / 3).layout.grid.tolist() == [[True, False, False]]


@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 3, 4)], ids=str)
def test_values_and_gradients(device, batch):
    layer = make_layer(device)
    grid = layer.layout.grid.cpu()
    weight, bias = integers(70, 100).requires_grad_(), integers(70).requires_grad_()
    with torch.no_grad():
        layer.values.copy_(blocks_of(weight, grid, 16, torch.nan))
        layer.bias.copy_(bias)
    x, grad = dense_matrix(integers(*batch, 100), torch.float32, device), integers(*batch, 70)
    result, expected = layer(x.leaf), F.linear(x.source, weight * element_mask(grid, 16, weight.shape), bias)
    assert_exact(result, expected)
    result.backward(grad.to(result))
    expected.backward(grad)
    assert_exact(x.leaf.grad, x.source.grad)
    assert_exact(layer.values.grad, blocks_of(weight.grad, grid, 16))
    assert_exact(layer.bias.grad, bias.grad)


def test_initial_weights_have_the_scale_of_the_stored_fan_in():
    layer = bw.nn.SparseLinear(bw.Layout.random((500, 1000), 16, 0.25))
    assert layer(torch.randn(256, 1000)).std().item() == pytest.approx(3**-0.5, rel=0.05)
    assert_exact(layer.values, bw.to_sparse(layer.weight.to_dense(), layer.layout).values)


@pytest.mark.parametrize("bias", [False, True])
def test_from_dense(device, bias):
    linear = torch.nn.Linear(100, 70, bias, device, torch.float64).eval().requires_grad_(False)
    x = torch.randn(5, 100, dtype=torch.float64, device=device)
    torch.testing.assert_close(bw.nn.SparseLinear.from_dense(linear, 16, density=1)(x), linear(x))
    layer = bw.nn.SparseLinear.from_dense(linear, 16, density=0.2)
    assert (layer.layout.nnz, layer.training, layer.values.requires_grad) == (7, False, False)
    assert_exact(layer.weight.to_dense(), bw.prune(linear.weight, 16, density=0.2).to_dense())


def test_training_goes_on_after_pruning(device):
    layer, x = make_layer(device, density=1), torch.randn(32, 100, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    expected = bw.prune(layer.weight, 16, density=0.2).to_dense()
    living_graph = layer(x).sum()
    living_graph.backward()
    assert_exact(layer.prune(density=0.2).weight.to_dense(), expected)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(layer(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > losses[1] > losses[2]
    assert not torch.equal(layer.weight.to_dense(), expected)


def test_autocast(device):
    layer, x = make_layer(device), torch.randn(8, 100, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(x)
    assert result.dtype == torch.bfloat16
    assert_exact(result, copy.deepcopy(layer).bfloat16()(x.bfloat16()))
    result.sum().backward()
    assert layer.values.grad.dtype == layer.bias.grad.dtype == torch.float32


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("block_size", [16, 32])
def test_a_state_dict_loads_into_another_layout(device, block_size):
    source, target = (
        torch.nn.Sequential(make_layer()),
        torch.nn.Sequential(make_layer(device, 0.2, block_size)),
    )
    state, parameter = saved_and_loaded(source.state_dict()), target[0].values
    target.load_state_dict(state)
    assert list(state) == ["0.values", "0.bias", "0.grid"]
    assert target[0].values is parameter
    assert target[0].layout == source[0].layout.to(device)
    x = torch.randn(8, 100, device=device)
    assert_exact(target(x), source.to(device)(x))


def test_an_inconsistent_state_dict_changes_nothing():
    layer, state = make_layer(), make_layer(density=0.1).state_dict()
    layout, values = layer.layout, layer.values.detach().clone()
    for change, message in (
        ({"values": state["values"][1:]}, "values has shape"),
        ({"grid": state["grid"][1:]}, r"shape is \(70, 100\)"),
        ({"grid": state["grid"].float()}, "grid has dtype float32"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state | change)
    assert layer.layout is layout
    assert_exact(layer.values, values)
    with pytest.raises(RuntimeError, match=r'Missing key.*"grid"'):
        layer.load_state_dict(dict(layer.named_parameters()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_outlives_the_original(device, duplicate):
    layer, x = make_layer(device), torch.randn(8, 100, device=device)
    expected = layer(x).detach()
    layer = duplicate(layer)
    assert_exact(layer(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_the_layout_never_goes_to_meta(device, assign):
    source = make_layer(device)
    with torch.device("meta"):
        layer = bw.nn.SparseLinear(bw.Layout.random((70, 100), 16, 0.5))
        assert layer(torch.empty(8, 100)).shape == (8, 70)
    assert (layer.values.is_meta, layer.layout.device.type) == (True, "cpu")
    assert copy.deepcopy(source).to("meta").layout.device == device
    if not assign:
        assert layer.to_empty(device=device).layout.device == device
    layer.load_state_dict(source.state_dict(), assign=assign)
    x = torch.randn(8, 100, device=device)
    assert_exact(layer(x), source(x))
