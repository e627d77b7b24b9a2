"""The oscillating activations other than GCU, as functions and as modules."""

import math

import torch
from torch import Tensor, nn


def cubic(x: Tensor) -> Tensor:
    return x - x**3 / 2


def squ(x: Tensor) -> Tensor:
    """Shifted quadratic unit."""
    return x * x + x


def ncu(x: Tensor) -> Tensor:
    """Non-monotonic cubic unit."""
    return x - x**3


def ssu(x: Tensor) -> Tensor:
    """Shifted sinc unit."""
    return math.pi * _sinc(x - math.pi)


def dsu(x: Tensor) -> Tensor:
    """Decaying sine unit."""
    return math.pi / 2 * (_sinc(x - math.pi) - _sinc(x + math.pi))


def asu(x: Tensor) -> Tensor:
    """Amplifying sine unit."""
    return x * torch.sin(x)


def _sinc(x: Tensor) -> Tensor:
    return torch.sinc(x / math.pi)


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


