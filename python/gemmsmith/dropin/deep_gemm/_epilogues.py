"""Runs a GEMM or an einsum with one of the epilogue classes. The compiler traces this."""

from typing import Any

import torch

from deep_gemm.epilogue import Alpha, BF16StochasticRounding, FP8CastWithClamp, Identity
from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith._ops.cast import call_with_cast
from gemmsmith._ops.quantize import MX_BLOCK
from gemmsmith.utils.math import _LEAST_MAGNITUDE

_COUNTERS = (torch.uint32, torch.int32)


def run_with_epilogue(call: str, arguments: dict[str, Any], epilogue: object) -> None:
    """`arguments` are those of gemmsmith's function, by name."""
    if not isinstance(epilogue, (Identity, Alpha, BF16StochasticRounding, FP8CastWithClamp)):
        raise RuntimeError(
            f"{call}: epilogue is of type {type(epilogue).__name__}. Pass None, or an Identity, Alpha, "
            "BF16StochasticRounding or FP8CastWithClamp of deep_gemm.epilogue."
        )
    if arguments.get("alpha") is not None or isinstance(arguments["d"], (tuple, list)):
        other = "a (data, scales) pair as d" if arguments.get("alpha") is None else "alpha"
        raise RuntimeError(f"{call}: epilogue was given together with {other}. Pass only one of them.")
    if isinstance(epilogue, FP8CastWithClamp):
        cast_to_mxfp8(call, arguments, epilogue)
    elif isinstance(epilogue, Alpha):
        call_with_cast(call, {**arguments, "alpha": epilogue.alpha})
    else:
        call_with_cast(call, arguments, stochastic=isinstance(epilogue, BF16StochasticRounding))


def cast_to_mxfp8(call: str, arguments: dict[str, Any], epilogue: FP8CastWithClamp, *, tiled: bool = False) -> None:
    """With `tiled`, the scales are in the 128x4 layout."""
    sfd, count = epilogue.sfd, epilogue.clamped_count
    check_torch_tensor(call, "sfd", sfd)
    if sfd.dtype != torch.int32:
        raise RuntimeError(f"{call}: sfd has dtype {sfd.dtype}. Pass torch.int32, for packed UE8M0 scales.")
    if count is not None:
        check_torch_tensor(call, "clamped_count", count)
        if count.numel() != 1 or count.dtype not in _COUNTERS or count.device != sfd.device:
            raise RuntimeError(
                f"{call}: clamped_count is {count.dtype} {list(count.shape)} on {count.device}. Pass one torch.uint32 "
                f"on {sfd.device}."
            )
    total = None if count is None else sfd.new_zeros(1)  # the caller's is written only once the call has been checked
    cast = {"block": MX_BLOCK[1], "least_magnitude": _LEAST_MAGNITUDE, "clamp_value": epilogue.clamp_value}
    call_with_cast(call, {**arguments, "d": (arguments["d"], sfd)}, tiled_scales=tiled, clamped_count=total, **cast)
    if count is not None and total is not None:
        count.view(torch.int32).copy_(total[0])
    a = arguments["a"]
    if 0 in (a[0] if isinstance(a, (tuple, list)) else a).shape:
        sfd.zero_()
