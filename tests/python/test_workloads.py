"""The benchmark's rows compute the right thing, and their checks can fail."""

import pytest
import torch

import brickwork as bw
from benchmarks.attention import Heads
from benchmarks.jobs.base import DROP_IN, OURS, check
from benchmarks.peer_process import measure
from benchmarks.plot import draw_speedups
from benchmarks.report import Report
from benchmarks.row import FLEX, LOOP, Record, Setting
from benchmarks.suites import rows_of

SETTING = Setting(torch.device("cpu"), small=True)
ROWS = rows_of(["attention", "cpu-attention", "jobs", "shapes", "density", "scaling"], SETTING)


@pytest.mark.parametrize(
    "key",
    [
        "attention: drop-in, random, forward + backward, block 32",
        "attention: 4 heads to a key head, random, forward + backward, block 32",
        "attention: causal, window, forward, block 64",
        "attention: exact window, forward + backward, block 64",
        "attention: 1 query, cache, forward, block 16",
        "shapes: attention, global rows and columns, 1 head of 2048, arrow, forward, block 32",
        "shapes: 8 experts, 256 x 256 x 256, sparse.mT x dense, grouped p 0.125, block 16",
        "shapes: global rows and columns, column sum, bfloat16, block 16",
    ],
)
def test_a_row_passes_its_check(key):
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


def test_a_peer_with_wrong_values_is_timed_and_marked(monkeypatch, tmp_path):
    key = "jobs: mixture of experts"
    assert measure(ROWS[key], LOOP).fault is None
    model = type(ROWS[key].workload).model

    def doubling_for_the_peer(job, variant):
        made = model(job, variant)
        made.register_forward_hook(lambda _, inputs, out: 2 * out if variant == LOOP else out)
        return made

    monkeypatch.setattr(type(ROWS[key].workload), "model", doubling_for_the_peer)
    result = measure(ROWS[key], LOOP)
    assert result.seconds > 0
    assert result.fault.startswith("result 0 is ")
    with pytest.raises(AssertionError, match="result 0 is "):
        check(ROWS[key].workload, LOOP)

    report = Report(SETTING, ROWS, tmp_path / "report")
    report.records[key] = Record(1.0)
    result.add_to(report.records[key], LOOP)
    report.save()
    assert "but its result is wrong" in report.markdown()
    assert report.earlier_peer_timings(tmp_path / "report.json") == {key: {LOOP: result}}


def test_the_floors_of_scaling_notice_growth_beyond_the_work():
    row = ROWS["scaling: sparse x dense, random p 0.1, block 16"]
    record = row.measure()
    assert 8 < record.details["work"] < 12
    record.details = {"work": 10, "time": 11, "memory": 10}
    assert [floor.holds(record) for floor in row.floors] == [False, True]


def test_the_report_ends_with_its_counts(tmp_path):
    full_size = Setting(torch.device("cpu"), small=False)
    report = Report(full_size, rows_of(["attention"], full_size), tmp_path / "report")
    for size, flex_seconds, ratio in ((128, 2.0, 0.9), (64, 0.5, 0.1), (32, "not reached", 0.1)):
        record = Record(1.0, ratio=ratio, peers={FLEX: flex_seconds})
        report.records[f"attention: random, forward, block {size}"] = record
    lines = report.markdown().splitlines()
    assert sum("**we trail**, 0.5x" in line for line in lines) == 1
    assert lines[-3:] == [
        "Floors: 1 hold, 1 missed, 1 not judged.",
        "Goals: 1 hold, 2 missed, 0 not judged.",
        "Peers: 1 led, 1 ahead of us, 1 not timed.",
    ]


def test_the_plot_draws_each_row_of_the_density_suite_once(tmp_path):
    keys = [key for key in ROWS if key.startswith("density: ")]
    records = {key: Record(1, details={"density": 0.5, "x dense": at + 1}) for at, key in enumerate(keys)}
    figure = draw_speedups(records, "a device", tmp_path / "speedup.png")
    lines = [line for panel in figure.axes for line in panel.lines if line.get_label().startswith("block")]
    assert sorted(y for line in lines for y in line.get_ydata()) == list(range(1, len(keys) + 1))
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")
