"""Lays out a tensor-parallel shard of experts whose ends cut the checkpoint's 128x128 blocks, with no value changed.

The order of an expert's intermediate channels is free, if gate, up and down agree on it. So the shard's whole blocks go
first, and its partial ones last, where the down GEMM's last block of K may be short. If both ends cut a block, the
first of those two is padded with zeros. Gate and up get a scale for each row, since up then starts inside a block.
"""

import itertools

import torch
from torch import Tensor

_BLOCK = 128

_Pair = tuple[Tensor, Tensor]


def align_shard(gate_up: _Pair, down: _Pair, first_channel: int) -> tuple[_Pair, _Pair]:
    """The pairs that `gemmsmith.moe` takes.

    Args:
        gate_up: E4M3 [E, 2I, H], and scales that are repeated over square blocks small enough to tile the shard.
        down: E4M3 [E, H, I], and such scales.
        first_channel: Where the shard starts in the checkpoint's intermediate dimension.
    """
    width = down[0].shape[2]
    small_block = width // down[1].shape[2]
    repeats = _BLOCK // small_block
    order = torch.tensor(channel_order(first_channel, width), device=down[0].device)
    is_padding, channels = order < 0, order.clamp_min(0)
    rows = torch.cat([channels, channels + width])

    gate_up_data = gate_up[0].view(torch.uint8)[:, rows].masked_fill_(is_padding.repeat(2)[:, None], 0)
    down_data = down[0].view(torch.uint8)[:, :, channels].masked_fill_(is_padding, 0)
    gate_up_scales = gate_up[1][:, rows // small_block, ::repeats]
    down_scales = down[1][:, ::repeats, channels[::_BLOCK] // small_block]
    # The GEMM reads one block of K of many rows' scales at a time.
    gate_up_scales = gate_up_scales.mT.contiguous().mT
    return (gate_up_data.view(gate_up[0].dtype), gate_up_scales), (down_data.view(down[0].dtype), down_scales)


def channel_order(first_channel: int, width: int) -> list[int]:
    """The shard's channels in their new order, with -1 for padding."""
    by_block = itertools.groupby(range(width), lambda channel: (first_channel + channel) // _BLOCK)
    *blocks, last = sorted((list(channels) for _, channels in by_block), key=len, reverse=True)
    return [channel for block in blocks for channel in block + [-1] * (_BLOCK - len(block))] + last
