import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gcu_zoo import InputError, create_activation
from gcu_zoo.activations import snake

FORMULAS = {
    "sin": lambda x, w: torch.sin(w * x),
    "snake": lambda x, w: x + torch.sin(w * x) ** 2 / w,
    "learnable_gcu": lambda x, w: x * torch.cos(w * x),
}
X = torch.linspace(-5, 5, 41, dtype=torch.float64)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("arguments", [{}, {"frequency": 3}])
def test_the_formulas_in_python_and_in_torchscript(name, arguments):
    module, expected = create_activation(name, **arguments), FORMULAS[name](X, arguments.get("frequency", 1))
    assert_close(module(X), expected)
    assert_close(torch.jit.script(module)(X), expected)
    assert_close(torch.fx.symbolic_trace(module)(X), expected)
    assert_close(module(X.half()), expected.half())


@pytest.mark.parametrize("name", ["snake", "learnable_gcu"])
def test_the_frequency_gets_its_gradient(name):
    module, w = create_activation(name, frequency=2).double(), torch.tensor(2.0).double().requires_grad_()
    (module(X).square().sum() + FORMULAS[name](X, w).square().sum()).backward()
    assert_close(module.frequency.grad, w.grad)


def test_snake_at_frequency_zero_is_its_limit():
    assert_close(snake(X, 0.0), X)


@pytest.mark.parametrize("frequency", ["abc", float("nan"), True, None])
def test_a_frequency_must_be_a_number(frequency):
    with pytest.raises(InputError, match="frequency must be"):
        create_activation("sin", frequency=frequency)


@pytest.mark.parametrize("kind", [nn.PReLU, nn.ELU, nn.SELU, nn.Softplus, nn.Hardswish])
def test_torchs_rivals_go_by_their_names(kind):
    assert type(create_activation(kind.__name__)) is kind
