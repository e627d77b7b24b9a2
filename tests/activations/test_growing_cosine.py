import copy
import io
import math
import pickle
import sys

import pytest
import torch
from gcu_checks import TOLERANCE, assert_function_accurate, hard_inputs, slope, upstream
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gcu_zoo import GCU, InputError, gcu
from gcu_zoo.activations.kernels import find_kernel, if_it_runs, kernel_name

CPU = torch.device("cpu")


def formula(x):
    return x * torch.cos(x)


@pytest.fixture
def choose_kernel(monkeypatch):
    find_kernel.cache_clear()
    yield lambda name: monkeypatch.setenv("GCU_ZOO_KERNEL", name)
    find_kernel.cache_clear()


@pytest.fixture(params=["auto", "plain", "cuda"])
def x(request, choose_kernel):
    """A batch of maps for each implementation."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    choose_kernel("plain" if request.param == "plain" else "auto")
    device = "cuda" if request.param == "cuda" else "cpu"
    return torch.linspace(-5, 5, 120, device=device).reshape(2, 3, 4, 5).clone().requires_grad_()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_accuracy(x, dtype):
    assert_function_accurate(gcu, hard_inputs(dtype).to(x.device))


def test_nan_and_infinity_behave_as_in_the_formula(x):
    x = x.new_tensor([math.nan, math.inf, -math.inf, 1, 1, 1], requires_grad=True)
    grad = x.new_tensor([1, 1, 1, math.nan, math.inf, 1])
    assert_close(gcu(x), formula(x), equal_nan=True)
    assert_close(torch.autograd.grad(gcu(x), x, grad)[0], grad * slope(x), equal_nan=True)


@st.composite
def views(draw, shape):
    """Any strides at all: with gaps, overlaps and broadcasts, or dense in any order."""
    if draw(st.booleans()):
        strides = torch.empty_permuted(shape, draw(st.permutations(range(len(shape))))).stride()
    else:
        strides = [draw(st.integers(0, 9)) for _ in shape]
    return torch.arange(300.0).sin().as_strided(shape, strides, draw(st.integers(0, 3)))


@given(st.lists(st.integers(0, 4), max_size=4).flatmap(lambda shape: st.tuples(views(shape), views(shape))))
def test_input_and_gradient_may_each_have_any_layout(tensors):
    assert_function_accurate(gcu, *tensors)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 60, 1, 1)])
def test_channels_last_stays_without_a_copy(x, shape):
    x = x.reshape(shape).to(memory_format=torch.channels_last)
    grad = upstream(x).contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        value = gcu(x)
        (x_grad,) = torch.autograd.grad(value, x, grad)
    assert value.is_contiguous(memory_format=torch.channels_last)
    assert x_grad.is_contiguous(memory_format=torch.channels_last)
    operations = {event.name for event in profile.events()}
    assert "aten::copy_" not in operations
    assert ("aten::cos" in operations) == (kernel_name(x.device) == "plain")


def test_only_the_input_is_saved(x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        gcu(x)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]


def test_a_saved_input_may_come_back_in_another_layout(x):
    def pack(tensor):
        return tensor.contiguous(memory_format=torch.channels_last)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        assert_function_accurate(gcu, x)


def test_inplace_is_ignored_and_the_output_may_be_changed(x):
    assert_function_accurate(lambda x: GCU(inplace=True)(x).add_(0), x)


def test_changing_the_input_before_backward_is_an_error(x):
    hidden = x * 1
    value = gcu(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(x, mode):
    with mode():
        assert_close(gcu(x * 1), formula(x))
        assert not gcu(x).requires_grad


def test_autocast_keeps_the_type_of_the_input(x):
    conv = nn.Conv2d(3, 3, 1).to(x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert gcu(x).dtype == torch.float32
        assert_function_accurate(gcu, conv(x))
        assert gcu(conv(x)).dtype == torch.bfloat16


def test_double_backward(x):
    (first,) = torch.autograd.grad(gcu(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], -2 * x.sin() - formula(x))


def test_gradcheck():
    x = torch.linspace(-5, 5, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(gcu, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(gcu, x, check_fwd_over_rev=True)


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


@pytest.mark.parametrize("use", USES)
def test_it_stands_in_for_the_formula(x, use):
    assert_close(USES[use](gcu, x), USES[use](formula, x))


def test_a_subclass_stays_one(x):
    class Tagged(torch.Tensor):
        pass

    assert type(gcu(x.as_subclass(Tagged))) is Tagged


def test_tensors_without_data():
    from torch._subclasses import FakeTensorMode

    def gradient_shape(device):
        x = torch.empty(2, 3, device=device, requires_grad=True)
        return torch.autograd.grad(gcu(x).sum(), x)[0].shape

    assert gradient_shape("meta") == (2, 3)
    with FakeTensorMode():
        assert gradient_shape("cpu") == (2, 3)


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


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_the_module_converts(x, conversion):
    assert_function_accurate(CONVERSIONS[conversion](GCU(), x), x * 2)


def test_the_compiler_gets_the_formula_in_one_graph():
    called = []

    def backend(graph, _):
        called.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph

    assert_function_accurate(torch.compile(GCU(), fullgraph=True, backend=backend), torch.linspace(-5, 5, 50))
    assert called == ["cos", "mul"]


def test_the_variable_forces_the_plain_function(choose_kernel):
    choose_kernel(" Plain")
    assert kernel_name(CPU) == "plain"


def test_a_wrong_value_of_the_variable_is_named(choose_kernel):
    choose_kernel("plane")
    with pytest.raises(InputError, match="GCU_ZOO_KERNEL 'plane'. Did you mean plain"):
        gcu(torch.ones(1))


def test_missing_kernels_leave_the_plain_function(choose_kernel, monkeypatch):
    choose_kernel("auto")
    for module in "cpu_kernel", "triton_kernel":
        monkeypatch.delitem(sys.modules, f"gcu_zoo.activations.{module}", raising=False)
    for module in "gcu_zoo.activations._cpu_kernel", "triton":
        monkeypatch.setitem(sys.modules, module, None)
    assert {kernel_name(torch.device(device)) for device in ("cpu", "cuda", "mps")} == {"plain"}
    assert_function_accurate(gcu, hard_inputs())


def test_a_kernel_that_cannot_launch_is_dropped_with_a_warning():
    class Broken:
        name = "Triton"

        def __call__(self, *tensors):
            raise RuntimeError("Failed to find C compiler")

    with pytest.warns(UserWarning, match="unfused on cpu.*C compiler"):
        assert if_it_runs(Broken(), CPU, torch.float32) is None
