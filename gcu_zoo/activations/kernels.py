"""Which fused kernel serves a tensor, and how tensors of any layout reach it."""

import os
import warnings
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from gcu_zoo.errors import unknown_name

KERNEL_VARIABLE = "GCU_ZOO_KERNEL"
PLAIN = "plain"


class Kernel(Protocol):
    name: str
    dtypes: tuple[torch.dtype, ...]

    def __call__(self, x: Tensor, grad: Tensor | None, out: Tensor) -> None:
        """Write GCU(x), or grad·GCU′(x), to `out`. The tensors are dense, and alike in type and layout."""


@cache
def find_kernel(device: torch.device, dtype: torch.dtype) -> Kernel | None:
    choice = os.environ.get(KERNEL_VARIABLE, "").strip().lower() or "auto"
    if choice not in ("auto", PLAIN):
        raise unknown_name(KERNEL_VARIABLE, choice, ("auto", PLAIN))
    if choice == PLAIN:
        return None
    try:
        if device.type == "cpu":
            from gcu_zoo.activations.cpu_kernel import CpuKernel

            return CpuKernel() if dtype in CpuKernel.dtypes else None
        if device.type == "cuda":
            from gcu_zoo.activations.triton_kernel import TritonKernel

            return if_it_runs(TritonKernel(), device, dtype) if dtype in TritonKernel.dtypes else None
    except ImportError:
        pass
    return None


def kernel_name(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    kernel = find_kernel(device, dtype)
    return kernel.name if kernel else PLAIN


def if_it_runs(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """Triton can import and still fail at its first launch: without a C compiler, or on an old GPU."""
    x = torch.zeros(16, device=device, dtype=dtype)
    try:
        run_kernel(kernel, x, run_kernel(kernel, x, None))
    except Exception as error:
        warnings.warn(f"GCU runs unfused on {device}, because {kernel.name} failed: {error}", stacklevel=2)
        return None
    return kernel


def run_kernel(kernel: Kernel, x: Tensor, grad: Tensor | None) -> Tensor:
    out = torch.empty_like(x)  # dense, and with the strides of x if that is dense too
    kernel(_laid_out_as(x, out), None if grad is None else _laid_out_as(grad, out), out)
    return out


def _laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    if tensor.dtype is model.dtype and tensor.shape == model.shape:
        strides, wanted = tensor.stride(), model.stride()
        if strides == wanted or all(
            a == b or n == 1 for a, b, n in zip(strides, wanted, model.shape, strict=True)
        ):
            return tensor
    return torch.empty_like(model).copy_(tensor)
