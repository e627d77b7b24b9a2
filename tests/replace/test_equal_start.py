import copy

import pytest
import timm
import torch
from tiny_runs import TINY, checkpoint_of, result_of, same_weights
from torch import nn
from torch.testing import assert_close

from gcu_zoo import (
    Classifier,
    ImageData,
    InputError,
    calibrate_init,
    create_activation,
    create_model,
    load_pretrained,
    replace_activations,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(name="gcu", first=None):
    hidden = [part for _ in range(3) for part in (nn.Linear(32, 32), create_activation(name))]
    return nn.Sequential(first or nn.Linear(2, 32), create_activation(name), *hidden, nn.Linear(32, 1))


def sizes(model, x, kinds):
    """The RMS of what each module of these classes is given."""
    model, found = copy.deepcopy(model), []
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d)
        if isinstance(module, kinds):
            module.register_forward_pre_hook(lambda _, given: found.append(given[0].square().mean().sqrt()))
    model(x)
    return torch.stack(found).tolist()


@pytest.mark.parametrize("name", ["relu", "gcu", "tanh", "snake", "monotone_gcu"])
def test_each_activations_input_has_the_size_asked_for_and_the_last_layer_stays(name):
    model, x = mlp(name), torch.rand(200, 2)
    head = copy.deepcopy(model[-1].state_dict())
    assert list(calibrate_init(model, x, scale=0.5, first_scale=30)) == ["0", "2", "4", "6"]
    assert sizes(model, x, type(model[1])) == pytest.approx([30, 0.5, 0.5, 0.5], rel=1e-3)
    assert_close(model[-1].state_dict(), head)


@pytest.mark.parametrize("arch", ["vgg16", "vgg16_bn"])
def test_the_signal_survives_a_deep_network_and_nothing_but_the_weights_changes(arch):
    model, x = (
        create_model(arch, conv_activation="swish", image_size=32, width=0.125),
        torch.rand(8, 3, 32, 32),
    )
    buffers, generator = copy.deepcopy(dict(model.named_buffers())), torch.get_rng_state()
    calibrate_init(model, x, scale=0.3)
    assert torch.equal(generator, torch.get_rng_state()) and model.training
    assert_close(dict(model.named_buffers()), buffers)
    assert sizes(model, x, nn.SiLU | nn.ReLU) == pytest.approx([0.3] * 15, rel=1e-2)


def test_a_norm_that_holds_its_activation_is_calibrated():
    model, x = timm.create_model("test_efficientnet"), torch.rand(4, 3, 64, 64)
    calibrate_init(model, x, scale=0.4)
    found = sizes(model, x, nn.SiLU)
    assert len(found) > 5 and found == pytest.approx([0.4] * len(found), rel=2e-2)


def test_a_branch_that_starts_at_zero_stays_so():
    model = timm.create_model("test_resnet")
    assert "layer1.0.bn2" not in calibrate_init(model, torch.rand(4, 3, 64, 64))
    assert not model.layer1[0].bn2.weight.any()


def test_a_calibrated_network_is_still_a_fresh_one():
    model, x = mlp("relu"), torch.rand(200, 2)
    calibrate_init(model, x, first_scale=50)
    replace_activations(model, "sin", example_inputs=x)
    calibrate_init(model, x)
    assert sizes(model, x, type(model[1])) == pytest.approx([1] * 4, rel=1e-3)


def shared():
    layer = nn.Linear(2, 2, bias=False)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(2, 1))


@pytest.mark.parametrize(
    ("build", "x", "arguments", "message"),
    [
        (lambda: load_pretrained("resnet20.gcu_cifar10"), torch.rand(2, 3, 32, 32), {}, "trained"),
        (lambda: load_pretrained("compact_cnn.gcu_cifar10"), torch.rand(2, 3, 32, 32), {}, "trained"),
        (shared, torch.ones(9, 2), {"scale": 5}, "layer 0 can't be calibrated"),
        (lambda: mlp(first=nn.Linear(2, 32, bias=False)), torch.zeros(9, 2), {}, "layer 0 .* RMS 0"),
        (mlp, torch.full((9, 2), torch.nan), {}, "layer 0 .* RMS nan"),
        (lambda: nn.LSTM(2, 4), torch.ones(9, 2), {}, "LSTM"),
        (lambda: nn.Linear(2, 4), torch.ones(9, 2), {}, "no layer of it feeds another"),
        (mlp, torch.ones(9, 3), {}, "can't run on these example_inputs"),
        (mlp, torch.ones(9, 2), {"first_scale": 0}, "first_scale must be a positive number"),
    ],
)
def test_what_it_cannot_calibrate_is_refused_and_unchanged(build, x, arguments, message):
    model = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=message):
        calibrate_init(model, x, **arguments)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_fit_starts_from_it(cli, tmp_path):
    still = "--model.lr=1e-12", "--trainer.max_epochs=1", "--model.conv_activation=mish"
    assert cli("fit", *TINY, *still, "--model.init_scale=2", "--run_dir=run").code == 0
    assert result_of(tmp_path / "run")["setting"]["model.init_scale"] == 2
    model = Classifier.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt", map_location="cpu")
    images = ImageData("digits", image_size=12).sample_batch("train", 200)[0]
    assert sizes(model, images, nn.Mish)[:4] == pytest.approx([2] * 4, rel=0.1)


@pytest.mark.slow
def test_a_run_that_goes_on_is_not_calibrated_again(cli, tmp_path):
    run = "fit", *TINY, "--model.init_scale=0.5", "--model.schedule=constant"
    assert cli(*run, "--run_dir=whole").code == 0
    assert cli(*run, "--run_dir=first", "--trainer.max_epochs=1").code == 0
    assert cli("fit", "--ckpt_path=first", "--run_dir=second", "--trainer.max_epochs=2").code == 0
    assert checkpoint_of(tmp_path / "second")["epoch"] == 1
    assert same_weights(tmp_path / "whole", tmp_path / "second")


def test_fit_refuses_it_for_trained_weights(cli):
    outcome = cli("fit", *TINY, "--model.weights=resnet20.gcu_cifar10", "--model.init_scale=1")
    assert outcome.code == 2 and "model.init_scale" in outcome.err
