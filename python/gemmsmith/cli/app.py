"""The commands and their arguments. Each command imports what it needs when it runs, so that all start quickly."""

import enum
import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import gemmsmith
from gemmsmith._ffi import tools
from gemmsmith._harness.operations import OPERATIONS, WHOLE_LAYERS, Gemm, choose_operation, deterministic_mode
from gemmsmith._harness.shapes import parse_shape, parse_tokens
from gemmsmith.cli import doctor as diagnosis, dropin as launcher, explain as explanation, kernel_cache
from gemmsmith.cli.terminal import CommandError, console, print_error, printable

app = typer.Typer(
    help="Fast FP8 and BF16 GEMMs for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_LIST_OPTIONS = ("--shapes", "--tokens")
_CHART_SUFFIXES = (".svg", ".png", ".pdf")

OperationName = Annotated[str, typer.Option("--op", metavar="NAME", help=f"One of {', '.join(OPERATIONS)}.")]
_BENCH_OPERATIONS = OPERATIONS | WHOLE_LAYERS
BenchOperationName = Annotated[
    str, typer.Option("--op", metavar="NAME", help=f"One of {', '.join(_BENCH_OPERATIONS)}.")
]
Groups = Annotated[
    int | None, typer.Option("--groups", metavar="G", help="The experts of a grouped operation.", show_default=False)
]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Use deterministic mode.")]


def _print_version(asked: bool) -> None:
    if asked:
        console().print(f"gemmsmith {gemmsmith.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


@app.command()
def bench(
    *,
    shapes: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK...", help="GEMMs to run on random data.", show_default=False)
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A folder or a hub name: runs its layers.", show_default=False),
    ] = None,
    tokens: Annotated[
        list[str] | None, typer.Option(metavar="COUNT...", help="Tokens for each layer or group.", show_default=False)
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write every figure here.", show_default=False)
    ] = None,
    chart_path: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw speed against M here.", show_default=False)
    ] = None,
    op: BenchOperationName = "fp8",
    groups: Groups = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="The experts of each token, for moe.", show_default=False)
    ] = None,
    deterministic: Deterministic = False,
) -> None:
    """Check results, and time them against cuBLAS."""
    operation = choose_operation(op, groups, _BENCH_OPERATIONS)
    if top_k is not None and operation.family != "moe":
        raise CommandError(f"--op {op} has no top-k. Leave out --top-k, or choose --op moe.")
    if model is not None and operation not in (OPERATIONS["fp8"], *WHOLE_LAYERS.values()):
        raise CommandError(f"--model runs only --op fp8, linear, mlp and moe. Give --shapes for --op {op}.")
    if model is not None and (groups is not None or top_k is not None):
        raise CommandError("--model already gives the experts, so leave out --groups and --top-k.")
    if shapes and model is not None:
        raise CommandError("--shapes and --model each choose what to run. Give one of them.")
    if shapes and tokens:
        raise CommandError("--shapes already gives every size, so leave out --tokens.")
    parsed_shapes = [parse_shape(text) for text in shapes or []]
    parsed_tokens = [parse_tokens(text) for text in tokens or []]
    if json_path is not None:
        _check_writable("--json", json_path)
    if chart_path is not None:
        _check_chart(chart_path)

    from gemmsmith.cli.bench import run

    with deterministic_mode(deterministic):
        if not run(
            operation,
            groups=groups,
            top_k=top_k,
            shapes=parsed_shapes,
            model=model,
            tokens=parsed_tokens,
            json_path=json_path,
            chart_path=chart_path,
        ):
            raise typer.Exit(1)


class Format(str, enum.Enum):
    fp8 = "fp8"
    mxfp4 = "mxfp4"


@app.command()
def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a hub name.", show_default=False)],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.", show_default=False)],
    *,
    weight_format: Annotated[Format, typer.Option("--format", help="Of the weights.")] = Format.fp8,
    check: Annotated[
        Path | None,
        typer.Option(metavar="TEXT_FILE", help="Print this text's perplexity before and after.", show_default=False),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python files that come with the model.")
    ] = False,
) -> None:
    """Write a quantised checkpoint that transformers and vLLM load. Needs no GPU."""
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("convert needs transformers: pip install transformers, or gemmsmith's `models` extra.")

    from gemmsmith.cli.convert import run

    run(model, folder.expanduser(), weight_format.value, check, trust_remote_code)


@app.command()
def warmup(
    arch: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="By default that of each GPU here, or else sm_90a.", show_default=False),
    ] = None,
) -> None:
    """Compile the serving kernels ahead of time. Needs no GPU."""
    tools.load_without_torch()
    kernel_cache.warm_up(arch)


@app.command()
def explain(
    shape: Annotated[str, typer.Argument(metavar="MxNxK", help="Such as 16x4096x7168.", show_default=False)],
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="h100, h200, b200, b300, a100, l40s or rtx5090. By default the GPU here, or else h100.",
            show_default=False,
        ),
    ] = None,
    op: OperationName = "fp8",
    groups: Groups = None,
    deterministic: Deterministic = False,
) -> None:
    """Print the plan for a GEMM, and why it won."""
    operation = choose_operation(op, groups)
    gemm = Gemm(operation, parse_shape(shape), groups or operation.groups)
    tools.load_without_torch()
    with deterministic_mode(deterministic):
        explanation.run(gemm, printable(gpu or "").lower())


@app.command()
def doctor() -> None:
    """Show what was found and what is missing, with the fix."""
    if not diagnosis.run():
        raise typer.Exit(1)


@app.command()
def selftest() -> None:
    """Check every operation on this GPU, and print a report."""
    from gemmsmith.cli.selftest import run

    if not run():
        raise typer.Exit(1)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove the compiled kernels.")] = False) -> None:
    """Show the size of the kernel cache, or clear it."""
    tools.load_without_torch()
    if clear:
        kernel_cache.clear()
    else:
        kernel_cache.show()


@app.command(context_settings={"allow_interspersed_args": False})
def dropin(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="Without one, print the folder to put on PYTHONPATH."),
    ] = None,
) -> None:
    """Run a command in which `import deep_gemm` finds gemmsmith, and vLLM and SGLang use our plug-ins."""
    if command:
        launcher.run(command)
    else:
        launcher.print_folder()


def main(arguments: list[str] | None = None) -> None:
    try:
        app(_with_lists_spelled_out(sys.argv[1:] if arguments is None else arguments), prog_name="gemmsmith")
    except (CommandError, ImportError, OSError, RuntimeError) as error:  # the last is the library's, or PyTorch's
        print_error(error)
        sys.exit(1)


def _with_lists_spelled_out(arguments: list[str]) -> list[str]:
    """Turns `--shapes A B` into `--shapes A --shapes B`, which is the only form that typer reads."""
    if arguments[:1] == ["dropin"]:  # the rest belong to another program
        return arguments
    spelled: list[str] = []
    option = None
    for argument in arguments:
        if argument.startswith("-"):
            name = argument.partition("=")[0]
            option = name if name in _LIST_OPTIONS else None
        elif option and spelled[-1] != option:
            spelled.append(option)
        spelled.append(argument)
    return spelled


def _check_chart(path: Path) -> None:
    _check_writable("--plot", path)
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise CommandError(f"--plot {printable(path)} names no format. End it in one of {', '.join(_CHART_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install matplotlib, or gemmsmith's `plot` extra.")


def _check_writable(option: str, path: Path) -> None:
    """Refuses an output path before the benchmark runs, so that no results are lost."""
    if path.is_dir():
        raise CommandError(f"{option} {printable(path)} is a folder. Name a file.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CommandError(
            f"{option} {printable(path)} cannot be written. Name a file in a folder that you can write to."
        )
