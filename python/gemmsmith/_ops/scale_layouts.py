"""Conversions between the layouts of FP8 scales. The results are PyTorch tensors, and PyTorch is imported lazily."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import check_integer, check_integers, to_flag, wrong_type
from gemmsmith._ops.formats import SCALES_PER_WORD
from gemmsmith._torch import compiler
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_ALIGNED_ROWS = 4  # of 32-bit elements, in 16 bytes
_KEEP, _TRANSPOSE, _PACK = range(3)  # ops::ScaleTransform


def _fake_transposed(sf: torch.Tensor) -> torch.Tensor:
    return sf.new_empty_strided(sf.shape, _mn_major_strides(sf.shape))


def _empty_packed(sf: torch.Tensor, **_: Any) -> torch.Tensor:
    import torch

    *leading, blocks = sf.shape
    shape = (*leading, -(-blocks // SCALES_PER_WORD))
    return sf.new_empty_strided(shape, _mn_major_strides(shape), dtype=torch.int32)


def _fake_k_grouped(
    sf: torch.Tensor, grouped_layout: torch.Tensor, ks_cpu: Sequence[int] | None, gran_k: int, **_: Any
) -> torch.Tensor:
    import torch

    if ks_cpu:
        rows = sum(-(-length // (SCALES_PER_WORD * gran_k)) for length in ks_cpu)
    else:
        rows = (sf.shape[0] + (SCALES_PER_WORD - 1) * grouped_layout.shape[0]) // SCALES_PER_WORD
    return sf.new_empty((rows, sf.shape[1]), dtype=torch.int32)


def _fake_transformed(
    sf: torch.Tensor,
    mn: int,
    recipe: Sequence[int],
    is_sfa: bool | None,
    disable_ue8m0_cast: bool,
    expand_rows: bool,
    **_: Any,
) -> torch.Tensor:
    block_rows = _block_rows(recipe, is_sfa)
    if expand_rows:
        sf = sf if block_rows == 1 else sf.new_empty((*sf.shape[:-2], mn, sf.shape[-1]))
        if _holds_words(sf):
            return sf if block_rows == 1 else _fake_transposed(sf)
        return _fake_transposed(sf) if disable_ue8m0_cast and sf.itemsize > 1 else _empty_packed(sf)
    if sf.itemsize == 1:
        return _empty_packed(sf)
    if _holds_words(sf) or block_rows != 1:
        return sf
    return _fake_transposed(sf) if recipe[-1] == 128 or disable_ue8m0_cast else _empty_packed(sf)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` rounded up to the elements that fill a multiple of 16 bytes. `element_size` is in bytes, and divides 16."""
    if compiler.is_compiling() and element_size in (1, 2, 4, 8, 16):
        return x + -x % (16 // element_size)
    check_integer("get_tma_aligned_size", "x", x)
    check_integer("get_tma_aligned_size", "element_size", element_size)
    size: int = native.get_tma_aligned_size(x, element_size)
    return size


@operator(fake=_fake_transposed)
def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same scales with their rows contiguous, and each column padded to a multiple of 16 bytes.

    Args:
        sf: float32 [mn, S] or [G, mn, S], with any strides.

    Returns:
        A tensor of that shape with strides [T * S,] 1, T, where T is mn rounded up to 4. It is `sf` itself if that has
        these strides.
    """
    call = "get_mn_major_tma_aligned_tensor"
    native.check_plain_scales(call, sf)
    return _transposed(call, sf)


@operator(fake=_empty_packed)
def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """Packs the exponents of four scales along K into each int32, the first in the lowest byte. Nothing is rounded.

    Args:
        sf: float32 [mn, S] or [G, mn, S], with any strides. A scale that is neither a power of two from 2^-127 on
            nor zero becomes NaN, and `GEMMSMITH_CHECK=1` names it.
        psum_layout: Contiguous int32 end offsets of groups of rows, for a single matrix. Other rows become 0.

    Returns:
        int32 [G,] mn, P with strides [T * P,] 1, T, where P is ceil(S / 4) and T is mn rounded up to 4. Unused bytes
        are 0.
    """
    call = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
    native.check_plain_scales(call, sf)
    return _packed(call, sf, psum_layout)


@operator(fake=_fake_k_grouped)
def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor,
    grouped_layout: torch.Tensor,
    ks_cpu: Sequence[int] | None,
    gran_k: int,
    k_alignment: int,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
) -> torch.Tensor:
    """Packs the scales of groups along K. Each group starts a new row of words, and its unused bytes are 0.

    Args:
        sf: float32 [S, mn], with any strides. Each group in turn has ceil(length / gran_k) rows. A scale that is
            neither a power of two from 2^-127 on nor zero becomes NaN.
        grouped_layout: Contiguous int32 [G] on the device of `sf`: the lengths.
        ks_cpu: The lengths as a list, rounded up to `k_alignment` with `use_psum_layout`; or None or [].
        gran_k: The elements of K that share a scale.
        k_alignment: With `use_psum_layout`, a group starts at the end of the one before, rounded up to this.
        use_psum_layout: Takes `grouped_layout` as end offsets.
        use_padded_sf_layout: Whether the gaps between those groups have rows of `sf` too. By default they have if
            `k_alignment` is a multiple of 128, and `sf` covers a multiple of it that reaches the last group's end.

    Returns:
        Contiguous int32 [rows, mn]. `rows` is the sum of ceil(length / (4 * gran_k)) over `ks_cpu`, or without it
        (S + 3 * G) // 4, which is enough for any lengths. Spare rows are 0.
    """
    import torch

    call = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
    padded = None if use_padded_sf_layout is None else to_flag(call, "use_padded_sf_layout", use_padded_sf_layout)
    groups = (grouped_layout, ks_cpu, gran_k, k_alignment, to_flag(call, "use_psum_layout", use_psum_layout), padded)
    rows = native.k_grouped_packed_rows(sf, *groups)
    packed = sf.new_empty((rows, sf.shape[1]), dtype=torch.int32)
    native.pack_k_grouped_scales(sf, *groups, packed)
    return packed


@operator(fake=_fake_transformed)
def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
    expand_rows: bool = False,
) -> torch.Tensor:
    """Checks the scales of an [mn, k] operand, and returns them in a layout that DeepGEMM uses: by default Hopper's.

    Args:
        sf: float32 scales, packed int32 ones, or UE8M0 bytes (uint8 or float8_e8m0fnu). They are
            3-D exactly when `num_groups` is given.
        mn: The operand's rows.
        k: The operand's columns.
        recipe: `(gran_mn, gran_k)`; or `(gran_m, gran_n, gran_k)`, with `is_sfa`.
        num_groups: The number of matrices.
        is_sfa: Whether these are the scales of `a` (`gran_m` applies) or of `b` (`gran_n`). None with a pair.
        disable_ue8m0_cast: Forbids packing float32 scales. Those of (1, 32) blocks then become MN-major.
        psum_layout: As for `get_mn_major_tma_aligned_packed_ue8m0_tensor`, if the scales are packed here.
        expand_rows: Asks for Blackwell's layout. A block's scales are repeated for each of its rows, so a GEMM takes
            the result with a recipe of single rows. It is packed, or with `disable_ue8m0_cast` MN-major.

    Returns:
        For float32 scales: MN-major ones for (1, 128) blocks, packed ones for (1, 32), and `sf` itself for blocks of
        many rows. For bytes, packed scales. For int32 scales, `sf` itself. Packing rounds nothing: a scale that is
        neither a power of two from 2^-127 on nor zero becomes NaN, and `GEMMSMITH_CHECK=1` names it.
    """
    call = "transform_sf_into_required_layout"
    if not isinstance(recipe, tuple | list) or len(recipe) not in (2, 3):
        raise wrong_type(call, "recipe", recipe, "a tuple of 2 or 3 integers")
    check_integers(call, "recipe", recipe, len(recipe))
    if is_sfa is not None:
        is_sfa = to_flag(call, "is_sfa", is_sfa)
    may_pack = not to_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    expand_rows = to_flag(call, "expand_rows", expand_rows)
    transform = native.required_scale_transform(sf, mn, k, recipe, num_groups, is_sfa, may_pack, psum_layout)
    if expand_rows:
        block_rows = _block_rows(recipe, is_sfa)
        if block_rows != 1:
            sf = _repeated_for_rows(sf, mn, block_rows)
        if not _holds_words(sf):
            transform = _PACK if may_pack or sf.itemsize == 1 else _TRANSPOSE
    if transform == _KEEP:
        return sf
    return _transposed(call, sf) if transform == _TRANSPOSE else _packed(call, sf, psum_layout)


def _block_rows(recipe: Sequence[int], is_sfa: bool | None) -> int:
    return recipe[0 if len(recipe) == 2 or is_sfa else 1]


def _holds_words(sf: torch.Tensor) -> bool:
    return sf.itemsize > 1 and not sf.is_floating_point()


def _repeated_for_rows(sf: torch.Tensor, mn: int, block_rows: int) -> torch.Tensor:
    """An MN-major copy with `mn` rows. Bytes become uint8, since PyTorch has few operations for float8_e8m0fnu."""
    import torch

    source = sf.view(torch.uint8) if sf.itemsize == 1 else sf
    shape = (*sf.shape[:-2], mn, sf.shape[-1])
    blocks = torch.arange(mn, device=sf.device) // block_rows
    return source.new_empty_strided(shape, _mn_major_strides(shape)).copy_(source.detach().index_select(-2, blocks))


def _mn_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    pitch = shape[-2] + -shape[-2] % _ALIGNED_ROWS
    return (1, pitch) if len(shape) == 2 else (pitch * shape[2], 1, pitch)


def _transposed(call: str, sf: torch.Tensor) -> torch.Tensor:
    shape = sf.shape
    strides = _mn_major_strides(shape)
    if sf.stride() == strides:
        return sf
    result = sf.new_empty_strided(shape, strides)
    native.transpose_scales(call, sf, result)
    return result


def _packed(call: str, sf: torch.Tensor, psum_layout: torch.Tensor | None) -> torch.Tensor:
    result = _empty_packed(sf)
    native.pack_scales(call, sf, psum_layout, result)
    return result
