"""Packed UE8M0 scales in plain PyTorch. It shares no code with the library."""

import torch


def packed(scales, spare_byte=0):
    """[..., S] floats as row-major [..., ceil(S / 4)] words."""
    *leading, blocks = scales.shape
    words = -(-blocks // 4)
    exponents = torch.full((*leading, words, 4), spare_byte, dtype=torch.int64, device=scales.device)
    exponents.view(*leading, 4 * words)[..., :blocks] = scales.view(torch.int32) >> 23 & 255
    return (exponents << torch.arange(0, 32, 8, device=scales.device)).sum(-1).to(torch.int32)


def packed_by_group(scales, blocks, words, spare_byte=0):
    """[mn, S] floats, of which each group in turn has `blocks` columns, as [mn, words]."""
    groups = scales[:, : sum(blocks)].split(blocks, dim=1)
    spare = packed(scales.new_zeros(len(scales), 4 * words))
    return torch.cat([*(packed(group, spare_byte) for group in groups), spare], dim=1)[:, :words]
