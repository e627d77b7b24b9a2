import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gcu_zoo import (
    InputError,
    create_activation,
    create_model,
    find_sites,
    gcu,
    list_activations,
    register_activation,
    replace_activations,
)

Z = torch.linspace(-12, 12, 2401, dtype=torch.float64)
PEAK = 0.8603336


@pytest.mark.parametrize(
    ("name", "arguments", "low", "high"),
    [
        ("gcu", {}, -PEAK, PEAK),
        ("sin", {}, -math.pi / 2, math.pi / 2),
        ("sin", {"frequency": -30}, -math.pi / 60, math.pi / 60),
        ("ncu", {}, -(3**-0.5), 3**-0.5),
        ("squ", {}, -0.5, math.inf),
        ("silu", {}, -1.2784645, math.inf),
        ("hardswish", {}, -1.5, math.inf),
        ("ssu", {}, math.pi - 4.4934095, math.pi),
        ("asu", {}, 0, 2.0287578),  # It turns at 0, so the rising side is taken.
    ],
)
def test_a_twin_is_held_at_the_first_turning_points(name, arguments, low, high):
    twin = create_activation(f"monotone_{name}", **arguments)
    assert twin.interval == pytest.approx((low, high), rel=1e-4, abs=1e-6)
    assert_close(twin(Z), create_activation(name, **arguments)(Z.clamp(low, high)), rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", list_activations())
def test_every_twin_is_monotone(name):
    steps = create_activation(f"monotone_{name}").double()(Z).diff()
    assert steps.min() > -1e-9 and steps.max() > 0


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "tanh", "sigmoid", "elu", "selu", "softplus", "prelu", "snake"]
)
def test_the_twin_of_a_monotone_activation_is_the_same_function(name):
    z = torch.cat([Z.float(), torch.tensor([-1e6, 1e6])])
    assert torch.equal(create_activation(f"monotone_{name}")(z), create_activation(name)(z))


def test_a_twin_follows_turning_points_that_are_learnt():
    twin, z = create_activation("monotone_learnable_gcu"), Z.float().view(49, 49)
    with torch.no_grad():
        twin.activation.frequency.fill_(2)
    assert_close(twin(z), gcu(2 * z.clamp(-PEAK / 2, PEAK / 2)) / 2)
    twin(z).square().sum().backward()
    assert twin.activation.frequency.grad < 0


def test_a_users_activation_has_a_twin_with_turning_points_for_each_channel():
    @register_activation("waves")
    class Waves(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.frequency = nn.Parameter(torch.arange(1.0, channels + 1).view(-1, 1, 1))

        def forward(self, x):
            return torch.sin(self.frequency * x)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
    assert [site.new for site in replace_activations(model, "Monotone_Waves")] == ["monotone_waves"]
    x = torch.linspace(-3, 3, 200).view(2, 4, 5, 5)
    assert_close(model[1](x), (torch.arange(1, 5).view(-1, 1, 1) * x).clamp(-math.pi / 2, math.pi / 2).sin())


def test_a_twin_differs_from_its_original_in_nothing_else():
    models = {}
    for name in "gcu", "monotone_gcu":
        torch.manual_seed(0)
        models[name] = create_model("resnet20", conv_activation=name)
    assert_close(models["gcu"].state_dict(), models["monotone_gcu"].state_dict())
    assert {site.old for site in find_sites(models["monotone_gcu"])} == {"monotone_gcu"}


def test_a_twin_can_be_copied_and_pickled():
    twin = create_activation("monotone_gcu")
    for other in copy.deepcopy(twin), pickle.loads(pickle.dumps(twin)):
        assert torch.equal(other(Z), twin(Z))


@pytest.mark.parametrize("name", ["monotone_", "monotone_gcuu", "monotone_native", "monotone_none"])
def test_a_twin_of_nothing_is_refused(name):
    with pytest.raises(InputError, match="activation"):
        create_activation(name)
