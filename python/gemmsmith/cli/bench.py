"""`gemmsmith bench`: chooses the cases, measures each and reports."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.console import Console

import gemmsmith
from gemmsmith._harness import cases, grouped_cases
from gemmsmith._harness.layer_cases import WholeLayer
from gemmsmith._harness.measure import Ceilings, measure
from gemmsmith._harness.operations import OPERATIONS, WHOLE_LAYERS, Gemm, Operation
from gemmsmith._harness.shapes import Shape
from gemmsmith.cli.checkpoint import Checkpoint
from gemmsmith.cli.layers import Layer, describe_left_out, distinct_layers, left_out, load_weight
from gemmsmith.cli.model_config import ModelConfig
from gemmsmith.cli.report import Row, Table, figure, write_json
from gemmsmith.cli.terminal import CommandError, console, counted, printable, progress_bar

_CPU_TOKENS = (1, 16, 128)
_CPU_GRADIENT_TOKENS = (256,)
_CPU_GROUPS = 4
_TOP_K = 8
_CPU_LAYERS = ((576, 576), (1536, 576), (576, 1536), (2048, 2048))


@dataclass(frozen=True)
class Entry:
    """One row of the table. Its case is built just before it is measured, since few fit in memory together."""

    label: str
    build: Callable[[], cases.Case]
    footprint: int
    group: object = None  # rows of one group stand together
    layer: str | None = None  # of a model
    heading: str | None = None


def run(
    operation: Operation,
    *,
    groups: int | None,
    top_k: int | None,
    shapes: Sequence[Shape],
    model: str | None,
    tokens: Sequence[int],
    json_path: Path | None,
    chart_path: Path | None,
) -> bool:
    """Returns whether every result was right."""
    output = console()
    device = choose_device(output)
    if device.type == "cuda":
        layers, tokens, groups = operation.layers, tokens or operation.tokens, groups or operation.groups
    else:
        layers, groups = _CPU_LAYERS, groups or min(operation.groups, _CPU_GROUPS)
        tokens = tokens or (_CPU_GRADIENT_TOKENS if operation.gradient else _CPU_TOKENS)
    deterministic = gemmsmith.are_deterministic_algorithms_enabled()
    output.print(operation.describe(groups) + ("\nDeterministic mode is on" if deterministic else ""))
    settings: dict[str, object] = {"model": model, "groups": groups, "deterministic": deterministic}
    is_whole_layer = operation in WHOLE_LAYERS.values()
    experts, choices = groups, min(_TOP_K, groups) if top_k is None else top_k

    def entry_of(shape: Shape, group: object = None) -> Entry:
        if not is_whole_layer:
            return _gemm_entry(Gemm(operation, shape, experts), device, group)
        heading = f"{choices} of {experts} experts" if operation.grouped else None
        return _layer_entry(WholeLayer(operation.function, shape, experts, choices), device, group, heading=heading)

    if model is not None and is_whole_layer:
        named = ModelConfig(model).layers(operation.function)
        output.print(f"{printable(model)}: the sizes in its config, with random FP8 weights")
        entries = [
            _layer_entry(replace(layer, shape=layer.shape._replace(m=count)), device, name, name, name)
            for name, layer in named.items()
            for count in tokens
        ]
        experts, choices = max((layer.experts, layer.top_k) for layer in named.values())
    elif model is not None:
        checkpoint = Checkpoint(model)
        entries = _model_entries(checkpoint, tokens, device, output)
        settings["left_out"] = reasons = left_out(checkpoint)
        for line in describe_left_out(reasons):
            output.print(line, style="yellow")
    elif shapes:
        entries = [entry_of(shape) for shape in shapes]
    else:
        entries = [entry_of(operation.shape_for(count, layer), count) for count in tokens for layer in layers]
    if operation.family == "moe":
        settings |= {"groups": experts, "top_k": choices}
    _refuse_what_cannot_fit(entries, device)

    rows: list[Row] = []
    table = Table(output)
    with progress_bar(output) as progress:
        task = progress.add_task("measuring the ceilings", total=len(entries))
        ceilings = Ceilings(device)
        for index, entry in enumerate(entries):
            progress.update(task, description=entry.label)
            case = entry.build()
            floor_us = ceilings.floor_us(case)
            if index == 0:
                output.print(_describe(ceilings, device))
            elif entry.group != entries[index - 1].group:
                output.print()
            rows.append(Row.of(case, entry.label, entry.layer, floor_us, measure(case)))
            table.add(rows[-1], case.baselines, entry.heading)
            del case
            torch.cuda.empty_cache()  # a graph's memory is not otherwise used again
            progress.advance(task)
    table.summarise(rows)
    if json_path is not None:
        write_json(json_path, _run_json(device, settings, ceilings), rows)
    if chart_path is not None:
        from gemmsmith.cli.chart import write_chart  # matplotlib is an extra

        write_chart(chart_path, f"{operation.function} on {_device_name(device)}", operation, rows)
    return all(row.ours.status == "ok" for row in rows)


def choose_device(output: Console) -> torch.device:
    """The current GPU, or else the CPU. Says which."""
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        output.print(f"gemmsmith {gemmsmith.__version__} on {printable(_device_name(device))}", style="bold")
        return device
    output.print(f"gemmsmith {gemmsmith.__version__} on the CPU", style="bold")
    output.print("No GPU was found, so this runs the CPU backend, which is built for checking and", style="yellow")
    output.print("not for speed. `gemmsmith doctor` says what is missing.", style="yellow")
    return torch.device("cpu")


def _random_case(gemm: Gemm, device: torch.device) -> cases.Case:
    match gemm.operation.family:
        case "dense" if gemm.operation.fp4:
            return cases.mxfp4_dense(gemm.shape, device)
        case "dense":
            return (cases.random_fp8_dense if gemm.operation.fp8 else cases.bf16_dense)(gemm.shape, device)
        case "wgrad":
            return cases.weight_gradient(gemm.shape, device)
        case "contiguous" | "masked":
            return grouped_cases.m_grouped(gemm, device)
        case _:
            return grouped_cases.k_grouped(gemm, device)


def _gemm_entry(gemm: Gemm, device: torch.device, group: object = None) -> Entry:
    return Entry(str(gemm.shape), functools.partial(_random_case, gemm, device), cases.footprint(gemm), group)


def _layer_entry(
    layer: WholeLayer, device: torch.device, group: object, name: str | None = None, heading: str | None = None
) -> Entry:
    return Entry(str(layer.shape), functools.partial(layer.case, device), layer.footprint(), group, name, heading)


def _model_entries(checkpoint: Checkpoint, tokens: Sequence[int], device: torch.device, output: Console) -> list[Entry]:
    layers = distinct_layers(checkpoint)
    output.print(f"{printable(checkpoint.name)}: {counted(len(layers), 'distinct linear layer')}")

    @functools.lru_cache(maxsize=1)
    def weight_of(layer: Layer) -> cases.Pair:
        return load_weight(checkpoint, layer, device)

    def entry(layer: Layer, m: int) -> Entry:
        shape = Shape(m, layer.n, layer.k)
        footprint = cases.footprint(Gemm(OPERATIONS["fp8"], shape))
        return Entry(
            str(shape),
            lambda: cases.random_fp8_dense(shape, device, weight_of(layer)),
            footprint,
            layer,
            layer.name,
            layer.title,
        )

    return [entry(layer, m) for layer in layers for m in tokens]


def _refuse_what_cannot_fit(entries: Sequence[Entry], device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0]
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for entry in entries:
        if entry.footprint > memory:
            raise CommandError(
                f"{entry.label} takes about {entry.footprint / 1e9:,.1f} GB to check and time, and {device} has "
                f"{memory / 1e9:,.1f} GB. Choose a smaller shape."
            )


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _describe(ceilings: Ceilings, device: torch.device) -> str:
    source = "cuBLAS {}" if device.type == "cuda" else "PyTorch FP32"
    peaks = ceilings.flops_per_us.items()
    rates = [f"{figure(peak / 1e6)} TFLOPS ({source.format(name)})" for name, peak in peaks if peak]
    return "Ceilings measured now: " + ", ".join([f"{figure(ceilings.bytes_per_us / 1e3)} GB/s", *rates])


def _run_json(device: torch.device, settings: Mapping[str, object], ceilings: Ceilings) -> dict[str, object]:
    return {
        "gemmsmith": gemmsmith.__version__,
        "torch": str(torch.__version__),
        "device": _device_name(device),
        **settings,
        "ceilings": {
            "gb_per_s": ceilings.bytes_per_us / 1e3,
            "tflops": {name: peak / 1e6 for name, peak in ceilings.flops_per_us.items() if peak},
        },
    }
