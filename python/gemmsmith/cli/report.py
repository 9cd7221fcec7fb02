"""The results of `bench`: a table of 80 columns that is printed row by row, and a JSON file."""

import json
import math
import statistics
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gemmsmith._harness.cases import Baseline, Case
from gemmsmith._harness.measure import OURS, Outcome
from gemmsmith.cli.terminal import CommandError, counted, printable

_LABEL_WIDTH = 19
_FIGURE_WIDTHS = (9, 8, 8, 7)
_BASELINE_WIDTH = 14
_NOISE = 0.03  # speeds closer than this are shown as equal


@dataclass(frozen=True)
class Row:
    operation: str
    shape: str
    layer: str | None
    flops: int
    bytes: int
    floor_us: float
    ours: Outcome
    baselines: dict[str, Outcome]

    @staticmethod
    def of(case: Case, shape: str, layer: str | None, floor_us: float, outcomes: dict[str, Outcome]) -> "Row":
        baselines = {name: outcome for name, outcome in outcomes.items() if name != OURS}
        return Row(case.operation, shape, layer, case.flops, case.bytes, floor_us, outcomes[OURS], baselines)

    def speed_over(self, baseline: str) -> float | None:
        theirs = self.baselines[baseline].time_us if baseline in self.baselines else None
        return theirs / self.ours.time_us if theirs and self.ours.time_us else None


class Table:
    def __init__(self, output: Console) -> None:
        self._output = output
        self._columns: list[str] | None = None
        self._heading: str | None = None

    def add(self, row: Row, baselines: tuple[Baseline, ...], heading: str | None) -> None:
        """Prints the row, under new column titles or a new heading where these change."""
        columns = [baseline.name for baseline in baselines]
        if columns != self._columns:
            self._print_titles(baselines)
        if heading and heading != self._heading:
            self._output.print(printable(heading), style="cyan")
        self._columns, self._heading = columns, heading
        self._output.print(_row_text(row))

    def summarise(self, rows: list[Row]) -> None:
        self._output.print()
        right = [row for row in rows if row.ours.status == "ok"]
        if len(right) < len(rows):
            self._paragraph(f"Wrong results: {len(rows) - len(right)} of {len(rows)}.", style="bold red")
        else:
            worst = max(row.ours.error or 0.0 for row in rows)
            self._paragraph(f"{counted(len(rows), 'result')} checked against FP32; the largest error is {worst:.1e}.")
        names = list(dict.fromkeys(name for row in rows for name in row.baselines))
        for name in names:
            if speeds := [speed for row in rows if (speed := row.speed_over(name))]:
                mean = statistics.geometric_mean(speeds)
                self._paragraph(f"Speed over {name}: {mean:.2f}x (geometric mean of {len(speeds)}).", style="bold")
        self._paragraph("floor: the least time that the ceilings allow, as a share of ours.", style="dim")
        statuses = {outcome.status for row in rows for outcome in row.baselines.values()}
        if "refused" in statuses:
            self._paragraph("refused: the baseline does not take this shape. --json keeps its reason.", style="dim")
        if "wrong" in statuses:
            self._paragraph("wrong: the baseline's own result failed the check, so it was not timed.", style="dim")

    def _print_titles(self, baselines: tuple[Baseline, ...]) -> None:
        upper = _line("", ("time", "", "", "")) + _cells([f"vs {b.library}" for b in baselines])
        lower = _line("MxNxK", ("us", "TFLOPS", "GB/s", "floor")) + _cells([b.form for b in baselines])
        self._output.print(f"\n{upper}\n{lower}", style="bold")
        self._output.print(("\u2500" if self._output.encoding.startswith("utf") else "-") * len(lower), style="dim")

    def _paragraph(self, text: str, style: str = "") -> None:
        self._output.print(textwrap.fill(text, 80), style=style)


def figure(value: float) -> str:
    """At least three significant digits, down to 0.001, and never an exponent."""
    return f"{value:.{0 if value >= 1000 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def write_json(path: Path, run: dict[str, object], rows: list[Row]) -> None:
    text = json.dumps({**run, "rows": [_row_json(row) for row in rows]}, indent=1, allow_nan=False)
    try:
        path.write_text(text + "\n")
    except OSError as error:
        raise CommandError(f"--json cannot write {printable(path)}: {error.strerror}.") from error


def _line(label: str, figures: tuple[str, ...]) -> str:
    cells = (f" {text}".rjust(width) for text, width in zip(figures, _FIGURE_WIDTHS, strict=True))
    return label.ljust(_LABEL_WIDTH) + "".join(cells)


def _cells(texts: list[str]) -> str:
    return "".join(text.rjust(_BASELINE_WIDTH) for text in texts)


def _rates(row: Row, time_us: float) -> dict[str, float]:
    return {
        "tflops": row.flops / time_us / 1e6,
        "gb_per_s": row.bytes / time_us / 1e3,
        "floor_share": row.floor_us / time_us,
    }


def _row_text(row: Row) -> Text:
    time_us = row.ours.time_us
    if time_us is None:
        return Text(f"{row.shape:{_LABEL_WIDTH}} WRONG: relative error {row.ours.error:.1e}", style="bold red")
    rates = _rates(row, time_us)
    figures = (figure(time_us), figure(rates["tflops"]), figure(rates["gb_per_s"]), f"{rates['floor_share']:.0%}")
    text = Text(_line(row.shape, figures))
    for name, outcome in row.baselines.items():
        speed = row.speed_over(name)
        if speed is None:
            text.append(_cells([outcome.status]), style="dim")
        else:
            style = "green" if speed > 1 + _NOISE else "yellow" if speed < 1 - _NOISE else ""
            text.append(_cells([f"{speed:.2f}x"]), style=style)
    return text


def _outcome_json(outcome: Outcome) -> dict[str, object]:
    """Drops the fields that are absent, and the infinite ones, which JSON cannot hold."""
    return {key: value for key, value in asdict(outcome).items() if value is not None and value != math.inf}


def _row_json(row: Row) -> dict[str, object]:
    baselines = {name: _outcome_json(outcome) for name, outcome in row.baselines.items()}
    for name, entry in baselines.items():
        if speed := row.speed_over(name):
            entry["our_speed"] = speed
    return {
        "operation": row.operation,
        "shape": row.shape,
        "layer": row.layer,
        "flops": row.flops,
        "bytes": row.bytes,
        "floor_us": row.floor_us,
        **_outcome_json(row.ours),
        **(_rates(row, row.ours.time_us) if row.ours.time_us else {}),
        "baselines": baselines,
    }
