"""Settings and counters. They are global to the process, and any thread may use them."""

from collections.abc import Sequence

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import check_integer, check_integers, to_flag
from gemmsmith._torch import compiler


def set_num_sms(count: int, /) -> None:
    """Limits the SMs that a kernel occupies, from 1 to the GPU's count. 0 restores the default, which is all."""
    check_integer("set_num_sms", "the count", count)
    native.set_num_sms(count)


def get_num_sms() -> int:
    """The SM limit, or the current GPU's count when none is set."""
    return int(compiler.get_num_sms if compiler.is_compiling() else native.get_num_sms())


def set_tc_util(percent: int, /) -> None:
    """Records a tensor-core throttle from 0 to 100, where 0 means 100. No kernel is slowed by it."""
    check_integer("set_tc_util", "the percentage", percent)
    native.set_tc_util(percent)


def get_tc_util() -> int:
    """The tensor-core throttle in percent. The default is 100."""
    return int(native.get_tc_util())


def set_pdl(enabled: bool, /) -> None:
    """Turns programmatic dependent launch on or off. It is safe after any kernel, and never changes a result."""
    native.set_pdl(to_flag("set_pdl", "the flag", enabled))


def get_pdl() -> bool:
    """Whether kernels use programmatic dependent launch. The default is True."""
    return bool(native.get_pdl())


def use_deterministic_algorithms(enabled: bool, /) -> None:
    """Makes a row's bits independent of the other rows, of M, of the SM limit and of the grouping.

    The same call always repeats its bits. This mode also never splits K between CTAs, which slows small batches.
    """
    native.use_deterministic_algorithms(to_flag("use_deterministic_algorithms", "the flag", enabled))


def are_deterministic_algorithms_enabled() -> bool:
    """Whether deterministic mode is on. The default is False, unless GEMMSMITH_DETERMINISTIC is set."""
    return bool(native.are_deterministic_algorithms_enabled())


def set_ignore_compile_dims(ignore: bool, /) -> None:
    """Has no effect: `compiled_dims` is always ignored, since no kernel is specialised on sizes."""
    to_flag("set_ignore_compile_dims", "the flag", ignore)


def set_block_size_multiple_of(multiple: int | Sequence[int], /) -> None:
    """Asks for tiles whose sides are multiples of one number, or of an `(m, n)` pair. The default is 1."""
    call = "set_block_size_multiple_of"
    if isinstance(multiple, tuple | list):
        check_integers(call, "the pair", multiple, 2)
        native.set_block_size_multiple_of(*multiple)
    else:
        check_integer(call, "the multiple", multiple)
        native.set_block_size_multiple_of(multiple, multiple)


def set_mk_alignment_for_contiguous_layout(alignment: int, /) -> None:
    """Sets the multiple at which each group of a psum layout starts. For a row layout it is only a hint."""
    check_integer("set_mk_alignment_for_contiguous_layout", "the alignment", alignment)
    native.set_mk_alignment_for_contiguous_layout(alignment)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The alignment of groups in a contiguous grouped layout. The default is 128."""
    return int(
        compiler.get_mk_alignment_for_contiguous_layout
        if compiler.is_compiling()
        else native.get_mk_alignment_for_contiguous_layout()
    )


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """The recommended alignment for groups of about `expected_m` rows. It sets nothing."""
    if expected_m is not None:
        check_integer("get_theoretical_mk_alignment_for_contiguous_layout", "expected_m", expected_m)
    return int(native.get_theoretical_mk_alignment_for_contiguous_layout(expected_m))


def stats() -> dict[str, int]:
    """A snapshot of this process's counters. Later releases may add keys.

    Returns:
        `compiled`, the kernels that NVRTC compiled, and `compile_us`, the time that took over all threads;
        `cache_hits`, the kernels read from the disk cache; `loaded`, those handed to the driver; `launches`;
        `scratch_bytes`, the GPU workspace requested in all; and `cpu_calls`, the calls run on the CPU.
    """
    return {str(name): int(count) for name, count in native.stats().items()}
