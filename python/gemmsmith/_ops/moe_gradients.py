"""The derivative of `moe`, for autograd. It is of first order and in reverse mode, and any other is refused."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gemmsmith._ops.moe import _moe
from gemmsmith._ops.moe_training import GATE_DEFAULTS, Layer, Needs, layer_gradients, trainable_moe
from gemmsmith._ops.slot_gemms import Weights
from gemmsmith._ops.swiglu_training import moe_keeping_gate_up
from gemmsmith._torch.autograd import has_own_derivative, is_tracked
from gemmsmith._torch.declaration import DECLARED
from gemmsmith._torch.eager import without_autograd
from gemmsmith._torch.refusal import Function, refuse_derivative

# The options of `moe` that the backward pass does not know, with the defaults that they must have.
_OTHER_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(_moe).parameters.items()
    if parameter.default is not parameter.empty and name not in Layer._fields
}
_GRADIENT_PLACES = (0, 1, 3, 6)  # of x, both weights' data and topk_weights, among the inputs of a `MoeFunction`
_NO_SECOND_DERIVATIVE = "moe: there is no second derivative. Detach its gradients, or build the layer from grouped_mm."
_NO_TANGENT = "moe: there is no derivative in forward mode. Use reverse mode, or build the layer from grouped_mm."


class MoeFunction(Function):
    """Its first inputs are the fields of a `Layer`, with each `Weights` as two, since autograd looks into no tuple."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise RuntimeError(_NO_TANGENT)


def inputs_of(layer: Layer) -> tuple[Any, ...]:
    return layer.x, *layer.w_gate_up, *layer.w_down, *layer[3:]


def layer_of(inputs: Sequence[Any]) -> Layer:
    return Layer(inputs[0], Weights(*inputs[1:3]), Weights(*inputs[3:5]), *inputs[5 : len(Layer._fields) + 2])


def weights_of(operand: Any) -> Weights:
    return Weights(*operand) if isinstance(operand, tuple | list) and len(operand) == 2 else Weights(operand)


def save_inputs(ctx: Any, inputs: Sequence[Any], *kept: Tensor) -> None:
    """With what is `kept`, only the gradient of `w_gate_up` reads `x`. An empty tensor otherwise stands for it."""
    if kept and not ctx.needs_input_grad[1]:
        inputs = inputs[0].new_empty(0), *inputs[1:]
    ctx.options = [None if isinstance(item, Tensor) else item for item in inputs]
    ctx.save_for_backward(*(item if isinstance(item, Tensor) else None for item in inputs), *kept)


def input_gradients(
    ctx: Any, gradient: Tensor, compute: Callable[[Layer, Needs, Sequence[Tensor]], Sequence[Tensor | None]]
) -> tuple[Tensor | None, ...]:
    """The result of `backward`. `compute` gets what `save_inputs` was given, and returns as `layer_gradients` does."""
    saved = ctx.saved_tensors
    inputs = [option if tensor is None else tensor for option, tensor in zip(ctx.options, saved, strict=False)]
    needs = Needs(*(inputs[place].dtype if ctx.needs_input_grad[place] else None for place in _GRADIENT_PLACES))
    with without_autograd():
        gradients = compute(layer_of(inputs), needs, saved[len(inputs) :])

    sources = [item for item in (gradient, *saved) if is_tracked(item)]
    results: list[Tensor | None] = [None] * len(inputs)
    for place, result in zip(_GRADIENT_PLACES, gradients, strict=True):
        if result is not None:
            results[place] = refuse_derivative(_NO_SECOND_DERIVATIVE, result, sources) if sources else result
    return tuple(results)


def unknown_option(options: Mapping[str, Any]) -> str | None:
    """The name of an option that is set, and that the backward pass would ignore. The compiler traces this."""
    for name, default in _OTHER_OPTIONS.items():
        value = options.get(name, default)
        if isinstance(value, Tensor) or value != default:
            return name
    return None


class _Moe(MoeFunction):
    """Its outputs are the result, and the first product if the backward pass is not to compute it again.

    The kept product is a differentiable output only so that the refusal of a second derivative is linked to `x`.
    """

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        layer = layer_of(inputs)
        if _can_keep(layer):
            weights = *layer.w_gate_up.or_its_copy(), *layer.w_down.or_its_copy()
            routing = layer.topk_idx, layer.topk_weights
            return moe_keeping_gate_up(layer.x, *weights, *routing, layer.activation_clamp, layer.expert_map)
        arguments = layer.x, layer.w_gate_up.operand(), layer.w_down.operand(), layer.topk_idx, layer.topk_weights
        if layer.quantizes:
            return (trainable_moe(*arguments),)
        options = {name: getattr(layer, name) for name in ("activation_clamp", "expert_map", *GATE_DEFAULTS)}
        return (_moe(*arguments, **options),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        save_inputs(ctx, inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)

        def compute(layer: Layer, needs: Needs, kept: Sequence[Tensor]) -> Sequence[Tensor | None]:
            return layer_gradients(gradient, layer, needs, kept[0] if kept else None)

        return input_gradients(ctx, gradient, compute)


def _can_keep(layer: Layer) -> bool:
    """Only for SwiGLU. Not for an empty layer, nor for arguments whose fault a check on no tokens would miss."""
    tensors = layer.x, layer.topk_idx, layer.topk_weights
    if not all(isinstance(tensor, Tensor) and tensor.dim() == 2 for tensor in tensors):
        return False
    has_same_tokens = all(tensor.shape[0] == layer.x.shape[0] for tensor in tensors)
    return has_same_tokens and layer.is_fp8_swiglu() and not layer.is_empty()


def _moe_rule(*values: Any) -> Any:
    named = DECLARED["moe"].named(values)
    weights: dict[str, Any] = {name: weights_of(named[name]) for name in ("w_gate_up", "w_down")}
    if not isinstance(named["x"], Tensor):
        return "with a quantised x"
    if not all(isinstance(each.data, Tensor) for each in weights.values()):
        return None  # the call itself then refuses them
    if any(has_own_derivative(part) for each in weights.values() if each.scales is not None for part in each):
        return "in quantised weights"
    if any(has_own_derivative(named[name]) for name in ("gate_up_bias", "down_bias")):
        return "in its biases"
    if name := unknown_option(named):
        return f"with {name}"
    layer = Layer(**{name: value for name, value in (named | weights).items() if name in Layer._fields})
    return _Moe.apply(*inputs_of(layer))[0]


def _trainable_moe_rule(x: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Any:
    layer = Layer(x, Weights(w_gate_up), Weights(w_down), topk_idx, topk_weights, quantizes=True)
    return _Moe.apply(*inputs_of(layer))[0]


MOE_RULES: dict[str, Callable[..., Any]] = {
    "moe": _moe_rule,
    "local_moe": lambda *_: "with out",
    "trainable_moe": _trainable_moe_rule,
    "moe_keeping_gate_up": lambda *values: _Moe.apply(*values, True),
}
