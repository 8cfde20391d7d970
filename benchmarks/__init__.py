"""Checks results, then times brickwork beside its peers. Run `python -m benchmarks --help`."""
