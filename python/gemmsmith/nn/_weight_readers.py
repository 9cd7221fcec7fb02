"""Finds the layers whose `weight` a module reads itself. It would misread FP8 data that comes without its scales."""

import functools
from typing import NamedTuple

import torch
from torch.nn import Module

from gemmsmith.nn._forward_code import chains_in_forward_pass

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_PROPERTIES = (property, functools.cached_property)
_SAME_IN_FP8 = ("device", "shape")


class _Mention(NamedTuple):
    """The attributes by which code reaches an object, from `self` or from something unknown."""

    from_self: bool
    attributes: tuple[str, ...]

    def may_be(self, path: tuple[str, ...]) -> bool:
        if self.from_self:
            return path == self.attributes
        return bool(self.attributes) and path[-len(self.attributes) :] == self.attributes


def weight_read(path: list[tuple[Module, str]]) -> str | None:
    """Who reads a layer's weight. `path` has each module from the model down to its parent, with the next name."""
    names = tuple(name for _, name in path)
    # Code gets at the layer through its own name, or as an item of the containers around it.
    outermost = len(path)
    while outermost > 0 and isinstance(path[outermost - 1][0], _CONTAINERS):
        outermost -= 1

    for depth in reversed(range(len(path))):
        kind: type = type(path[depth][0])
        owners, handled = _mentions_in(kind)
        if _Mention(True, names[depth:]) in owners:
            return f"{kind.__name__} reads its weight directly"
        may_read = any(owner.may_be(names[depth:]) for owner in owners)
        if _Mention(False, ()) in owners:
            ways = [names[depth:end] for end in range(max(depth, outermost), len(path) + 1)]
            may_read |= any(mention.may_be(way) for mention in handled for way in ways)
        if may_read:
            return f"{kind.__name__} may read its weight directly"
    return None


@functools.cache
def _mentions_in(kind: type) -> tuple[set[_Mention], set[_Mention]]:
    """The objects whose weight the forward pass reads, and those that it does more with than to call them.

    Only the latter can be behind a variable, as in `layer.weight`.
    """
    owners = set()
    handled = set()
    for chain in chains_in_forward_pass(kind):
        from_self, attributes = chain.from_self, chain.attributes
        if from_self and attributes and isinstance(getattr(kind, attributes[0], None), _PROPERTIES):
            from_self, attributes = False, attributes[1:]
        if "weight" not in attributes:
            handled.add(_Mention(from_self, attributes[:-1] if chain.is_called else attributes))
        elif attributes[-1] not in _SAME_IN_FP8 or attributes[-2] != "weight":
            owners.add(_Mention(from_self, attributes[: attributes.index("weight")]))
    return owners, handled
