"""Runs functions in new processes, which have loaded neither gemmsmith nor CUDA.

They are forked from a server that has imported PyTorch, which saves seconds on each.
"""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder

TIME_LIMIT_SECONDS = 300


def new_process(environment=None, install=None):
    """An executor that runs all its calls in one new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(1, context, _prepare, (environment or {}, install))


def in_new_processes(count, function, *arguments, environment=None, install=None):
    """The results of `count` calls at once. A variable given as None is unset. `install` holds a copy of gemmsmith."""
    with ExitStack() as stack:
        pools = [stack.enter_context(new_process(environment, install)) for _ in range(count)]
        futures = [pool.submit(function, *arguments) for pool in pools]
        return [future.result() for future in futures]


def in_new_process(function, *arguments, **options):
    return in_new_processes(1, function, *arguments, **options)[0]


def _prepare(environment, install):
    import torch

    signal.alarm(TIME_LIMIT_SECONDS)
    torch.set_num_threads(1)  # PyTorch's own thread pool does not survive a fork
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)
    if install is not None:
        sys.meta_path[:] = [BuiltinImporter, FrozenImporter, PathFinder]  # an editable install's finder would win
        sys.path.insert(0, str(install))
