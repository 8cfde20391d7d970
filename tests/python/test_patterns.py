import pytest
import torch

import brickwork as bw
from reference import assert_exact


def assert_pattern_is(pattern, mask):
    assert_exact(pattern.to_mask(), mask)
    assert pattern.layout.to("cpu") == bw.Layout.from_dense(mask, pattern.layout.block_size)


@pytest.mark.parametrize(("n", "block_size"), [(0, 16), (1, 16), (100, 16), (600, 16), (256, 64), (300, 128)])
def test_builders_keep_exactly_their_pairs(device, n, block_size):
    i, j = torch.arange(n)[:, None], torch.arange(n)
    assert_pattern_is(bw.patterns.causal(n, block_size, device=device), j <= i)
    for size in (0, 1, 17, 64, 10**12):
        assert_pattern_is(bw.patterns.window(n, block_size, size, device=device), (i - j).abs() < size)
        assert_pattern_is(
            bw.patterns.global_tokens(n, block_size, size, device=device), (i < size) | (j < size)
        )


def test_combinations_broadcast(device):
    i, j = torch.arange(150)[:, None], torch.arange(150)
    mask = torch.rand(2, 1, 150, 150) < 0.002
    causal, window = (
        bw.patterns.causal(150, 32, device=device),
        bw.patterns.window(150, 32, 40, device=device),
    )
    combined = causal & (window | bw.patterns.from_mask(mask.to(device), 32))
    assert_pattern_is(combined, (j <= i) & (((i - j).abs() < 40) | mask))


def test_halves_of_a_block_merge_and_cancel(device):
    mask = torch.rand(40, 70) < 0.5
    some, rest = bw.patterns.from_mask(mask.to(device), 16), bw.patterns.from_mask(~mask.to(device), 16)
    assert_pattern_is(some | rest, torch.ones_like(mask))
    assert_pattern_is(some & rest, torch.zeros_like(mask))


def test_a_strided_mask_and_a_move(device):
    mask = (torch.rand(3, 90, 50) < 0.5).mT[:, :, ::2]
    assert_pattern_is(bw.patterns.from_mask(mask, 16).to(device), mask)
    assert_pattern_is(bw.patterns.from_mask(mask.to(device), 16).to("cpu"), mask)
