"""The oscillating activations other than GCU, as functions and as modules."""

import math

import torch
from torch import Tensor, nn


def cubic(x: Tensor) -> Tensor:
    """x − x³/2."""
    z = widened(x)
    return _narrowed(z - z**3 / 2, x)


def squ(x: Tensor) -> Tensor:
    """Shifted quadratic unit, x² + x."""
    return x * (x + 1)


def ncu(x: Tensor) -> Tensor:
    """Non-monotonic cubic unit, x − x³."""
    z = widened(x)
    return _narrowed(z - z**3, x)


def ssu(x: Tensor) -> Tensor:
    """Shifted sinc unit, π·sinc(x − π), where sinc(z) = sin(z)/z."""
    z = widened(x)
    return _narrowed(math.pi * _shifted_sinc(z), x)


def dsu(x: Tensor) -> Tensor:
    """Decaying sine unit, (π/2)·(sinc(x − π) − sinc(x + π))."""
    # Equal to π²·sinc(|x| − π)/(|x| + π) with the sign of x, which has one sinc and subtracts nothing.
    # abs() and sign() would lose the slope at 0.
    z = widened(x)
    sign = torch.where(z < 0, -1.0, 1.0).to(z.dtype)
    size = z * sign
    return _narrowed(_shifted_sinc(size) / (size + math.pi) * (sign * math.pi**2), x)


def asu(x: Tensor) -> Tensor:
    """Amplifying sine unit, x·sin x."""
    z = widened(x)
    return _narrowed(z * torch.sin(z), x)


def widened(x: Tensor) -> Tensor:
    """At least fp32, so that half precision rounds once, at the end."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _narrowed(result: Tensor, x: Tensor) -> Tensor:
    return result.to(torch.result_type(x, 1.0))


def _shifted_sinc(x: Tensor) -> Tensor:
    """sinc(x − π). Near π the quotient's gradient cancels, so the Taylor series stands in."""
    shifted = x - math.pi
    near = shifted.abs() < 0.5
    # Each branch gets a harmless input where the other is used, or its 0·inf would reach the gradient.
    quotient = -torch.sin(x) / torch.where(near, 1.0, shifted)
    square = torch.where(near, shifted, 0.0) ** 2
    series = 1 - square / 156
    for divisor in (110, 72, 42, 20, 6):
        series = 1 - square * series / divisor
    return torch.where(near, series, quotient)


class Activation(nn.Module):
    """A parameter-free activation. `inplace` is accepted, because timm passes it, and ignored."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()


class Cubic(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return cubic(x)


class SQU(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return squ(x)


class NCU(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return ncu(x)


class SSU(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return ssu(x)


class DSU(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return dsu(x)


class ASU(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return asu(x)
