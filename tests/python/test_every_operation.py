"""What reductions, broadcasts, rearrangements and indexed access must all do, whatever they compute."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

import brickwork as bw
from reference import RecordCalls, assert_exact, random_grid

# From a BlockTensor and what `make_inputs` gives beside it.
OPERATIONS = {
    "sum": lambda s, d: bw.sum(s, -1),
    "amax": lambda s, d: bw.amax(s.mT, -1).clamp(min=-9),
    "add": lambda s, d: s + bw.sum(s, -1, True),
    "mul": lambda s, d: bw.sum(s, -2, True) * s,
    "div": lambda s, d: s / (bw.sum(s * s, -1, True) + 1),
    "sub": lambda s, d: s - bw.sum(s, -2, True),
    "reflected sub": lambda s, d: s.to_dense()[0] - s,
    "reflected div": lambda s, d: bw.sum(s, -1, True) / (s * s + 1),
    "outer_add": lambda s, d: bw.outer_add(bw.sum(s, -1), bw.sum(s, -2), s.layout),
    "split": lambda s, d: bw.split(s, 2, out_layout=d.split),
    "merge": lambda s, d: bw.merge(s, 2, out_layout=d.merged),
    "repeat": lambda s, d: bw.repeat(s, 3, 1, 1, out_layout=d.repeated),
    "repeat_interleave": lambda s, d: bw.repeat_interleave(s, 3, out_layout=d.repeated),
    "relayout": lambda s, d: bw.relayout(s, d.coarse),
    "gather": lambda s, d: bw.gather(s, -1, d.index),
    "scatter sum": lambda s, d: bw.scatter(s, -1, bw.BlockTensor(d.index.values, s.layout), d.coarse),
    "scatter max": lambda s, d: bw.scatter(s, -1, bw.BlockTensor(d.index.values, s.layout), d.coarse, "max"),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def make_inputs(device, dtype=torch.float64, rows=70, cols=64):
    def layout(*shape, block_size=16):
        return bw.Layout(random_grid(shape, block_size).to(device), block_size, shape)

    own = layout(2, rows, cols)
    values = torch.randn(own.nnz, 16, 16, dtype=dtype, device=device)
    return values, SimpleNamespace(
        layout=own,
        index=bw.BlockTensor(torch.randint(cols, values.shape, device=device), own),
        split=layout(4, rows, cols // 2),
        merged=layout(1, rows, 2 * cols),
        repeated=layout(6, rows, cols),
        coarse=layout(2, rows, cols, block_size=32),
    )


def apply(name, values, given):
    result = OPERATIONS[name](bw.BlockTensor(values, given.layout), given)
    return result.values if isinstance(result, bw.BlockTensor) else result


def apply_all(values, given):
    return [apply(name, values, given) for name in OPERATIONS]


def with_gradients(function, values, given):
    leaf = values.detach().requires_grad_()
    results = function(leaf, given)
    incoming = [
        torch.arange(y.numel(), device=y.device).view(y.shape).remainder(5).to(y.dtype) for y in results
    ]
    return [y.detach() for y in results], torch.autograd.grad(results, leaf, incoming)


@each_operation
def test_second_derivatives(name):
    values, given = make_inputs("cpu")
    assert torch.autograd.gradgradcheck(
        lambda x: apply(name, x, given), values.requires_grad_(), fast_mode=True
    )


@each_operation
def test_forward_mode_raises(name):
    values, given = make_inputs("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        apply(name, forward_ad.make_dual(values, values), given)


@each_operation
def test_strided_misaligned_and_stride_0_views(device, name):
    values, given = make_inputs(device, torch.float16)

    def misaligned(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    def results(x, index, arrange):
        given.index = bw.BlockTensor(index, given.layout)
        result = apply(name, x.requires_grad_(), given)
        repeated = (torch.arange(result.shape[-1], device=device) % 3).half().expand(result.shape)
        return result, *torch.autograd.grad(result, x, arrange(repeated))

    # Small integers make sums independent of their order.
    values, index = values.round(), given.index.values
    expected = results(values.clone(), index, torch.Tensor.contiguous)
    for view in (misaligned, lambda x: x.mT.contiguous().mT):
        torch.testing.assert_close(results(view(values), view(index), lambda x: x), expected, rtol=0, atol=0)


def test_compiled_powers_keep_their_order(compiler):
    def function(s, exponent):
        return (s**exponent).values, (exponent**s).values

    values, given = make_inputs("cpu")
    inputs = bw.BlockTensor(values, given.layout), torch.tensor(3.0)
    torch.testing.assert_close(compiler[0](function)(*inputs), function(*inputs))


def test_compiling_at_changing_sizes(compiler):
    compile_whole, graphs = compiler
    compiled = compile_whole(apply_all)
    for rows, cols in ((70, 64), (100, 96), (120, 160)):
        inputs = make_inputs("cpu", rows=rows, cols=cols)
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(apply_all, *inputs))
    assert len(graphs) == 2


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_builders_are_right_across_graph_breaks():
    def function(values, given):
        s = bw.merge(bw.split(bw.BlockTensor(values, given.layout), 2), 4)
        return [bw.relayout(s, bw.Layout.from_values(s, 32)).values]

    torch.compiler.reset()
    inputs, compiled = make_inputs("cpu"), torch.compile(function, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_a_dispatch_mode_sees_operators_whose_fakes_agree():
    inputs = make_inputs("cpu")
    with RecordCalls() as mode:
        results = with_gradients(apply_all, *inputs)
    torch.testing.assert_close(results, with_gradients(apply_all, *inputs), rtol=0, atol=0)
    assert {operator.name() for operator, _ in mode.calls} == {
        f"brickwork::{name}" for name in ("copy", "reduce", "combine", "rearrange", "gather", "scatter")
    }
    for operator, arguments in mode.calls:
        torch.library.opcheck(operator, tuple(arguments), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_replays_on_new_inputs(gpu, deterministic):
    """Capture also fails if an operation or a builder waits for the device."""
    values, given = make_inputs(gpu)
    scores, sizes = torch.randn(4, 40, device=gpu), torch.tensor([20, 0, 5], device=gpu)

    def step():
        layouts = bw.Layout.topk(scores, 3, 16), bw.Layout.from_groups(sizes, 32, 16, capacity=96)
        split = bw.split(bw.BlockTensor(values, given.layout), 2)
        return with_gradients(apply_all, values, given), split.to_dense(), [layout.grid for layout in layouts]

    torch.use_deterministic_algorithms(deterministic)
    try:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        side.synchronize()
        with torch.cuda.graph(graph):
            captured = step()
        values.normal_(), scores.normal_(), sizes.add_(16), given.index.values.random_(64)
        graph.replay()
        torch.testing.assert_close(captured, step())
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_captured_index_out_of_range_reads_0(gpu):
    values, given = make_inputs(gpu)
    apply("gather", values, given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = apply("gather", values, given)
    given.index.values.fill_(64)
    graph.replay()
    assert_exact(captured, torch.zeros_like(values))
