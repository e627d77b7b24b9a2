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


@triton.jit
def _constants(constants_ptr, run, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """a, b, c and d for each element of this program's block."""
    # The channel is offset // run % CHANNELS. Dividing 64-bit integers is slow, so only the block's start is
    # divided that way. A run that is longer than a block ends at most once within it.
    start = tl.program_id(0).to(tl.int64) * BLOCK
    first_channel = (start // run % CHANNELS).to(tl.int32)
    left_in_run = tl.minimum(run - start % run, BLOCK).to(tl.int32)
    length = tl.minimum(run, BLOCK).to(tl.int32)
    column = (
        constants_ptr + (first_channel + (tl.arange(0, BLOCK) + length - left_in_run) // length) % CHANNELS
    )
    return (
        tl.load(column),
        tl.load(column + CHANNELS),
        tl.load(column + 2 * CHANNELS),
        tl.load(column + 3 * CHANNELS),
    )


@triton.jit
def matched_forward_kernel(  # type: ignore[no-untyped-def]
    x_ptr, out_ptr, constants_ptr, count, run, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    a, b, c, d = _constants(constants_ptr, run, CHANNELS, BLOCK)
    z = a * tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32) + b
    _, cosine = _sine_and_cosine(z)
    tl.store(out_ptr + offsets, c * (z * cosine) + d, mask=inside)


@triton.jit
def matched_backward_kernel(  # type: ignore[no-untyped-def]
    x_ptr, grad_ptr, out_ptr, constants_ptr, count, run, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    a, b, c, _ = _constants(constants_ptr, run, CHANNELS, BLOCK)
    z = a * tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32) + b
    grad = tl.load(grad_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    sine, cosine = _sine_and_cosine(z)
    tl.store(out_ptr + offsets, a * c * grad * (cosine - z * sine), mask=inside)


class TritonKernel:
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    name = "Triton"

    def __call__(
        self, x: Tensor, grad: Tensor | None, out: Tensor, constants: Tensor | None = None, run: int = 1
    ) -> None:
        count = x.numel()
        grid = ((count + BLOCK - 1) // BLOCK,)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are
            tensors = (x, out) if grad is None else (x, grad, out)
            if constants is None:
                kernel = forward_kernel if grad is None else backward_kernel
                kernel[grid](*tensors, count, BLOCK)
            else:
                kernel = matched_forward_kernel if grad is None else matched_backward_kernel
                kernel[grid](*tensors, constants, count, run, constants.shape[1], BLOCK)
