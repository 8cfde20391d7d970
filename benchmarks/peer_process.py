"""Times one peer in a process of its own: blksprs shares its import name with our drop-in package, and any
peer may crash or tune for minutes."""

import importlib.metadata
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import torch

from benchmarks.checks import noting_faults
from benchmarks.peers import cusparse
from benchmarks.row import (
    BLKSPRS,
    CUDNN,
    CUSPARSE,
    FLASH_ATTENTION,
    FLASHINFER,
    STK,
    PeerResult,
    Row,
    Setting,
)
from benchmarks.suites import SUITES, rows_of

_MARK = "result "
PACKAGES = {
    BLKSPRS: "blksprs",
    STK: "stanford-stk",
    FLASH_ATTENTION: "flash-attn-4",
    CUDNN: "nvidia-cudnn-frontend",
    FLASHINFER: "flashinfer-python",
}
"""The other peers come with PyTorch."""


def time_peer(
    peer: str, keys: list[str], setting: Setting, blksprs_path: Path | None, limit_seconds: float
) -> Iterator[dict[str, Any]]:
    """Yields {"version": text}, then {"key": key, **the fields of a PeerResult} until the limit."""
    paths = [str(blksprs_path.resolve())] if blksprs_path else []
    request = {
        "peer": peer,
        "keys": keys,
        "device": str(setting.device),
        "small": setting.small,
        "paths": paths,
    }
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*paths, *sys.path])}
    command = [sys.executable, "-m", __name__, json.dumps(request)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        timer = threading.Timer(limit_seconds, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith(_MARK):
                    yield json.loads(line.removeprefix(_MARK))
        finally:
            timer.cancel()
            process.kill()


def version_of(peer: str) -> str:
    if peer in PACKAGES:
        return importlib.metadata.version(PACKAGES[peer])
    return cusparse.version() if peer == CUSPARSE else str(torch.__version__)


def measure(row: Row, peer: str) -> PeerResult:
    torch.manual_seed(0)
    try:
        with noting_faults() as faults:
            return replace(row.measure_peer(peer), fault=next(iter(faults), None))
    except Exception as error:
        return PeerResult(" ".join(f"{type(error).__name__}: {error}".split()))


def _send(**message: object) -> None:
    print(_MARK + json.dumps(message), flush=True)


class _PathFirstFinder:
    """An editable install finds our blksprs by name, ahead of every folder on the path."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path, target) if name.partition(".")[0] == BLKSPRS else None


def _serve(request: dict[str, Any]) -> None:
    peer = request["peer"]
    if peer == BLKSPRS:
        sys.meta_path.insert(0, _PathFirstFinder)
        origin = Path(str(importlib.import_module(BLKSPRS).__file__))
        if not origin.is_relative_to(request["paths"][0]):
            raise SystemExit(f"{origin} hides the {BLKSPRS} in {request['paths'][0]}")
    _send(version=version_of(peer))
    rows = rows_of(list(SUITES), Setting(torch.device(request["device"]), request["small"]))
    for key in request["keys"]:
        _send(key=key, **asdict(measure(rows[key], peer)))


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
