"""Which devices and which precision the `trainer` section of a config comes to on this machine."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator

from gcu_zoo.errors import InputError
from gcu_zoo.hardware import gpu_problem, has_fast_bf16
from gcu_zoo.training.distributed import launched_layout

_PRECISION_NAMES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_MAY_BE_A_GPU = ("auto", "gpu", "cuda", "mps")


@dataclass(frozen=True)
class Devices:
    on_cuda: bool
    indices: list[int]  # These number the devices on each node.
    nodes: int


def devices_of(config: Mapping[str, Any]) -> Devices:
    """For a config that a Trainer accepts."""
    arguments = {**config, **device_arguments(config)}
    if on_cuda := uses_cuda(config):
        indices = CUDAAccelerator.parse_devices(arguments["devices"]) or []
    else:
        asked = arguments["devices"]
        indices = asked if isinstance(asked, list) else list(range(CPUAccelerator.parse_devices(asked)))
    return Devices(on_cuda, indices, arguments["num_nodes"])


def uses_cuda(config: Mapping[str, Any]) -> bool:
    return config["accelerator"] in _MAY_BE_A_GPU and torch.cuda.is_available() and not gpu_problem()


def choose_precision(config: Mapping[str, Any]) -> str:
    """The precision in its one spelling. Unset, it is bf16 where the hardware has it."""
    fast_bf16 = has_fast_bf16("cuda" if uses_cuda(config) else "cpu")
    precision = str(config["precision"] or ("bf16" if fast_bf16 else "32"))
    return _PRECISION_NAMES.get(precision, precision)


def device_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer arguments that follow from the machine and the launcher."""
    arguments: dict[str, Any] = {}
    if config["accelerator"] in _MAY_BE_A_GPU and (problem := gpu_problem()):
        if config["accelerator"] != "auto":
            raise InputError(f"{problem} To use the CPU, set trainer.accelerator to cpu.")
        warnings.warn(f"this runs on the CPU, because {problem}", stacklevel=2)
        arguments["accelerator"] = "cpu"
    if layout := launched_layout():
        arguments["num_nodes"] = layout[0]
    if config["devices"] == "auto":  # Taking every GPU would change the batch size unasked.
        arguments["devices"] = layout[1] if layout else 1
    if config["sync_batchnorm"] and not uses_cuda(config):
        warnings.warn("sync_batchnorm needs CUDA, so each process keeps its own statistics.", stacklevel=2)
        arguments["sync_batchnorm"] = False
    return arguments
