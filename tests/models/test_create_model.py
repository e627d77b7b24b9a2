import math

import pytest
import timm
import torch
from torch import nn

from gcu_zoo import GCU, InputError, create_model, list_models, register_model, replace_activations
from gcu_zoo.models.registry import input_normalisation, model_name
from gcu_zoo.replace.feature_maps import capture_feature_maps


def count_gcu(model):
    return sum(isinstance(module, GCU) for module in model.modules())


@pytest.mark.parametrize(
    ("arch", "num_classes", "parameters"),
    [
        ("compact_cnn", 10, 1_250_858),
        ("compact_cnn", 100, 1_297_028),
        ("resnet20", 10, 269_722),
        ("resnet56", 10, 853_018),
        ("vgg16", 1000, 138_357_544),
    ],
)
def test_parameter_counts_are_the_published_ones(arch, num_classes, parameters):
    with torch.device("meta"):
        model = create_model(arch, num_classes=num_classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize(
    ("arch", "size", "conv", "dense"),
    [
        ("compact_cnn", 10, 4, 1),
        ("compact_cnn", 45, 4, 1),
        ("vgg16", 32, 13, 2),
        ("vgg16_bn", 70, 13, 2),
        ("resnet20", 3, 19, 0),
        ("resnet56", 17, 55, 0),
    ],
)
def test_conv_and_dense_activations_are_set_separately(arch, size, conv, dense):
    arguments = {"num_classes": 3, "image_size": size, "width": 0.125}
    model = create_model(arch, conv_activation="GCU", dense_activation="relu", **arguments)
    assert count_gcu(model) == conv
    assert model(torch.rand(2, 3, size, size)).shape == (2, 3)
    if dense:
        assert count_gcu(create_model(arch, dense_activation="gcu", **arguments)) == dense


@pytest.mark.parametrize("arch", ["compact_cnn", "vgg16"])
def test_the_papers_models_start_from_xavier_weights_and_zero_biases(arch):
    torch.manual_seed(0)
    for layer in create_model(arch, image_size=32, width=0.25).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            bound = math.sqrt(6 / (sum(layer.weight.shape[:2]) * layer.weight[0, 0].numel()))
            assert 0.9 * bound < layer.weight.abs().max() <= bound
            assert not layer.bias.any()


@pytest.mark.parametrize("arch", ["compact_cnn", "resnet20", "timm/test_efficientnet", "timm/test_vit"])
def test_twins_start_from_the_same_weights_and_leave_the_same_rng(arch):
    def build(**activations):
        torch.manual_seed(1)
        return create_model(arch, image_size=32, norm_scale=1.0, **activations).state_dict(), torch.rand(3)

    torch.testing.assert_close(build(), build(conv_activation="gcu"), rtol=0, atol=0)


def test_a_glob_tells_branch_activations_from_those_after_the_sum():
    sites = replace_activations(create_model("resnet20"), sites="*.branch_act")
    assert [site.name for site in sites] == [f"layer{a}.{b}.branch_act" for a in (1, 2, 3) for b in range(3)]


@pytest.mark.parametrize(
    ("arch", "arguments", "conv"),
    [
        ("timm/test_resnet", {}, 12),
        ("timm/swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": (1, 1, 1, 1)}, 4),
    ],
)
def test_small_images_do_not_make_late_maps_look_pooled(arch, arguments, conv):
    small = create_model(arch, image_size=32, conv_activation="gcu", **arguments)
    assert count_gcu(small) == count_gcu(create_model(arch, conv_activation="gcu", **arguments)) == conv
    assert small(torch.rand(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.slow
def test_feature_maps_include_maps_that_shrank_to_one_pixel():
    model = create_model("timm/test_resnet", conv_activation="gcu")
    found = capture_feature_maps(model, torch.rand(2, 3, 16, 16), "*")
    assert list(found) == [name for name, m in model.named_modules() if isinstance(m, GCU)]


def test_relu_for_dense_layers_is_fine_where_there_are_none(recwarn):
    assert count_gcu(create_model("resnet20", dense_activation="relu")) == 0
    assert not recwarn
    with pytest.warns(UserWarning, match="dense activation gcu is unused"):
        create_model("resnet20", conv_activation="relu", dense_activation="gcu")


@pytest.mark.parametrize(
    ("arch", "arguments", "message"),
    [
        ("resnet_20", {}, "Did you mean resnet20"),
        ("resnet18", {}, "Did you mean timm/resnet18"),
        ("timm/resnett18", {}, "Did you mean timm/resnet18"),
        ("timm/resnet18.a1", {}, "timm/resnet18.a1_in1k"),
        ("compact_cnn", {"widht": 2}, "Did you mean width"),
        ("timm/test_resnet", {"widht": 2}, "widht"),
        ("compact_cnn", {"width": 0}, "width must be"),
        ("compact_cnn", {"width": "wide"}, "width must be"),
        ("compact_cnn", {"image_size": 9}, "image_size 9 is too small.* 10 pixels"),
        ("compact_cnn", {"image_size": 4000}, "image_size 4000 is too large"),
        ("compact_cnn", {"image_size": -1}, "image_size must be"),
        ("vgg16", {"image_size": 31}, "image_size 31 is too small"),
        ("timm/densenet121", {"image_size": 8}, "can't take RGB images of image_size 8"),
        ("timm/test_vit", {"image_size": 8}, "image_size 8"),
        ("compact_cnn", {"num_classes": -1}, "num_classes"),
        ("resnet56", {"pretrained": True}, "no pretrained weights"),
        ("compact_cnn", {"conv_activation": "gcuu"}, "Did you mean gcu"),
        ("compact_cnn", {"norm_scale": -1}, "norm_scale must be"),
        ("resnet20", {"dense_activation": "gcu"}, "no dense site"),
    ],
)
def test_bad_input_is_named(arch, arguments, message):
    with pytest.raises(InputError, match=message):
        create_model(arch, **arguments)


def test_pretrained_weights_that_cannot_be_fetched_are_an_input_error(tmp_path):
    missing = {"file": str(tmp_path / "absent.safetensors")}
    with pytest.raises(InputError, match="could not be downloaded or loaded"):
        create_model("timm/test_resnet", pretrained=True, pretrained_cfg_overlay=missing)


def test_pretrained_weights_are_rescaled_only_on_request(tmp_path, recwarn):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "weights.pt")
    arguments = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(tmp_path / "weights.pt")}}
    create_model("timm/test_vit", conv_activation="gelu", **arguments)
    assert not recwarn
    with pytest.warns(UserWarning, match="destroys their accuracy"):
        create_model("timm/test_vit", conv_activation="gcu", image_size=64, **arguments)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="weights are trained.*convert_activations"):
        create_model("timm/test_resnet", conv_activation="gcu", **arguments)


def test_a_users_network_goes_through_the_same_door():
    def tiny(num_classes, hidden=4):
        features = [nn.Conv2d(3, hidden, 3), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*features, nn.Linear(hidden * 18 * 18, 8), nn.ReLU(), nn.LazyLinear(num_classes))

    register_model("Tiny", tiny)
    assert {"tiny", "vgg16_bn", "timm/resnet18"} <= set(list_models())
    model = create_model(" TINY", num_classes=2, image_size=20, conv_activation="gcu", hidden=5)
    assert (type(model[1]), type(model[4]), model[0].out_channels) == (GCU, nn.ReLU, 5)
    with pytest.raises(InputError, match="image_size 24"):
        create_model("tiny", image_size=24)
    with pytest.raises(InputError, match="taken"):
        register_model("tiny", tiny)


def test_names_and_input_normalisation():
    assert model_name("TIMM/ResNet18.a1_in1k") == "timm/resnet18.a1_in1k"
    assert input_normalisation(create_model("compact_cnn")) == ((0, 0, 0), (1, 1, 1))
    model = create_model("timm/test_resnet")
    assert input_normalisation(model) == (model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
