"""The benchmark: run its parts, write their timings, and describe them."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from gcu_zoo.activations.kernels import kernel_name
from gcu_zoo.experiments import bench_kernels
from gcu_zoo.experiments.bench_fit import measure_fit
from gcu_zoo.experiments.bench_timing import Measurement, Ratio
from gcu_zoo.files import write_figure, write_json
from gcu_zoo.hardware import describe_device

# In the order they run: `step` tunes the allocator, which can't be undone.
PARTS = {
    "activation": bench_kernels.measure_activation,
    "figure6": bench_kernels.measure_figure6,
    "step": bench_kernels.measure_step,
    "fit": measure_fit,
    "gpu": bench_kernels.measure_gpu,
}


def run_benchmark(parts: Collection[str], out: Path, quick: bool) -> Iterator[str]:
    """Write PART.json as each part ends, and yield the text to show."""
    out.mkdir(parents=True, exist_ok=True)
    devices = [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]
    machine = {d.type: {"hardware": describe_device(d), "kernel": kernel_name(d)} for d in devices}
    for device, facts in machine.items():
        yield f"{device}: {facts['hardware']}; GCU's kernel: {facts['kernel']}"
    yield f"torch {torch.__version__}. Each ratio is a median over interleaved rounds, with its quartiles."
    if quick:
        yield "This quick run shows that the benchmark works. Its sizes are too small to judge speed by."
    for part in (part for part in PARTS if part in parts):
        torch.manual_seed(0)
        result = PARTS[part](quick)
        write_json(
            out / f"{part}.json", {**machine, "torch": torch.__version__, "quick": quick, **asdict(result)}
        )
        if part == "figure6":
            write_figure(out / "figure6.png", bench_kernels.draw_figure6(result, machine["cpu"]["hardware"]))
        yield describe(part, result, judge=not quick)


def describe(part: str, result: Measurement, judge: bool) -> str:
    ratios = [_ratio_line(ratio, judge) for ratio in result.ratios]
    return "\n  ".join([f"\n{part}: {result.method}", *ratios, *(f"skipped {why}" for why in result.skipped)])


def _ratio_line(ratio: Ratio, judge: bool) -> str:
    line = f"{ratio.name:<44}{ratio.median:5.2f}  ({ratio.low:.2f}–{ratio.high:.2f})"
    if judge and ratio.target is not None:
        line += f"  target ≤ {ratio.target:<5} {'met' if ratio.median <= ratio.target else 'missed'}"
    return line
