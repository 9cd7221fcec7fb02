"""What the harness needs to word its errors. `cli.terminal` prints them."""


class CommandError(Exception):
    """A failure that the user can mend. It is shown as one message, with no traceback."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
