"""The benchmark's attention rows and training jobs compute the right thing, and their checks can fail."""

import pytest
import torch

import brickwork as bw
from benchmarks.attention import Heads
from benchmarks.jobs.base import DROP_IN, OURS, check
from benchmarks.row import LOOP, Setting
from benchmarks.suites import rows_of

SETTING = Setting(torch.device("cpu"), small=True)
ROWS = rows_of(["attention", "cpu-attention", "jobs"], SETTING)


@pytest.mark.parametrize(
    "key",
    [
        "attention: drop-in, random, forward + backward, block 32",
        "attention: 4 heads to a key head, random, forward + backward, block 32",
        "attention: causal, window, forward, block 64",
        "attention: exact window, forward + backward, block 64",
        "attention: 1 query, cache, forward, block 16",
    ],
)
def test_an_attention_row_passes_its_check(key):
    assert ROWS[key].measure().ratio > 0


def test_the_check_of_attention_notices_one_missing_block(monkeypatch):
    heads = Heads(ROWS["attention: window, forward, block 16"].workload)
    grid = heads.grid.clone()
    grid[..., -1, 0] = False
    attention = bw.attention
    monkeypatch.setattr(bw, "attention", lambda q, k, v, _, causal: attention(q, k, v, bw.Layout(grid, 16)))
    with pytest.raises(AssertionError, match="1 of 32 groups of rows are wrong"):
        heads.ours()


@pytest.mark.parametrize("key", [key for key, row in ROWS.items() if getattr(row, "variant", None) == OURS])
def test_each_variant_of_a_job_agrees_with_its_dense_twin(key):
    row = ROWS[key]
    for variant in (OURS, DROP_IN, *[LOOP] * (LOOP in row.peers)):
        check(row.workload, variant)


def test_the_check_of_a_job_notices_another_window(monkeypatch):
    window = bw.patterns.window
    monkeypatch.setattr(bw.patterns, "window", lambda n, size, band, device: window(n, size, band - 16))
    with pytest.raises(AssertionError, match="away from the dense twin's"):
        check(ROWS["jobs: Transformer"].workload, OURS)
