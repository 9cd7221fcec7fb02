"""The collectives of an expert layer, and where its tokens go in them. Both of its passes use these."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup


def group_named(name: str) -> ProcessGroup:
    """Operators know a group only by its name."""
    groups: Any = distributed.distributed_c10d  # its types differ between versions
    group: ProcessGroup = groups._resolve_process_group(name)
    return group


def ranks_needed(topk_idx: Tensor, local_experts: int, ranks: int) -> Tensor:
    """[rank, token]: whether the rank holds one of the token's experts."""
    owners = topk_idx // max(local_experts, 1)
    return (owners == torch.arange(ranks, device=topk_idx.device)[:, None, None]).any(-1)


def returned_places(is_needed: Tensor) -> Tensor:
    """[token, rank]: the row in which that rank's answer comes back, or -1 if the token was not sent there."""
    return (is_needed.flatten().cumsum(0, dtype=torch.int32).view_as(is_needed) * is_needed - 1).T


class Transfers:
    """Collectives whose failure names the call."""

    def __init__(self, call: str, group: ProcessGroup) -> None:
        self.call = call
        self.group = group
        self.ranks = group.size()

    def all_to_all(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        result = rows.new_empty(len(rows) if received is None else sum(received), rows.shape[1])
        self.run(distributed.all_to_all_single, result, rows, received, sent)
        return result

    def run(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments, group=self.group)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise type(error)(
                f"{self.call}: the exchange with the other ranks failed. One has died, or has not made this call "
                f"within the group's timeout, and the group cannot be used again. ({reason})"
            ) from error
