"""The example and the benchmark run, and their own checks can fail. Nothing here depends on a timing."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.checks import verify
from benchmarks.peer_process import time_peer
from benchmarks.row import Setting

ROOT = Path(__file__).parents[2]

EDITABLE_INSTALL = """
import sys
from importlib.util import spec_from_file_location

class Redirect:
    def find_spec(name, path, target=None):
        return spec_from_file_location(name, __file__) if name.startswith("blksprs") else None

sys.meta_path.insert(0, Redirect)
"""


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_the_example_learns_and_agrees_with_its_dense_twin(device):
    process = run(
        "examples/train_lm.py",
        "--device",
        device.type,
        "--steps",
        15,
        "--text",
        ROOT / "examples/train_lm.py",
    )
    assert process.returncode == 0, process.stderr
    first = float(re.search(r"step +1: loss (\S+)", process.stdout)[1])
    sparse, dense = map(float, re.findall(r"^(?:brickwork|dense twin) +(\S+)", process.stdout, re.MULTILINE))
    assert sparse < first - 1.5
    # The losses are printed to three places.
    assert sparse == pytest.approx(dense, abs=0.0015)


def test_the_benchmark_writes_its_rows_and_reuses_peers(tmp_path):
    common = ["-m", "benchmarks", "--small", "--device", "cpu", "--suites", "matmul", "memory", "cpu-matmul"]
    common += ["cpu-movement", "overheads", "--rows", "block 32|drop-in"]
    first = run(*common, "--peers", "torch-bsr", "--output", tmp_path / "first")
    assert first.returncode == 0, first.stdout + first.stderr
    second = run(*common, "--reuse-peers", tmp_path / "first.json", "--output", tmp_path / "second")
    assert second.returncode == 0, second.stdout + second.stderr
    key = "cpu-matmul: float32, sparse x dense, random p 0.1, block 32"
    timed, reused = (
        json.loads((tmp_path / f"{name}.json").read_text())["rows"][key] for name in ("first", "second")
    )
    assert isinstance(timed["peers"]["torch-bsr"], float)
    assert reused["peers"] == timed["peers"]
    assert "| softmax backward, bfloat16, block 32 |" in (tmp_path / "second.md").read_text()


def test_the_peer_process_prefers_its_folder_to_an_editable_install(tmp_path, monkeypatch):
    peer, site = tmp_path / "peer", tmp_path / "site"
    for path, text in {
        peer / "blksprs/__init__.py": "from blksprs.ops import only_in_the_peer",
        peer / "blksprs/ops.py": "only_in_the_peer = True",
        peer / "blksprs-9.9.dist-info/METADATA": "Name: blksprs\nVersion: 9.9\n",
        site / "sitecustomize.py": EDITABLE_INSTALL,
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(site)
    messages = time_peer("blksprs", [], Setting(torch.device("cpu"), small=True), peer, 600)
    assert list(messages) == [{"version": "9.9"}]


def test_the_benchmark_notices_one_missing_pair_of_blocks():
    a, b = torch.randn(64, 8192), torch.randn(8192, 64)
    product = a @ b
    verify(product.bfloat16(), product)
    wrong = product.clone()
    wrong[:16, :16] -= a[:16, :16] @ b[:16, :16]
    with pytest.raises(AssertionError, match="elements are wrong"):
        verify(wrong.bfloat16(), product)
