"""Import paths, start-up, the compiler and the benchmark plot."""

import importlib

import pytest
import torch

import blksprs as bs
from blksprs.utils.benchmarking import benchmark
from dropin.calls import Inputs, bare
from dropin.cases import CASES
from reference import run_python

MODULES = {
    "ops.conversion": "to_sparse to_dense to_blksprs from_blksprs adapt_layout is_row_striped_layout",
    "ops.distribution": "gather scatter scatter_reduce",
    "ops.flash_attention": "flash_attention flash_attention_build_layout_cache flash_attention_warm_up",
    "ops.relative_flash_attention": "flash_attention_relative_embedding flash_attention_relative_embeddings",
    "ops.matmul": "matmul",
    "ops.softmax": "softmax softmax_fused",
    "ops.transpose": "transpose",
    "ops.repeat": "repeat repeat_interleave",
    "ops.partitioning": "split merge",
    "ops.misc.row_wise": "row_wise_sum row_wise_max row_wise_add row_wise_sub",
    "ops.misc.broadcast_ops": "broadcast_add broadcast_sub",
    "layouting.sparsity_layout": "build_sparsity_layout build_sparsity_layout_matmul",
    "layouting.distribution_layout": "build_distribution_layout",
    "layouting.causal": "build_causal_self_attention_layout build_causal_window_self_attention_mask",
    "utils.tools": "do_shape_blocksparse undo_shape_blocksparse",
    "utils.processing": "apply_torch_linear apply_torch_dropout",
    "utils.validation": "disable_validation enable_validation disable_contiguous enable_contiguous",
}


@pytest.mark.parametrize("path", MODULES)
def test_a_function_is_in_its_module_and_in_the_package_above(path):
    module = importlib.import_module(f"blksprs.{path}")
    package = importlib.import_module(module.__package__)
    for name in MODULES[path].split():
        assert getattr(package, name) is getattr(module, name)


def test_the_top_level():
    assert bs.__version__ == "2.6.0"
    assert importlib.import_module("blksprs.utils.blksprs_tensor").BlksprsTensor is bs.BlksprsTensor


START_UP = """
import sys, torch, blksprs as bs, blksprs.utils.benchmarking
bs.ops.to_sparse(torch.ones(1, 16, 16), torch.ones(1, 1, 1), 16)
assert not torch.cuda.is_initialized() and not {"torch._dynamo", "matplotlib"} & set(sys.modules)
"""


def test_importing_and_calling_leave_dynamo_alone():
    process = run_python(START_UP, BLKSPRS_AUTOTUNE="anything")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", {name.split("/")[0]: name for name in CASES}.values())
def test_every_function_runs_between_compiled_graphs(name):
    torch.compiler.reset()
    call = CASES[name](Inputs())
    call.check(torch.compile(lambda: call.function(**call.arguments), backend="aot_eager")())


def test_a_compiled_model_with_caches_and_changing_layouts():
    def model(x, grid, cache):
        sparse = bs.ops.to_sparse(x.sin(), grid, 16) * 2
        transposed, transposed_grid = bs.ops.transpose(sparse, grid, 16)
        scores = bs.ops.matmul(sparse.relu(), grid, transposed, transposed_grid, grid, 16, cache)
        weights = bs.ops.softmax(bs.BlksprsTensor.wrap(scores / 4), grid, 16)
        return bs.ops.to_dense(weights, grid, 16).square()

    torch.compiler.reset()
    compiled, cache = torch.compile(model, backend="aot_eager"), {}
    for _ in range(3):
        x, grid = torch.randn(2, 64, 64, requires_grad=True), Inputs().grid(2, 4, 4)
        results = [function(x, grid, cache) for function in (compiled, model)]
        torch.testing.assert_close(*([bare(y), *torch.autograd.grad(y.sum(), x)] for y in results))


def test_benchmark_checks_lengths_first():
    with pytest.raises(ValueError, match="Matrix sizes and sparsity block sizes"):
        benchmark(["a"], None, [16, 32], [16], print)
    with pytest.raises(ValueError, match="Method labels and benchmark functions"):
        benchmark(["a", "b"], None, [16], [16], print)


@pytest.mark.parametrize("hints", [(), ([4, 8],)], ids=["current", "with tile hints"])
def test_benchmark_plots_a_line_for_each_function(hints, monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    pyplot, shown, generated, seen = importlib.import_module("matplotlib.pyplot"), [], [], set()
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gca()))

    def generate(*arguments):
        generated.append(arguments)
        return {"size": arguments[0]}

    functions = [lambda size, label=label: seen.add((label, size)) for label in "ab"]
    assert benchmark(["a", "b"], generate, [32, 64], [16, 32], *hints, *functions, y_lim_top=3) is None
    (axes,) = shown
    pyplot.close(axes.figure)
    assert generated == list(zip([32, 64], [16, 32], *hints, strict=True))
    assert seen == {(label, size) for label in "ab" for size in (32, 64)}
    assert [(line.get_label(), list(line.get_xdata())) for line in axes.lines] == [
        ("a", [32, 64]),
        ("b", [32, 64]),
    ]
    assert (len(axes.collections), axes.get_ylim()[1]) == (2, 3)
