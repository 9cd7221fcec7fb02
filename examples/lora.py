"""Fine-tunes LoRA adapters on a mixture-of-experts model whose linear layers and experts are frozen in FP8.

python examples/lora.py    # on a GPU or the CPU; needs transformers and peft, and no network

The model is a tiny Qwen3-MoE with random weights, which learns one sentence. For a real one, call `from_pretrained`.
"""

# Parts of PyTorch and transformers have no types.
# mypy: allow-untyped-calls

import argparse

import peft
import torch
import transformers

import gemmsmith

SENTENCE = b"Gradients pass through frozen experts."
LEARNING_RATE = 3e-3


def tiny_model() -> torch.nn.Module:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        moe_intermediate_size=128,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    base = gemmsmith.nn.convert(tiny_model().to(device))
    print(base.conversion_report)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    model.print_trainable_parameters()

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    text = torch.tensor([list(SENTENCE)], device=device)
    losses = []
    for _ in range(steps):
        loss = model(text, labels=text).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"Loss {losses[0]:.3f} at first, and {losses[-1]:.3f} after {steps} steps")


if __name__ == "__main__":
    main()
