"""Which fused kernel serves a tensor, and how tensors of any layout reach it."""

import os
import warnings
from functools import cache
from typing import Protocol

import torch
from torch import Tensor, nn

from gcu_zoo.activations.curves import GROWING_COSINE, Curve
from gcu_zoo.compat.torch_internals import has_storage, is_recording_operations
from gcu_zoo.errors import unknown_name

KERNEL_VARIABLE = "GCU_ZOO_KERNEL"
PLAIN = "plain"


class Kernel(Protocol):
    name: str
    dtypes: tuple[torch.dtype, ...]

    def __call__(
        self,
        curve: Curve,
        x: Tensor,
        grad: Tensor | None,
        out: Tensor,
        constants: Tensor | None = None,
        run: int = 1,
    ) -> None:
        """Write curve(x), or grad·curve(x), to `out`. The tensors are dense, and alike in type and layout.

        `constants` holds the rows a, b, c and d, contiguous and in fp32, and x is then not in fp64. They make
        GCU c·GCU(a·x + b) + d, and with `grad` they make GCU's slope the slope of that. The element at
        place i in memory takes the column i // run % columns.
        """


def kernel_for(x: Tensor, grad: Tensor) -> Kernel | None:
    # A dispatch mode (make_fx, fake tensors) records operations, and would miss a kernel's work.
    if is_recording_operations() or not (is_in_memory(x) and (grad is x or is_in_memory(grad))):
        return None
    return find_kernel(x.device, x.dtype)


def is_in_memory(x: Tensor) -> bool:
    """Whether x's values lie at its address: not if it is empty, meta, sparse, batched or lazily negated."""
    return type(x) in (Tensor, nn.Parameter) and has_storage(x) and x.data_ptr() != 0 and not x.is_neg()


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
        for constants in (
            [None] if dtype is torch.float64 else [None, x.new_zeros(4, 16, dtype=torch.float32)]
        ):
            value = run_kernel(kernel, GROWING_COSINE, x, None, constants)
            run_kernel(kernel, GROWING_COSINE.derivative, x, value, constants)
    except Exception as error:
        warnings.warn(f"GCU runs unfused on {device}, because {kernel.name} failed: {error}", stacklevel=2)
        return None
    return kernel


def run_kernel(
    kernel: Kernel,
    curve: Curve,
    x: Tensor,
    grad: Tensor | None,
    constants: Tensor | None = None,
    axis: int = -1,
) -> Tensor:
    """`constants` has a single column, or one for each channel of x along `axis`."""
    out = torch.empty_like(x)  # It is dense, and has the strides of x if that is dense too.
    run = out.numel() if constants is None or constants.shape[1] == 1 else out.stride(axis)
    grad = None if grad is None else _laid_out_as(grad, out)
    kernel(curve, _laid_out_as(x, out), grad, out, constants, run)
    return out


def _laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    if tensor.dtype is model.dtype and tensor.shape == model.shape:
        strides, wanted = tensor.stride(), model.stride()
        if strides == wanted or all(
            a == b or n == 1 for a, b, n in zip(strides, wanted, model.shape, strict=True)
        ):
            return tensor
    return torch.empty_like(model).copy_(tensor)
