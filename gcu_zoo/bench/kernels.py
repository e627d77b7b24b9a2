"""What GCU costs beside other activations: alone, and within a training step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from gcu_zoo.activations import GCU, gcu
from gcu_zoo.activations.curves import GROWING_COSINE
from gcu_zoo.activations.kernels import find_kernel, kernel_name
from gcu_zoo.activations.matched import Matched
from gcu_zoo.bench.timing import Measurement, Ratio, Seconds, cpu_target, interleave, timed
from gcu_zoo.hardware import keep_freed_memory
from gcu_zoo.models import build_network
from gcu_zoo.training.rmsprop import RMSprop

Activation = Callable[[Tensor], Tensor]
CPU = torch.device("cpu")
FORMULA = "x * cos(x)"
MATCHED = "matched GCU"
# What _gcu_loops.h asks of the multiply-add units for an element, forward and backward.
MULTIPLY_ADDS = {"GCU": (9, 15), "GCU bf16": (7, 11)}
_CACHED_ELEMENTS = 2**15  # So many fit in a core's cache, and are still shared among the threads.


def formula(x: Tensor) -> Tensor:
    return x * torch.cos(x)


def measure_activation(quick: bool) -> Measurement:
    shape, rounds = ((2, 32, 32, 32), 3) if quick else ((32, 32, 32, 32), 60)
    x = _maps(shape, torch.float32, CPU)
    result = Measurement(f"forward + backward, channels-last {_by(shape)}; {rounds} rounds of 5 calls")
    functions: dict[str, Activation] = {
        "GCU": gcu,
        MATCHED: _matched_gcu(x),
        "ReLU": torch.relu,
        "SiLU": functional.silu,
        FORMULA: formula,
    }
    if quick:
        result.skipped.append("the compiled formula: a quick run compiles nothing")
    else:
        try:
            _both_passes(compiled := torch.compile(formula), x)()
            functions["compiled"] = compiled
        except RuntimeError as error:  # It needs a C++ compiler.
            result.skipped.append(f"the compiled formula: {str(error).splitlines()[0]}")
    work = {name: _both_passes(function, x) for name, function in functions.items()}
    work[f"{MATCHED}, contiguous"] = _both_passes(functions[MATCHED], x.contiguous())
    work |= {f"{name} bf16": _both_passes(functions[name], x.bfloat16()) for name in ("GCU", MATCHED, "ReLU")}
    limits = _limits(x.numel())
    work |= {f"{name}: {part}": call for (name, part), call in limits.items()}
    result.seconds = interleave({name: timed(call, 5, CPU) for name, call in work.items()}, rounds)

    result.compare("GCU ÷ ReLU", "GCU", "ReLU", 1.2)
    result.compare("GCU ÷ SiLU", "GCU", "SiLU", cpu_target(avx512=0.75, avx2=0.65))
    result.compare(f"GCU ÷ {FORMULA}", "GCU", FORMULA, cpu_target(avx512=0.12, avx2=0.33))
    if "compiled" in functions:
        result.compare(f"GCU ÷ {FORMULA}, compiled", "GCU", "compiled", cpu_target(avx512=0.5, avx2=0.7))
    result.compare("GCU ÷ ReLU, both in bf16", "GCU bf16", "ReLU bf16", 1.2)
    result.compare(f"{MATCHED} ÷ ReLU", MATCHED, "ReLU", 1.3)
    result.compare(f"{MATCHED} ÷ ReLU, on contiguous maps", f"{MATCHED}, contiguous", "ReLU", 1.3)
    result.compare(f"{MATCHED} ÷ ReLU, both in bf16", f"{MATCHED} bf16", "ReLU bf16", 1.6)
    for name, part in limits:
        relu = name.replace("GCU", "ReLU")
        result.compare(f"{name}: {part} ÷ {relu}", f"{name}: {part}", relu)
    ours, theirs = saved_bytes(gcu, x), saved_bytes(formula, x)
    result.ratios.append(Ratio.of(f"bytes saved for backward, GCU ÷ {FORMULA}", [ours], [theirs], 0.5))
    return result


def _limits(elements: int) -> dict[tuple[str, str], Callable[[], object]]:
    """Parts of the C kernel's work, which no call of it can beat. Each has an empty autograd call too."""
    kernel: Any = find_kernel(CPU, torch.float32)
    if kernel is None:
        return {}
    empty_call = _both_passes(torch.relu, torch.zeros(1))

    def arithmetic(counts: tuple[int, int]) -> None:
        empty_call()
        for count in counts:
            kernel.multiply_adds(count * elements)

    def loops(x: Tensor, grad: Tensor, out: Tensor) -> None:
        empty_call()
        kernel(GROWING_COSINE, x, None, out, turns=elements // _CACHED_ELEMENTS)
        kernel(GROWING_COSINE.derivative, x, grad, out, turns=elements // _CACHED_ELEMENTS)

    limits: dict[tuple[str, str], Callable[[], object]] = {}
    for (name, counts), dtype in zip(MULTIPLY_ADDS.items(), (torch.float32, torch.bfloat16), strict=True):
        # Rows that lay a power of two apart would compete for the same places in the cache.
        tensors = torch.empty(3, _CACHED_ELEMENTS + 320, dtype=dtype).uniform_(-5, 5)[:, :_CACHED_ELEMENTS]
        limits[name, f"its {sum(counts)} multiply-adds alone"] = partial(arithmetic, counts)
        limits[name, "its loops alone, in cache"] = partial(loops, *tensors)
    return limits


def measure_figure6(quick: bool) -> Measurement:
    count, rounds = (10**4, 3) if quick else (10**6, 100)
    x = torch.empty(count).uniform_(-5, 5)
    functions: dict[str, Activation] = {
        "ReLU": torch.relu,
        "Leaky ReLU": functional.leaky_relu,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "Swish": functional.silu,
        "Mish": functional.mish,
        FORMULA: formula,
        "GCU": gcu,
    }
    result = Measurement(f"forward, {count:,} elements uniform in [−5, 5]; {rounds} rounds of 10 calls")
    result.seconds = interleave(
        {name: timed(partial(f, x), 10, CPU) for name, f in functions.items()}, rounds
    )
    for ours in "GCU", FORMULA:
        for theirs in "Leaky ReLU", "Swish", "Mish":
            result.compare(f"{ours} ÷ {theirs}", ours, theirs)
    return result


def draw_figure6(result: Measurement, hardware: str) -> Figure:
    labels = {"GCU": f"GCU ({kernel_name(CPU)})", FORMULA: f"GCU as {FORMULA}"}
    names = sorted(result.seconds, key=lambda name: -np.median(result.seconds[name]))
    low, median, high = 1e3 * np.quantile([result.seconds[name] for name in names], [0.25, 0.5, 0.75], axis=1)
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [labels.get(name, name) for name in names],
        median,
        xerr=[median - low, high - median],
        color=["tab:orange" if name in labels else "tab:blue" for name in names],
    )
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.margins(x=0.12)
    axes.set_xlabel("milliseconds a call: median and quartiles")
    figure.suptitle(f"{result.method}\n{hardware}", fontsize="medium")
    return figure


def measure_step(quick: bool) -> Measurement:
    batch, rounds = (2, 3) if quick else (32, 40)
    result = Measurement(f"fp32, channels-last, batch {batch}, RMSprop; {rounds} rounds of 3 steps")
    untuned = _time_steps(_with_gcu_and_relu("compact_cnn", 32), (batch, 3, 32, 32), CPU, rounds // 2)
    keep_freed_memory()
    result.seconds = _time_steps(_with_gcu_and_relu("compact_cnn", 32), (batch, 3, 32, 32), CPU, rounds)
    result.seconds |= {f"{name}, untuned": seconds for name, seconds in untuned.items()}
    result.compare("compact CNN step with GCU ÷ with ReLU", "GCU step", "ReLU step", 1.05)
    result.compare("the same without fit's allocator setting", "GCU step, untuned", "ReLU step, untuned")
    _compare_matched_step(result, batch, CPU, rounds)
    return result


def measure_gpu(quick: bool) -> Measurement:
    if not torch.cuda.is_available():
        return Measurement("CUDA", skipped=["all of it: there is no GPU"])
    return measure_large(torch.device("cuda"), quick)


def measure_large(device: torch.device, quick: bool) -> Measurement:
    batch, side, rounds = (1, 32, 1) if quick else (32, 224, 30)
    shape = (batch, 64, side, side)
    result = Measurement(
        f"forward + backward, channels-last {_by(shape)}; VGG-16 step, fp32, batch {batch} at {side} pixels;"
        f" ResNet-20 step, fp32, batch {4 * batch}; {rounds} rounds"
    )
    for kind, dtype in ("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16):
        x = _maps(shape, dtype, device)
        functions: dict[str, Activation] = {"GCU": gcu, MATCHED: _matched_gcu(x), "ReLU": torch.relu}
        work = {f"{name} {kind}": _both_passes(function, x) for name, function in functions.items()}
        result.seconds |= interleave({name: timed(call, 10, device) for name, call in work.items()}, rounds)
        for name in "GCU", MATCHED:
            result.compare(f"{name} ÷ ReLU, {kind}", f"{name} {kind}", f"ReLU {kind}", 1.1)
    result.seconds |= _time_steps(_with_gcu_and_relu("vgg16", side), (batch, 3, side, side), device, rounds)
    result.compare("VGG-16 step with GCU ÷ with ReLU", "GCU step", "ReLU step", 1.05)
    _compare_matched_step(result, 4 * batch, device, rounds)
    return result


def saved_bytes(function: Activation, x: Tensor) -> int:
    """The memory that a call keeps alive for the backward pass."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        function(x.detach().requires_grad_())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in saved}.values())


def paper_optimizer(network: nn.Module) -> torch.optim.Optimizer:
    return RMSprop(network.parameters(), 1e-4, alpha=0.9, eps=1e-7, foreach=True)


def train_step(network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    functional.cross_entropy(network(images), labels).backward()
    optimizer.step()


def _with_gcu_and_relu(arch: str, side: int) -> dict[str, nn.Module]:
    return {name: build_network(arch, image_size=side, conv_activation=name) for name in ("GCU", "ReLU")}


def _compare_matched_step(result: Measurement, batch: int, device: torch.device, rounds: int) -> None:
    ours, theirs = f"ResNet-20 {MATCHED}", "ResNet-20 ReLU"
    networks = {
        ours: build_network("resnet20", conv_activation="gcu", match=True),
        theirs: build_network("resnet20", conv_activation="relu"),
    }
    result.seconds |= _time_steps(networks, (batch, 3, 32, 32), device, rounds)
    result.compare(f"ResNet-20 step with {MATCHED} ÷ with ReLU", f"{ours} step", f"{theirs} step", 1.1)


def _matched_gcu(maps: Tensor) -> nn.Module:
    """GCU matched to ReLU on normal inputs, with a column of constants for each channel of the maps."""
    constants = torch.tensor([[0.55], [1.4], [-0.83], [0.36]], device=maps.device)
    return Matched(GCU(), constants.expand(4, maps.shape[1]), axis=-3)


def _time_steps(
    networks: dict[str, nn.Module], shape: tuple[int, ...], device: torch.device, rounds: int
) -> Seconds:
    def step(network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        # New labels at each step: a memorised batch gives subnormal gradients, which are slow.
        train_step(network, optimizer, images, torch.randint(10, shape[:1], device=device))

    images = torch.rand(shape, device=device).contiguous(memory_format=torch.channels_last)
    turns = {}
    for name, network in networks.items():
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        turns[f"{name} step"] = timed(partial(step, network, paper_optimizer(network)), 3, device)
    return interleave(turns, rounds)


def _maps(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).uniform_(-5, 5)


def _both_passes(function: Activation, x: Tensor) -> Callable[[], object]:
    x, grad = x.detach().requires_grad_(), torch.randn_like(x)
    return lambda: torch.autograd.grad(function(x), x, grad)


def _by(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
