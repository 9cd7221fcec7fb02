"""vLLM can take weights from another process, already laid out for the kernels that were chosen there.

Some kernels swap gate and up, which no shape reveals, and vLLM compares only the backends that the user named.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any


def preload_refusal(vllm_config: Any) -> str | None:
    """The processes of `vllm preload` load no plug-in."""
    if vllm_config is not None and vllm_config.load_config.load_format == "ipc_cache":
        return "vllm preload lays the weights out for vLLM's kernels"
    return None


def with_our_mark(build_key: Callable[..., Any]) -> Callable[..., Any]:
    """Has `--load-format model_share` refuse a peer if only one of the two runs the plug-in."""

    @functools.wraps(build_key)
    def build_marked_key(vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        key = build_key(vllm_config, *arguments, **keywords)
        if preload_refusal(vllm_config):
            return key
        return dataclasses.replace(key, moe_backend=f"{key.moe_backend} with gemmsmith")

    return build_marked_key
