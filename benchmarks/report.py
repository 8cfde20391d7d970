"""The results of a run, as a Markdown table and as JSON."""

import json
import platform
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import brickwork as bw
from benchmarks.row import PEERS, Record, Row, Setting


def describe_machine(setting: Setting) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    cpu = model[1] if model else platform.machine()
    return {
        "device": torch.cuda.get_device_name(setting.device) if setting.device.type == "cuda" else cpu,
        "tier": bw.info()[setting.device.type]["active"],
        "cpu": cpu,
        "threads": torch.get_num_threads(),
        "brickwork": bw.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "small": setting.small,
    }


class Report:
    def __init__(self, setting: Setting, rows: dict[str, Row], stem: Path) -> None:
        self.machine = describe_machine(setting)
        self.rows = rows
        self.records: dict[str, Record] = {}
        self.failures: dict[str, str] = {}
        self.peer_versions: dict[str, str] = {}
        self._stem = stem

    def earlier_peer_timings(self, path: Path) -> dict[str, dict[str, float]]:
        """By row and peer, from the JSON of a run on the same kind of device."""
        earlier = json.loads(path.read_text())
        for fact in ("device", "small"):
            if earlier["machine"][fact] != self.machine[fact]:
                raise SystemExit(
                    f"{path} has {fact} {earlier['machine'][fact]}, but this run has {self.machine[fact]}"
                )
        self.peer_versions.update(earlier["peer_versions"])
        return {
            key: {peer: seconds for peer, seconds in row["peers"].items() if isinstance(seconds, float)}
            for key, row in earlier["rows"].items()
        }

    def floors_of(self, key: str) -> dict[str, bool | None]:
        judged = not self.machine["small"]
        return {
            floor.label: floor.holds(self.records[key]) if judged else None for floor in self.rows[key].floors
        }

    def save(self) -> None:
        rows = {key: asdict(record) | {"floors": self.floors_of(key)} for key, record in self.records.items()}
        content = {
            "machine": self.machine,
            "peer_versions": self.peer_versions,
            "rows": rows,
            "failures": self.failures,
        }
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{self._stem}.json").write_text(json.dumps(content, indent=1) + "\n")
        Path(f"{self._stem}.md").write_text(self.markdown() + "\n")

    def markdown(self) -> str:
        lines = [", ".join(f"{fact}: {value}" for fact, value in (self.machine | self.peer_versions).items())]
        for suite in dict.fromkeys(key.partition(": ")[0] for key in self.records):
            keys = [key for key in self.records if key.startswith(f"{suite}: ")]
            peers = [peer for peer in PEERS if any(peer in self.records[key].peers for key in keys)]
            head = ["Row", "Ours", "Rate", "Reference", "Ratio", *peers, "Floor"]
            table = [head, ["---"] * len(head), *(self._cells(key, peers) for key in keys)]
            lines += ["", f"## {suite}", "", *(f"| {' | '.join(cells)} |" for cells in table)]
        verdicts = [holds for key in self.records for holds in self.floors_of(key).values()]
        lines += [
            "",
            "Floors: {} hold, {} missed, {} not judged.".format(*map(verdicts.count, (True, False, None))),
        ]
        lines += [f"FAILED {key}: {reason}" for key, reason in self.failures.items()]
        return "\n".join(lines)

    def _cells(self, key: str, peers: list[str]) -> list[str]:
        record = self.records[key]
        words = {True: "holds", False: "**missed**", None: "not judged"}
        return [
            self.rows[key].name,
            _duration(record.value) if record.unit == "s" else f"{record.value:.0f} {record.unit}",
            record.rate,
            record.reference,
            "" if record.ratio is None else f"{record.ratio:.1%}",
            *(_peer_cell(record, peer) for peer in peers),
            "; ".join(f"{label} {words[holds]}" for label, holds in self.floors_of(key).items()),
        ]


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _peer_cell(record: Record, peer: str) -> str:
    seconds = record.peers.get(peer, "")
    if isinstance(seconds, str):
        return seconds[:60].replace("|", "/")
    return f"{_duration(seconds)} ({seconds / record.value:.1f}x)"
