"""DDP, FSDP2 and sharded attention in real processes, which talk over the loopback interface."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import brickwork as bw
import distributed_checks
from distributed_checks import CHECKS, WITHOUT_FSDP

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# NCCL wants a GPU for each rank, so on one GPU only gloo can join two.
JOBS = {
    "cpu": ("gloo", "cpu", 3, CHECKS),
    "cuda-gloo": ("gloo", "cuda", 2, WITHOUT_FSDP),
    "cuda-nccl": ("nccl", "cuda", 1, CHECKS),
}


@pytest.mark.parametrize("job", JOBS)
def test_ranks_agree_with_one_process(job, tmp_path):
    """One start serves all checks, since importing takes longer than they do."""
    backend, device, ranks, checks = JOBS[job]
    if device == "cuda" and not bw.info()["cuda"]["available"]:
        pytest.skip("needs a GPU and a build with CUDA")
    names = [check.__name__ for check in checks]
    processes = []
    try:
        for rank in range(ranks):
            command = [
                sys.executable,
                distributed_checks.__file__,
                tmp_path,
                backend,
                device,
                rank,
                ranks,
                *names,
            ]
            with (tmp_path / f"{rank}.log").open("w") as log:
                processes.append(subprocess.Popen(list(map(str, command)), env=LOOPBACK, stderr=log))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = "\n".join(log.read_text() for log in sorted(tmp_path.glob("*.log")))
    assert codes == [0] * ranks, logs
    assert all((tmp_path / f"{name}.{rank}").exists() for name in names for rank in range(ranks))


def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", str(Path(__file__).parents[2] / "examples/long_context.py")]
    command += ["--device=cpu", "--tokens=1000", "--steps=20"]
    process = subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    first, *_, last = map(float, re.findall(r"step +\d+: loss (\S+)", process.stdout))
    assert last < first - 1
    sharded, alone = re.search(r"sharded (\S+), in one process (\S+)", process.stdout).groups()
    assert float(sharded) == pytest.approx(float(alone), abs=2e-5)
