"""The speed of the scale layout kernels on a GPU, beside that of a plain copy of the same scales.

    python bench/scale_layouts.py

GB/s counts the bytes read and the bytes written.
"""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import timing

Conversion = Callable[[Tensor], Tensor]

GROUPS = 64
GROUP_LENGTH = 4224  # 33 blocks, so each group's last word is partial


def cases() -> Iterator[tuple[str, Tensor, dict[str, Conversion]]]:
    """Each input, with its name and the conversions to time on it."""
    pack = gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor
    both: dict[str, Conversion] = {"transpose": gemmsmith.get_mn_major_tma_aligned_tensor, "pack": pack}
    ends = torch.arange(1, GROUPS + 1, dtype=torch.int32, device="cuda") * 4096 - 50
    yield "row-major", torch.rand(GROUPS * 4096, 56, device="cuda"), both | {"pack psum": lambda sf: pack(sf, ends)}
    yield "row-major", torch.rand(256, 4096, 16, device="cuda"), both
    yield "MN-major", torch.rand(GROUPS, 56, 4097, device="cuda").mT, both

    lengths = [GROUP_LENGTH] * GROUPS
    layout = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    pack_groups = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    by_group = torch.rand(sum(lengths) // 128, 7168, device="cuda")
    yield f"{GROUPS} K groups", by_group, {"pack": lambda sf: pack_groups(sf, layout, lengths, 128, 128)}


def on_operands(conversion: Conversion) -> timing.Call:
    """Each copy keeps its result, or all would be written to the same memory, which would stay in L2."""
    return lambda operands: operands.update(result=conversion(operands["sf"]))


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    print(f"{'input':<12} {'shape':<16} {'conversion':<10} {'us':>7} {'GB/s':>6} {'of copy':>8}")
    for name, sf, conversions in cases():
        contenders: dict[str, Conversion] = {"copy": torch.clone, **conversions}
        copies = {label: timing.rotating_copies({"sf": sf}) for label in contenders}
        times = timing.median_times(
            {label: timing.record(on_operands(call), copies[label]) for label, call in contenders.items()}
        )
        rates = {label: (sf.nbytes + copies[label][0]["result"].nbytes) / us / 1e3 for label, us in times.items()}
        shape = "x".join(map(str, sf.shape))
        for label, rate in rates.items():
            print(f"{name:<12} {shape:<16} {label:<10} {times[label]:7.1f} {rate:6.0f} {rate / rates['copy']:8.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
