"""What every implementation of GCU is held to: the formula in float64."""

import math

import torch

# Relative to max(1, |x|). Half precision gets one unit in the last place of a slope, which reaches √2·|x|.
TOLERANCE = {torch.float64: 1e-14, torch.float32: 1e-6, torch.float16: 2**-9.5, torch.bfloat16: 2**-6.5}


def hard_inputs(dtype=torch.float32, count=20_000):
    """Every magnitude shuffled together, with the seams of the range reduction among them."""
    generator = torch.Generator().manual_seed(0)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    spread = torch.logspace(-40, math.log10(largest) - 1e-3, count, dtype=torch.float64)
    seams = torch.linspace(0, 6000, count // 4).round().double() * math.pi / 2
    edges = torch.tensor([0, 8191.999, 8192, 8192.001, largest], dtype=torch.float64)
    x = torch.cat([spread, seams, edges, torch.linspace(0, 10, count, dtype=torch.float64)]).to(dtype)
    return torch.cat([x, -x])[torch.randperm(2 * len(x), generator=generator)]


def slope(x):
    return torch.cos(x) - x * torch.sin(x)


def assert_accurate(x, value, x_grad, grad):
    """`x_grad` is what came back for the upstream gradient `grad`, whose entries are at most 1."""
    exact = x.detach().cpu().double()
    bound = TOLERANCE[x.dtype] * exact.abs().clamp(min=1)
    for got, expected in (value, exact * exact.cos()), (x_grad, grad.cpu().double() * slope(exact)):
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        assert ((got.detach().cpu().double() - expected).abs() <= bound).all()


def upstream(x):
    return (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) * 2 - 1).to(x)


def assert_function_accurate(function, x, grad=None):
    x = x.detach().requires_grad_()
    grad = upstream(x) if grad is None else grad
    value = function(x)
    assert_accurate(x, value, torch.autograd.grad(value, x, grad)[0], grad)
