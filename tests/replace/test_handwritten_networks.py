"""Idioms of networks that people write by hand."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gcu_zoo import InputError, create_model, gcu, register_model, replace_activations

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Tutorial(nn.Module):
    def __init__(self, num_classes=3, image_size=32, act=None):
        super().__init__()
        self.flat, self.act = 4 * (image_size // 4) ** 2, act
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.hidden, self.head = nn.Linear(self.flat, 16), nn.Linear(16, num_classes)

    def features(self, x):
        return (self.act or F.relu)(self.conv(x))

    def forward(self, x):
        x = F.max_pool2d(self.features(x), 4).view(-1, self.flat)
        return self.head((self.act or F.relu)(self.hidden(x)))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def features(self, x):
        return F.relu(self.conv(x))

    def forward(self, x):
        return checkpoint(self.features, x, use_reentrant=False) if self.training else self.features(x)


def test_flattening_with_view_does_not_make_dense_sites_look_spatial():
    sites = replace_activations(Tutorial(), dense="mish")
    assert [(site.kind, site.new) for site in sites] == [("conv", "gcu"), ("dense", "mish")]


def test_a_function_stays_replaced_when_its_method_runs_outside_forward():
    replace_activations(replaced := Checkpointed())
    for model in replaced, copy.deepcopy(replaced), pickle.loads(pickle.dumps(replaced)):
        expected = gcu(model.conv(IMAGES))
        assert torch.equal(model.features(IMAGES), expected)
        gradients = (torch.autograd.grad(y.sum(), model.conv.weight) for y in (model(IMAGES), expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("error")
def test_a_shared_activation_is_its_layers_outside_forward_too():
    replace_activations(model := Tutorial(act=nn.ReLU()))
    assert torch.equal(model.features(IMAGES), gcu(model.conv(IMAGES)))


def test_norm_layers_without_a_scale_are_named():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=False), nn.ReLU())
    with pytest.warns(UserWarning, match="affine=True"):
        replace_activations(model)


def test_an_argument_of_the_wrong_type_is_named():
    with pytest.raises(InputError, match="negative_slope"):
        create_model("resnet20", conv_activation="leaky_relu", activation_args={"negative_slope": "abc"})


@pytest.mark.slow
def test_it_trains_is_replaced_again_and_is_scored(cli):
    register_model("tutorial", Tutorial)
    flags = "--trainer.max_epochs=1", "--trainer.limit_train_batches=1", "--trainer.precision=32"
    assert cli("fit", "--model.arch=tutorial", "--data.image_size=12", *flags, "--run_dir=run").code == 0
    with pytest.warns(UserWarning, match="lose their accuracy"):
        plain = "--model.conv_activation=mish", "--model.match=false"
        assert cli("fit", "--model.weights=run", *plain, *flags).code == 0
    assert cli("fit", "--model.weights=run", "--model.conv_activation=gcu", *flags).code == 0
    assert cli("verify", "run").code == 0
