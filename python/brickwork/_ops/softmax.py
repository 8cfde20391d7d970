"""Softmax over the stored elements of each row."""

from brickwork._block_tensor import BlockTensor
from brickwork._checks import as_real, check_type
from brickwork._pattern import Pattern
from brickwork._primitives.softmax import softmax as softmax_primitive


def softmax(s: BlockTensor, *, scale: float = 1.0, pattern: Pattern | None = None) -> BlockTensor:
    """Softmax of `scale * s` along each row, over its stored elements. Keeps the layout and dtype.

    Args:
        s: the scores, in float16, bfloat16, float32 or float64. Half types are summed in float32.
        scale: multiplies the scores first.
        pattern: keeps only some of the stored elements. The others, and rows with none, give 0. Its batch
            broadcasts to that of `s`, and its layout may differ.
    """
    check_type("softmax", "s", s, BlockTensor)
    if pattern is not None:
        check_type("softmax", "pattern", pattern, Pattern)
    layout = s.layout
    return BlockTensor._wrap(
        softmax_primitive(s.values, layout, as_real("softmax", "scale", scale), pattern), layout
    )
