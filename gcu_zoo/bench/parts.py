"""The benchmark: run its parts, write their timings, and describe them."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from gcu_zoo.activations.kernels import kernel_name
from gcu_zoo.bench import kernels
from gcu_zoo.bench.calls import measure_calls
from gcu_zoo.bench.derivatives import measure_pinn
from gcu_zoo.bench.fit import measure_fit
from gcu_zoo.bench.pretrained import measure_conversion, measure_transfer
from gcu_zoo.bench.sweep import measure_sweep
from gcu_zoo.bench.timing import Measurement, Ratio
from gcu_zoo.files import write_figure, write_json
from gcu_zoo.hardware import describe_device
from gcu_zoo.tables import text_table

# In the order they run: `step` tunes the allocator, which can't be undone.
PARTS = {
    "activation": kernels.measure_activation,
    "figure6": kernels.measure_figure6,
    "step": kernels.measure_step,
    "pinn": measure_pinn,
    "calls": measure_calls,
    "fit": measure_fit,
    "sweep": measure_sweep,
    "conversion": measure_conversion,
    "transfer": measure_transfer,
    "gpu": kernels.measure_gpu,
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
            write_figure(out / "figure6.png", kernels.draw_figure6(result, machine["cpu"]["hardware"]))
        yield describe(part, result, judge=not quick)


def describe(part: str, result: Measurement, judge: bool) -> str:
    ratios = text_table((_ratio_row(ratio, judge) for ratio in result.ratios), right=[1]).splitlines()
    return "\n  ".join([f"\n{part}: {result.method}", *ratios, *(f"skipped {why}" for why in result.skipped)])


def _ratio_row(ratio: Ratio, judge: bool) -> list[str]:
    row = [ratio.name, f"{ratio.median:.2f}", f"({ratio.low:.2f}–{ratio.high:.2f})"]
    if judge and ratio.target is not None:
        return [*row, f"target ≤ {ratio.target}", "met" if ratio.median <= ratio.target else "missed"]
    return [*row, "", ""]
