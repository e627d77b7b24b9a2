import math

import pytest
import torch
from torch import nn

from gcu_zoo import GCU, InputError, create_activation, list_activations, register_activation
from gcu_zoo.activations import registry


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_ACTIVATIONS", dict(registry._ACTIVATIONS))


def test_every_promised_name_is_listed():
    names = "gcu cubic relu leaky_relu swish mish sigmoid tanh gelu squ ncu ssu dsu asu"
    assert set(names.split()) <= set(list_activations())


@pytest.mark.parametrize("name, kind", [("GCU", GCU), (" gcu ", GCU), ("SiLU", nn.SiLU), ("Swish", nn.SiLU)])
def test_other_spellings(name, kind):
    assert type(create_activation(name)) is kind


@pytest.mark.parametrize("name", [None, "None", "NATIVE"])
def test_the_architectures_own_has_one_name_and_no_module(name):
    assert registry.activation_name(name) == "native"
    with pytest.raises(InputError, match="architecture's own"):
        create_activation(name)


def test_a_wrong_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean leaky_relu.*--import"):
        create_activation("LeakyReLU")


def test_arguments_reach_the_factory():
    assert create_activation("leaky_relu")(torch.tensor(-1.0)) == -0.01
    assert create_activation("leaky_relu", negative_slope=0.5)(torch.tensor(-1.0)) == -0.5
    with pytest.raises(InputError, match="'gcu' can't be built.*slope"):
        create_activation("gcu", slope=2)


def test_a_users_activation_gets_new_parameters_at_each_site():
    register_activation("Learned", nn.PReLU, norm_scale=0.5)
    first, second = create_activation("learned", init=0.5), create_activation("LEARNED")
    assert (first.weight.item(), second.weight.item()) == (0.5, 0.25)
    assert "learned" in list_activations()
    assert registry.registered_norm_scale("learned") == 0.5


@pytest.mark.parametrize(
    "name, factory, norm_scale, message",
    [
        ("GCU", nn.ELU, 1, "taken"),
        ("silu", nn.ELU, 1, "taken"),
        ("native", nn.ELU, 1, "taken"),
        ("a/b", nn.ELU, 1, "only letters"),
        ("mine", nn.ELU(), 1, "class or a function"),
        ("mine", nn.ELU, 0, "positive"),
        ("mine", nn.ELU, math.nan, "positive"),
    ],
)
def test_a_bad_registration_changes_nothing(name, factory, norm_scale, message):
    before = list_activations()
    with pytest.raises(InputError, match=message):
        register_activation(name, factory, norm_scale=norm_scale)
    assert list_activations() == before


def test_a_factory_must_give_a_module():
    register_activation("bare", lambda: torch.sin)
    with pytest.raises(InputError, match="not an nn.Module"):
        create_activation("bare")
