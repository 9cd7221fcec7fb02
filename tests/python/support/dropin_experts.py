"""An expert layer with a shared expert, as Mega MoE runs it."""

import torch

from support.data import FP8, each_part, fp4_values
from support.moe import Layer
from support.ranks import layer_of_this_rank


def _stored(kind, weights):
    """MXFP8 weights are the values of MXFP4 ones, so they share a reference."""
    return (fp4_values(weights[0]).to(FP8), weights[1]) if kind == "mxfp8" else weights


class ExpertLayer:
    """All the routed experts, this rank's tokens, and in `shared` the 2-D weights of `shared_count` experts in one."""

    def __init__(self, device, kind, shared_kind, shared_count, tokens, experts, hidden, intermediate, has_up=True):
        sizes = {"experts": experts, "hidden": hidden, "intermediate": intermediate, "has_up": has_up}
        self._routed = layer_of_this_rank(device, kind.replace("mxfp8", "fp4"), tokens, **sizes)
        self.x, self.topk_idx, self.topk_weights = self._routed.x, self._routed.topk_idx, self._routed.topk_weights
        self.w_gate_up, self.w_down = _stored(kind, self._routed.w_gate_up), _stored(kind, self._routed.w_down)
        self.shared = self._shared = None
        if shared_count:
            sizes |= {"experts": 1, "intermediate": shared_count * intermediate}
            self._shared = Layer.make(device, shared_kind.replace("mxfp8", "fp4"), tokens=2, **sizes)
            weights = self._shared.w_gate_up, self._shared.w_down
            self.shared = [each_part(_stored(shared_kind, operand), lambda tensor: tensor[0]) for operand in weights]

    def expected(self, **arithmetic):
        routed = self._routed.but(x=self.x, topk_idx=self.topk_idx, topk_weights=self.topk_weights)
        sums, ties = routed.expected(**arithmetic)
        if self._shared is None:
            return sums, ties
        ones = torch.ones(len(self.x), 1, device=self.x.device)
        shared = self._shared.but(x=self.x, topk_idx=ones.long() - 1, topk_weights=ones)
        shared_sums, shared_ties = shared.expected(**arithmetic)
        return shared_sums + sums, ties + shared_ties

    check = Layer.check
