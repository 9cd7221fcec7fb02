"""A small model with both kinds of trainable layer."""

import torch
from torch.nn import Parameter

from gemmsmith import nn

WIDTH = 130
EXPERTS = 2


def tokens(device="cpu", seed=0):
    return torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


class SmallModel(torch.nn.Module):
    """Two ranks split `up` between blocks, and `down` unevenly."""

    def __init__(self, device="cpu", seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.up = nn.Linear(WIDTH, 256)
        self.experts = nn.Experts(*(Parameter(torch.randn(EXPERTS, *shape) / 8) for shape in [(64, 256), (256, 32)]))
        self.down = nn.Linear(256, 5)
        self.to(device)

    def forward(self, x):
        x = self.up(x)
        topk_weights, topk_idx = x[:, :EXPERTS].float().softmax(-1).topk(EXPERTS)
        return self.down(self.experts(x, topk_idx, topk_weights))
