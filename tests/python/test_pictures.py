"""Plots, pictures in notebooks, and `python -m brickwork`."""

import io
import json
import os
import subprocess
import sys

import matplotlib
import pytest
import torch
from matplotlib import pyplot

import brickwork as bw
from reference import random_grid

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def levels_of(axes):
    """0 is absent, 1 partly kept and 2 kept."""
    return torch.tensor(axes.images[0].get_array().tolist())


def test_a_layout_shows_the_chosen_matrix_in_elements(device):
    grid = random_grid((3, 70, 100), 16)
    layout = bw.Layout(grid.to(device), 16, (70, 100)).expand(2, 3)
    assert torch.equal(levels_of(layout.plot()), 2 * grid[0])
    axes = pyplot.subplots()[1]
    assert layout.mT.plot(axes, index=(1, -1)) is axes
    assert torch.equal(levels_of(axes), 2 * grid[2].T)
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 70), (100, 0))
    assert tuple(axes.images[0].get_extent()) == (0, 80, 112, 0)
    assert axes.get_title() == f"[1, 2]: {grid[2].sum()} of 35 blocks of size 16"


def test_a_small_pattern_shows_every_pair(device):
    mask = torch.rand(2, 70, 100) < 0.5
    axes = bw.patterns.from_mask(mask.to(device), 32).plot(index=1)
    assert torch.equal(levels_of(axes), 2 * mask[1])
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("query", "key")


def test_a_long_pattern_keeps_its_thin_lines(device):
    ones = torch.ones(256, 256, dtype=torch.int64)
    assert torch.equal(
        levels_of(bw.patterns.causal(2**15, 128, device=device).plot()), ones.tril() + ones.tril(-1)
    )
    assert torch.equal(levels_of(bw.patterns.window(2**17, 128, 1, device=device).plot()), ones.diag().diag())


def test_bad_arguments_are_named():
    layout = bw.Layout.full((2, 16, 16), 16)
    for index in (2, (0, 0)):
        with pytest.raises(IndexError, match=r"Layout.plot: index is .* of the batch \(2,\)"):
            layout.plot(index=index)
    with pytest.raises(TypeError, match="ax is of type int"):
        layout.plot(1)
    with pytest.raises(ValueError, match="expected one with elements"):
        bw.Layout.full((0, 16), 16).plot()


def test_ipython_shows_a_picture_beside_the_text():
    formatter = pytest.importorskip("IPython.core.formatters").DisplayFormatter()
    inked = []
    for shown in (bw.Layout.full((256, 256), 16), bw.patterns.causal(256, 16)):
        bundle, _ = formatter.format(shown)
        assert bundle["text/plain"] == repr(shown)
        red, _, blue, _ = pyplot.imread(io.BytesIO(bundle["image/png"])).T
        inked.append((red - blue > 0.2).mean())
    assert inked[0] > 0.5
    assert inked[1] == pytest.approx(inked[0] / 2, rel=0.1)
    assert not pyplot.get_fignums()
    assert set(formatter.format(bw.Layout.full((0, 16), 16))[0]) == {"text/plain"}


def run_module(*arguments, kernels):
    command, variables = [sys.executable, "-m", "brickwork", *arguments], {"BRICKWORK_KERNELS": kernels}
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_module_prints_the_build_and_the_kernels_in_use(device):
    slowest = bw.info()[device.type]["available"][0]
    process = run_module(kernels=slowest)
    rows = {line[:13].strip(): line[13:] for line in process.stdout.splitlines()}
    assert rows["brickwork"].startswith(bw.__version__), process.stderr
    assert rows["PyTorch"] == torch.__version__
    assert rows["CPU kernels" if device.type == "cpu" else "GPU kernels"].startswith(f"{slowest} in use")
    if device.type == "cuda":
        assert rows["GPU 0"].startswith(torch.cuda.get_device_name(0))


def test_the_module_prints_json():
    assert (
        json.loads(run_module("--json", kernels=os.environ.get("BRICKWORK_KERNELS", "")).stdout) == bw.info()
    )
