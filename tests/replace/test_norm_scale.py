import copy
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from gcu_zoo import GCU, create_model, register_activation, replace_activations
from gcu_zoo.replace.gradients import InitialGradients, explosion_warning, initial_gradients


def scales(model):
    norms = {name: m for name, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)}
    return {name: round(norm.weight.mean().item(), 5) for name, norm in norms.items()}


def gradients(model, size=32):
    images = torch.randn(4, 3, size, size, generator=torch.Generator().manual_seed(1))
    return initial_gradients(model, images, torch.arange(4))


@pytest.mark.parametrize(
    ("sites", "scaled"),
    [
        ("layer2.1.branch_act", {"layer2.1.bn1"}),
        ("layer2.1.sum_act", {"layer2.1.bn2"}),
        ("layer3.2", {"layer3.2.bn1", "layer3.2.bn2"}),
    ],
)
def test_only_the_norms_that_feed_replaced_sites_are_scaled(sites, scaled):
    found = scales(create_model("resnet20", conv_activation="gcu", sites=sites))
    assert found == {name: 0.3 if name in scaled else 1 for name in found}


@pytest.mark.slow
def test_a_shortcuts_norm_counts_and_a_linear_bottlenecks_does_not():
    resnet = torchvision.models.resnet18()
    replace_activations(resnet, sites="layer2.0.relu#1")
    assert {name for name, scale in scales(resnet).items() if scale != 1} == {
        "layer2.0.bn2",
        "layer2.0.downsample.1",
    }
    found = scales(create_model("timm/mobilenetv2_035", conv_activation="gcu"))
    assert [found[f"blocks.1.1.bn{at}"] for at in (1, 2, 3)] == [0.3, 0.3, 1]


@pytest.mark.parametrize(
    ("replacements", "scale"),
    [
        ([("swish", "auto")], 1),
        ([("gcu", 1.0)], 1),
        ([("gcu", "0.5")], 0.5),
        ([("relu", 0.3)], 0.3),
        ([("own", "AUTO")], 0.25),
        ([("gcu", "auto"), ("gcu", "auto")], 0.3),
        ([("gcu", 0.5), ("gcu", 0.5)], 0.5),
        ([("gcu", "auto"), ("relu", "auto"), ("gcu", "auto")], 0.3),
        ([("gcu", "auto"), ("own", "auto")], 0.25),
        ([("gcu", 1.0), ("gcu", 0.5)], 0.5),
    ],
)
def test_the_factor_is_applied_once(replacements, scale):
    register_activation("own", GCU, norm_scale=0.25)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    for name, norm_scale in replacements:
        replace_activations(model, name, norm_scale=norm_scale)
    assert scales(model) == {"1": scale}


@pytest.mark.slow
@pytest.mark.parametrize("norm_scale", ["auto", 0.3])
def test_loaded_gcu_weights_are_not_scaled_again(norm_scale):
    state = create_model("resnet20", conv_activation="gcu").state_dict()
    model = create_model("resnet20", conv_activation="gcu", norm_scale=1.0)
    model.load_state_dict(state)
    replace_activations(model, norm_scale=norm_scale)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["resnet20", "resnet56", "vgg16_bn", "timm/mobilenetv2_035"])
def test_auto_keeps_gcu_from_exploding(arch):
    torch.manual_seed(0)
    untouched = create_model(arch, image_size=32, **({"width": 0.25} if "vgg" in arch else {}))
    own, naive, replaced = gradients(untouched), copy.deepcopy(untouched), untouched
    replace_activations(naive, norm_scale=1.0)
    replace_activations(replaced)
    assert "explode" in explosion_warning(gradients(naive), own)
    assert 0.003 < gradients(replaced).norm / own.norm < 10


class SummedNorms(nn.Module):
    """As in MobileOne."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)) for _ in range(12)
        )
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(sum(branch(x) for branch in self.branches))


def summed_norms():
    layers = [nn.AdaptiveAvgPool2d(8), *(SummedNorms() for _ in range(10))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3 * 8 * 8, 4))


@pytest.mark.slow
@pytest.mark.parametrize("build", [torchvision.models.squeezenet1_1, summed_norms])
def test_auto_measures_where_no_one_norm_governs_a_site(build):
    torch.manual_seed(0)
    model = build()
    own, naive = gradients(model, 64), copy.deepcopy(model)
    replace_activations(naive, norm_scale=0.3)
    assert gradients(naive, 64).norm > 10 * own.norm
    with pytest.warns(UserWarning, match="also scaled down"):
        replace_activations(model)
    assert 0.003 < gradients(model, 64).norm / own.norm < 10


def test_a_network_without_norms_that_does_not_explode_keeps_its_weights():
    model = create_model("compact_cnn")
    state = copy.deepcopy(model.state_dict())
    replace_activations(model)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_initial_gradients_are_those_of_a_training_step_and_leave_no_trace():
    model = create_model("resnet20").eval()
    images, labels = torch.rand(4, 3, 8, 8), torch.arange(4)
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        found = initial_gradients(model, images, labels)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
    nn.functional.cross_entropy(model.train()(images), labels).backward()
    assert found.norm == pytest.approx(
        nn.utils.clip_grad_norm_(model.parameters(), math.inf).item(), rel=1e-4
    )
    assert found.rms["conv1"] == pytest.approx(
        model.conv1.weight.grad.square().mean().sqrt().item(), rel=1e-4
    )
    assert len(found.rms) == 20


@pytest.mark.parametrize(
    ("norm", "word"),
    [(21, "explode"), (math.inf, "explode"), (math.nan, "explode"), (0, "vanish"), (1e-6, "vanish")],
)
def test_the_warning_names_the_fault_and_the_remedy(norm, word):
    warning = explosion_warning(InitialGradients(norm, {}), InitialGradients(2, {}))
    assert word in warning and "norm_scale" in warning


@pytest.mark.parametrize("norm", [19, 0.02])
def test_sound_gradients_get_no_warning(norm):
    assert explosion_warning(InitialGradients(norm, {}), InitialGradients(2, {})) is None
