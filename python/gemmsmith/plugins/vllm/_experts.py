"""vLLM's quantised experts, on `gemmsmith.moe`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
    kMxfp4Static,
    kMxfp8Dynamic,
    kMxfp8Static,
)

import gemmsmith
from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith._ops.weight_formats import SMALL_BLOCK, weight_block
from gemmsmith.plugins._common import OTHER_FORMAT
from gemmsmith.plugins._compiling import compile_experts, compile_in_background
from gemmsmith.plugins._shards import align_shard
from gemmsmith.plugins.vllm._linear import mxfp4_refusal
from gemmsmith.plugins.vllm._shared_weights import preload_refusal

BACKEND_NAME = "gemmsmith"
REFUSAL_ATTRIBUTE = "gemmsmith_refusal"  # on a layer's FusedMoEConfig, once vLLM has offered us that layer

# These models reach into vLLM's own expert kernels. vLLM imports a model's package only to serve it.
_MODELS_WITH_OWN_EXPERT_STEPS = ("vllm.models.ergo", "vllm.models.glm5next", "vllm.models.muse_spark")
_WHOLE_KEYS = (kFp8StaticChannelSym, kFp8StaticTensorSym)
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")

# The keywords of `moe` for each activation, from the layer's ApplyMoEActivationConfig. They hold just those of its
# numbers that vLLM's own `apply_moe_activation` reads.
_ACTIVATIONS: dict[Any, Callable[[Any], dict[str, Any]]] = {
    MoEActivation.SILU: lambda numbers: {"activation_clamp": numbers.clamp_limit},
    MoEActivation.GELU: lambda _: {"activation": "geglu"},
    MoEActivation.GELU_TANH: lambda _: {"activation": "geglu_tanh"},
    MoEActivation.RELU2_NO_MUL: lambda _: {"activation": "relu2"},
    MoEActivation.SWIGLUOAI: lambda _: {
        "activation_clamp": 7.0,
        "activation_alpha": 1.702,
        "activation_beta": 1.0,
        "alternating_rows": True,
    },
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: lambda numbers: {
        "activation_clamp": numbers.clamp_limit,
        "activation_alpha": numbers.alpha,
        "activation_beta": numbers.beta,
    },
    MoEActivation.SITU: lambda numbers: {
        "activation": "situ",
        "activation_alpha": numbers.activation_situ_beta,
        "activation_beta": max(numbers.activation_situ_linear_beta or 0.0, 0.0),
    },
}


def _refusal(config: Any, weight_key: Any) -> str | None:
    """The reasons that vLLM's own questions to a kernel do not cover."""
    if _is_unaligned_shard(config, weight_key):
        if not config.is_act_and_mul or config.activation == MoEActivation.SWIGLUOAI or config.has_bias:
            return "its shard cuts a block, and it has biases, interleaved rows or no up"  # see `align_shard`
    elif not _has_our_format(weight_key):
        return OTHER_FORMAT
    if config.in_dtype != torch.bfloat16:
        return "its activations are not BF16"
    if refusal := preload_refusal(get_current_vllm_config()):
        return refusal
    if config.moe_backend == BACKEND_NAME:
        return None
    if weight_key == kMxfp4Static and (refusal := mxfp4_refusal("moe")):
        return refusal
    named = [name for name in _DEEP_GEMM_SWITCHES if envs.is_set(name)]
    if named and all(getattr(envs, name) for name in _DEEP_GEMM_SWITCHES):
        return f"{named[0]} names DeepGEMM"
    if any(package in sys.modules for package in _MODELS_WITH_OWN_EXPERT_STEPS):
        return "this model has steps of its own inside vLLM's expert kernels"
    return None


def _has_our_format(weight_key: Any) -> bool:
    if weight_key in (*_WHOLE_KEYS, kMxfp8Static, kMxfp4Static):
        return True
    if weight_key != kFp8Static128BlockSym:
        stored = getattr(get_current_vllm_config().quant_config, "weight_block_size", None)
        return weight_key is not None and tuple(weight_key.scale.group_shape) == tuple(stored or ()) == SMALL_BLOCK
    # For compressed-tensors, vLLM gives this key for blocks of any size, and does not say which scheme is the layer's.
    schemes = getattr(get_current_vllm_config().quant_config, "target_scheme_map", {})
    blocks = (getattr(scheme.get("weights"), "block_structure", None) for scheme in schemes.values())
    return all(block is None or tuple(block) in (WEIGHT_BLOCK, SMALL_BLOCK) for block in blocks)


def _is_unaligned_shard(config: Any, weight_key: Any) -> bool:
    """Where a rank's shard cuts the checkpoint's 128x128 blocks, vLLM repeats each scale over smaller blocks."""
    stored = getattr(get_current_vllm_config().quant_config, "weight_block_size", None)
    if weight_key is None or stored != list(WEIGHT_BLOCK):
        return False
    return bool(list(weight_key.scale.group_shape) == refine_fp8_moe_block_shape(config, stored))


def _fastest_form(scales: Tensor) -> Tensor:
    """Floats, or for MXFP8's bytes words, unless one word for each row would not show its block."""
    if scales.dtype != torch.uint8:
        return scales.float()
    return gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales) if scales.shape[-1] > 4 else scales


class GemmsmithExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    """The whole layer in one call: sorting, quantising, both GEMMs, the activation and the weighted sum."""

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        ask_vllm = modular_kernel.FusedMoEExpertsModular.is_supported_config
        refusal = _refusal(moe_config, weight_key)
        refusal = refusal or ask_vllm(cls, moe_config, weight_key, activation_key, activation_format)[1]
        setattr(moe_config, REFUSAL_ATTRIBUTE, refusal)
        if refusal is None:
            compile_in_background(experts=True)
        return refusal is None, refusal

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard  # a slot of -1 adds nothing, whatever its token

    @staticmethod
    def _supports_current_device() -> bool:
        return True  # the class is registered only on a GPU that we take

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        # `_refusal` judges the weights, which takes the layer's sizes.
        return bool(activation_key == (kMxfp8Dynamic if weight_key == kMxfp8Static else kFp8Dynamic128Sym))

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """If the checkpoint asks for another, vLLM warns, or under VLLM_STRICT_QUANT_SCHEME keeps the layer."""
        is_finer = weight_key in _WHOLE_KEYS and activation_key is not None
        return kFp8Dynamic128Sym if is_finer or weight_key == kMxfp4Static else activation_key

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return not moe_parallel_config.use_passthrough_all2all  # which leaves the exchange of tokens to the experts

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def prepare_fp8_weights(
        layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gate_up, down = (w13, _fastest_form(w13_scale)), (w2, _fastest_form(w2_scale))
        if getattr(layer.quant_method, "weight_scale_refine", None) is not None:
            gate_up, down = align_shard(gate_up, down, layer.moe_config.tp_rank * w2.shape[2])
        if weight_block(*down) != WEIGHT_BLOCK:
            compile_experts(gate_up, down)
        return gate_up[0], down[0], gate_up[1], down[1]

    @staticmethod
    def prepare_mxfp4_weights(
        layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, w13_bias: Any, w2_bias: Any, *_: Any
    ) -> tuple[Any, ...]:
        gate_up, down = (
            gemmsmith.pack_weight((w13.data, w13_scale.data)),
            gemmsmith.pack_weight((w2.data, w2_scale.data)),
        )
        compile_experts(gate_up, down)
        return gate_up[0], down[0], gate_up[1], down[1], w13_bias, w2_bias

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> None:
        raise NotImplementedError(
            "gemmsmith: this model changes each expert's result before the sum, which gemmsmith.moe cannot do. "
            "Pass --moe-backend triton."
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        """`moe` quantises tokens as it sorts them, but FP8 halves those that first travel between GPUs."""
        parallel = self.moe_config.moe_parallel_config
        tokens_travel = parallel.use_all2all_kernels or parallel.dp_size > 1
        is_fp8 = self.quant_config.use_fp8_w8a8 and self.block_shape in (None, list(WEIGHT_BLOCK))
        return not (tokens_travel and is_fp8)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # `moe` takes its workspace from PyTorch's allocator

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if a1q_scale is not None and self.block_shape is None:  # one for each token, or for all
            a1q_scale = a1q_scale.reshape(-1, 1).expand(len(output), -(-output.shape[1] // WEIGHT_BLOCK[1]))
        gemmsmith.moe(
            hidden_states if a1q_scale is None else (hidden_states, a1q_scale),
            (w1, self.w1_scale),
            (w2, self.w2_scale),
            topk_ids,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            expert_map=expert_map,
            out=output,
            **_ACTIVATIONS[activation](self.activation_config),
        )
