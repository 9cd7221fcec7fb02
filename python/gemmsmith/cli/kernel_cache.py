"""`gemmsmith warmup` and `gemmsmith cache`: filling, showing and clearing the cache of compiled kernels."""

import signal
import threading
import time

from rich.filesize import decimal

from gemmsmith._ffi import tools
from gemmsmith.cli import certify
from gemmsmith.cli.terminal import CommandError, console, counted, printable, progress_bar

DEFAULT_TARGET = "sm_90a"
CHOOSE_A_FOLDER = "Set GEMMSMITH_CACHE_DIR to a folder that can be written."


def warm_up(arch: str | None) -> None:
    chosen = printable(arch) if arch is not None else tools.target_override() or None
    targets = [chosen] if chosen is not None else sorted({gpu.target for gpu in tools.gpus()}) or [DEFAULT_TARGET]
    for target in targets:
        _warm_up_target(target)
    certify.where_missing()
    show()


def show() -> None:
    folders = tools.list_cache()
    if not folders:
        raise CommandError(f"This user has no home folder, and so no cache. {CHOOSE_A_FOLDER}")
    for folder in folders:
        console().print(describe(folder))


def clear() -> None:
    for folder in tools.clear_cache():
        if not folder.trusted:
            console().print(describe(folder))
        elif folder.writable:
            console().print(f"{printable(folder.path)}: removed {_contents(folder)}")
        else:
            console().print(f"{printable(folder.path)}: read-only, so left as it is")


def describe(folder: tools.CacheFolder) -> str:
    if not folder.trusted:
        return f"{printable(folder.path)}: not used, since another user owns it or can write to it"
    return f"{printable(folder.path)}: {_contents(folder)}{'' if folder.writable else ', read-only'}"


def _contents(folder: tools.CacheFolder) -> str:
    return f"{counted(folder.entries, 'kernel')}, {decimal(folder.bytes)}"


def _warm_up_target(target: str) -> None:
    output = console()
    began = time.monotonic()
    interrupted = threading.Event()
    with progress_bar(output) as bar:
        task = bar.add_task(f"compiling for {target}", total=None)

        def on_progress(progress: tools.WarmUpProgress) -> bool:
            bar.update(task, completed=progress.done, total=progress.total)
            return not interrupted.is_set() and progress.unsaved == 0

        # KeyboardInterrupt would not keep its type on the way back through C++.
        usual_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        try:
            result = tools.warm_up(target, on_progress)
        finally:
            signal.signal(signal.SIGINT, usual_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
    if result.unsaved:
        tried = ", ".join(printable(folder.path) for folder in tools.list_cache()) or "a cache"
        raise CommandError(f"The kernels could not be written to {tried}. {CHOOSE_A_FOLDER}")
    output.print(
        f"{counted(result.total, 'kernel')} ready for {target}: {result.compiled} compiled and "
        f"{result.done - result.compiled} already cached, in {time.monotonic() - began:.1f} s"
    )
