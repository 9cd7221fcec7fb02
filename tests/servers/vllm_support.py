"""Import this before vLLM. With no GPU, it gives vLLM a CUDA platform that reports an H100 and computes on the CPU."""

import os
import sys
import types

import torch

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


def pretend_to_be_hopper():
    # vLLM's compiled kernels link to the driver.
    for name in ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = types.ModuleType(name)
    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability: capability >= 90)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class HopperOnTheCpu(NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        capability = (9, 0)

        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(*cls.capability)

        @classmethod
        def get_device_name(cls, device_id=0):
            return "NVIDIA H100 80GB HBM3"

        @classmethod
        def get_device_total_memory(cls, device_id=0):
            return 80 * 2**30

        @classmethod
        def num_compute_units(cls, device_id=0):
            return 132

        @classmethod
        def is_arch_support_pdl(cls):
            return True

    vllm.platforms._current_platform = HopperOnTheCpu()


if not torch.cuda.is_available():
    pretend_to_be_hopper()


def register_qwen3():
    """Given the class, vLLM starts no second Python to inspect it."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)
