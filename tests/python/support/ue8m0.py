"""Packed UE8M0 scales in plain PyTorch. It shares no code with the library."""

import torch


def packed(scales, spare_byte=0):
    """[..., S] floats as row-major [..., ceil(S / 4)] words. What is neither zero nor a power of two becomes NaN."""
    *leading, blocks = scales.shape
    words = -(-blocks // 4)
    bits = scales.view(torch.int32)
    is_exact = ((bits >= 0) & (bits % 2**23 == 0)) | (bits == 2**22)
    exponents = torch.full((*leading, words, 4), spare_byte, dtype=torch.int64, device=scales.device)
    exponents.view(*leading, 4 * words)[..., :blocks] = torch.where(is_exact, bits >> 23, 255)
    return (exponents << torch.arange(0, 32, 8, device=scales.device)).sum(-1).to(torch.int32)


def as_bytes(scales):
    return (scales.view(torch.int32) >> 23 & 255).to(torch.uint8)


# The forms that scales can be passed in. All but floats keep only the exponent.
# The unused bytes of a last word stand for NaN.
SCALE_FORMS = {
    "floats": lambda scales: scales,
    "words": lambda scales: packed((scales.view(torch.int32) & 0x7F800000).view(torch.float32), spare_byte=255),
    "bytes": as_bytes,
    "e8m0": lambda scales: as_bytes(scales).view(torch.float8_e8m0fnu),
}


def as_floats(scales):
    """Any of those forms in float64. Words give four columns each."""
    if scales.dtype == torch.float32:
        return scales.double()
    if scales.dtype == torch.int32:
        scales = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    else:
        scales = scales.view(torch.uint8)
    powers = [2.0 ** (byte - 127) for byte in range(255)] + [torch.nan]
    return torch.tensor(powers, dtype=torch.float64, device=scales.device)[scales.long()]


def packed_by_group(scales, blocks, words, spare_byte=0):
    """[mn, S] floats, of which each group in turn has `blocks` columns, as [mn, words]."""
    groups = scales[:, : sum(blocks)].split(blocks, dim=1)
    spare = packed(scales.new_zeros(len(scales), 4 * words))
    return torch.cat([*(packed(group, spare_byte) for group in groups), spare], dim=1)[:, :words]
