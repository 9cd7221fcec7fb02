"""`gemmsmith dropin`: runs a command with our `deep_gemm` package ahead of any other, and our plug-ins on."""

import os
import signal
import sys
from typing import NoReturn

from gemmsmith.cli import certify
from gemmsmith.cli.terminal import CommandError, print_error, printable
from gemmsmith.plugins import DROPIN_FOLDER, SWITCH

# A shell's exit statuses.
_CANNOT_RUN = 126
_NOT_FOUND = 127


def print_folder() -> None:
    sys.stdout.buffer.write(os.fsencode(DROPIN_FOLDER) + b"\n")


def run(command: list[str]) -> NoReturn:
    """Replaces this process by the command, which so inherits its PID, its signals and its exit status."""
    folder = str(DROPIN_FOLDER)
    if os.pathsep in folder:
        raise CommandError(f"PYTHONPATH cannot hold {printable(folder)}. Install to a path without '{os.pathsep}'.")
    if not command[0]:
        raise CommandError("The command's name is empty. Name a program after --.")
    inherited = os.environ.get("PYTHONPATH")
    # An empty entry would stand for the current folder.
    search_path = f"{folder}{os.pathsep}{inherited}" if inherited else folder
    switch = os.environ.get(SWITCH) or "1"
    certify.where_missing_in_new_process()

    # Python ignores these two, and the command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": search_path, SWITCH: switch})
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        print_error(f"'{printable(command[0])}' cannot be run: {error.strerror}. Name a program on PATH, or its file.")
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
