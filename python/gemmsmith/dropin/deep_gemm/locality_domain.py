"""DeepGEMM can place weights in the memory of one die of a GPU. gemmsmith treats every GPU as one domain."""

from torch import Tensor

__all__ = [
    "destroy_localizer",
    "get_num_locality_domains",
    "is_localization_available",
    "is_localized",
    "localize",
    "localize_rows",
]


def get_num_locality_domains() -> int:
    """Always 1."""
    return 1


def is_localization_available() -> bool:
    """Always False."""
    return False


def is_localized(t: Tensor) -> bool:
    """Always False: no tensor is tied to a die."""
    return False


def localize(t: Tensor, dim: int = -2) -> Tensor:
    """`t` as [domains, ...], with `dim` cut into a slice for each. With one domain that is a view."""
    if not -t.dim() <= dim < t.dim():
        raise RuntimeError(f"localize: dim is {dim}, but t has shape {list(t.shape)}. Name one of its dimensions.")
    return t[None]


def localize_rows(t: Tensor) -> Tensor:
    """`t` itself, whose rows all lie in the one domain."""
    return t


def destroy_localizer() -> None:
    """Does nothing, since no process is started to find the domains."""
