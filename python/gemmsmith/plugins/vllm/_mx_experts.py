"""Has vLLM offer us its MXFP8 and MXFP4 experts, whose selectors do not ask the platform for backends of its own."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle import mxfp8
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend, Mxfp4MoEKernelOracle
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static

from gemmsmith.plugins.vllm._experts import BACKEND_NAME, GemmsmithExperts

# The enumeration is closed. On CUDA vLLM never chooses this member, for which it pads little and quantises nothing.
_OUR_MXFP4_BACKEND = Mxfp4MoeBackend.XPU


def install() -> None:
    mxfp8._SUPPORTED_BACKENDS = (Fp8MoeBackend.OOT, *mxfp8._SUPPORTED_BACKENDS)
    mxfp8._BACKEND_NAME_MAP[BACKEND_NAME] = Fp8MoeBackend.OOT
    others = mxfp8._mxfp8_backend_to_kernel_cls
    mxfp8._mxfp8_backend_to_kernel_cls = lambda backend: (
        [GemmsmithExperts] if backend == Fp8MoeBackend.OOT else others(backend)
    )

    # In the module of the methods that read checkpoints. Those that quantise a model as it loads are left alone.
    mxfp4.select_mxfp4_moe_backend = _with_us_first(mxfp4.select_mxfp4_moe_backend)
    mxfp4.select_deepseek_v4_mxfp4_moe_backend = _with_us_first(mxfp4.select_deepseek_v4_mxfp4_moe_backend)
    convert = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format = _with_our_layout(convert)


def _with_us_first(select: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(select)
    def select_ours_or_theirs(config: Any, *arguments: Any, **keywords: Any) -> Any:
        if Mxfp4MoEKernelOracle.maybe_skip_for_requantization_source() is None:
            oracle = Mxfp4MoEKernelOracle(config, kMxfp4Static, None)
            if config.moe_backend == BACKEND_NAME:
                return oracle.return_or_raise(_OUR_MXFP4_BACKEND, None, [GemmsmithExperts], backend_name=BACKEND_NAME)
            if config.moe_backend == "auto" and oracle.try_backend(_OUR_MXFP4_BACKEND, [GemmsmithExperts])[0]:
                return _OUR_MXFP4_BACKEND, GemmsmithExperts
        return select(config, *arguments, **keywords)

    return select_ours_or_theirs


def _with_our_layout(convert: Callable[..., Any]) -> Callable[..., Any]:
    """For gpt-oss, vLLM does not ask the experts' class to lay the weights out."""

    @functools.wraps(convert)
    def convert_for_us_or_them(*, mxfp4_backend: Any, layer: Any, **keywords: Any) -> Any:
        weights: tuple[Tensor, ...] = convert(mxfp4_backend=mxfp4_backend, layer=layer, **keywords)
        is_ours = mxfp4_backend == _OUR_MXFP4_BACKEND
        return GemmsmithExperts.prepare_mxfp4_weights(layer, *weights) if is_ours else weights

    return convert_for_us_or_them
