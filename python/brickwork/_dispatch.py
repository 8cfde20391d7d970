"""The two switches of every primitive: through autograd or not, and to C++ directly or by an operator."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from brickwork._checks import check_same
from brickwork._schema import Schema

_Output = TypeVar("_Output")

_LIBRARY = torch.library.Library("brickwork", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_autograd(*tensors: Tensor) -> bool:
    """Whether a call must go through its autograd.Function, which costs microseconds."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    # Forward-mode tangents would be lost silently; the Function refuses them.
    return forward_ad._current_level >= 0


def define_kernel(
    signature: str, allocate: Callable[..., _Output], launch: Callable[..., None]
) -> Callable[..., _Output]:
    """Registers the operator `brickwork::<name>`, and returns the function to call it by.

    Args:
        signature: a torch.library schema, which may also use the types Layout and Pattern.
        allocate: takes the arguments and returns the uninitialised output. It is the fake kernel too.
        launch: takes the output and then the arguments, and calls C++.
    """
    schema = Schema(signature)
    tensor_positions = schema.tensor_positions

    def run_operator(*flat: Any) -> _Output:
        arguments = schema.unflatten(flat)
        out = allocate(*arguments)
        launch(out, *arguments)
        return out

    def run_fake(*flat: Any) -> _Output:
        arguments = schema.unflatten(flat)
        # One meta tensor sends a call here, and must not leave real ones with an unwritten result.
        first, *others = (at for at in tensor_positions if arguments[at] is not None)
        for at in others:
            check_same(
                schema.name,
                "device",
                schema.names[at],
                arguments[at].device,
                schema.names[first],
                arguments[first].device,
            )
        return allocate(*arguments)

    _LIBRARY.define(schema.flat_signature, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(schema.name, run_operator, "CPU")
    _LIBRARY.impl(schema.name, run_operator, "CUDA")
    torch.library.register_fake(f"brickwork::{schema.name}", run_fake, lib=_LIBRARY)
    operator: Callable[..., _Output] = getattr(torch.ops.brickwork, schema.name).default

    def call(*arguments: Any) -> _Output:
        if is_dynamo_compiling() or not _is_plain_call(arguments, tensor_positions):
            return operator(*schema.flatten(arguments))
        out = allocate(*arguments)
        launch(out, *arguments)
        return out

    return call


def _is_plain_call(arguments: Sequence[Any], tensor_positions: Sequence[int]) -> bool:
    """Whether nothing watches the call, and the memory of each tensor holds its values as they are."""
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return False
    try:
        for position in tensor_positions:
            tensor = arguments[position]
            if tensor is None:
                continue
            # Meta tensors and autograd's zero tensors have no address.
            if (
                type(tensor) not in _PLAIN_TYPES
                or not tensor.data_ptr()
                or tensor.is_neg()
                or tensor.is_conj()
            ):
                return False
    except RuntimeError:
        # No storage to ask for an address, as with torch.sparse. The dispatcher knows what to do or say.
        return False
    return True
