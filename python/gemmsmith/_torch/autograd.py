"""What autograd gets from a call: the derivative in `gradients`, a constant, or a refusal."""

# Parts of PyTorch have no types.
# mypy: allow-untyped-calls

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmsmith._ops import gradients
from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith._torch import eager
from gemmsmith._torch.decorator import Declaration
from gemmsmith._torch.refusal import no_derivative, refuse_derivative, refuse_derivative_in_place

_functorch: Any = torch._C._functorch

_QUANTIZERS = ("quantize", "quantize_with_transpose", "swiglu_quantize", "quantize_in_pytorch", "quantize_groups")


def is_needed(declaration: Declaration, values: Sequence[Any]) -> bool:
    return any(gradients.is_tracked(tensor) for _, _, tensor in eager.tensors_of(declaration, values))


def differentiate(declaration: Declaration, values: Sequence[Any], *, is_in_operator: bool = False) -> Any:
    """Makes the call, and tells autograd of it."""
    name, call = declaration.name, declaration.call_name(values)
    detached = eager.map_tensors(
        declaration.parameters, values, lambda parameter, tensor: tensor if parameter.is_written else tensor.detach()
    )
    if name in _QUANTIZERS and _quantizes_weight(declaration.named(values)):
        return eager.call_below_autograd(declaration, detached)
    if name == "dequantize":  # whose steps are PyTorch's own
        return declaration.function(*values)

    transforms = [layer.key() for layer in _functorch.get_interpreter_stack() or ()]
    if transforms and is_in_operator:  # PyTorch cannot start an autograd.Function there
        raise RuntimeError(
            f"{call}: torch.func cannot differentiate a compiled, exported or traced call. Transform the eager one."
        )
    if transforms.count(_functorch.TransformType.Jvp) > 1:  # PyTorch would drop the outer tangent
        raise RuntimeError(f"{call}: a second derivative needs reverse mode in one step. Use jacfwd(jacrev(f)).")
    if name in gradients.RULES and (result := gradients.RULES[name](*values)) is not None:
        return result

    tracked = [item for item in eager.tensors_of(declaration, values) if gradients.is_tracked(item[2])]
    sources = [tensor for _, _, tensor in tracked]
    message = no_derivative(call, tracked[0][1])
    outputs = [tensor for parameter, _, tensor in eager.tensors_of(declaration, values) if parameter.is_written]
    if (outputs and transforms) or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in outputs):
        raise RuntimeError(message)
    for output in outputs:
        refuse_derivative_in_place(message, output, sources)
    # A tracer would record the detach, and its graph would then drop the gradient. Only torch.func needs one.
    result = eager.call_below_autograd(declaration, detached if transforms else values)
    if isinstance(result, Tensor):
        return refuse_derivative(message, result, sources)
    return None if result is None else tuple(refuse_derivative(message, part, sources) for part in result)


def _quantizes_weight(arguments: dict[str, Any]) -> bool:
    """A weight's pair is a constant. An activation's is not, or a residual would hide that the gradient was cut."""
    x = next(iter(arguments.values()))
    is_parameter = isinstance(x, torch.nn.Parameter) or isinstance(x._base, torch.nn.Parameter)
    return is_parameter or tuple(arguments.get("block", ())) == WEIGHT_BLOCK
