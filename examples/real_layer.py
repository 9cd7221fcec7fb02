"""Runs the linear layers of a real model in FP8, on their own activations, and reports error and time.

python examples/real_layer.py                 # needs transformers, and downloads 270 MB
python examples/real_layer.py --save layers   # also keeps the weights and activations
python examples/real_layer.py --load layers   # needs neither transformers nor a network
"""

import argparse
import functools
import sys
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases, measure, timing
from gemmsmith.cli import bench, checkpoint, report, terminal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["execmodel"]  # prose that every machine has: a chapter of Python's manual
SAVED_FILE = "layers.safetensors"

Layers = dict[str, tuple[Tensor, Tensor]]  # the activations [tokens, K] and the weight [N, K], in BF16


def record_layers(block: int, tokens: int) -> Layers:
    """Runs the model on the text, and keeps what each linear layer of one transformer block was given."""
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_safetensors=True).model
    if not 0 <= block < len(model.layers):
        raise terminal.CommandError(f"--block is {block}, but the model has blocks 0 to {len(model.layers) - 1}.")
    layers: Layers = {}

    def keep(name: str, linear: torch.nn.Linear, inputs: tuple[Tensor]) -> None:
        layers[name] = (inputs[0][0].bfloat16(), linear.weight.detach().bfloat16())

    for name, module in model.layers[block].named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(functools.partial(keep, f"{block}.{name.rpartition('.')[2]}"))
    with torch.no_grad():
        model(**tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=tokens))
    return layers


def save_layers(layers: Layers, folder: Path) -> None:
    tensors = {}
    for name, (x, weight) in layers.items():
        tensors[f"{name}.input"] = x.contiguous()
        tensors[f"{name}.weight"] = weight.contiguous()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SAVED_FILE).write_bytes(safetensors.torch.save(tensors))


def load_layers(folder: Path) -> Layers:
    file = folder / SAVED_FILE
    if not file.is_file():
        raise terminal.CommandError(f"{file} does not exist. --save writes it.")
    saved = checkpoint.Checkpoint(str(file))
    layers: Layers = {}
    for name in (key.removesuffix(".input") for key in saved.tensors if key.endswith(".input")):
        x, weight = saved.tensors[f"{name}.input"], saved.tensors.get(f"{name}.weight")
        if weight is None or len(x.shape) != 2 or x.shape[1:] != weight.shape[1:] or 0 in x.shape + weight.shape:
            raise checkpoint.damaged(file, f"{name} has no weight that fits its input")
        layers[name] = (saved.load(f"{name}.input").bfloat16(), saved.load(f"{name}.weight").bfloat16())
    if not layers:
        raise terminal.CommandError(f"{file} holds no layers. --save writes one that does.")
    return layers


def compare(x: Tensor, weight: Tensor) -> tuple[float, dict[str, measure.Outcome]]:
    """FP8's error against BF16, and the outcome of timing each way to multiply."""
    # This is all that it takes to run a layer in FP8. A server would quantise the weight once.
    x_fp8 = gemmsmith.quantize(x, block=(1, 128))
    weight_fp8 = gemmsmith.quantize(weight, block=(128, 128))
    y = x.new_empty(len(x), len(weight))
    gemmsmith.fp8_gemm_nt(x_fp8, weight_fp8, y)

    in_bf16 = (x @ weight.T).float()
    error = float((y.float() - in_bf16).norm() / in_bf16.norm())

    case = cases.fp8_dense(x_fp8, weight_fp8)
    outcomes = measure.measure(case)
    if outcomes[measure.OURS].status == "ok":
        unquantised = {"x": x, "weight": weight, "y": y}
        times = timing.time_calls({"BF16": lambda o: torch.mm(o["x"], o["weight"].T, out=o["y"])}, unquantised)
        outcomes[f"{'cuBLAS' if x.is_cuda else 'PyTorch'} BF16"] = measure.Outcome("ok", times["BF16"])
    return error, outcomes


def print_table(results: dict[tuple[str, str], tuple[float, dict[str, measure.Outcome]]]) -> None:
    contenders = list(dict.fromkeys(name for _, outcomes in results.values() for name in outcomes))
    widths = [max(8, *map(len, name.split())) for name in contenders]

    def print_line(layer: str, shape: str, error: str, cells: list[str]) -> None:
        times = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        print(f"{layer:12} {shape:13} {error:>6}", *times)

    print()
    print_line("", "", "", [name.rpartition(" ")[0] for name in contenders])
    print_line("layer", "MxNxK", "error", [name.rpartition(" ")[2] for name in contenders])
    for (layer, shape), (error, outcomes) in results.items():
        found = [outcomes.get(name, measure.Outcome("-")) for name in contenders]
        cells = [report.figure(outcome.time_us) if outcome.time_us else outcome.status for outcome in found]
        print_line(terminal.printable(layer), shape, f"{error:.2%}", cells)
    print("\nerror: of the FP8 layer against the BF16 one. Times are in microseconds, and")
    print("leave out quantising. A product that fails its check against FP32 shows `wrong`.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--block", type=int, default=15, help="the transformer block to take (default: 15)")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 512], help="values of M (default: 16 512)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--save", type=Path, metavar="FOLDER", help="keep the weights and activations here")
    source.add_argument("--load", type=Path, metavar="FOLDER", help="use what --save kept, and not the model")
    arguments = parser.parse_args()
    if min(arguments.tokens) < 1:
        parser.error("--tokens must be at least 1")

    device = bench.choose_device(terminal.console())
    layers = load_layers(arguments.load) if arguments.load else record_layers(arguments.block, max(arguments.tokens))
    if arguments.save:
        save_layers(layers, arguments.save)

    results = {}
    for name, (x, weight) in layers.items():
        for tokens in sorted({min(tokens, len(x)) for tokens in arguments.tokens}):
            shape = f"{tokens}x{weight.shape[0]}x{weight.shape[1]}"
            results[name, shape] = compare(x[:tokens].to(device), weight.to(device))
    print_table(results)
    return 0 if all(outcomes[measure.OURS].status == "ok" for _, outcomes in results.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (terminal.CommandError, OSError) as error:
        terminal.print_error(error)
        sys.exit(1)
