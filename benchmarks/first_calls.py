"""Prints, as JSON, the seconds that each operation takes the first time in a new process."""

import json
import sys
import time
from typing import Any

import torch

import brickwork as bw
from benchmarks.row import Call
from benchmarks.timing import synchronize

OPERATIONS = ("Layout", "to_sparse", "matmul", "softmax", "to_dense")


def main(device: torch.device) -> None:
    x = torch.randn(512, 512, dtype=torch.bfloat16, device=device)
    grid = torch.rand(8, 8, device=device) < 0.5
    seconds = {}

    def timed(name: str, call: Call) -> Any:
        synchronize(device)
        start = time.perf_counter()
        result = call()
        synchronize(device)
        seconds[name] = time.perf_counter() - start
        return result

    layout = timed("Layout", lambda: bw.Layout(grid, 64))
    s = timed("to_sparse", lambda: bw.to_sparse(x, layout))
    timed("matmul", lambda: bw.matmul(s, x))
    timed("softmax", lambda: bw.softmax(s))
    timed("to_dense", s.to_dense)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
