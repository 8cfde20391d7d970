"""`python -m brickwork` prints the build, the devices and the kernels in use."""

import argparse
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

import brickwork

_OPTIONAL_PACKAGES = ("matplotlib", "safetensors", "scipy", "transformers")


def _kernels(tiers: dict[str, Any]) -> str:
    available, built = (" ".join(tiers[key]) or "none" for key in ("available", "built"))
    return f"{tiers['active'] or 'none'} in use (available: {available}; built: {built})"


def _cpu_name() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _gpu(number: int) -> str:
    gpu = torch.cuda.get_device_properties(number)
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _report(info: dict[str, Any]) -> dict[str, str]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    rows = {
        "brickwork": f"{info['version']}, in {Path(brickwork.__file__).parent}",
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        "PyTorch": info["torch"],
        "Optional": ", ".join(map(_installed, _OPTIONAL_PACKAGES)),
        "CPU": f"{_cpu_name()}, {torch.get_num_threads()} threads",
        "CPU kernels": _kernels(info["cpu"]),
        **({f"GPU {number}": _gpu(number) for number in gpus} or {"GPU": "none that PyTorch can use"}),
        "GPU kernels": _kernels(info["cuda"]),
    }
    if not info["cuda"]["built"]:
        rows["GPU kernels"] = "not built; reinstall with nvcc and a visible GPU or TORCH_CUDA_ARCH_LIST"
    if forced := os.environ.get("BRICKWORK_KERNELS"):
        rows["Forced"] = f"BRICKWORK_KERNELS={forced}"
    return rows


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m brickwork", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print brickwork.info() as JSON instead")
    as_json = parser.parse_args().json
    try:
        info = brickwork.info()
    except ValueError as error:
        parser.exit(1, f"{error}\n")
    if as_json:
        print(json.dumps(info, indent=2))
    else:
        print("\n".join(f"{name:<13}{value}" for name, value in _report(info).items()))


if __name__ == "__main__":
    _main()
