"""Run all that needs a GPU, in parts that are each stopped before ten minutes. See docs/contributing.md."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

from gcu_zoo.commands import main as gcu_zoo
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.tables import text_table

REPOSITORY = Path(__file__).resolve().parents[1]
PART_SECONDS = 570
STOP_SECONDS = 30  # How long an interrupted run may take to end.
EPOCHS = 4


def run_tests(out: Path, on_cpu: bool) -> None:
    """The tests that are skipped on a machine without a GPU."""

    class OnlyGpuTests:
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = [
                item
                for item in items
                if any(re.search("GPU|CUDA", m.kwargs.get("reason", "")) for m in item.iter_markers("skipif"))
            ]

    sys.exit(pytest.main([str(REPOSITORY / "tests"), "-v", "-rs"], plugins=[OnlyGpuTests()]))


def run_benchmarks(out: Path, on_cpu: bool) -> None:
    gcu_zoo(["bench", "--only", "gpu", "--out", str(out / "bench"), *["--quick"] * on_cpu])


def fit_and_resume(out: Path, on_cpu: bool, processes: int) -> None:
    """A run that SIGTERM stopped must end, resume, and equal an unbroken one."""
    runs = Path(tempfile.mkdtemp(prefix=f"fit{processes}-", dir=out))
    whole, stopped = RunFolder(runs / "whole"), RunFolder(runs / "stopped")
    program = sys.executable, "-m", "gcu_zoo"
    fit = [
        *(*program, "fit", "--config=quickstart", "--model.arch=resnet20", "--model.arch_args=null"),
        *("--data.image_size=12", f"--trainer.max_epochs={EPOCHS}", "--trainer.deterministic=true"),
        f"--trainer.accelerator={'cpu' if on_cpu else 'cuda'}",
        f"--trainer.devices={processes}",
        f"--trainer.sync_batchnorm={processes > 1 and not on_cpu}",
    ]
    subprocess.run([*fit, f"--run_dir={whole.path}"], check=True)

    process = subprocess.Popen([*fit, f"--run_dir={stopped.path}"])
    while process.poll() is None and not stopped.checkpoint_file.exists():
        time.sleep(0.01)
    process.terminate()
    code = process.wait(STOP_SECONDS)
    require(code == 128 + signal.SIGTERM and not stopped.result(), f"SIGTERM gave exit code {code}")
    subprocess.run([*program, "fit", f"--ckpt_path={stopped.path}"], check=True)

    first, second = (json.loads(folder.result_file.read_text()) for folder in (whole, stopped))
    require(first["processes"] == processes, f"{first['processes']} processes trained")
    require(first["accuracy"] > 2 * first["chance_accuracy"], f"the accuracy is only {first['accuracy']}")
    require(
        first["loss"] == second["loss"], f"the loss is {second['loss']} resumed, and {first['loss']} unbroken"
    )


def require(condition: Any, complaint: str) -> None:
    if not condition:
        sys.exit(f"failed: {complaint}")


# Each part, and how many GPUs it needs.
PARTS: dict[str, tuple[Callable[[Path, bool], None], int]] = {
    "tests": (run_tests, 1),
    "kernels": (run_benchmarks, 1),
    "fit": (partial(fit_and_resume, processes=1), 1),
    "ddp": (partial(fit_and_resume, processes=2), 2),
}


def run_in_time(part: str, out: Path, on_cpu: bool) -> str:
    """Run a part in a process group of its own, so that no stuck rank outlives it."""
    command = [sys.executable, "-u", __file__, part, "--here", f"--out={out}", *["--cpu"] * on_cpu]
    environment = os.environ | {"WANDB_MODE": "disabled"}
    with (out / f"{part}.log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return "failed" if process.wait(PART_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default="runs/gpu", help="for the logs; default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, which says nothing of a GPU")
    parser.add_argument(
        "--here", action="store_true", help="run one part in this process, with no time limit"
    )
    args = parser.parse_args()
    parts, gpus = args.parts or list(PARTS), torch.cuda.device_count()
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if not (gpus or args.cpu):
        parser.error("torch sees no CUDA GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.here:
        PARTS[parts[0]][0](args.out, args.cpu)
        return
    rows = []
    for part in parts:
        needed, started_at = PARTS[part][1], time.monotonic()
        if gpus < needed and not args.cpu:
            rows.append([part, f"skipped: needs {needed} GPUs", ""])
            continue
        print(f"Running {part}, into {args.out / part}.log", flush=True)
        rows.append([part, run_in_time(part, args.out, args.cpu), f"{time.monotonic() - started_at:.0f} s"])
    print(f"On {'the CPU' if args.cpu else torch.cuda.get_device_name()}, with torch {torch.__version__}:")
    print(text_table(rows))
    sys.exit(any(outcome in ("failed", "timed out") for _, outcome, _ in rows))


if __name__ == "__main__":
    main()
