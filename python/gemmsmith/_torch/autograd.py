"""What autograd gets from a call: a derivative, a constant, or a result that refuses to be differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmsmith._torch import eager
from gemmsmith._torch.declaration import Declaration
from gemmsmith._torch.refusal import no_derivative, refuse_derivative, refuse_derivative_in_place

_functorch: Any = torch._C._functorch


def is_tracked(tensor: object) -> bool:
    """Whether reverse or forward mode follows this tensor, at any level of `torch.func`."""
    if not isinstance(tensor, Tensor):
        return False
    has_tangents = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return (has_tangents and _functorch.is_gradtrackingtensor(tensor)) or is_tracked(
            _functorch.get_unwrapped(tensor)
        )
    return has_tangents and forward_ad.unpack_dual(tensor).tangent is not None


def has_own_derivative(tensor: Any) -> bool:
    """`is_tracked`, but not merely because `torch.func` has wrapped it."""
    return is_tracked(tensor) and (tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None)


def is_needed(declaration: Declaration, values: Sequence[Any]) -> bool:
    return any(is_tracked(tensor) for _, _, tensor in eager.tensors_of(declaration, values))


def differentiate(
    declaration: Declaration, values: Sequence[Any], rule: Callable[..., Any] | None, *, is_in_operator: bool = False
) -> Any:
    """Makes the call and records it for autograd: by `rule` if that gives a result, or else as not differentiable."""
    call = declaration.call_name(values)
    detached = eager.map_tensors(
        declaration.parameters, values, lambda parameter, tensor: tensor if parameter.is_written else tensor.detach()
    )
    if declaration.is_constant and declaration.is_constant(declaration.named(values)):
        return eager.call_below_autograd(declaration, detached)
    if declaration.is_composite:
        return declaration.function(*values)

    transforms = [layer.key() for layer in _functorch.get_interpreter_stack() or ()]
    if transforms and is_in_operator:  # PyTorch cannot start an autograd.Function there
        raise RuntimeError(
            f"{call}: torch.func cannot differentiate a compiled, exported or traced call. Transform the eager one."
        )
    if transforms.count(_functorch.TransformType.Jvp) > 1:  # PyTorch would drop the outer tangent
        raise RuntimeError(f"{call}: a second derivative needs reverse mode in one step. Use jacfwd(jacrev(f)).")
    result = rule(*values) if rule else None
    if result is not None and not isinstance(result, str):
        return result

    tracked = [item for item in eager.tensors_of(declaration, values) if is_tracked(item[2])]
    sources = [tensor for _, _, tensor in tracked]
    message = no_derivative(call, tracked[0][1], result)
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
