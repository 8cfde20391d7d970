"""One case: draws operands, keeps their dense float64 twins, and compares values and gradients."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

import brickwork as bw
from attention_reference import TOLERANCES
from brickwork import _C
from properties import shapes
from properties.choices import run_cases
from properties.memory import arranged, poison_of, repeating
from properties.shapes import Blocks
from reference import FLOAT_DTYPES, OTHER_DTYPES, blocks_of, place_blocks, poisoned_allocations

ARITHMETIC = [torch.float32, torch.bfloat16, torch.float16, *FLOAT_DTYPES, torch.bfloat16]
MOVEMENT = ARITHMETIC + OTHER_DTYPES
THREADS = torch.get_num_threads()


@dataclass
class Twin:
    """What brickwork gets or gives, and the dense tensor that it stands for. Absent blocks hold 0 there."""

    given: torch.Tensor | bw.BlockTensor
    dense: torch.Tensor
    blocks: Blocks | None = None

    @property
    def shape(self):
        return tuple(self.dense.shape)

    @property
    def mT(self):
        return Twin(self.given.mT, self.dense.mT, self.blocks and self.blocks.mT)


@dataclass
class Leaf:
    name: str
    given: torch.Tensor
    source: torch.Tensor
    terms: float
    """How many rounded terms an element of its gradient sums."""


def sparse_result(given, dense, grid):
    assert given.shape == dense.shape
    assert torch.equal(given.layout.grid.cpu(), grid), "the result has other blocks than expected"
    blocks = Blocks(given.layout, grid)
    return Twin(given, torch.where(blocks.mask, dense, 0), blocks)


def widened(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def assert_matches(name, actual, expected, bound=None):
    """Without a bound, `actual` is `expected` rounded once. Integers wrap around."""
    assert actual.shape == expected.shape, name
    actual, expected = actual.detach(), expected.detach()
    if bound is None:
        is_whole = not (actual.is_floating_point() or actual.is_complex())
        right = actual == (expected.long() if is_whole else expected).to(actual.dtype)
    else:
        right = ((actual - expected).abs() <= bound) | (actual == expected)
    if not right.all():
        first = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int((~right).sum())} of {right.numel()} elements are wrong, first at {first} of "
            f"{tuple(actual.shape)}: {actual[first].item()}, expected {expected[first].item()}"
        )


def largest(x, at_least):
    return x.detach().abs().nan_to_num(posinf=0).max().clamp(min=at_least) if x.numel() else at_least


class Trial:
    """With `whole_numbers`, sums and products are exact, so most results have one right answer."""

    def __init__(self, choose, device, dtypes, scales):
        self.choose, self.device, self.leaves = choose, device, []
        self.tier = choose.pick("tier", tiers_of(device))
        self.dtype = choose.pick("dtype", dtypes)
        self.scale = choose.pick("scale", scales or shapes.SCALES[device.type])
        self.block_size = self.any_block_size()
        self.whole_numbers = not self.dtype.is_floating_point or not choose.chance("fractions", 3)
        self.trains = not choose.chance("inference", 6)
        self.deterministic = choose.chance("deterministic", 4)
        self.tf32 = device.type == "cuda" and self.dtype == torch.float32 and choose.chance("TF32", 3)
        self.threads = min(choose.pick("threads", [1, 2, 5]), THREADS)
        torch.default_generator.manual_seed(seed := choose.integer("seed", 0, 2**16))
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def running(self):
        """Around each call of brickwork."""
        with ExitStack() as stack:
            stack.callback(_C.force_tiers, os.environ.get("BRICKWORK_KERNELS", ""))
            _C.force_tiers(self.tier)
            stack.callback(torch._C._set_deterministic_algorithms, False)
            torch._C._set_deterministic_algorithms(self.deterministic)
            stack.enter_context(poisoned_allocations())
            if self.tf32:
                stack.callback(torch.set_float32_matmul_precision, "highest")
                torch.set_float32_matmul_precision("high")
            yield

    def run(self, function, *arguments, **keywords):
        with self.running():
            return function(*arguments, **keywords)

    def any_block_size(self):
        sizes = [16, 32, 64] * 2 + ([16, 128] if self.scale is shapes.TINY else [128] * 2)
        return self.choose.pick("block size", sizes * 2 + [256])

    def sides(self, count):
        return shapes.draw_sides(self.choose, self.scale, self.block_size, count)

    def side(self):
        """Never a long one."""
        return shapes.draw_side(self.choose, self.scale.sides, self.block_size)

    def batch(self, rank=None):
        # Even a tiny matrix fills a block.
        most = min(self.scale.matrices, 3 if self.device.type == "cpu" and self.block_size > 64 else 48)
        return shapes.draw_batch(self.choose, most, rank)

    def shape(self):
        return (*self.batch(), *self.sides(2))

    def broadcast(self, shape):
        return shapes.draw_broadcast(self.choose, shape)

    def blocks(self, shape, block_size=None, wait=True):
        with self.running():
            return shapes.draw_blocks(self.choose, shape, block_size or self.block_size, self.device, wait)

    def numbers(self, shape, dtype=None, spread=1.0):
        dtype = dtype or self.dtype
        if not self.whole_numbers:
            return (
                torch.empty(shape, dtype=torch.float64, device=self.device)
                .uniform_(-spread, spread)
                .to(dtype)
            )
        if dtype.is_complex:
            return torch.complex(*(self.numbers(shape, dtype.to_real()) for _ in range(2)))
        whole = torch.randint(-3, 4, shape, dtype=torch.int8, device=self.device)
        return whole > 0 if dtype == torch.bool else whole.to(dtype)

    def _place(self, data, blocks=None, repeating_axes=None):
        """`data` as brickwork gets it, with poison in the padding of blocks, and its wide twin."""
        data = given = repeating(self.choose, data, repeating_axes)
        if (
            blocks is not None
            and 0 not in data.stride()
            and any(n % blocks.size for n in blocks.layout.shape[-2:])
        ):
            inside = blocks_of(blocks.mask, blocks.grid, blocks.size)
            given = torch.where(inside, data, poison_of(data.dtype))
        return arranged(self.choose, given), widened(data)

    def _leaf(self, name, data, blocks=None, terms=1, repeating_axes=None):
        given, source = self._place(data, blocks, repeating_axes)
        is_smooth = data.is_floating_point() or data.is_complex()
        if is_smooth and self.trains and not self.choose.chance(f"{name} is constant", 8):
            given = given.detach().requires_grad_()
            self.leaves.append(Leaf(name, given, source.requires_grad_(), terms))
        return given, source

    def dense(self, name, shape, make=None, terms=1, repeating_axes=None):
        """`make` gives the elements for a shape."""
        return Twin(*self._leaf(name, (make or self.numbers)(shape), None, terms, repeating_axes))

    def sparse(self, name, blocks, make=None, terms=1):
        """In `blocks`, or in new ones if that is a shape. It may be stored transposed."""
        blocks = blocks if isinstance(blocks, Blocks) else self.blocks(blocks)
        transposed = self.choose.chance(f"{name} is transposed", 3)
        stored = blocks.mT if transposed else blocks
        data = (make or self.numbers)((int(stored.grid.sum()), stored.size, stored.size))
        values, source = self._leaf(name, data, stored, terms)
        dense = place_blocks(source, stored.grid, stored.layout.shape)
        twin = Twin(bw.BlockTensor(values, stored.layout), dense, stored)
        return twin.mT if transposed else twin

    def tolerance(self, dtype):
        """In units of the largest expected element."""
        own = 2 * TOLERANCES[torch.float16] if self.tf32 else TOLERANCES[self.dtype]
        return max(own, TOLERANCES[dtype])

    def check(self, *results, exact=True, exact_gradients=None, slack=1, unit=1.0, relative=False):
        """Compares each Twin's two sides, and then the gradients of all leaves.

        Args:
            exact: whether whole numbers give exact results; also in the gradients, unless said otherwise.
            slack: multiplies the tolerance.
            unit: the least size that a gradient's tolerance refers to.
            relative: whether each element of a result has a tolerance of its own.
        """
        actual, expected, incoming = [], [], []
        for number, result in enumerate(results):
            got, wanted, blocks = result.given, result.dense, result.blocks
            if blocks is not None:
                got, wanted = self.run(getattr, got, "values"), blocks_of(wanted, blocks.grid, blocks.size)
            bound = None
            if not (exact and self.whole_numbers):
                size = wanted.detach().abs() if relative else largest(wanted, 1)
                bound = slack * self.tolerance(got.dtype) * size + torch.finfo(got.dtype).smallest_normal
            assert_matches(f"result {number}", got, wanted, bound)
            if wanted.requires_grad:
                actual.append(got), expected.append(wanted)
                incoming.append(self._place(self.numbers(got.shape, got.dtype), blocks))
        if not self.leaves:
            return
        given, sources = zip(*incoming, strict=True)
        gradients = self.run(torch.autograd.grad, actual, [leaf.given for leaf in self.leaves], given)
        wanted_gradients = torch.autograd.grad(
            expected, [leaf.source for leaf in self.leaves], sources, materialize_grads=True
        )
        is_exact = self.whole_numbers and (exact if exact_gradients is None else exact_gradients)
        for leaf, got, wanted in zip(self.leaves, gradients, wanted_gradients, strict=True):
            assert got.dtype == leaf.given.dtype
            bound = None
            if not is_exact:
                bound = slack * self.tolerance(got.dtype) * largest(wanted, unit * leaf.terms**0.5)
            assert_matches(f"the gradient of {leaf.name}", got, wanted, bound)


def tiers_of(device):
    """The fastest GPU tier has the most schedules, and so gets the most cases."""
    tiers = bw.info()[device.type]["available"]
    return tiers + tiers[-1:] * (2 if device.type == "cuda" else 0)


def holds(cases, dtypes=ARITHMETIC, scales=None):
    """Makes a test of a function of one Trial, with so many cases on each device."""

    def make_test(check):
        def test(device, record_property):
            passed = {device.type: 0}
            record_property("cases", passed)

            def run_case(choose):
                trial = Trial(choose, device, dtypes, scales)
                torch.set_num_threads(trial.threads)
                try:
                    check(trial)
                finally:
                    torch.set_num_threads(THREADS)
                passed[device.type] += 1

            run_cases(check.__name__, run_case, cases)
            if device.type == "cuda":
                torch.cuda.empty_cache()

        return test

    return make_test
