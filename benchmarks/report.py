"""The results of a run, as a Markdown table and as JSON."""

import json
import platform
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import brickwork as bw
from benchmarks.row import PEERS, Floor, PeerResult, Record, Row, Setting, faster_than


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

    def earlier_peer_timings(self, path: Path) -> dict[str, dict[str, PeerResult]]:
        """By row and peer, from the JSON of a run on the same kind of device."""
        earlier = json.loads(path.read_text())
        for fact in ("device", "small"):
            if earlier["machine"][fact] != self.machine[fact]:
                raise SystemExit(
                    f"{path} has {fact} {earlier['machine'][fact]}, but this run has {self.machine[fact]}"
                )
        self.peer_versions.update(earlier["peer_versions"])
        return {
            key: {
                peer: PeerResult(
                    seconds, *(row.get(part, {}).get(peer) for part in ("peak_bytes", "peer_faults"))
                )
                for peer, seconds in row["peers"].items()
                if isinstance(seconds, float)
            }
            for key, row in earlier["rows"].items()
        }

    def floors_of(self, key: str) -> dict[str, bool | None]:
        return self._verdicts(key, self.rows[key].floors)

    def goals_of(self, key: str) -> dict[str, bool | None]:
        return self._verdicts(key, self.rows[key].goals)

    def leads_of(self, key: str) -> dict[str, bool | None]:
        """For each peer that can run the row."""
        return {peer: faster_than(peer, 1).holds(self.records[key]) for peer in self.rows[key].peers}

    def _verdicts(self, key: str, targets: tuple[Floor, ...]) -> dict[str, bool | None]:
        judged = not self.machine["small"]
        return {target.label: target.holds(self.records[key]) if judged else None for target in targets}

    def save(self) -> None:
        rows = {
            key: asdict(record)
            | {"floors": self.floors_of(key), "goals": self.goals_of(key), "leads": self.leads_of(key)}
            for key, record in self.records.items()
        }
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
            lines += ["", f"## {suite}", "", *self._table(keys)]
        lines += ["", *(f"FAILED {key}: {reason}" for key, reason in self.failures.items())]
        lines.append(f"Rows: {len(self.records)} measured, {len(self.failures)} failed.")
        for sentence, verdicts_of in (
            ("Floors: {} hold, {} missed, {} not judged.", self.floors_of),
            ("Goals: {} hold, {} missed, {} not judged.", self.goals_of),
            ("Peers: {} led, {} ahead of us, {} not timed.", self.leads_of),
        ):
            verdicts = [holds for key in self.records for holds in verdicts_of(key).values()]
            lines.append(sentence.format(*map(verdicts.count, (True, False, None))))
        return "\n".join(lines)

    def _table(self, keys: list[str]) -> list[str]:
        """Leaves out the columns that no row fills."""
        rows = [self._cells(key) for key in keys]
        head = [column for column in rows[0] if any(row[column] for row in rows)]
        table = [head, ["---"] * len(head), *([row[column] for column in head] for row in rows)]
        return [f"| {' | '.join(cells)} |" for cells in table]

    def _cells(self, key: str) -> dict[str, str]:
        record = self.records[key]
        return {
            "Row": self.rows[key].name,
            "Ours": _duration(record.value) if record.unit == "s" else f"{record.value:.0f} {record.unit}",
            "Rate": record.rate,
            "Reference": record.reference,
            "Ratio": "" if record.ratio is None else f"{record.ratio:.1%}",
            "x dense": f"{record.details['x dense']:.3g}" if "x dense" in record.details else "",
            "Alone": "" if record.alone is None else _duration(record.alone),
            **{peer: _peer_cell(record, peer) for peer in PEERS},
            "Peak MiB": ", ".join(f"{who} {size / 2**20:.0f}" for who, size in record.peak_bytes.items()),
            "Floor": _verdict_cell(self.floors_of(key)),
            "Goal": _verdict_cell(self.goals_of(key)),
        }


def _verdict_cell(verdicts: dict[str, bool | None]) -> str:
    words = {True: "holds", False: "**missed**", None: "not judged"}
    return "; ".join(f"{label} {words[holds]}" for label, holds in verdicts.items())


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _peer_cell(record: Record, peer: str) -> str:
    seconds = record.peers.get(peer, "")
    if isinstance(seconds, str):
        return seconds[:60].replace("|", "/")
    lead = "we lead," if seconds >= record.beside_peers else "**we trail**,"
    fault = ", but its result is wrong" if peer in record.peer_faults else ""
    return f"{_duration(seconds)} ({lead} {seconds / record.beside_peers:.3g}x){fault}"
