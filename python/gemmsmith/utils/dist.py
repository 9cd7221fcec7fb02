"""Starting `torch.distributed` with one process for each GPU. PyTorch is imported on first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

__all__ = ["dist_print", "init_dist", "uneven_all_gather"]

_local_rank: int | None = None


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, ProcessGroup]:
    """Starts NCCL, selects GPU `local_rank`, and makes CUDA the default device. With no GPU it starts gloo.

    It reads MASTER_ADDR (127.0.0.1), MASTER_PORT (8361), WORLD_SIZE, which counts nodes (1), and RANK, which is this
    node's number (0).

    Returns:
        This process's rank, the number of ranks, and a new group of them all.
    """
    import torch
    import torch.distributed as distributed

    global _local_rank
    if not 0 <= local_rank < num_local_ranks:
        raise AssertionError(f"init_dist: local_rank is {local_rank}, but must be from 0 to {num_local_ranks - 1}.")
    address = os.environ.get("MASTER_ADDR", "127.0.0.1")
    port = int(os.environ.get("MASTER_PORT", "8361"))
    world_size = int(os.environ.get("WORLD_SIZE", "1")) * num_local_ranks
    rank = int(os.environ.get("RANK", "0")) * num_local_ranks + local_rank

    gpu = torch.device("cuda", local_rank) if torch.cuda.is_available() else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    distributed.init_process_group(
        "gloo" if gpu is None else "nccl",
        init_method=f"tcp://{address}:{port}",
        world_size=world_size,
        rank=rank,
        device_id=gpu,
    )
    group = distributed.new_group(list(range(world_size)))
    if gpu is not None:
        torch.set_default_device("cuda")
    _local_rank = local_rank
    return rank, world_size, cast("ProcessGroup", group)  # every rank is a member


def uneven_all_gather(tensor: torch.Tensor, dim: int = 0, group: ProcessGroup | None = None) -> torch.Tensor:
    """Every rank's tensor, joined along `dim` in the order of the ranks. Their sizes along `dim` may differ."""
    import torch
    import torch.distributed as distributed

    def gather(part: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(part) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(parts, part, group=group)
        return parts

    sizes = torch.cat(gather(torch.tensor([tensor.shape[dim]], device=tensor.device))).tolist()
    shape = list(tensor.shape)
    shape[dim] = max(sizes)
    padded = tensor.new_zeros(shape)
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor.detach())
    # As bytes, since not every backend knows FP8.
    parts = [part.view(tensor.dtype) for part in gather(padded.view(torch.uint8))]
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def dist_print(s: object = "", once_in_node: bool = False) -> None:
    """Prints `s`, on local rank 0 alone if `once_in_node`, and then waits for every rank."""
    import torch.distributed as distributed

    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if _local_rank is None else _local_rank
    if local_rank == 0 or not once_in_node:
        print(s, flush=True)
    if distributed.is_initialized():
        distributed.barrier()
