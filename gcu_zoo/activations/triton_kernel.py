"""The Triton kernels, for dense CUDA tensors. Importing this fails where Triton is missing."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gcu_zoo.activations import curves

BLOCK = 1024
# Beyond this the range reduction loses digits, and the library's sine and cosine take over.
FAR = tl.constexpr(8192.0)
NEAR, PI = tl.constexpr(curves.NEAR), tl.constexpr(math.pi)
WAVE, RIPPLE, POLYNOMIAL = map(tl.constexpr, (curves.WAVE, curves.RIPPLE, curves.POLYNOMIAL))


@triton.jit
def _sine_and_cosine(x):  # type: ignore[no-untyped-def]
    """As in _curve_loops.h. The library's functions would reduce the range twice, with branches."""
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
def _sinc(u, sine, cosine, ORDER: tl.constexpr):  # type: ignore[no-untyped-def]
    """That derivative of sinc at u, as in `curves.Sincs`. The sine and the cosine are those of u."""
    far = sine / u
    for n in tl.static_range(1, ORDER + 1):
        sine, cosine = cosine, -sine
        far = (sine - n * far) / u
    near = u * 0
    for power in tl.static_range(22 + ORDER % 2, -1, -2):
        near = 1 / (power + ORDER + 1) - u * u * near * (1 / ((power + 1) * (power + 2)))
    if ORDER % 2 == 1:
        near *= u
    return tl.where(tl.abs(u) < NEAR, near * (1 - (ORDER + 1) // 2 % 2 * 2), far)


@triton.jit
def curve_kernel(  # type: ignore[no-untyped-def]
    x_ptr,
    grad_ptr,
    out_ptr,
    count,
    KIND: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    OMEGA: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The numbers are compiled in, because Triton would round an argument to fp32."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    if x_ptr.dtype.element_ty == tl.float64:
        sine, cosine = tl.sin(x * OMEGA), tl.cos(x * OMEGA)
    else:
        x = x.to(tl.float32)
        sine, cosine = _sine_and_cosine(x * OMEGA)
    if KIND == WAVE:
        result = (A + B * x) * cosine + (C + D * x) * sine
    elif KIND == RIPPLE:
        result = A + (B * sine + C * cosine) * sine
    elif KIND == POLYNOMIAL:
        result = A + x * (B + x * (C + D * x))
    else:
        result = A * _sinc(x - PI, -sine, -cosine, C) + B * _sinc(x + PI, -sine, -cosine, C)
    if grad_ptr is not None:
        result *= tl.load(grad_ptr + offsets, mask=inside, other=0.0).to(x.dtype)
    tl.store(out_ptr + offsets, result, mask=inside)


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
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    name = "Triton"

    def __call__(
        self,
        curve: curves.Curve,
        x: Tensor,
        grad: Tensor | None,
        out: Tensor,
        constants: Tensor | None = None,
        run: int = 1,
    ) -> None:
        count = x.numel()
        grid = ((count + BLOCK - 1) // BLOCK,)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are.
            if constants is None:
                curve_kernel[grid](x, grad, out, count, *compiled_in(curve), BLOCK)
            else:
                kernel = matched_forward_kernel if grad is None else matched_backward_kernel
                tensors = (x, out) if grad is None else (x, grad, out)
                kernel[grid](*tensors, constants, count, run, constants.shape[1], BLOCK)


def compiled_in(curve: curves.Curve) -> tuple[float, ...]:
    """The arguments of `curve_kernel` from KIND to OMEGA."""
    a, b, c, d, omega = curve.packed[:5]
    if curve.kind == curves.SINC:
        return curve.kind, a, b, int(c), 0.0, 1.0
    return curve.kind, a, b, c, d, omega if curve.kind == curves.WAVE else 1.0
