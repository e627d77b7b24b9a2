"""The Triton kernels, for dense CUDA tensors. Importing this fails where Triton is missing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
# Beyond this the range reduction loses digits, and the library's sine and cosine take over.
FAR = tl.constexpr(8192.0)


@triton.jit
def _sine_and_cosine(x):  # type: ignore[no-untyped-def]
    """As in _cpu_kernel.c. The library's functions would reduce the range twice, with branches."""
    k = tl.floor(x * 0.318309886 + 0.5)
    r = x - k * 3.140625 - k * 9.67502594e-4 - k * 1.50995799e-7
    r2 = r * r
    cosine = (((2.31903414e-5 * r2 - 1.38557598e-3) * r2 + 4.16639671e-2) * r2 - 0.499999315) * r2 + 1.0
    sine = ((((2.59966259e-6 * r2 - 1.98064386e-4) * r2 + 8.33301526e-3) * r2 - 0.166666567) * r2 + 1.0) * r
    sign = (k + 12582912.0).to(tl.int32, bitcast=True) << 31
    sine = (sine.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)
    cosine = (cosine.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)
    if tl.max(tl.where(tl.abs(x) > FAR, 1, 0)) == 1:
        sine = tl.where(tl.abs(x) > FAR, tl.sin(x), sine)
        cosine = tl.where(tl.abs(x) > FAR, tl.cos(x), cosine)
    return sine, cosine


@triton.jit
def forward_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    _, cosine = _sine_and_cosine(x)
    tl.store(out_ptr + offsets, x * cosine, mask=inside)


@triton.jit
def backward_kernel(x_ptr, grad_ptr, out_ptr, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    grad = tl.load(grad_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    sine, cosine = _sine_and_cosine(x)
    tl.store(out_ptr + offsets, grad * (cosine - x * sine), mask=inside)


class TritonKernel:
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    name = "Triton"

    def __call__(self, x: Tensor, grad: Tensor | None, out: Tensor) -> None:
        count = x.numel()
        grid = ((count + BLOCK - 1) // BLOCK,)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are
            if grad is None:
                forward_kernel[grid](x, out, count, BLOCK)
            else:
                backward_kernel[grid](x, grad, out, count, BLOCK)
