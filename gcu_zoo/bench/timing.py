"""Timings taken side by side, and the ratios between them."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

Seconds = dict[str, list[float]]


@dataclass
class Ratio:
    """The median and the quartiles of a ratio, taken round by round."""

    name: str
    median: float
    low: float
    high: float
    target: float | None

    @classmethod
    def of(cls, name: str, ours: list[float], theirs: list[float], target: float | None = None) -> "Ratio":
        median, low, high = np.quantile(np.divide(ours, theirs), [0.5, 0.25, 0.75]).tolist()
        return cls(name, median, low, high, target)


@dataclass
class Measurement:
    method: str
    seconds: Seconds = field(default_factory=dict)
    ratios: list[Ratio] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def compare(self, name: str, ours: str, theirs: str, target: float | None = None) -> None:
        self.ratios.append(Ratio.of(name, self.seconds[ours], self.seconds[theirs], target))


def cpu_target(*, avx512: float | None, avx2: float | None) -> float | None:
    return {"AVX512": avx512, "AVX2": avx2}.get(torch.backends.cpu.get_cpu_capability())


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> Seconds:
    """Every contender takes a turn in each round, in shuffled order. One more round, the first, warms up."""
    shuffler = random.Random(0)
    seconds: Seconds = {name: [] for name in turns}
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(turns), len(turns)):
            seconds[name].append(turns[name]())
    return {name: times[1:] for name, times in seconds.items()}


def timed(work: Callable[[], object], calls: int, device: torch.device) -> Callable[[], float]:
    """A turn that gives the mean time of a call. An untimed call first clears the last contender's traces."""
    synchronize = torch.get_device_module(device).synchronize

    def turn() -> float:
        work()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - start) / calls

    return turn


def command_seconds(arguments: list[str], folder: Path) -> float:
    """Of `gcu-zoo ARGUMENTS` in a process of its own, without W&B. Its files stay in `folder`."""
    environment = os.environ | {"WANDB_MODE": "disabled", "GCU_ZOO_CACHE": str(folder)}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "gcu_zoo", *arguments], cwd=folder, env=environment, capture_output=True
    )
    if done.returncode:
        raise ChildProcessError(f"`gcu-zoo {arguments[0]}` failed: {done.stderr.decode(errors='replace')}")
    return time.perf_counter() - start
