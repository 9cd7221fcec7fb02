"""Checks of the calls that lay scales out."""

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import ROW_BLOCK, RandomData
from gemmsmith._harness.checks.common import Result, int32_vector, powers_of_two
from gemmsmith._harness.operations import BLOCK
from gemmsmith.utils.math import pack_ue8m0_to_int


def transposed_layout(device: torch.device) -> Result:
    scales = RandomData(device, fp8=False).addend((2, 333, 7))
    return _compare_layout(gemmsmith.get_mn_major_tma_aligned_tensor(scales), scales, (336 * 7, 1, 336))


def packed_layout(device: torch.device) -> Result:
    scales = powers_of_two(device, 333, 7)
    return _compare_layout(gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales), _words(scales), (1, 336))


def k_grouped_layout(device: torch.device) -> Result:
    blocks = [5, 1, 2]
    lengths = [count * BLOCK for count in blocks]
    scales = powers_of_two(device, sum(blocks), 136)
    pack = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    packed = pack(scales, int32_vector(device, lengths), lengths, BLOCK, BLOCK)
    return _compare_layout(packed, torch.cat([_words(group.T).T for group in scales.split(blocks)]), (136, 1))


def required_layout(device: torch.device) -> Result:
    scales = RandomData(device, fp8=False).addend((5, 7))
    return _compare_layout(gemmsmith.transform_sf_into_required_layout(scales, 5, 7 * BLOCK, ROW_BLOCK), scales, (1, 8))


def _compare_layout(result: Tensor, expected: Tensor, strides: tuple[int, ...]) -> Result:
    if result.stride() != strides:
        raise RuntimeError(f"the result has strides {result.stride()}, and not {strides}")
    return cases.relative_error([(result.double(), expected.double())]), 0.0


def _words(scales: Tensor) -> Tensor:
    """Packed scales, with 0 in unused bytes."""
    return pack_ue8m0_to_int(torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4)))
