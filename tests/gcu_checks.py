"""What every implementation of GCU is held to: the formula in float64, wherever the formula works."""

import copy
import io
import math
import pickle

import torch
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from gcu_zoo.activations.curves import GROWING_COSINE
from gcu_zoo.activations.kernels import run_kernel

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


def run_gcu(kernel, x, grad, *matching):
    """GCU, or `grad` times its slope."""
    return run_kernel(
        kernel, GROWING_COSINE if grad is None else GROWING_COSINE.derivative, x, grad, *matching
    )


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


def some_constants(channels):
    """Rows a, b, c and d in which no two channels are alike. None of them fits in half precision."""
    return torch.rand(4, channels, generator=torch.Generator().manual_seed(2)) * 4 - 2


def assert_matched_accurate(x, value, x_grad, grad, constants, axis):
    """As `assert_accurate`. The arithmetic is held to fp32's error, and then to one rounding."""
    columns = [-1] + [1] * (-1 - axis) if constants.shape[1] > 1 else []
    a, b, c, d = constants.cpu().double().view(4, *columns)
    exact = x.detach().cpu().double()
    z = a * exact + b
    # Rounding z moves the phase, and the wave's slope is as large as z.
    size = ((a * exact).abs() + b.abs() + 1) * (z.abs() + 2)
    bound = (1e-14 if x.dtype is torch.float64 else 1e-6) * (size * c.abs() * (1 + a.abs()) + d.abs())
    factor = grad.cpu().double() * a * c
    # In bf16 the slope has shorter polynomials, and the value doesn't.
    shorter = 2e-4 * z.abs().clamp(min=1) * factor.abs() if x.dtype is torch.bfloat16 else 0
    for got, expected, more in (value, c * z * z.cos() + d, 0), (x_grad, factor * slope(z), shorter):
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        error = (got.detach().cpu().double() - expected).abs()
        assert (error <= bound + more + torch.finfo(x.dtype).eps * expected.abs()).all()


def assert_function_accurate(function, x, grad=None):
    x = x.detach().requires_grad_()
    grad = upstream(x) if grad is None else grad
    value = function(x)
    assert_accurate(x, value, torch.autograd.grad(value, x, grad)[0], grad)


@st.composite
def views(draw, shape):
    """Any strides at all: with gaps, overlaps and broadcasts, or dense in any order."""
    if draw(st.booleans()):
        strides = torch.empty_permuted(shape, draw(st.permutations(range(len(shape))))).stride()
    else:
        strides = [draw(st.integers(0, 9)) for _ in shape]
    return torch.arange(300.0).sin().as_strided(shape, strides, draw(st.integers(0, 3)))


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), torch.ones_like(x)))).tangent


def vmap_over_backward(function, x):
    value = function(x)
    return torch.vmap(lambda grad: torch.autograd.grad(value, x, grad))(torch.stack([x, -x]).detach())


USES = {
    "vmap": lambda f, x: torch.vmap(f, in_dims=1)(x),
    "per-sample gradients": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x[0, 0]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "forward mode": forward_mode,
    "vmap over backward": vmap_over_backward,
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x[0, 0], vectorize=True),
    "checkpoint": lambda f, x: torch.autograd.grad(checkpoint(f, x, use_reentrant=False).sum(), x),
    "make_fx": lambda f, x: make_fx(lambda x: torch.autograd.grad(f(x).sum(), x))(x)(x + 1),
    "fx": lambda f, x: torch.fx.symbolic_trace(f)(x),
    "parameter": lambda f, x: f(nn.Parameter(x)),
    "lazily negated": lambda f, x: f(torch._neg_view(x)),
    "integers": lambda f, x: f(x.long()),
    "complex": lambda f, x: torch.autograd.grad(f(x * (1 + 0.1j)).real.sum(), x),
    "nested": lambda f, x: f(
        torch.nested.as_nested_tensor([x[0, 0], x[1, 0, :2]], layout=torch.jagged)
    ).values(),
}


def saved_and_loaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CONVERSIONS = {
    "deepcopy": lambda module, _: copy.deepcopy(module),
    "pickle": lambda module, _: pickle.loads(pickle.dumps(module)),
    "script": lambda module, _: saved_and_loaded(torch.jit.script(module)),
    "trace": lambda module, x: saved_and_loaded(torch.jit.trace(module, x)),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
}
