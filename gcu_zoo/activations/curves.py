"""Families of functions that hold their own derivatives, so that one fused op serves every order.

A curve is a kind and a few numbers. The kernels compute it from those, and `formula` does so with torch.
"""

import math
from abc import ABC, abstractmethod
from array import array
from functools import cached_property, lru_cache
from typing import ClassVar

import torch
from torch import Tensor

WAVE, RIPPLE, POLYNOMIAL, SINC = range(4)  # The kernels know the kinds by these numbers.
NEAR = 2.0  # Within this distance of 0, sinc comes from its series: the closed form would cancel.
_SERIES_TERMS = 12


class Curve(ABC):
    kind: ClassVar[int]

    def __init__(self, *numbers: float) -> None:
        self.numbers = tuple(map(float, numbers))
        self.packed = array("d", (*self.numbers, 0, 0))  # C reads at least five numbers from here.

    @cached_property
    def derivative(self) -> "Curve":
        return self._differentiate()

    @abstractmethod
    def _differentiate(self) -> "Curve": ...

    @abstractmethod
    def formula(self, z: Tensor) -> Tensor: ...


class Wave(Curve):
    """(a + b·z)·cos ωz + (c + d·z)·sin ωz, from the numbers a, b, c, d and ω."""

    kind = WAVE

    def _differentiate(self) -> Curve:
        a, b, c, d, omega = self.numbers
        return Wave(b + omega * c, omega * d, d - omega * a, -omega * b, omega)

    def formula(self, z: Tensor) -> Tensor:
        a, b, c, d, omega = self.numbers
        angle, terms = _times(omega, z), []
        # What is multiplied by 0 or 1 is skipped, as this is all that GCU has where no kernel runs.
        for wave, constant, slope in (torch.cos, a, b), (torch.sin, c, d):
            if constant or slope:
                height = wave(angle)
                terms += [_times(constant, height)] if constant else []
                terms += [_times(slope, z * height)] if slope else []
        return sum(terms[1:], terms[0]) if terms else z * 0


class Ripple(Curve):
    """a + b·sin² z + c·sin z·cos z. As a wave, sin² z would lose its digits near 0."""

    kind = RIPPLE

    def _differentiate(self) -> Curve:
        _, b, c = self.numbers
        return Ripple(c, -2 * c, 2 * b)

    def formula(self, z: Tensor) -> Tensor:
        a, b, c = self.numbers
        return a + (b * torch.sin(z) + c * torch.cos(z)) * torch.sin(z)


class Polynomial(Curve):
    """a + b·z + c·z² + d·z³."""

    kind = POLYNOMIAL

    def _differentiate(self) -> Curve:
        _, b, c, d = self.numbers
        return Polynomial(b, 2 * c, 3 * d, 0)

    def formula(self, z: Tensor) -> Tensor:
        a, b, c, d = self.numbers
        return a + z * (b + z * (c + d * z))


class Sincs(Curve):
    """A derivative of right·sinc(z − π) + left·sinc(z + π), where sinc u is sin(u)/u.

    Differentiating u·sinc u = sin u gives each order from the last: u·sinc⁽ⁿ⁾ + n·sinc⁽ⁿ⁻¹⁾ = sin⁽ⁿ⁾.
    """

    kind = SINC

    def __init__(self, right: float, left: float, order: int = 0) -> None:
        powers = range(order % 2, 2 * _SERIES_TERMS, 2)
        series = [(-1) ** ((p + order) // 2) / (math.factorial(p) * (p + order + 1)) for p in powers]
        super().__init__(right, left, order, *series)

    def _differentiate(self) -> Curve:
        right, left, order, *_ = self.numbers
        return Sincs(right, left, int(order) + 1)

    def formula(self, z: Tensor) -> Tensor:
        right, left, *_ = self.numbers
        return right * self._sinc(z, math.pi) + left * self._sinc(z, -math.pi)

    def _sinc(self, z: Tensor, centre: float) -> Tensor:
        order, series, u = int(self.numbers[2]), self.numbers[3:], z - centre
        is_near = u.abs() < NEAR
        # Even where it is unused, a quotient by 0 or an overflow would put NaN in the gradient.
        close, distant = u.masked_fill(~is_near, 0), u.masked_fill(is_near, 1)
        near = far = torch.zeros_like(z)
        for term in reversed(series):
            near = near * close * close + term
        for n in range(order + 1):
            far = ((torch.cos(z) if n % 2 else torch.sin(z)) * (-1 if n % 4 < 2 else 1) - n * far) / distant
        return torch.where(is_near, near * close if order % 2 else near, far)


def _times(number: float, z: Tensor) -> Tensor:
    return z if number == 1 else -z if number == -1 else number * z


@lru_cache
def sine(frequency: float) -> Curve:
    return Wave(0, 0, 1, 0, frequency)


GROWING_COSINE = Wave(0, 1, 0, 0, 1)
ASU = Wave(0, 0, 0, 1, 1)
COSINE, SINE_SQUARED = Wave(1, 0, 0, 0, 1), Ripple(0, 1, 0)
CUBIC, SQU, NCU = Polynomial(0, 1, 0, -0.5), Polynomial(0, 1, 1, 0), Polynomial(0, 1, 0, -1)
SSU, DSU = Sincs(math.pi, 0), Sincs(math.pi / 2, -math.pi / 2)
