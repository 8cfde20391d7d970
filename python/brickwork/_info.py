"""What was built, and what is in use."""

from typing import Any

import torch

from brickwork import _C


def info() -> dict[str, Any]:
    """The versions, and the kernel tiers of the CPU and of the current CUDA device.

    `info()["cpu"]` and `info()["cuda"]` each hold "built" and "available", lists of tiers from the oldest to
    the newest, and "active", the one in use or None. Starts CUDA if there is a GPU that this build can use.
    """
    has_gpu = bool(_C.built_tiers(True)) and torch.cuda.is_available()
    gpu = torch.device("cuda", torch.cuda.current_device()) if has_gpu else None
    return {
        "version": _C.version(),
        "torch": str(torch.__version__),
        "cpu": _tiers(_C.built_tiers(False), torch.device("cpu")),
        "cuda": _tiers(_C.built_tiers(True), gpu),
    }


def _tiers(built: list[str], device: torch.device | None) -> dict[str, Any]:
    if device is None:
        return {"built": built, "available": [], "active": None}
    return {"built": built, "available": _C.available_tiers(device), "active": _C.active_tier(device)}
