"""Fork each trial from multiprocessing's server, which imports the libraries once and runs nothing else."""

import gc
import multiprocessing
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from gcu_zoo.process_state import set_environment, using_environment

# Windows has no fork, and macOS's own libraries don't survive one.
CAN_FORK = sys.platform == "linux"
# A fit loads the last two only once it is under way.
_PRELOADED = ["gcu_zoo.commands.fit", "sklearn.datasets", "matplotlib.backends.backend_agg"]
# CUDA can't be used after a fork once it has started. With this, a library that looks for a GPU as it is
# imported doesn't start it.
_ASK_THE_DRIVER = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class ForkedFit:
    """A trial's process, with the methods of `subprocess.Popen` that a sweep needs."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log_file: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        process = self._process = context.Process(target=_fit, args=(arguments, dict(environment), log_file))
        # The first trial starts the server, which inherits the environment and where errors are printed.
        with ExitStack() as undo, log_file.open("ab") as log:
            undo.enter_context(using_environment({**environment, **_ASK_THE_DRIVER}))
            undo.callback(os.close, terminal := os.dup(2))
            undo.callback(os.dup2, terminal, 2)
            os.dup2(log.fileno(), 2)
            process.start()
        self.pid = process.pid or 0
        self.wait, self.terminate, self.kill = process.join, process.terminate, process.kill

    def poll(self) -> int | None:
        return self._process.exitcode


def _fit(arguments: list[str], environment: dict[str, str], log_file: Path) -> None:
    import torch
    import wandb

    gc.freeze()  # Otherwise the garbage collector would go through the libraries, and copy their pages.
    multiprocessing.set_start_method(None, force=True)  # Its data workers start as those of any `fit` do.
    set_environment(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    with log_file.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    try:
        # This is what `python -m gcu_zoo` does in a process of its own.
        runpy.run_module("gcu_zoo", run_name="__main__")
    finally:
        wandb.teardown()  # W&B leaves this to atexit, which a forked process doesn't run.
