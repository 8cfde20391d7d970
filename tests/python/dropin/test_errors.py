"""Exception types and message fragments, for every function that takes the argument at fault."""

import pytest
import torch

import blksprs as bs
from dropin.calls import Inputs
from dropin.cases import ARITHMETIC, CASES, MOVEMENT

ONE_OF_EACH = {name.split("/")[0]: name for name in CASES}.values()
SAMPLES = {name: list(CASES[name](Inputs()).arguments) for name in ONE_OF_EACH}
OPERATIONS = [
    name for name in SAMPLES if not any(part in name for part in ("flow", "causal", "_blocksparse"))
]
DENSE = [name for name in OPERATIONS if name.startswith(("to_sparse", "to_blksprs"))]
FLOAT_ONLY = [
    name
    for name in ARITHMETIC
    if name in OPERATIONS and name.startswith(("matmul", "flash", "softmax", "row_", "apply_torch_linear"))
]


def each_argument(wanted, names=OPERATIONS):
    pairs = [(name, key) for name in names for key in SAMPLES[name] if wanted(key)]
    return pytest.mark.parametrize(("name", "key"), pairs)


def is_data(key):
    return key in ("x", "y", "q", "k", "v", "src", "idx", "indices")


def is_layout(key):
    return key.startswith("sparsity_layout") or key == "attention_layout"


def assert_refused(name, error, fragment=None, inputs=None, **changes):
    """A change is a new value, or a function of the old one."""
    call = CASES[name](inputs or Inputs())
    for key, change in changes.items():
        call.arguments[key] = change(call.arguments[key]) if callable(change) else change
    with pytest.raises(error, match=fragment):
        call.run()


@each_argument(is_data)
def test_bad_data(name, key):
    rank = "2 dimensions" if name.startswith("broadcast") else "3 dimensions"
    assert_refused(name, ValueError, rank, **{key: lambda x: x[None]})
    assert_refused(name, ValueError, "dtype is not supported", **{key: lambda x: x.to(torch.complex64)})
    bs.utils.disable_contiguous()
    assert_refused(name, ValueError, "contiguous", **{key: lambda x: torch.stack([x, x], -1)[..., 0]})


@each_argument(is_data, FLOAT_ONLY)
def test_data_that_must_be_float(name, key):
    for dtype in (torch.float64, torch.int32):
        assert_refused(name, ValueError, "float16, bfloat16, or float32", **{key: lambda x, d=dtype: x.to(d)})
    with torch.autocast("cpu", torch.bfloat16):
        assert_refused(name, ValueError, "float16, bfloat16, or float32", **{key: torch.Tensor.double})


@pytest.mark.parametrize(
    "name",
    ["matmul", "row_wise_add", "row_wise_sub", "broadcast_add", "broadcast_sub", "apply_torch_linear/own"],
)
def test_dtypes_that_must_agree(name):
    assert_refused(name, ValueError, "same dtype", x=torch.Tensor.half)


@each_argument(
    lambda key: is_data(key) or is_layout(key), [name for name in MOVEMENT + ARITHMETIC if name in OPERATIONS]
)
def test_different_devices(name, key):
    assert_refused(name, ValueError, "same device", **{key: lambda x: x.to("meta")})


def test_a_layout_left_on_the_cpu(device):
    other = "meta" if device.type == "cpu" else "cpu"
    assert_refused(
        "matmul", ValueError, "same device", Inputs(device), sparsity_layout_y=lambda x: x.to(other)
    )


@each_argument(is_layout)
def test_bad_layouts(name, key):
    for fragment, change in [
        ("complex dtype", lambda grid: grid.to(torch.complex64)),
        ("complex dtype", lambda grid: grid[0].to(torch.complex64)),
        ("either 0 or 1", lambda grid: grid + 2),
        ("either 0 or 1", lambda grid: grid[0] + 0.5),
        ("either 0 or 1", lambda grid: grid[:1] * torch.nan),
        ("exactly 3 dimensions", lambda grid: grid[0]),
        ("exactly 3 dimensions", lambda grid: grid[None]),
    ]:
        assert_refused(name, ValueError, fragment, **{key: change})


def test_a_layout_that_is_not_binary_on_the_device(device):
    assert_refused(
        "matmul", ValueError, "either 0 or 1", Inputs(device), sparsity_layout_output=lambda x: x * 2.0
    )


@each_argument(
    is_data,
    [
        name
        for name in OPERATIONS
        if name not in DENSE and not name.startswith("broadcast") and any(map(is_layout, SAMPLES[name]))
    ],
)
def test_blocks_that_do_not_fit_the_layout(name, key):
    assert_refused(name, ValueError, f"{key} has shape", **{key: lambda x: x[1:]})
    assert_refused(name, ValueError, f"{key} has shape", **{key: lambda x: x.repeat(1, 2, 2)})


@pytest.mark.parametrize("name", [*DENSE, "broadcast_add", "broadcast_sub"])
def test_dense_data_that_does_not_fit_the_layout(name):
    assert_refused(name, ValueError, "batch dimension", x=lambda x: x[:1])
    assert_refused(name, ValueError, "divisible", x=lambda x: x[:, :17])
    assert_refused(name, ValueError, "shape", x=lambda x: x[:, :16])


@pytest.mark.parametrize("name", ["build_sparsity_layout", "build_sparsity_layout_full"])
def test_dense_data_of_partial_blocks(name):
    assert_refused(name, ValueError, "divisible", x=lambda x: x[..., 1:])


@each_argument(lambda key: "block_size" in key)
def test_bad_block_sizes(name, key):
    for size in (True, 16.0, "16", torch.tensor(16)):
        assert_refused(name, TypeError, **{key: size})
    for size, fragment in ((8, "at least 16"), (0, "at least 16"), (-16, "at least 16"), (24, "power of 2")):
        assert_refused(name, ValueError, fragment, **{key: size})


@each_argument(lambda key: key == "dim")
def test_bad_axes(name, key):
    for dim, error in ((1.0, TypeError), (True, TypeError), (3, IndexError), (-4, IndexError)):
        assert_refused(name, error, **{key: dim})


def test_products_that_do_not_fit():
    for name in ("matmul", *(f"build_sparsity_layout_matmul{suffix}" for suffix in ("", "_fast", "_outer"))):
        assert_refused(name, ValueError, "Batch dimensions", sparsity_layout_y=lambda grid: grid[:1])
        assert_refused(name, ValueError, "Inner dimensions", sparsity_layout_y=lambda grid: grid[:, 1:])
    assert_refused(
        "matmul", ValueError, "Output sparsity layout shape", sparsity_layout_output=lambda grid: grid[:1]
    )


def test_a_target_layout_of_the_wrong_shape():
    assert_refused(
        "adapt_layout/target", ValueError, "Target sparsity layout", sparsity_layout_to=lambda grid: grid[:1]
    )
    for name in ("repeat/target", "repeat_interleave/target"):
        assert_refused(name, ValueError, "shape", sparsity_layout_output=lambda grid: grid[:1])


@pytest.mark.parametrize("name", ["to_sparse_row_striped", "to_dense_row_striped"])
def test_a_layout_that_is_not_striped(name):
    assert_refused(
        name, ValueError, "row-striped", sparsity_layout=lambda grid: grid.flatten().roll(1).view_as(grid)
    )


@pytest.mark.parametrize("name", ["split", "merge"])
def test_bad_partitions(name):
    for dim in (0, 1, -2, -3):
        assert_refused(name, NotImplementedError, dim=dim)
    for partitions, error in ((True, TypeError), (2.0, TypeError), (0, ValueError), (-1, ValueError)):
        assert_refused(name, error, "partitions", partitions=partitions)
    assert_refused(name, ValueError, "divisible", partitions=4)


def test_bad_repeats():
    for repeats, error in (
        ((1, -1, 1), ValueError),
        ((1, 1), ValueError),
        ((1, True, 1), TypeError),
        ((1, 1, 2.0), TypeError),
        (2, TypeError),
    ):
        assert_refused("repeat", error, "repeats", repeats=repeats)
    for repeats, error in ((-1, ValueError), (True, TypeError), (2.0, TypeError)):
        assert_refused("repeat_interleave", error, "repeats", repeats=repeats)


INDEXED = {
    "gather/0": "idx",
    "gather/1": "idx",
    "scatter/2": "idx",
    "scatter_reduce/1": "idx",
    "build_distribution_layout/2": "indices",
}


@pytest.mark.parametrize(("name", "key"), INDEXED.items())
def test_bad_indices(device, name, key):
    limit = (3, 80, 112)[int(name[-1])]
    for bad in (-1, limit, 2**32):
        inputs = Inputs(device)
        assert_refused(
            name,
            IndexError,
            inputs=inputs,
            **{key: lambda x, bad=bad: torch.full_like(x, bad, dtype=torch.int64)},
        )
    for dtype in (torch.float32, torch.bool):
        assert_refused(name, ValueError, "integer dtype", **{key: lambda x, dtype=dtype: x.to(dtype)})
    if key == "idx":
        assert_refused(name, ValueError, "int32 or int64", idx=torch.Tensor.short)


@pytest.mark.parametrize("axis", range(3))
def test_indices_larger_than_the_indexed_tensor(axis):
    small, large = torch.ones(1, 1, 1), torch.ones([2 if other == axis else 1 for other in range(3)])
    index, dim = torch.zeros(2, 16, 16, dtype=torch.int32), (axis + 1) % 3
    with pytest.raises(ValueError, match=f"dimension {axis}"):
        bs.ops.gather(torch.ones(1, 16, 16), small, dim, index, large, 16)
    with pytest.raises(ValueError, match=f"dimension {axis}"):
        bs.ops.scatter_reduce(torch.ones(2, 16, 16), large, dim, index, small, 16)
    with pytest.raises(ValueError, match=f"dimension {axis}"):
        bs.layouting.build_distribution_layout(index, large, dim, (1, 16, 16), 16)


def test_bad_target_sizes():
    name = "build_distribution_layout/2"
    assert_refused(name, ValueError, "non-negative integers", size_target=(2, 64, -16))
    assert_refused(name, ValueError, "divisible", size_target=(2, 64, 113))


def test_bad_reductions():
    assert_refused("scatter_reduce/2", ValueError, "reduce_op", reduce_op="max")
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16):
        assert_refused("scatter_reduce/2", ValueError, "does not support", Inputs(dtype=dtype))
    overwritten = CASES["scatter/2"](Inputs()).run()
    with pytest.raises(ValueError, match="backward"):
        overwritten.sum().backward()


def test_bool_subtraction():
    assert_refused("broadcast_sub", ValueError, "does not support bool", Inputs(dtype=torch.bool))


def test_linear_layers_that_do_not_fit():
    for features, fragment in (((17, 32), "divisible"), ((32, 17), "divisible"), ((32, 32), "features")):
        assert_refused(
            "apply_torch_linear/own", ValueError, fragment, linear=lambda _, f=features: torch.nn.Linear(*f)
        )
    assert_refused("apply_torch_linear/given", ValueError, "Bias shape", bias=lambda bias: bias[1:])


@pytest.mark.parametrize(
    ("function", "error", "fragment"),
    [
        (1, TypeError, "must be callable"),
        (lambda rows: (rows,), TypeError, "must return a Tensor"),
        (lambda rows: rows[:, 16:], ValueError, "output shape"),
        (lambda rows: rows.to("meta"), ValueError, "same device"),
        (lambda rows: rows.to(torch.complex64), ValueError, "dtype is not supported"),
    ],
)
def test_bad_row_functions(function, error, fragment):
    assert_refused("apply_function_applicable_row_wise", error, fragment, function=lambda _: function)


def test_bad_shapes_for_the_shape_helpers():
    assert_refused("do_shape_blocksparse", ValueError, "at least 2 dimensions", x=torch.ones(3))
    assert_refused("undo_shape_blocksparse", ValueError, "exactly 3 dimensions", x=torch.ones(6, 3))
    assert_refused("undo_shape_blocksparse", ValueError, "at least 2 dimensions", shape=(6,))
    assert_refused("undo_shape_blocksparse", ValueError, "batch dimension", shape=(2, 2, 4, 5))


@pytest.mark.parametrize("name", [name for name in CASES if "causal" in name])
def test_causal_builders_always_validate(name):
    bs.utils.disable_validation()
    for lengths in ([1.0], [True], [3, True], torch.ones(4), torch.ones(4) > 0):
        assert_refused(name, TypeError, "integral", valid_lengths=lengths)
    for lengths in ([-1], [[1]], torch.tensor(1)):
        assert_refused(name, ValueError, "valid_lengths", valid_lengths=lengths)
    for key in {"sparsity_block_size", "window_size"} & set(SAMPLES[name]):
        for size, error in ((16.0, TypeError), (True, TypeError), (0, ValueError), (-1, ValueError)):
            assert_refused(name, error, key, **{key: size})
    if name.endswith("mask"):
        assert_refused(name, TypeError, "bool", attention_layout=torch.Tensor.float)
        assert_refused(name, ValueError, "contiguous", attention_layout=lambda grid: grid.mT.contiguous().mT)
        assert_refused(name, ValueError, "shape", attention_layout=lambda grid: grid[1:])
        assert_refused(name, ValueError, "outside", attention_layout=lambda grid: grid.mT.contiguous())
        assert_refused(name, ValueError, "outside", attention_layout=lambda grid: grid[:1].repeat(4, 1, 1))
