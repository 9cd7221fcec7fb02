"""How the commands print, in a terminal or into a pipe."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from gemmsmith._harness.messages import CommandError as CommandError, counted as counted


def console(*, stderr: bool = False) -> Console:
    """Never reads a string as markup, and leaves line breaks to the terminal so that paths stay whole."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: object) -> str:
    """One line of text from outside, with control characters spelled out so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_error(message: object) -> None:
    lines = (printable(line) for line in str(message).split("\n"))
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), "\n".join(lines)))


def progress_bar(output: Console) -> Progress:
    """A bar under whatever is printed on `output`. It leaves nothing behind, and nothing in a pipe."""
    return Progress(
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, style="dim"),
        console=output,
        transient=True,
        refresh_per_second=4,
        disable=not output.is_terminal,
    )
