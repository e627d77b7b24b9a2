"""The oscillating activations other than GCU, as functions and as modules.

Each runs fused where a kernel serves its input, and is otherwise its formula, which every tracer can follow.
"""

import math

import torch
from torch import Tensor, nn

from gcu_zoo.activations import curves
from gcu_zoo.activations.fused import evaluate, has_kernel


def cubic(x: Tensor) -> Tensor:
    """x − x³/2."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.CUBIC, x)
    z = widened(x)
    return narrowed(z - z**3 / 2, x)


def squ(x: Tensor) -> Tensor:
    """Shifted quadratic unit, x² + x."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.SQU, x)
    z = widened(x)
    return narrowed(z * (z + 1), x)


def ncu(x: Tensor) -> Tensor:
    """Non-monotonic cubic unit, x − x³."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.NCU, x)
    z = widened(x)
    return narrowed(z - z**3, x)


def ssu(x: Tensor) -> Tensor:
    """Shifted sinc unit, π·sinc(x − π), where sinc(z) = sin(z)/z."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.SSU, x)
    z = widened(x)
    return narrowed(math.pi * _shifted_sinc(z), x)


def dsu(x: Tensor) -> Tensor:
    """Decaying sine unit, (π/2)·(sinc(x − π) − sinc(x + π))."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.DSU, x)
    # Equal to π²·sinc(|x| − π)/(|x| + π) with the sign of x, which has one sinc and subtracts nothing.
    # abs() and sign() would lose the slope at 0.
    z = widened(x)
    sign = torch.where(z < 0, -1.0, 1.0).to(z.dtype)
    size = z * sign
    return narrowed(_shifted_sinc(size) / (size + math.pi) * (sign * math.pi**2), x)


def asu(x: Tensor) -> Tensor:
    """Amplifying sine unit, x·sin x."""
    if not torch.jit.is_scripting() and has_kernel(x):
        return evaluate(curves.ASU, x)
    z = widened(x)
    return narrowed(z * torch.sin(z), x)


def widened(x: Tensor) -> Tensor:
    """At least fp32, so that half precision rounds once, at the end."""
    # In torch 2.6, torch.fx can't trace torch.promote_types.
    return x.to((x.new_zeros([0]) + x.new_zeros([0], dtype=torch.float32)).dtype)


def narrowed(result: Tensor, x: Tensor) -> Tensor:
    """In the type of x, or as floats where x holds integers. torch.compile rejects torch.result_type."""
    return result.to((x.new_zeros([0]) * 1.0).dtype)


def _shifted_sinc(x: Tensor) -> Tensor:
    """sinc(x − π), without the cancellation that spoils the gradient of sin(z)/z near z = 0."""
    z = x - math.pi
    near = z.abs() < 1
    # sinc(z) is the mean of cos(zt) over t in [−1, 1]. Gauss–Legendre quadrature gives it within 1e-12 here.
    mean_cosine = (
        0.46791393457269104 * torch.cos(0.2386191860831969 * z)
        + 0.3607615730481387 * torch.cos(0.6612093864662645 * z)
        + 0.17132449237917027 * torch.cos(0.9324695142031519 * z)
    )
    # Even unused, a quotient by 0 would put NaN in the gradient.
    return torch.where(near, mean_cosine, -torch.sin(x) / z.masked_fill(near, 1.0))


class Activation(nn.Module):
    """A parameter-free activation. `inplace` is accepted, because timm passes it, and ignored."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()


class Cubic(Activation):
    """x − x³/2."""

    def forward(self, x: Tensor) -> Tensor:
        return cubic(x)


class SQU(Activation):
    """Shifted quadratic unit, x² + x."""

    def forward(self, x: Tensor) -> Tensor:
        return squ(x)


class NCU(Activation):
    """Non-monotonic cubic unit, x − x³."""

    def forward(self, x: Tensor) -> Tensor:
        return ncu(x)


class SSU(Activation):
    """Shifted sinc unit, π·sinc(x − π)."""

    def forward(self, x: Tensor) -> Tensor:
        return ssu(x)


class DSU(Activation):
    """Decaying sine unit, (π/2)·(sinc(x − π) − sinc(x + π))."""

    def forward(self, x: Tensor) -> Tensor:
        return dsu(x)


class ASU(Activation):
    """Amplifying sine unit, x·sin x."""

    def forward(self, x: Tensor) -> Tensor:
        return asu(x)
