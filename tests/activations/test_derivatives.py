"""Derivatives of any order, through each way that torch has of taking them."""

from functools import cache

import mpmath
import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

from gcu_zoo import create_activation
from gcu_zoo.activations import curves, learnable_gcu, sin, snake
from gcu_zoo.activations.kernels import kernel_name, run_kernel

PI = mpmath.pi
EXACT = {
    "gcu": lambda z: z * mpmath.cos(z),
    "asu": lambda z: z * mpmath.sin(z),
    "sin": mpmath.sin,
    "snake": lambda z: z + mpmath.sin(z) ** 2,
    "learnable_gcu": lambda z: z * mpmath.cos(z),
    "cubic": lambda z: z - z**3 / 2,
    "squ": lambda z: z**2 + z,
    "ncu": lambda z: z - z**3,
    "ssu": lambda z: PI * mpmath.sinc(z - PI),
    "dsu": lambda z: PI / 2 * (mpmath.sinc(z - PI) - mpmath.sinc(z + PI)),
}
SEAMS = [side * torch.pi + step for side in (-1, 1) for step in (0, 1e-9, 1e-3, -1.999, 1.999, -2.001, 2.001)]
POINTS = torch.cat([torch.linspace(-30, 30, 41), torch.tensor(SEAMS)]).double()
each_name = pytest.mark.parametrize("name", EXACT)


@cache
def exact(name):
    """The value and five derivatives, a row each."""
    with mpmath.workdps(40):
        rows = [list(map(float, mpmath.diffs(EXACT[name], mpmath.mpf(z), 5))) for z in POINTS.tolist()]
    return torch.tensor(rows, dtype=torch.float64).T


def derivatives(function, x, orders=5):
    x = x.clone().requires_grad_()
    found = [function(x)]
    for _ in range(orders):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    return torch.stack(found).detach()


@each_name
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [(torch.float64, 1e-15, 1e-12), (torch.float32, 1e-6, 2e-5)]
)
def test_five_derivatives_agree_with_the_formula(name, dtype, rtol, atol):
    if kernel_name(POINTS.device, dtype) == "plain":
        pytest.skip("no C extension")
    found = derivatives(create_activation(name).to(dtype), POINTS.to(dtype))
    assert_close(found.double(), exact(name), rtol=rtol, atol=atol)


def test_gcu_needs_no_kernel_for_that(x):
    found = derivatives(create_activation("gcu"), POINTS.to(x.device))
    assert_close(found.cpu(), exact("gcu"), rtol=0, atol=1e-12)


@pytest.mark.parametrize("instruction_set", ["AVX512", "AVX2", "baseline"])
@pytest.mark.parametrize("name", ["GROWING_COSINE", "SINE_SQUARED", "CUBIC", "DSU"])
def test_each_instruction_set_computes_each_kind_near_and_far(instruction_set, name):
    cpu_kernel = pytest.importorskip("gcu_zoo.activations.cpu_kernel")
    if instruction_set not in cpu_kernel.INSTRUCTION_SETS:
        pytest.skip(f"this CPU lacks {instruction_set}")
    kernel, curve = cpu_kernel.CpuKernel(instruction_set), getattr(curves, name)
    x = torch.cat([torch.linspace(-9, 9, 33_001), -torch.logspace(-9, 9, 500)]).double()
    for _ in range(4):
        for dtype, error in (torch.float64, 1e-14), (torch.float32, 3e-6):
            found = run_kernel(kernel, curve, x.to(dtype), x.cos().to(dtype))
            expected = curve.formula(x) * x.cos()
            assert ((found - expected).abs() <= error * (1 + x.abs() + expected.abs())).all()
        curve = curve.derivative


@each_name
def test_gradcheck_with_batched_and_forward_passes(name):
    module = create_activation(name).double()
    x = torch.linspace(-6, 6, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(module, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(module, x, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("function", [snake, learnable_gcu, sin])
def test_a_frequency_for_each_channel_gets_its_derivatives(function):
    x = torch.linspace(-3, 3, 4, dtype=torch.float64).view(4, 1).requires_grad_()
    frequency = torch.tensor([0.5, 2.0, -1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (x, frequency))
    assert torch.autograd.gradgradcheck(function, (x, frequency))


@pytest.mark.parametrize("name", ["gcu", "snake", "dsu"])
def test_torch_func_agrees(name):
    module = create_activation(name).double()
    seconds = func.hessian(module), func.jacrev(func.jacrev(module)), func.jacfwd(func.jacfwd(module))
    for second in seconds:
        assert_close(func.vmap(second)(POINTS), exact(name)[2], rtol=0, atol=1e-9)


def test_it_compiles_around_torch_funcs_derivatives():
    module = create_activation("gcu")
    second = torch.compile(func.vmap(func.grad(func.grad(module))), fullgraph=True, backend="aot_eager")
    assert_close(second(POINTS), exact("gcu")[2], rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["gcu", "snake", "dsu"])
def test_a_physics_informed_loss_gives_the_formulas_gradients_without_its_operations(name):
    def gradients(use_formula):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(2, 8), create_activation(name), nn.Linear(8, 1)).double()
        x = torch.randn(20, 2, dtype=torch.float64, requires_grad=True)
        u = (torch.fx.symbolic_trace(network) if use_formula else network)(x)
        (slopes,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((curvatures[:, :1] + u).square().sum(), list(network.parameters()))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = gradients(use_formula=False)
    assert_close(found, gradients(use_formula=True))
    is_fused = not {"aten::sin", "aten::cos"} & {event.name for event in profile.events()}
    assert is_fused == (kernel_name(POINTS.device, POINTS.dtype) != "plain")
