"""To and from FlexAttention's BlockMask."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention

import brickwork as bw
from reference import element_mask, masked_softmax, random_grid

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

SHAPE = (2, 3, 150, 280)


def rule(device):
    """Depends on every index, and would fail on a token past the end."""
    ends = torch.randint(100, 280, (2, 150), device=device)
    return lambda b, h, q, k: (k < ends[b][q]) & (k + 40 * h >= q)


def listed(counts, columns):
    grid = torch.zeros(columns.shape, dtype=torch.bool, device=columns.device)
    return grid.scatter(
        -1, columns.long(), torch.arange(grid.shape[-1], device=grid.device) < counts[..., None]
    )


def assert_same_pattern(actual, expected):
    assert torch.equal(actual.to_mask(), expected.to_mask())
    assert actual.layout == expected.layout
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [(128, None, 128), ((64, 32), None, 32), (128, 16, 16), (16, 64, 64), (24, 32, 32)],
)
def test_a_block_mask_keeps_its_pairs_at_any_block_size(device, theirs, ours, expected):
    keeps = rule(device)
    pattern = bw.patterns.from_block_mask(create_block_mask(keeps, *SHAPE, device, theirs), ours)
    assert_same_pattern(pattern, bw.patterns.from_mask(create_mask(keeps, *SHAPE, device), expected))


@pytest.mark.parametrize("block_size", [16, 32])
def test_the_lists_overrule_the_mask_function(device, block_size):
    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    # Unsorted, with a duplicate, and with rubbish past the counts.
    partial = tensor([3, 0]), tensor([[2, 0, 2], [-7, 99, 1]])
    full = tensor([0, 1]), tensor([[0, 0, 0], [1, 55, 0]])
    lists = [part[None, None] for part in (*partial, *full)]
    mask = BlockMask.from_kv_blocks(*lists, 16, lambda b, h, q, k: (q + k) % 3 == 0, compute_q_blocks=False)
    expected = (torch.arange(32)[:, None] + torch.arange(48)) % 3 == 0
    expected[:16, 16:32] = expected[16:] = False
    expected[16:, 16:32] = True
    assert torch.equal(bw.patterns.from_block_mask(mask, block_size).to_mask().cpu(), expected[None, None])


def test_only_the_listed_blocks_of_a_long_mask_are_evaluated(device):
    blocks = 2048
    columns = torch.arange(blocks, dtype=torch.int32, device=device).view(1, 1, blocks, 1)
    mask = BlockMask.from_kv_blocks(
        torch.ones_like(columns[..., 0]),
        columns,
        BLOCK_SIZE=64,
        mask_mod=lambda b, h, q, k: q >= k,
        seq_lengths=(blocks * 64,) * 2,
        compute_q_blocks=False,
    )
    v = torch.arange(blocks * 64.0, device=device).remainder(64).view(1, 1, -1, 1).expand(-1, -1, -1, 16)
    zeros = torch.zeros_like(v)
    torch.testing.assert_close(bw.attention(zeros, zeros, v, bw.patterns.from_block_mask(mask)), v / 2)


@pytest.mark.parametrize("block_size", [16, 48, 128])
@pytest.mark.parametrize("batch", [(2, 3), (1, 3), (2, 1), ()], ids=str)
def test_a_pattern_gives_the_lists_and_the_function_of_its_pairs(device, batch, block_size):
    pairs = create_mask(rule(device), *(batch or (1, 1)), 150, 280, device)
    mask = bw.patterns.from_mask(pairs.view(*batch, 150, 280), 16).to_block_mask(block_size)
    assert (mask.shape, mask.BLOCK_SIZE) == (pairs.shape, (block_size, block_size))
    assert torch.equal(create_mask(mask.mask_mod, *SHAPE, device), pairs.expand(SHAPE))
    some, gaps = (torch.max_pool2d(x.float(), block_size, ceil_mode=True).bool() for x in (pairs, ~pairs))
    assert torch.equal(listed(mask.full_kv_num_blocks, mask.full_kv_indices), ~gaps)
    assert torch.equal(listed(mask.kv_num_blocks, mask.kv_indices), some & gaps)
    assert_same_pattern(bw.patterns.from_block_mask(mask, 16), bw.patterns.from_mask(pairs, 16))


@pytest.mark.parametrize("kind", ["layout", "pattern"])
def test_flex_attention_agrees_with_dense_attention(device, kind):
    grid = random_grid((1, 2, 200, 200), 32)
    pairs = element_mask(grid, 32, (200, 200))
    source = bw.Layout(grid.to(device), 32, (200, 200)).expand(2, 2)
    if kind == "pattern":
        pairs = pairs & (torch.rand(200, 200) < 0.7)
        source = bw.patterns.from_mask(pairs.to(device), 32)
    q, k, v = torch.randn(3, 2, 2, 200, 64, dtype=torch.float64)
    expected = masked_softmax(q @ k.mT / 8, pairs) @ v
    # Compiling it for a CPU takes longer than all these tests together.
    attend = torch.compile(flex_attention, dynamic=False) if device.type == "cuda" else flex_attention
    actual = attend(*(x.to(device, torch.float32) for x in (q, k, v)), block_mask=source.to_block_mask())
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_indices", 2),
        ("kv_indices", -1),
        ("full_kv_indices", 2**30),
        ("kv_num_blocks", 3),
        ("kv_num_blocks", -1),
    ],
)
def test_bad_lists_are_refused(device, name, value):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device)
    getattr(mask, name).fill_(value)
    with pytest.raises(IndexError, match=f"from_block_mask: the entries of {name} hold {value}"):
        bw.patterns.from_block_mask(mask)


def test_other_bad_arguments_are_named():
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 48, 48, "cpu", 24)
    with pytest.raises(ValueError, match="from_block_mask: block_size is 24"):
        bw.patterns.from_block_mask(mask)
    mask.mask_mod = lambda b, h, q, k: q - k
    with pytest.raises(ValueError, match=r"mask_mod returned torch\.int64"):
        bw.patterns.from_block_mask(mask, 16)
    mask.seq_lengths = (10**12, 10**12)
    with pytest.raises(ValueError, match="too large"):
        bw.patterns.from_block_mask(mask, 16)
    with pytest.raises(TypeError, match="mask is of type Tensor, expected a BlockMask"):
        bw.patterns.from_block_mask(torch.ones(4, 4))
    with pytest.raises(ValueError, match=r"to_block_mask: the shape is \(2, 16, 16\)"):
        bw.Layout.full((2, 16, 16), 16).to_block_mask()
    with pytest.raises(ValueError, match="to_block_mask: block_size is 0"):
        bw.Layout.full((16, 16), 16).to_block_mask(0)
