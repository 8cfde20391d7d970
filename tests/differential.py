"""Runs the seeded cases of the drop-in tests on our blksprs and on another, and compares the results.

    pip install --no-deps --target /tmp/peer blksprs==2.5
    python tests/differential.py --blksprs-path /tmp/peer --jobs 12

The two packages share an import name, so each runs in processes of its own. The data are small integers,
whose products are exact in TF32 too: all but softmax, normalisation and attention must agree exactly.
"""

import argparse
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

SEEDS = range(3)
ROUNDING_TOLERANCE = 1e-5
# The other package multiplies the weights of attention, and their gradients, in TF32.
TF32_TOLERANCE = 1e-2
AGREES, DIFFERS, FAILS = "agrees", "DIFFERS", "OURS FAILS"

sys.path.append(str(Path(__file__).parent / "python"))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--blksprs-path", type=Path, required=True, help="the folder that holds the other package"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, default=1, help="processes for the other package, which compiles")
    parser.add_argument(
        "--limit", type=float, default=300, help="seconds, after which the rest has no result"
    )
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def describe(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:120]


def run_case(build, device):
    """The tensors that a case gives, by label, and what stopped it if anything did."""
    from dropin.calls import Inputs, bare
    from reference import integers

    tensors, kinds, problem, is_exact = {}, {}, None, True
    for seed in SEEDS:
        torch.manual_seed(seed)
        stage = "lacks it"
        try:
            call = build(Inputs(device))
            stage, is_exact = "refuses it", not call.roundings
            result = call.run()
            parts = result if call.returns_grid else (result,)
            for label, part in zip(("values", "layout"), parts, strict=False):
                tensors[f"{label}, seed {seed}"] = bare(part).detach().cpu()
                kinds[label] = f"{type(part).__name__} of {part.dtype}"
            stage = "has no gradient"
            if call.leaves:
                incoming = integers(*parts[0].shape).to(device, parts[0].dtype)
                for position, grad in enumerate(torch.autograd.grad(parts[0], call.leaves, incoming)):
                    tensors[f"gradient {position}, seed {seed}"] = bare(grad).cpu()
        except Exception as error:
            problem = f"{stage} ({describe(error)})"
    return {"tensors": tensors, "kinds": kinds, "problem": problem, "is_exact": is_exact}


def file_of(folder, name):
    return folder / f"{name.replace('/', '.')}.pt"


def work(options):
    """Takes cases that no other worker of this package has claimed."""
    # Ahead of the finder of an editable install, which would redirect the import to our package.
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
    sys.path.insert(0, str(options.blksprs_path))
    import blksprs
    from dropin.cases import CASES

    if not Path(blksprs.__file__).is_relative_to(options.blksprs_path):
        sys.exit(f"no blksprs in {options.blksprs_path}: found {blksprs.__file__}")
    for name in filter(lambda name: options.only in name, CASES):
        file = file_of(options.worker, name)
        try:
            file.with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            continue
        torch.save(run_case(CASES[name], options.device), file.with_suffix(".partial"))
        file.with_suffix(".partial").rename(file)


def run_workers(options, packages):
    """`packages` holds a folder for results, the folder of a package and a count of processes."""
    environment = os.environ | {"BLKSPRS_AUTOTUNE": "TEST", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--device", options.device, f"--only={options.only}"]
    workers = [
        subprocess.Popen([*command, "--worker", results, "--blksprs-path", path], env=environment)
        for results, path, jobs in packages
        for _ in range(jobs)
    ]
    deadline = time.monotonic() + options.limit
    for worker in workers:
        try:
            worker.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()


def set_aside_filler(ours, theirs):
    """Beside the maxima in column 0, version 2.6 has -inf and 2.5 does not. Returns a remark on that."""
    fillers = set()
    for label, tensor in theirs["tensors"].items():
        if label.startswith("values"):
            fillers.update(tensor[..., 1:].unique().tolist())
            theirs["tensors"][label], ours["tensors"][label] = (
                tensor[..., :1],
                ours["tensors"][label][..., :1],
            )
    return f"column 0 compared; the peer fills the others with {sorted(fillers)}"


def compare(name, our_file, their_file):
    """A verdict, the count of tensors compared, and remarks."""
    ours, theirs = (torch.load(file) if file.exists() else None for file in (our_file, their_file))
    if ours is None or ours["problem"]:
        return FAILS, 0, [ours["problem"] if ours else "no result"]
    if theirs is None:
        return None, 0, ["the peer gave no result"]
    remarks = [set_aside_filler(ours, theirs)] if name == "row_wise_max" else []
    tolerance = TF32_TOLERANCE if "flash" in name else 0 if ours["is_exact"] else ROUNDING_TOLERANCE
    for label, tensor in theirs["tensors"].items():
        try:
            torch.testing.assert_close(
                ours["tensors"][label].double(), tensor.double(), rtol=tolerance, atol=tolerance
            )
        except AssertionError as error:
            return DIFFERS, 0, [f"{label}: {describe(error)}"]
    remarks += [
        f"the peer's {label}: {kind}, ours: {ours['kinds'][label]}"
        for label, kind in theirs["kinds"].items()
        if kind != ours["kinds"][label]
    ]
    if theirs["problem"]:
        remarks.append(f"the peer {theirs['problem']}")
    return AGREES if theirs["tensors"] else None, len(theirs["tensors"]), remarks


def report(names, our_folder, their_folder):
    """Prints a line for each function. True if some were compared and none differs."""
    by_function = defaultdict(list)
    for name in names:
        by_function[name.split("/")[0]].append(
            compare(name, file_of(our_folder, name), file_of(their_folder, name))
        )
    overall = []
    for function, outcomes in by_function.items():
        verdicts, counts, remarks = zip(*outcomes, strict=True)
        overall.append(next((v for v in (FAILS, DIFFERS, AGREES) if v in verdicts), "not compared"))
        notes = "; ".join(dict.fromkeys(remark for some in remarks for remark in some))
        print(f"{function:42} {overall[-1]:12} {sum(counts):3} tensors  {notes}".rstrip())
    print(", ".join(f"{verdict}: {overall.count(verdict)}" for verdict in dict.fromkeys(overall)))
    return AGREES in overall and not {FAILS, DIFFERS} & set(overall)


def main():
    options = parse_arguments()
    if options.worker:
        work(options)
        return
    from dropin.cases import CASES

    our_path = Path(importlib.util.find_spec("blksprs").origin).resolve().parents[1]
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        run_workers(options, [(ours, our_path, 1), (theirs, options.blksprs_path.resolve(), options.jobs)])
        passed = report([name for name in CASES if options.only in name], Path(ours), Path(theirs))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
