"""On Hopper a layer holds MXFP4 as `pack_weight` leaves it. Either layout works anywhere, and the plain is saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._ops.formats import holds_fp4, is_prepacked
from gemmsmith._ops.pack_weight import pack_weight, unpack_weight
from gemmsmith._ops.weight_formats import packing_pays

_SPARE_SHARE = 0.25  # of a GPU's memory, which the copies in a state dict leave free


def plain(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return unpack_weight(pair) if is_prepacked(pair[0]) else (pair[0], pair[1])


def packed(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Only MXFP4 changes, and only if its sizes allow."""
    if not holds_fp4(pair[0]) or is_prepacked(pair[0]):
        return pair[0], pair[1]
    data, scales = pack_weight(pair)
    return (data, scales) if is_prepacked(data) else (pair[0], pair[1])  # and not the copies that it then makes


def laid_out_for(device: torch.device, pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return packed(pair) if holds_fp4(pair[0]) and packing_pays(device) else plain(pair)


def laid_out_like(data: Tensor, pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return packed(pair) if is_prepacked(data) else plain(pair)


def plain_for_saving(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The copy is in host memory if the GPU is filling up, as it may hold the model only once."""
    data, scales = plain(pair)
    if data is pair[0] or not data.is_cuda:
        return data, scales
    free, total = torch.cuda.mem_get_info(data.device)
    return (data, scales) if free > _SPARE_SHARE * total else (data.cpu(), scales.cpu())
