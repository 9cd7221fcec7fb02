"""`gemmsmith explain`: the plan for a GEMM, and why it won, in 80 columns."""

import textwrap

import gemmsmith
from gemmsmith._ffi import tools
from gemmsmith._harness.operations import Gemm
from gemmsmith.cli.terminal import CommandError, console, counted, printable

_WIDTH = 80
_PLAN_INDENT = " " * 12  # where the text of each line of a plan starts
_RUNNERS_UP = 5
_BAR_WIDTH = 30


def run(gemm: Gemm, gpu: str) -> None:
    operation, extents = gemm.operation, gemm.extents()
    if max(*extents, gemm.groups) >= 1 << 62:
        raise CommandError(f"{counted(gemm.groups, 'group')} of {gemm.shape} cannot be addressed. Use fewer.")
    found = tools.explain(operation.family, operation.fp8, extents, gemm.groups, gemm.shape.m, gpu, fp4=operation.fp4)
    mode = ", deterministic" if gemmsmith.are_deterministic_algorithms_enabled() else ""
    output = console()
    output.print(operation.describe(gemm.groups), style="bold")
    output.print(textwrap.fill(f"{found.request}{mode}, on {printable(found.gpu)}", _WIDTH), end="\n\n")
    for line in found.plan.splitlines():
        output.print(textwrap.fill(line, _WIDTH, subsequent_indent=_PLAN_INDENT))
    for section in (_reasons(found), _ranking(found)):
        output.print("\n" + "\n".join(section))
    output.print("\nThese times are estimates from a cost model. `gemmsmith bench` measures.", style="dim")


def _reasons(found: tools.Explanation) -> list[str]:
    winner = found.ranking[0]
    longest = max(part.time_us for part in found.parts)
    summary = (
        f"Why: of {counted(found.plans, 'plan')} it has the lowest estimate, {winner.time_us:.1f} us, and is limited "
        f"by {winner.limit}. The estimate is the {found.parts[0].name} plus a little over the longest of the other "
        "parts, which overlap."
    )
    bars = [
        f"  {part.name:22}{part.time_us:10.1f} us  {'#' * round(_BAR_WIDTH * part.time_us / longest)}".rstrip()
        for part in found.parts
    ]
    return [*textwrap.wrap(summary, _WIDTH), "", *bars]


def _ranking(found: tools.Explanation) -> list[str]:
    def line(headline: str, time: str, slower: str, limit: str) -> str:
        return f"  {headline:32}{time:>13}{slower:>9}  {limit}"

    winner, *others = found.ranking[: _RUNNERS_UP + 1]
    lines = [line("the best of each kind", "estimate, us", "slower", "limited by")]
    lines.append(line(winner.headline, f"{winner.time_us:.1f}", "chosen", winner.limit))
    for plan in others:
        lines.append(line(plan.headline, f"{plan.time_us:.1f}", f"{plan.time_us / winner.time_us - 1:.1%}", plan.limit))
    return lines
