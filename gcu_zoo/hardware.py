"""What this machine offers, and whether the installed torch can use its GPU."""

import ctypes
import os
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from gcu_zoo.compat.torch_internals import cpu_has_bf16

_ADVICE = 'See "Older GPUs and drivers" in docs/manual/cluster.md for a torch build that fits.'
_keeps_freed_memory = False


def usable_cores() -> int:
    return len(core_ids())


def core_ids() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def prediction_device() -> torch.device:
    """The GPU, if there is one that works. Of one that doesn't, it warns."""
    if problem := gpu_problem():
        warnings.warn(f"this runs on the CPU, because {problem}", stacklevel=2)
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Sets aside `torch.set_default_device`, for code that builds on the CPU and then moves what it built."""
    # Within torch's context every call is slower, so it is entered only where it changes something.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def has_fast_bf16(device_type: str) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is several times slower than fp32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu_has_bf16()


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor() or platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault them in again."""
    global _keeps_freed_memory
    _keeps_freed_memory = True
    _set_allocator(keeps=True)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """The same within a block, for a function that runs in somebody else's program."""
    _set_allocator(keeps=True)
    try:
        yield
    finally:
        _set_allocator(keeps=_keeps_freed_memory)


def _set_allocator(keeps: bool) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    # Setting any of these stops glibc from raising its thresholds by itself. So those for ordinary use are
    # the ones that it ends up with once it has freed a large tensor.
    libc.mallopt(mmap_threshold, 32 * 2**20)
    libc.mallopt(trim_threshold, -1 if keeps else 64 * 2**20)
    libc.mallopt(mmap_max, 0 if keeps else 65536)
    libc.malloc_trim(0)


def gpu_problem() -> str | None:
    """Why this machine's GPU can't be used. None if it can, or if there is none."""
    if torch.backends.mps.is_available():
        return "Apple's GPU (MPS) lacks float64 and other operations that gcu-zoo needs."
    if torch.cuda.is_available():
        return _missing_kernels() if torch.version.cuda else None
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0") in ("", "-1") or not (found := _listed_gpu()):
        return None
    name, _, driver = found.rpartition(", ")
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA, so it can't use the {name}. {_ADVICE}"
    return (
        f"torch {torch.__version__} can't use the {name}: it is built for CUDA {torch.version.cuda},"
        f" which driver {driver} may be too old for. {_ADVICE}"
    )


def _missing_kernels() -> str | None:
    major, minor = torch.cuda.get_device_capability()
    for kind, digits in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        # Machine code runs on later GPUs of the same generation, and PTX (`compute`) on every later one.
        if int(digits) <= 10 * major + minor and (kind == "compute" or int(digits) // 10 == major):
            return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}"
        f" (compute capability {major}.{minor}). {_ADVICE}"
    )


def _listed_gpu() -> str | None:
    """The first GPU as the driver lists it: its name, a comma, and the driver's version."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return listed.stdout.strip().partition("\n")[0]
    return None
