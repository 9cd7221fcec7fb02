"""The chart of `bench --plot`: speed against the number of tokens, with a pair of panels for each layer."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from gemmsmith._harness.measure import OURS
from gemmsmith._harness.operations import Operation
from gemmsmith._harness.shapes import parse_shape
from gemmsmith.cli.report import Row
from gemmsmith.cli.terminal import CommandError, printable

_FLOOR = "floor"
_MOST_TICKS = 8

Curve = dict[int, Row]  # by the number of tokens


def write_chart(path: Path, title: str, operation: Operation, rows: Sequence[Row]) -> None:
    # Text stays text and ids are fixed, so an SVG is small and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gemmsmith"}):
        try:
            draw(title, operation, rows).savefig(
                path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None
            )
        except OSError as error:
            raise CommandError(f"--plot cannot write {printable(path)}: {error.strerror}.") from error


def draw(title: str, operation: Operation, rows: Sequence[Row]) -> Figure:
    layers: dict[str, Curve] = {}
    for row in rows:
        m, n, k = parse_shape(row.shape)
        layer, tokens = (f"M x N = {m} x {n}", k) if operation.gradient else (f"N x K = {n} x {k}", m)
        layers.setdefault(layer, {})[tokens] = row
    names = [OURS, *dict.fromkeys(name for row in rows for name in row.baselines), _FLOOR]

    figure = Figure(figsize=(10, 0.7 + 3.1 * len(layers)), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplots(len(layers), 2, squeeze=False)
    for (layer, curve), (speed, share) in zip(layers.items(), panels, strict=True):
        _draw_layer(speed, share, dict(sorted(curve.items())), names)
        for panel in (speed, share):
            panel.set_xlabel(f"{'K' if operation.gradient else 'M'}, at {layer}")
    panels[0][0].legend(frameon=False)
    return figure


def _draw_layer(speed: Axes, share: Axes, curve: Curve, names: Sequence[str]) -> None:
    """The right panel shows the differences that a logarithmic axis hides."""
    tokens = list(curve)
    for name in names:
        times = [(row, _time_us(row, name)) for row in curve.values()]
        style = "k--" if name == _FLOOR else "o-" if name == OURS else ".-"
        width, depth = (2.2, 3) if name == OURS else (1.2, 2)
        speeds = [row.flops / time_us / 1e6 for row, time_us in times]
        shares = [row.floor_us / time_us for row, time_us in times]
        for panel, values in ((speed, speeds), (share, shares)):
            panel.plot(tokens, values, style, label=name, linewidth=width, markersize=5, zorder=depth)
    speed.set(ylabel="TFLOPS", yscale="log")
    speed.yaxis.set_major_formatter("{x:g}")
    share.set_ylabel("Speed, as a share of the floor's")
    share.set_ylim(bottom=0)
    share.yaxis.set_major_formatter(PercentFormatter(1.0))
    ticks = tokens[:: math.ceil(len(tokens) / _MOST_TICKS)]
    for panel in (speed, share):
        panel.set_xscale("log")
        panel.set_xticks(ticks, [str(count) for count in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)


def _time_us(row: Row, name: str) -> float:
    """NaN, which leaves a gap in the line, where a result was wrong or refused."""
    if name == _FLOOR:
        return row.floor_us
    outcome = {OURS: row.ours, **row.baselines}.get(name)
    return outcome.time_us if outcome and outcome.time_us else math.nan
