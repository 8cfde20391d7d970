"""Installs the wheel, the sdist and the last commit, each into a new environment, and uses them there.

PyTorch is large, so each release is installed once, and the new environments see it through a .pth file.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS: list[str] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST_TORCH = next(line.removeprefix("torch>=") for line in REQUIREMENTS if line.startswith("torch>="))

CHECK_NUMBERS = """
import sys, torch, blksprs, brickwork as bw

assert all(package.__file__.startswith(sys.prefix) for package in (bw, blksprs)), "another copy was imported"
for device in ["cpu", "cuda"] if bw.info()["cuda"]["available"] else ["cpu"]:
    qkv = torch.randn(3, 1, 2, 200, 64, device=device, requires_grad=True)
    out = bw.attention(*qkv, bw.patterns.causal(200, 32).to(device))
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv.double(), is_causal=True).float()
    results = [(x, *torch.autograd.grad(x.square().sum(), qkv)) for x in (out, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print(f"Attention is right on {device}: Python {sys.version.split()[0]}, torch {torch.__version__}")
"""

# Strict mypy objects to an `ignore` that hides nothing, so these pass only if it sees the annotations.
WRONG_CALLS = """
import blksprs

bw.patterns.causal("many", 64)  # type: ignore[arg-type]
blksprs.ops.matmul()  # type: ignore[call-arg]
"""


def run(*command: str | Path) -> None:
    print("+", *(part for part in command if "\n" not in str(part)), flush=True)
    subprocess.run(command, check=True)


def evaluate(python: Path, expression: str) -> str:
    code = f"import importlib.metadata, sysconfig; print({expression})"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def site_packages(python: Path) -> Path:
    return Path(evaluate(python, "sysconfig.get_path('platlib')"))


def pip_install(python: Path, *arguments: str | Path) -> None:
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *arguments)


def kept_environment(folder: Path, *requirements: str) -> Path:
    python = folder / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", folder)
    pip_install(python, "--upgrade", *requirements)
    return python


def readme_example() -> str:
    return re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]


@contextmanager
def installed(source: str | Path, torch_python: Path) -> Iterator[Path]:
    """The interpreter of a new environment with `source`, and with the packages of `torch_python`."""
    with tempfile.TemporaryDirectory() as folder:
        run(torch_python, "-m", "venv", "--without-pip", folder)
        python = Path(folder, "bin/python")
        (site_packages(python) / "torch.pth").write_text(f"{site_packages(torch_python)}\n")
        # Pip would keep a wheel that it builds, and skip that build next time.
        pip_install(python, "--no-cache-dir", source)
        yield python


def use(python: Path) -> None:
    Path("example.py").write_text(readme_example())
    run(python, "example.py")
    run(python, "-c", CHECK_NUMBERS)


def check_wheel_contents(wheel: Path, tools: Path) -> None:
    if "-cp312-abi3-" not in wheel.name:
        sys.exit(f"{wheel.name} is not tagged cp312-abi3")
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "python", text=True).splitlines()
    if difference := files ^ {*tracked, "brickwork/_C.abi3.so"}:
        sys.exit(f"{wheel.name} and the files that git tracks in python/ differ in {sorted(difference)}")
    run(tools, "-m", "abi3audit", "--strict", "--summary", wheel)


def check_types(python: Path, tools: Path) -> None:
    Path("typed_example.py").write_text(readme_example() + WRONG_CALLS)
    # Tensor.backward has no annotations.
    strict = ("--strict", "--untyped-calls-exclude=torch")
    run(tools, "-m", "mypy", *strict, "--python-executable", python, "typed_example.py")


def check_installs(work: Path, oldest: Path | None) -> None:
    """Everything happens in `work`, where an import cannot find the checkout."""
    (work / "tmp").mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    os.environ.pop("PYTHONPATH", None)
    # Each route builds in a temporary folder of its own; this lets ccache share their objects.
    os.environ.update(TMPDIR=str(work / "tmp"), CCACHE_BASEDIR=str(work), CCACHE_NOHASHDIR="1")

    tools = kept_environment(work / "tools", "abi3audit", "build", "mypy")
    shutil.rmtree(work / "dist", ignore_errors=True)
    run(tools, "-m", "build", "--outdir", work / "dist", ROOT)
    (wheel,), (sdist,) = (work / "dist").glob("*.whl"), (work / "dist").glob("*.tar.gz")
    check_wheel_contents(wheel, tools)

    newest = kept_environment(work / "torch-newest", *REQUIREMENTS)
    with installed(wheel, newest) as python:
        use(python)
        check_types(python, tools)

    oldest = oldest or kept_environment(work / "torch-oldest", *REQUIREMENTS, f"torch=={OLDEST_TORCH}.*")
    with installed(wheel, oldest) as python:
        version = evaluate(python, "importlib.metadata.version('torch')")
        if not version.startswith(f"{OLDEST_TORCH}."):
            sys.exit(f"{oldest} has torch {version}, expected {OLDEST_TORCH}")
        use(python)

    for source in (sdist, f"git+{ROOT.as_uri()}"):
        with installed(source, newest) as python:
            use(python)
    print("The wheel, the sdist and the last commit install and run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="a folder that keeps PyTorch and the packages for later")
    parser.add_argument(
        "--oldest-torch",
        type=lambda path: Path(path).absolute(),
        metavar="PYTHON",
        help=f"an interpreter from 3.12 on that has pip and torch {OLDEST_TORCH}, to save that download",
    )
    arguments = parser.parse_args()
    if sys.version_info < (3, 12):
        parser.error(f"the stable ABI needs Python 3.12 or later, but this is {sys.version.split()[0]}")
    if arguments.work and arguments.work.resolve().is_relative_to(ROOT):
        parser.error(f"--work must be outside the checkout, but is {arguments.work}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check_installs((arguments.work or Path(scratch)).resolve(), arguments.oldest_torch)
        except subprocess.CalledProcessError as error:
            sys.exit(f"The last command failed with status {error.returncode}")


if __name__ == "__main__":
    main()
