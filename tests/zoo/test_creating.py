"""`create_model(..., pretrained=True)` and the shipped weights."""

import pickle

import pytest
import torch
from tiny_base import BASE

from gcu_zoo import InputError, create_model, load_pretrained
from gcu_zoo.zoo.loading import shipped_config


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({}, "compact_cnn.relu_cifar10"),
        ({"conv_activation": "GCU", "dense_activation": "relu", "width": 1}, "compact_cnn.gcu_cifar10"),
        ({"conv_activation": "gcu", "sites": "act*"}, "compact_cnn.gcu_cifar10"),
        ({}, "resnet20.relu_cifar10"),  # as released, though a newer one fits too
        ({"conv_activation": "gcu", "match": True}, "resnet20.gcu_muon_cifar10"),
    ],
)
def test_it_finds_the_weights_that_fit(arguments, name):
    model = create_model(name.partition(".")[0], pretrained=True, **arguments)
    assert model.training
    torch.testing.assert_close(model.state_dict(), load_pretrained(name).state_dict(), rtol=0, atol=0)


def test_another_number_of_classes_gets_a_new_head():
    sites = shipped_config("resnet20.gcu_cifar10")["model"]["sites"]
    model = create_model("resnet20", pretrained=True, conv_activation="gcu", sites=sites, num_classes=3)
    assert torch.equal(model.conv1.weight, load_pretrained("resnet20.gcu_cifar10").conv1.weight)
    assert model.head.out_features == 3


@pytest.mark.parametrize(
    "arguments",
    [{"conv_activation": "mish"}, {"width": 0.5}, {"image_size": 64}, {"dense_activation": "gcu"}],
)
def test_it_names_the_weights_where_none_fit(arguments):
    with pytest.raises(InputError, match="compact_cnn.gcu_cifar10 has conv_activation='gcu'.*relu_cifar10"):
        create_model("compact_cnn", pretrained=True, **arguments)


@pytest.mark.slow
def test_a_matched_timm_model_gets_the_converted_weights(tiny_backbone):
    shipped = load_pretrained(tiny_backbone)
    arguments = {"pretrained": True, "num_classes": len(shipped.classes), "conv_activation": "gcu"}
    sites = shipped_config(tiny_backbone)["model"]["sites"]
    for arch in BASE, "timm/test_efficientnet":
        model = create_model(arch, match=True, sites=sites, drop_rate=0.2, **arguments)
        torch.testing.assert_close(model.state_dict(), shipped.state_dict(), rtol=0, atol=0)
        assert model.drop_rate == 0.2
    with pytest.warns(UserWarning) as caught:
        create_model(BASE, match=True, sites=0, **arguments)
    assert tiny_backbone in str(caught[0].message)
    assert not hasattr(create_model(BASE, pretrained=True), "preprocess")


def test_the_function_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(create_model)) is create_model
