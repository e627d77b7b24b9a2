"""Activations that have a frequency or a slope to set or to learn, as functions and as modules."""

import math

import torch
from torch import Tensor, nn

from gcu_zoo.activations import curves
from gcu_zoo.activations.formulas import Activation, narrowed, widened
from gcu_zoo.activations.fused import evaluate, has_kernel
from gcu_zoo.errors import InputError


def sin(x: Tensor, frequency: float = 1.0) -> Tensor:
    """sin(ω·x), as in SIREN.

    Args:
        x: The input.
        frequency: ω.

    Returns:
        A tensor of the shape of x.
    """
    if not torch.jit.is_scripting() and has_kernel(x) and not isinstance(frequency, Tensor):
        return evaluate(curves.sine(frequency), x)
    return narrowed(torch.sin(widened(x) * frequency), x)


def snake(x: Tensor, frequency: Tensor | float = 1.0) -> Tensor:
    """x + sin²(ω·x)/ω, which is x where ω is 0.

    Args:
        x: The input.
        frequency: ω, a number or a tensor that broadcasts against x.

    Returns:
        A tensor of the shape of x.
    """
    z = widened(x)
    omega = _as_tensor(frequency, z)
    divisor = omega.masked_fill(omega == 0, 1.0)
    if not torch.jit.is_scripting() and has_kernel(x):
        # Multiplying has a cheaper backward pass than dividing.
        return narrowed(z + evaluate(curves.SINE_SQUARED, omega * z) * divisor.reciprocal(), x)
    return narrowed(z + torch.sin(omega * z) ** 2 / divisor, x)


def learnable_gcu(x: Tensor, frequency: Tensor | float = 1.0) -> Tensor:
    """x·cos(ω·x), which is GCU where ω is 1.

    Args:
        x: The input.
        frequency: ω, a number or a tensor that broadcasts against x.

    Returns:
        A tensor of the shape of x.
    """
    z = widened(x)
    angle = _as_tensor(frequency, z) * z
    if not torch.jit.is_scripting() and has_kernel(x):
        return narrowed(evaluate(curves.COSINE, angle, z.expand_as(angle)), x)
    return narrowed(z * torch.cos(angle), x)


def prelu(x: Tensor, slope: Tensor | float = 0.25) -> Tensor:
    """x where it is positive, and slope·x elsewhere.

    Args:
        x: The input.
        slope: A number, or a tensor with one slope or with one for each entry of axis 1.

    Returns:
        A tensor of the shape of x.
    """
    return torch.prelu(x, _as_tensor(slope, x))


def _as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a block only on this bare condition)
        if isinstance(value, torch.fx.Proxy):  # This is how torch.fx passes a parameter.
            return value.to(like.dtype)
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    return torch.full([], value, dtype=like.dtype, device=like.device)


def _checked(frequency: float) -> float:
    if isinstance(frequency, bool) or not isinstance(frequency, int | float) or not math.isfinite(frequency):
        raise InputError(f"frequency must be a finite number, not {frequency!r}.")
    return float(frequency)


class Sin(Activation):
    """sin(ω·x), with ω fixed.

    Args:
        frequency: ω.
        inplace: Accepted and ignored.
    """

    def __init__(self, frequency: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.frequency = _checked(frequency)

    def forward(self, x: Tensor) -> Tensor:
        return sin(x, self.frequency)

    def extra_repr(self) -> str:
        return f"frequency={self.frequency:g}"


class _LearnsFrequency(nn.Module):
    def __init__(self, frequency: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.initial_frequency = _checked(frequency)
        self.frequency = nn.Parameter(torch.tensor(self.initial_frequency))

    def extra_repr(self) -> str:
        return f"initial_frequency={self.initial_frequency:g}"


class Snake(_LearnsFrequency):
    """x + sin²(ω·x)/ω, with ω learnt.

    Args:
        frequency: What ω starts at.
        inplace: Accepted and ignored.
    """

    def forward(self, x: Tensor) -> Tensor:
        return snake(x, self.frequency)


class LearnableGCU(_LearnsFrequency):
    """x·cos(ω·x), with ω learnt.

    Args:
        frequency: What ω starts at. At 1 this is GCU.
        inplace: Accepted and ignored.
    """

    def forward(self, x: Tensor) -> Tensor:
        return learnable_gcu(x, self.frequency)
