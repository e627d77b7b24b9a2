import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gcu_zoo import InputError, create_model, load_pretrained, replace_activations
from gcu_zoo.models.registry import replace_at_native_size
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.trained import is_trained


def mlp(width=32, middle=nn.Identity):
    hidden = nn.Linear(width, width), middle(width), nn.Tanh()
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def train(model, steps):
    x, optimizer = torch.randn(64, 2), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - (2 * x[:, :1]).sin() * x[:, 1:]).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    "init", [nn.init.uniform_, nn.init.normal_, nn.init.orthogonal_, nn.init.eye_, nn.init.zeros_]
)
def test_fresh_weights_are_not_trained_at_any_scale(init):
    torch.manual_seed(0)
    for width in (2, 8, 32, 128) * 5:
        model = mlp(width)
        for layer in model[0], model[2], model[5]:
            factor = 10 ** (4 * torch.rand(()) - 2)
            init(layer.weight).data *= factor
            layer.bias.data *= factor
        assert not is_trained(model)


@pytest.mark.parametrize(("middle", "steps"), [(nn.BatchNorm1d, 1), (nn.RMSNorm, 1), (nn.Identity, 200)])
def test_training_shows_and_a_forward_pass_does_not(middle, steps):
    torch.manual_seed(0)
    model = mlp(middle=middle)
    model(torch.randn(8, 2))
    assert not is_trained(model)
    assert is_trained(train(model, steps))


@pytest.mark.parametrize("name", ["compact_cnn.relu_cifar10", "compact_cnn.gcu_cifar10"])
def test_shipped_weights_without_norms_are_trained(name):
    assert is_trained(load_pretrained(name)) and not is_trained(create_model("compact_cnn"))


@pytest.mark.filterwarnings("ignore:replacing the activations of pretrained weights")
def test_trained_weights_are_rescaled_only_on_request():
    model, x = train(mlp(middle=nn.BatchNorm1d), 1).eval(), torch.randn(4, 2)
    state, y = copy.deepcopy(model.state_dict()), model(x)
    with pytest.raises(InputError, match="convert_activations.*norm_scale to 0.3"):
        replace_activations(model, "gcu", example_inputs=x)
    assert torch.equal(model(x), y)
    replace_activations(model, "gcu", norm_scale=1, example_inputs=x)
    replace_activations(model, "tanh", example_inputs=x)
    assert torch.equal(model(x), y)
    replace_activations(model, "gcu", norm_scale=0.3, example_inputs=x)
    assert_close(model[3].weight, 0.3 * state["3.weight"])


def test_trained_weights_without_norms_are_left_however_large_their_gradients():
    model = load_pretrained("compact_cnn.relu_cifar10")
    state = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="convert_activations"):
        replace_activations(model, "cubic")
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_network_with_one_hidden_layer_shows_its_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    assert not is_trained(model) and is_trained(train(model, 400))


def test_copied_blocks_and_a_mirrored_decoder_are_fresh():
    torch.manual_seed(0)
    for _ in range(10):
        assert not is_trained(nn.Sequential(*map(copy.deepcopy, [nn.Linear(32, 32)] * 30)))
    encoder, decoder = nn.Linear(8, 64), nn.Linear(64, 8)
    decoder.weight.data = encoder.weight.data.T
    assert not is_trained(nn.Sequential(encoder, nn.Tanh(), decoder))


def test_a_trained_backbone_is_left_under_a_fresh_head_with_a_norm():
    backbone = load_pretrained("compact_cnn.relu_cifar10")
    for layer in backbone.conv1, backbone.conv2, backbone.conv3, backbone.conv4:
        layer.weight.data *= 3  # Plain GCU then explodes.
    model, state = nn.Sequential(backbone, nn.LayerNorm(10)), copy.deepcopy(backbone.state_dict())
    replace_activations(model, "gcu", example_inputs=torch.rand(2, 3, 32, 32))
    assert_close(backbone.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_on_request_trained_scales_are_lowered_by_measurement_too():
    torch.manual_seed(0)
    blocks = ([nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()] for _ in range(8))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    for norm in model[1::3]:
        nn.init.constant_(norm.weight, 10)
    request = Request.parse({"conv": "gcu"}, None, None, "auto")
    replace_at_native_size(model, request, None, pretrained=True, may_rescale_trained=True)
    assert all(norm.weight.mean().item() == pytest.approx(0.3, rel=0.01) for norm in model[1::3])
