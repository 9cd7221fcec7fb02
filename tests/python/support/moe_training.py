"""An expert layer's gradients, by PyTorch's autograd in FP32 and by any function under test."""

import torch

from support.data import BF16

FP8_ERROR = 0.08  # each of the three GEMMs on the way to a gradient adds about 4%
BF16_ERROR = 0.012


def random_layer(device, tokens=21, top_k=3, experts=5, hidden=160, intermediate=136, seed=0):
    """`moe`'s five arguments. Expert 1 gets no token, and some slots name no expert or a token's same one."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    weights = [(torch.randn(shape, generator=generator) / shape[2] ** 0.5).to(BF16) for shape in shapes]
    x = torch.randn(tokens, hidden, generator=generator).to(BF16)
    topk_idx = torch.randint(-1, experts + 1, (tokens, top_k), generator=generator)
    topk_weights = torch.randn(tokens, top_k, generator=generator)
    topk_weights[::5, :1] = 0
    return [tensor.to(device) for tensor in (x, *weights, topk_idx.where(topk_idx != 1, 0), topk_weights)]


def plain_moe(x, w_gate_up, w_down, topk_idx, topk_weights, clamp=torch.inf):
    """Every expert runs on every token."""
    gate, up = torch.einsum("th,enh->etn", x.float(), w_gate_up.float()).chunk(2, -1)
    h = torch.nn.functional.silu(gate.clamp(max=clamp)) * up.clamp(-clamp, clamp)
    is_chosen = topk_idx == torch.arange(len(w_down), device=x.device)[:, None, None]
    return torch.einsum("eti,ehi,et->th", h, w_down.float(), (is_chosen * topk_weights.float()).sum(-1))


def loss_of(result):
    """Its gradient depends on the column alone, so a token gets the same one in any batch."""
    return (result.float() * torch.arange(result.shape[-1], device=result.device).cos()).sum()


def result_and_gradients(function, arguments, parameters=()):
    """The result, and the gradients of the arguments that are floating-point tensors and of `parameters`."""
    leaves = [
        item.detach().requires_grad_() if torch.is_tensor(item) and item.is_floating_point() else item
        for item in arguments
    ]
    result = function(*leaves)
    inputs = [item for item in leaves if getattr(item, "requires_grad", False)]
    return [result.detach(), *torch.autograd.grad(loss_of(result), [*inputs, *parameters])]


def assert_near(got, wanted, error):
    for place, (one, other) in enumerate(zip(got, wanted, strict=True)):
        assert one.shape == other.shape
        distance, size = (one.float() - other.float()).norm(), other.float().norm()
        assert distance <= error * size, f"tensor {place} is off by {distance / size:.3g}"
