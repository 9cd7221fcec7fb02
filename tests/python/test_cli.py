"""The commands, run as a user runs them. `bench` runs on the GPU where there is one."""

import json
import math
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

import gemmsmith
from gemmsmith._ffi import tools
from gemmsmith._harness import cases, measure, timing
from gemmsmith._harness.operations import OPERATIONS, Gemm
from gemmsmith._harness.shapes import Shape, parse_shape
from gemmsmith.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def known_ceilings(monkeypatch):
    """1 GB/s and 1 TFLOPS, which also spares the seconds that measuring takes."""
    monkeypatch.setattr(measure, "_bandwidth", lambda device: 1e3)
    monkeypatch.setattr(measure.Ceilings, "peak", lambda self, arithmetic: 1e6)


def row_of(output, shape):
    (line,) = (line for line in output.splitlines() if line.startswith(f"{shape} "))
    return line.split()[1:]


def test_version(run):
    assert run("--version") == Result(0, f"gemmsmith {gemmsmith.__version__}\n", "")


@pytest.mark.parametrize("text", ["1x20x300", "1X20X300", " 1 x 20 x 300 ", "1\u00d720\u00d7300", "1x20x300,"])
def test_spellings_of_a_shape(text):
    assert parse_shape(text) == Shape(m=1, n=20, k=300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--shapes", "1x2x3", "16x32"], "'16x32' is not a shape"),
        (["bench", "--shapes", "1x0x3"], "size of 0"),
        (["bench", "--shapes", "9999999x9999999x128"], "Choose a smaller shape"),
        (["bench", "--shapes", "1x2x3", "--model", "m"], "Give one of them"),
        (["bench", "--shapes", "1x2x3", "--tokens", "4"], "leave out --tokens"),
        (["bench", "--tokens", "4", "0"], "'0' is not a number of tokens"),
        (["bench", "--json", "absent/out.json"], "absent/out.json cannot be written"),
        (["bench", "--json", "."], "is a folder"),
        (["bench", "--plot", "absent/out.svg"], "--plot absent/out.svg cannot be written"),
        (["bench", "--plot", "out.txt"], "End it in one of .svg, .png, .pdf"),
        (["bench", "--model", "./absent"], "no such folder"),
        (["explain", "1x2x" + "9" * 30], "is not a shape"),
        (["explain", "99999999999x128x128"], "99999999999"),
        (["explain", "1x128x128", "--gpu", "z80"], "z80"),
        (["bench", "--op", "fp4"], "Choose from fp8, bf16"),
        (["bench", "--groups", "4"], "has no groups"),
        (["bench", "--op", "masked", "--groups", "0"], "--groups is 0"),
        (["bench", "--op", "masked", "--groups", "9" * 12], "Choose a smaller shape"),
        (["bench", "--op", "bf16", "--model", "m"], "only --op fp8"),
        (["explain", "1000000x1000000x128"], "the largest output"),
        (["explain", "1x128x128", "--op", "masked", "--groups", "65537"], "at most 65536 groups"),
        (["explain", "1x128x128", "--op", "contiguous", "--groups", "9" * 30], "cannot be addressed"),
        (["explain", "128x128x2000000000", "--op", "k-grouped"], "the largest size"),
        (["warmup", "--arch", "sm_11"], "sm_11"),
    ],
)
def test_bad_arguments_get_one_message(run, arguments, message):
    result = run(*arguments)
    assert result.status == 1
    assert result.err.startswith("error: ")
    assert message in result.err


def test_bench_reports_each_shape(run, tmp_path):
    result = run("bench", "--shapes", "16x256x512", "3x130x200", "--json", tmp_path / "out.json")
    assert result.status == 0
    assert ("No GPU" in result.out) != torch.cuda.is_available()
    assert max(map(len, result.out.splitlines())) <= 80
    assert "\x1b" not in result.out

    report = json.loads((tmp_path / "out.json").read_text())
    assert [row["shape"] for row in report["rows"]] == ["16x256x512", "3x130x200"]
    row, ceilings = report["rows"][0], report["ceilings"]
    flops, moved = 2 * 16 * 256 * 512, 16 * 512 + 256 * 512 + 2 * 16 * 256
    floor_us = max(moved / ceilings["gb_per_s"] / 1e3, flops / ceilings["tflops"]["FP8"] / 1e6)
    assert 0 < row["error"] < 4e-3
    assert row["tflops"] == pytest.approx(flops / row["time_us"] / 1e6)
    assert row["gb_per_s"] == pytest.approx(moved / row["time_us"] / 1e3)
    assert row["floor_share"] == pytest.approx(floor_us / row["time_us"])
    baseline = list(row["baselines"].values())[-1]
    assert baseline["our_speed"] == pytest.approx(baseline["time_us"] / row["time_us"])
    printed = row_of(result.out, "16x256x512")
    assert float(printed[0]) == pytest.approx(row["time_us"], rel=0.01)
    assert printed[-1] == f"{baseline['our_speed']:.2f}x"


@pytest.mark.usefixtures("known_ceilings")
def test_bench_draws_what_it_measured(run, monkeypatch, tmp_path):
    from gemmsmith.cli import chart

    figures, draw = [], chart.draw
    monkeypatch.setattr(chart, "draw", lambda *arguments: figures.append(draw(*arguments)) or figures[0])
    shapes = ["16x128x256", "4x256x128", "4x128x256"]
    result = run("bench", "--shapes", *shapes, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    assert result.status == 0
    assert "M, at N x K = 256 x 128" in (tmp_path / "out.svg").read_text()

    large, _, small = json.loads((tmp_path / "out.json").read_text())["rows"]
    speed, share, _, _ = ({line.get_label(): line for line in panel.lines} for panel in figures[0].axes)
    assert list(speed) == ["gemmsmith", *large["baselines"], "floor"]
    assert list(speed["gemmsmith"].get_xdata()) == [4, 16]
    assert list(speed["gemmsmith"].get_ydata()) == pytest.approx([small["tflops"], large["tflops"]])
    assert list(share["gemmsmith"].get_ydata()) == pytest.approx([small["floor_share"], large["floor_share"]])


def test_a_chart_without_matplotlib_is_refused_before_the_run(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("bench", "--plot", tmp_path / "out.svg")
    assert (result.status, result.out) == (1, "")
    assert "pip install matplotlib" in result.err


@pytest.mark.usefixtures("known_ceilings")
@pytest.mark.parametrize("spoil", [lambda d: d.mul_(1.02), lambda d: d[-1, -1].fill_(math.nan)], ids=["off", "nan"])
def test_a_wrong_result_gets_no_time_and_fails(run, monkeypatch, tmp_path, spoil):
    right = gemmsmith.fp8_gemm_nt

    def wrong_for_four_rows(a, b, d):
        right(a, b, d)
        if len(d) == 4:
            spoil(d)

    monkeypatch.setattr(gemmsmith, "fp8_gemm_nt", wrong_for_four_rows)
    result = run("bench", "--shapes=4x128x128", "8x128x128", "--json", tmp_path / "out.json")
    assert result.status == 1
    assert row_of(result.out, "4x128x128")[0] == "WRONG:"
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["status"], "time_us" in row) for row in rows] == [("wrong", False), ("ok", True)]


@pytest.mark.usefixtures("known_ceilings")
@pytest.mark.parametrize("name", OPERATIONS)
def test_bench_checks_every_operation(run, monkeypatch, tmp_path, name):
    operation = OPERATIONS[name]
    groups = 3 if operation.grouped else 1
    arguments = ["bench", "--op", name, "--shapes", "160x144x512", "--json", tmp_path / "out.json"]
    arguments += ["--groups", groups] if operation.grouped else []
    result = run(*arguments)
    assert result.status == 0
    assert max(map(len, result.out.splitlines())) <= 80
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["operation"] == operation.function
    assert row["flops"] == 2 * groups * 160 * 144 * 512
    assert list(row["baselines"].values())[-1]["status"] == "ok"

    right = getattr(gemmsmith, operation.function)

    def wrong_in_one_column(a, b, d, *rest, **options):
        right(a, b, d, *rest, **options)
        d[..., -1] = 0

    monkeypatch.setattr(gemmsmith, operation.function, wrong_in_one_column)
    result = run(*arguments)
    assert result.status == 1
    assert row_of(result.out, "160x144x512")[0] == "WRONG:"


@pytest.mark.usefixtures("known_ceilings")
@pytest.mark.parametrize("asked", [False, True])
def test_bench_measures_deterministic_mode(run, monkeypatch, tmp_path, asked):
    right, modes = gemmsmith.fp8_gemm_nt, set()

    def watched(a, b, d):
        modes.add(gemmsmith.are_deterministic_algorithms_enabled())
        right(a, b, d)

    monkeypatch.setattr(gemmsmith, "fp8_gemm_nt", watched)
    run("bench", "--shapes", "4x128x128", "--json", tmp_path / "out.json", *["--deterministic"] * asked)
    assert modes == {asked}
    assert json.loads((tmp_path / "out.json").read_text())["deterministic"] == asked
    assert not gemmsmith.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("groups", [1, 3, 8, 21])
def test_tensors_have_room_for_the_groups(groups):
    shape = Shape(200, 64, 1000)
    contiguous, masked, k_grouped = (
        Gemm(OPERATIONS[name], shape, groups) for name in ("contiguous", "masked", "k-grouped")
    )
    room = [math.ceil(size / 128) * 128 for size in contiguous.group_sizes()]
    assert contiguous.extents() == (sum(room), 64, 1000)
    assert masked.extents() == (max(room), 64, 1000)
    assert k_grouped.extents() == (200, 64, sum(k_grouped.group_sizes()))


@pytest.mark.usefixtures("known_ceilings")
def test_baselines_that_refuse_or_are_wrong_show_as_such(run, monkeypatch):
    def refuse(operands):
        raise RuntimeError("not this shape")

    baselines = (cases.Baseline("Other", "fussy", refuse), cases.Baseline("Other", "lazy", lambda o: o["d"].zero_()))
    monkeypatch.setattr(cases, "_cublas_fp8", lambda device: baselines)
    monkeypatch.setattr(cases, "_pytorch_fp32", lambda a, b, adds: baselines)
    result = run("bench", "--shapes", "4x128x128")
    assert result.status == 0
    assert row_of(result.out, "4x128x128")[-2:] == ["refused", "wrong"]
    assert "Speed over" not in result.out


@pytest.mark.usefixtures("known_ceilings")
def test_names_from_a_model_are_printed_as_text(run, tmp_path):
    name = "[red]a[/b]:smile:\x1b[2J\n\u202e"
    save_file({f"{name}.weight": torch.ones(48, 160)}, tmp_path / "model.safetensors")
    shown = r"[red]a[/b]:smile:\x1b[2J\n\u202e"
    result = run("bench", "--model", tmp_path, "--tokens", 1, 5)
    assert result.status == 0
    assert re.search(rf"^{re.escape(shown)}\n1x48x160 .*\n5x48x160 ", result.out, re.MULTILINE)

    save_file({f"{name}.weight": torch.full((48, 160), math.nan)}, tmp_path / "model.safetensors")
    result = run("bench", "--model", tmp_path)
    assert result.status == 1
    assert f"model.safetensors is damaged: {shown}.weight" in result.err


@pytest.mark.usefixtures("known_ceilings")
def test_bench_names_the_tensors_that_it_leaves_out(run, tmp_path):
    tensors = {"attn.weight": torch.ones(48, 160), "norm.weight": torch.ones(160), "conv.weight": torch.ones(8, 1, 4)}
    save_file({**tensors, "\x1b[2J.table": torch.ones(4, 4, dtype=torch.int32)}, tmp_path / "model.safetensors")
    result = run("bench", "--model", tmp_path, "--tokens", 1, "--json", tmp_path / "out.json")
    assert result.status == 0
    assert r"\x1b[2J.table: not a linear layer's weight" in result.out
    assert set(json.loads((tmp_path / "out.json").read_text())["left_out"]) == {"conv.weight", "\x1b[2J.table"}


@pytest.mark.usefixtures("known_ceilings")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_bench_reads_a_file_whose_header_is_not_padded(run, tmp_path, dtype):
    file = tmp_path / "model.safetensors"
    scales = {"fc.weight_scale_inv": torch.ones(1, 2)} if dtype.itemsize == 1 else {}
    save_file({"fc.weight": torch.randn(48, 160).to(dtype), **scales}, file)
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    assert run("bench", "--model", file, "--tokens", 1).status == 0


def test_copies_keep_strides_and_share_no_memory(device):
    scales = torch.arange(24.0, device=device).view(3, 8)[:, :5].T
    copies = [operands["scales"] for operands in timing.rotating_copies({"scales": scales}, 3)]
    copies[1].zero_()
    assert [copy.stride() for copy in copies] == [(1, 8)] * 3
    assert [torch.equal(copy, scales) for copy in copies] == [True, False, True]


@pytest.mark.gpu
def test_copies_outgrow_l2():
    data = torch.zeros(1 << 20, device="cuda")
    copies = timing.rotating_copies({"data": data})
    assert len(copies) * data.nbytes > 4 * torch.cuda.get_device_properties().L2_cache_size


def test_explain_depends_on_the_shape_and_the_gpu(run):
    plans = [
        run("explain", shape, "--gpu", gpu) for shape in ("1x4096x7168", "4096x4096x7168") for gpu in ("h100", "H200")
    ]
    assert [plan.status for plan in plans] == [0] * 4
    assert len({plan.out for plan in plans}) == 4
    assert "skinny" in plans[0].out
    assert "wide" in plans[2].out


@pytest.mark.parametrize("name", OPERATIONS)
def test_explain_says_why_the_plan_won(run, name):
    result = run("explain", "256x4096x7168", "--op", name, "--gpu", "h100")
    assert result.status == 0
    assert max(map(len, result.out.splitlines())) <= 80
    assert result.out.startswith(OPERATIONS[name].function)
    assert "estimates" in result.out
    assert "repack" not in result.out

    ranking = re.findall(r"^  (\S.*?) +([\d.]+) +(chosen|[\d.]+%)  (.+)$", result.out, re.MULTILINE)
    headlines, times, margins, limits = zip(*ranking, strict=True)
    assert len(set(headlines)) == len(headlines) > 1
    assert f"plan      {headlines[0]}\n" in result.out
    assert list(times) == sorted(times, key=float)
    assert float(margins[-1][:-1]) == pytest.approx(100 * (float(times[-1]) / float(times[0]) - 1), abs=1)
    parts = dict(re.findall(r"^  (\S.*?) +([\d.]+) us(?:  #+)?$", result.out, re.MULTILINE))
    assert set(limits) <= set(parts)
    assert float(parts[limits[0]]) == max(map(float, parts.values()))


def test_explain_follows_deterministic_mode(run):
    arguments = ("explain", "1x576x16384", "--gpu", "h100")
    assert "K split" in run(*arguments).out
    assert "K split" not in run(*arguments, "--deterministic").out


def test_doctor_names_what_is_missing_and_the_fix(run):
    result = run("doctor")
    driver = tools.driver_report()
    assert result.status == (1 if re.search("^missing", result.out, re.MULTILINE) else 0)
    assert re.search(rf"^{'missing' if driver.problem else 'ok'} +driver", result.out, re.MULTILINE)
    assert " ".join(driver.fix.split()) in " ".join(result.out.split())


def test_doctor_shows_the_target_whatever_the_gpu_is_called(run, monkeypatch):
    monkeypatch.setattr(tools, "gpus", lambda: [tools.Gpu("[bold]L20X", "8.9", 132, "sm_90a")])
    monkeypatch.setenv("GEMMSMITH_ARCH", "sm_90a")
    shown = " ".join(run("doctor").out.split())
    assert "ok GPU 0 [bold]L20X: capability 8.9, 132 SMs, target sm_90a (from GEMMSMITH_ARCH)" in shown


def test_warmup_fills_the_cache_and_cache_clears_it(run, monkeypatch, tmp_path):
    warm_up = tools.warm_up

    def only_the_first_few(target, on_progress):
        return warm_up(target, lambda progress: on_progress(progress) and progress.compiled == 0)

    monkeypatch.setattr(tools, "warm_up", only_the_first_few)
    result = run("warmup", "--arch", "sm_90a")
    count = len(list((tmp_path / "cache").glob("*.cubin")))
    assert result.status == 0
    assert count > 0
    assert f"{count} compiled and 0 already cached" in result.out
    assert f"{tmp_path / 'cache'}: {count} kernel" in run("cache").out

    (tmp_path / "cache" / "notes.txt").write_text("not ours")
    assert f"removed {count} kernel" in run("cache", "--clear").out
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["notes.txt"]


def test_warmup_fails_when_it_can_keep_nothing(run, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    result = run("warmup", "--arch", "sm_90a")
    assert result.status == 1
    assert "GEMMSMITH_CACHE_DIR" in result.err


@pytest.mark.process
@pytest.mark.parametrize("arguments", [["--help"], ["explain", "1x128x128"], ["doctor"], ["cache"]], ids=" ".join)
def test_only_bench_imports_pytorch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gemmsmith", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout
    assert "gemmsmith.cli" in done.stderr
    assert "torch._C" not in done.stderr
