"""Import this before SGLang. With no GPU, it has SGLang see an H100 and compute on the CPU.

SGLang imports its own kernel library and torchvision whether or not it calls them. Where they are not installed, they
are stood in for by modules whose functions raise.
"""

import contextlib
import importlib.machinery
import os
import sys
import types
from typing import NamedTuple

import torch
import transformers

os.environ |= {"HF_HUB_OFFLINE": "1"}


class StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **keywords):
        raise NotImplementedError(f"{self.__name__} is not installed")


class StandInFinder:
    """It comes last, so a package that is installed wins."""

    packages = ("sgl_kernel", "torchvision")

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def pretend_to_be_hopper():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    answers = {"is_cuda": True, "get_device_sm": 90, "get_device_capability": (9, 0), "get_device": "cpu"}
    for name, answer in answers.items():
        HookRegistry.register(
            f"sglang.srt.utils.device.{name}", lambda *_, answer=answer, **__: answer, HookType.REPLACE
        )
    HookRegistry.apply_hooks()


@contextlib.contextmanager
def server(*, tp=1, ep=1, rank=0, **server_arguments):
    """Sets the process up as SGLang's scheduler does, as one rank of `tp`. The ranks cannot communicate."""
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.runtime_context import get_context, get_parallel

    moe_tp = tp // ep
    placement = {"tp_size": tp, "tp_rank": rank, "attn_tp_size": tp, "attn_tp_rank": rank}
    placement |= {"moe_ep_size": ep, "moe_ep_rank": rank // moe_tp, "moe_tp_size": moe_tp, "moe_tp_rank": rank % moe_tp}
    with (
        get_context().override_server_args(**server_arguments) as arguments,
        get_parallel().override(**placement, tp_group=Group(tp, rank)),
    ):
        initialize_moe_config()
        initialize_fp8_gemm_config()
        yield arguments


class Group(NamedTuple):
    world_size: int
    rank_in_group: int


transformers.utils.is_torchvision_available()  # it caches the answer, which the stand-in would change
sys.meta_path.append(StandInFinder())
if not torch.cuda.is_available():
    pretend_to_be_hopper()
