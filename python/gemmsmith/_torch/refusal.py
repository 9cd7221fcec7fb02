"""Results that autograd may carry along, but that raise as soon as it asks for their derivative."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._torch.decorator import operator

_autograd: Any = torch._C._autograd


def no_derivative(call: str, name: str, condition: str | None = None) -> str:
    """A `condition`, such as "with out", is what keeps this call from the derivative that others have."""
    when = f" {condition}" if condition else ""
    return (
        f"{call}: the call has no derivative{when}, but autograd wants the gradient or tangent of {name}. Make the "
        "call under torch.no_grad() or inside an autograd.Function, or detach its arguments."
    )


def refuse_derivative(message: str, result: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Links `result` to the `sources` that it was computed from, so that differentiating it raises `message`."""
    if not result.is_floating_point():
        return result
    refusing: Tensor = _Refusal.apply(result, message, False, *sources)
    return refusing


def refuse_derivative_in_place(message: str, output: Tensor, sources: Sequence[Tensor]) -> None:
    """The same for a tensor that is about to be written."""
    base = output if output._base is None else output._base
    if not output.is_floating_point() or output.is_inference() or (base.is_leaf and base.requires_grad):
        return  # it can have no history
    if base is not output:  # PyTorch bars writes to a view from chunk() to protect its gradient. This has none.
        _autograd._set_creation_meta(output, _autograd.CreationMeta.DEFAULT)
    try:
        _Refusal.apply(output, message, True, *(source for source in sources if source is not output))
    except RuntimeError as error:  # there is a tangent
        raise RuntimeError(message) from error


@operator(fake=lambda gradient, **_: gradient.new_empty(()))
def refuse_gradient_unless_zero(gradient: Tensor, message: str) -> Tensor:
    """An operator, so that compiled code raises when its backward pass runs, and not while that is traced.

    Compiled code also passes zeros for each output that the loss does not depend on.
    """
    if gradient.float().any():
        raise RuntimeError(message)
    return gradient.new_zeros(())


class Function(torch.autograd.Function):
    """An autograd function that `torch.func` can transform."""

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        forward: Any = cls.forward
        forward.__signature__ = inspect.signature(forward)  # or PyTorch works it out at every call


class _Refusal(Function):
    @staticmethod
    def forward(result: Tensor, message: str, in_place: bool, *sources: Tensor) -> Tensor:
        if in_place:
            return result
        if not torch._C._len_torch_dispatch_stack():
            return result.detach()
        # A tracer would record the detach, and its graph would then drop the gradient. This alias is no view to
        # autograd either, which would bar changing it in place.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            alias: Tensor = torch.ops.aten.alias(result)
        return alias

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        result, ctx.message, in_place, *_ = inputs
        ctx.forms = [(item.shape, item.dtype, item.device) if isinstance(item, Tensor) else None for item in inputs]
        if in_place:
            ctx.mark_dirty(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zero = refuse_gradient_unless_zero(gradient, ctx.message)
        return tuple(
            zero.to(form[2], form[1]).expand(form[0]) if is_needed else None
            for form, is_needed in zip(ctx.forms, ctx.needs_input_grad, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise RuntimeError(ctx.message)
