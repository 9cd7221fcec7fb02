"""Puts our kernels first in vLLM's choices. Nothing is changed until all that it needs has been imported."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import PlatformEnum, current_platform
from vllm.preload import model_share
from vllm.utils import deep_gemm

import gemmsmith
from gemmsmith.plugins import SWITCH
from gemmsmith.plugins._common import VLLM_LOGGER, is_dropin_first
from gemmsmith.plugins._compiling import wait_for_compiles
from gemmsmith.plugins.vllm import _mx_experts
from gemmsmith.plugins.vllm._experts import BACKEND_NAME, GemmsmithExperts
from gemmsmith.plugins.vllm._linear import KERNELS
from gemmsmith.plugins.vllm._shared_weights import with_our_mark
from gemmsmith.plugins.vllm._summary import summarize


def install() -> None:
    for kernel in (*KERNELS.values(), GemmsmithExperts):
        if kernel.__abstractmethods__:
            raise TypeError(f"{kernel.__name__} would need {', '.join(sorted(kernel.__abstractmethods__))}")
    follow_batch_invariance()

    # `register_linear_kernel` would append, and the first kernel that can run a layer gets it.
    for choices, kernel in KERNELS.items():
        getattr(linear, choices)[PlatformEnum.CUDA].insert(0, kernel)
    # A platform plug-in could do this too, but only one of those may be active.
    platform = type(current_platform)
    others = platform.get_moe_backends
    platform.get_moe_backends = staticmethod(lambda: {**others(), BACKEND_NAME: GemmsmithExperts})
    _mx_experts.install()
    # vLLM hashes these into the key of its compiled graphs, which hold our operators, and copies them to Ray's workers.
    envs.environment_variables[SWITCH] = _graph_factors
    loading.finalize_model_weights = _with_summary(loading.finalize_model_weights)
    model_share.build_weight_cache_key = with_our_mark(model_share.build_weight_cache_key)
    if is_dropin_first():
        lift_nvcc_requirement()


def _graph_factors() -> tuple[str | bool, ...]:
    """What vLLM's key for compiled graphs lacks: our version, and whether our kernels were chosen."""
    return gemmsmith.__version__, *(kernel.is_in_use for kernel in KERNELS.values()), is_dropin_first()


def follow_batch_invariance() -> None:
    if envs.VLLM_BATCH_INVARIANT:
        gemmsmith.use_deterministic_algorithms(True)


def _with_summary(finalize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(finalize)
    def finalize_and_log(model: torch.nn.Module, *arguments: Any, **keywords: Any) -> None:
        finalize(model, *arguments, **keywords)
        wait_for_compiles()
        init_logger(VLLM_LOGGER).info_once("%s", summarize(model).line("vLLM"), scope="local")  # one rank of a node

    return finalize_and_log


def lift_nvcc_requirement() -> None:
    """vLLM uses `deep_gemm` only where it finds a recent nvcc, which the drop-in does not need."""
    deep_gemm._deep_gemm_nvcc_path = lambda: "NVRTC"
    deep_gemm._nvcc_version = lambda path: None
    deep_gemm.is_deep_gemm_supported.cache_clear()
