"""Activations given as classes, factories and plain functions."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from gcu_zoo import (
    GCU,
    InputError,
    create_activation,
    create_model,
    gcu,
    list_activations,
    register_activation,
    replace_activations,
)
from gcu_zoo.activations.registry import registered_source

X = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))


def mlp(activation=None):
    act = activation or nn.ReLU()
    return nn.Sequential(nn.Linear(2, 4), act, nn.Linear(4, 3), act, nn.Linear(3, 1))


def bump(x, width=1.0):
    return torch.exp(-((x / width) ** 2))


class Bump(nn.Module):
    def __init__(self, width=1.0):
        super().__init__()
        self.width = width

    def forward(self, x):
        return bump(x, self.width)


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("source", [bump, Bump, partial(bump), lambda width: Bump(width)])
def test_every_form_gives_the_same_network(source, registered):
    names, model = list_activations(), mlp()
    if registered:
        assert register_activation("mine", source) is source is registered_source("Mine")
    choice = "mine" if registered else source
    replace_activations(model, choice, activation_args={"width": 2}, example_inputs=X)
    assert_close(model(X), model[4](bump(model[2](bump(model[0](X), 2)), 2)))
    assert registered or list_activations() == names


def test_the_decorator_with_and_without_a_name():
    assert register_activation("first", norm_scale=0.5)(Bump) is Bump
    assert register_activation(bump) is bump
    register_activation("third", torch.erf)
    assert_close([create_activation(name)(X) for name in ("first", "bump")], [bump(X)] * 2)
    assert_close(create_activation("third")(X), X.erf())
    assert [registered_source(name) for name in ("gcu", "snake", "native")] == [None] * 3


@pytest.mark.parametrize(("choice", "scale"), [(GCU, 0.3), (gcu, 0.3), (bump, 1.0)])
def test_a_built_in_class_or_function_brings_its_norm_scale(choice, scale):
    model = create_model("resnet20", conv_activation=choice, width=0.25)
    norm = next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    assert norm.weight[0].item() == pytest.approx(scale)
    assert_close(model.stem_act(X), bump(X) if choice is bump else gcu(X))


def test_functions_of_one_name_are_not_taken_for_each_other():
    def relu(x):
        return x.abs()

    model = mlp()
    for function in relu, lambda x: x.sin(), lambda x: x.cos(), partial(F.elu, alpha=2), F.elu:
        replace_activations(model, function, example_inputs=X)
        assert_close(model[1](X), function(X))


@pytest.mark.parametrize(
    ("choice", "message"),
    [(nn.ELU(), "each site gets its own"), (lambda slope: nn.LeakyReLU(slope), "slope"), (F.prelu, "weight")],
)
def test_what_is_no_activation_is_refused(choice, message):
    with pytest.raises(InputError, match=message):
        replace_activations(mlp(), choice, example_inputs=X)


class Scaled(nn.Module):
    def __init__(self, channels, axis):
        super().__init__()
        self.scale = nn.Parameter(torch.ones([channels] + [1] * (-1 - axis)))

    def forward(self, x):
        return torch.tanh(self.scale * x)


@pytest.mark.parametrize("match", [False, True])
def test_a_factory_can_ask_for_its_sites_channels(match):
    model = create_model(
        "compact_cnn", conv_activation=Scaled, dense_activation=Scaled, width=0.125, match=match
    )
    shapes = [tuple(module.scale.shape) for module in model.modules() if isinstance(module, Scaled)]
    assert shapes == [(4, 1, 1), (4, 1, 1), (8, 1, 1), (8, 1, 1), (64,)]
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_each_call_of_a_shared_module_is_told_its_own_channels():
    class Shared(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[2](self[0](x))))

    model = Shared(nn.Linear(2, 4), nn.Linear(4, 3), nn.ReLU())
    replace_activations(model, lambda channels: Bump(channels), example_inputs=X)
    assert_close(model(X), bump(model[1](bump(model[0](X), 4)), 3))


def test_a_default_or_a_given_value_of_channels_is_kept():
    replace_activations(model := mlp(), lambda channels=1: nn.PReLU(channels), example_inputs=X)
    assert model[1].weight.shape == (1,)
    factory = lambda channels: nn.PReLU(channels)  # noqa: E731
    replace_activations(model := mlp(), factory, activation_args={"channels": 1}, example_inputs=X)
    assert model[1].weight.shape == (1,)


@pytest.mark.parametrize(
    "name", ["prelu", "elu", "selu", "softplus", "hardswish", "sin", "snake", "learnable_gcu"]
)
def test_a_program_that_registers_a_rivals_name_gets_its_own(name):
    register_activation(name, Bump)
    assert isinstance(create_activation(name), Bump) and registered_source(name) is Bump
    with pytest.raises(InputError, match="taken"):
        register_activation(name, Bump)


def test_a_users_name_for_one_of_torchs_classes_leaves_the_stored_keys_as_they_were():
    register_activation("slope", nn.PReLU)
    model = mlp(own := nn.PReLU())
    assert [site.old for site in replace_activations(model, "slope", example_inputs=X)] == ["slope"] * 2
    assert model[1] is model[3] is own
