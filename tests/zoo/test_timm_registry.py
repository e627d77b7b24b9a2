"""The shipped models through timm, and through a library that builds on it."""

from copy import deepcopy

import pytest
import timm
import torch
from image_folders import picture
from shipped_models import load_or_skip
from timm.data import create_transform, resolve_model_data_config
from timm.models import _registry

from gcu_zoo import InputError, find_sites, list_models, list_pretrained, load_pretrained, register_with_timm
from gcu_zoo.zoo.loading import shipped_config

pytestmark = pytest.mark.slow

RESNET = "resnet20.gcu_cifar10"
BACKBONES = [name for name in list_pretrained() if "differences" in shipped_config(name)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for name in "_model_entrypoints", "_model_pretrained_cfgs", "_model_has_pretrained":
        monkeypatch.setattr(_registry, name, getattr(_registry, name).copy())
    for name in "_model_with_tags", "_module_to_models":
        monkeypatch.setattr(_registry, name, deepcopy(getattr(_registry, name)))


@pytest.fixture
def smp():
    return pytest.importorskip("segmentation_models_pytorch")


def gcu_sites(model):
    return sum(site.new == "gcu" for site in find_sites(model))


def test_timm_lists_the_shipped_models(recwarn):
    architectures = list_models()
    register_with_timm()
    register_with_timm()
    assert set(timm.list_models("gcu_*", pretrained=True)) == {f"gcu_{name}" for name in list_pretrained()}
    assert {"gcu_compact_cnn", "gcu_resnet20"} <= set(timm.list_models("gcu_*"))
    # As released: newer weights must not take over a name without a tag.
    for arch, tag in {
        "compact_cnn": "gcu_cifar10",
        "resnet20": "gcu_cifar10",
        "efficientnet_b0": "gcu_in1k",
    }.items():
        assert timm.models.get_pretrained_cfg(f"gcu_{arch}").tag == tag
    assert list_models() == architectures and not recwarn


@pytest.mark.parametrize("name", list_pretrained())
def test_timm_builds_a_shipped_model_whole_without_its_head_and_as_feature_maps(name):
    ours = load_or_skip(name)
    register_with_timm()
    whole = timm.create_model(f"gcu_{name}", pretrained=True).eval()
    images = create_transform(**resolve_model_data_config(whole))(picture("cat"))[None]
    assert torch.equal(whole(images), ours(images))

    pooled = timm.create_model(f"gcu_{name}", pretrained=True, num_classes=0).eval()
    torch.testing.assert_close(ours.get_classifier()(pooled(images)), ours(images))

    stages = timm.create_model(f"gcu_{name}", pretrained=True, features_only=True).eval()
    seen = []
    ours.get_submodule(stages.feature_info.module_name()[-1]).register_forward_hook(
        lambda module, inputs, output: seen.append(output)
    )
    ours(images)
    maps = stages(images)
    assert [len(features[0]) for features in maps] == stages.feature_info.channels()
    assert torch.equal(maps[-1], seen[0])


def test_a_backbone_has_the_feature_maps_of_its_base(tiny_backbone):
    register_with_timm()
    images = torch.rand(1, 1, 64, 64)
    for arguments in {}, {"out_indices": (1, -1), "output_stride": 16}:
        ours, theirs = (
            timm.create_model(name, pretrained=True, features_only=True, in_chans=1, **arguments).eval()
            for name in ("gcu_test_efficientnet", "test_efficientnet")
        )
        assert [each.shape for each in ours(images)] == [each.shape for each in theirs(images)]
        assert ours.feature_info.reduction() == theirs.feature_info.reduction()
    kernels = load_pretrained(tiny_backbone).conv_stem.weight
    torch.testing.assert_close(next(ours.parameters()), kernels.sum(1, keepdim=True))


def take_a_unet_step(smp, encoder, **arguments):
    register_with_timm()
    unet = smp.Unet(f"tu-gcu_{encoder}", encoder_weights=True, classes=2, **arguments)
    before = deepcopy(unet.encoder.state_dict())
    optimizer = torch.optim.SGD(unet.parameters(), lr=0.1)
    masks = unet(torch.rand(2, 3, 64, 64))
    smp.losses.DiceLoss("multiclass")(masks, torch.randint(2, (2, 64, 64))).backward()
    optimizer.step()
    # DDP fails on a parameter that gets no gradient.
    assert masks.shape == (2, 2, 64, 64) and all(p.grad.isfinite().all() for p in unet.parameters())
    key, first = next(unet.encoder.named_parameters())
    assert not torch.equal(first, before[key])
    return unet


def test_a_unet_trains_on_a_backbone(smp, tiny_backbone):
    assert gcu_sites(take_a_unet_step(smp, "test_efficientnet").encoder) > 0
    wanted = list(load_pretrained(tiny_backbone).preprocess.mean)
    assert smp.encoders.get_preprocessing_params("tu-gcu_test_efficientnet")["mean"] == wanted


def test_a_unet_trains_on_a_built_in_network(smp):
    assert gcu_sites(take_a_unet_step(smp, RESNET, encoder_depth=2, decoder_channels=(16, 8)).encoder) == 10


@pytest.mark.parametrize("name", BACKBONES)
def test_a_unet_trains_on_a_shipped_backbone(smp, name):
    load_or_skip(name)
    assert gcu_sites(take_a_unet_step(smp, name).encoder) > 0


def test_untrained_it_needs_no_base_and_takes_a_checkpoint(tiny_backbone, tmp_path, monkeypatch):
    register_with_timm()
    trained = timm.create_model("gcu_test_efficientnet", pretrained=True, num_classes=5, cache_dir=tmp_path)
    assert trained.training and trained.pretrained_cfg["num_classes"] == 5
    assert any(tmp_path.glob("models--timm--*"))
    torch.save(trained.state_dict(), tmp_path / "tuned.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    again = timm.create_model("gcu_test_efficientnet", num_classes=5, checkpoint_path=tmp_path / "tuned.pth")
    images = torch.rand(1, 3, 64, 64)
    assert torch.equal(again.eval()(images), trained.eval()(images))
    with pytest.raises(InputError, match="offline"):
        timm.create_model("gcu_test_efficientnet", pretrained=True)


def test_timms_other_arguments(tiny_backbone):
    register_with_timm()
    name, images = "gcu_test_efficientnet", torch.rand(1, 3, 64, 64)
    assert timm.create_model(name, pretrained=True, num_classes=0, global_pool="")(images).ndim == 4
    model = timm.create_model(name, pretrained=True, global_pool="max", drop_rate=0.3, drop_path_rate=0.1)
    assert torch.equal(model.classifier.weight, load_pretrained(tiny_backbone).classifier.weight)
    assert (model.global_pool.pool_type, model.drop_rate) == ("max", 0.3)
    with torch.device("meta"):
        assert timm.create_model(name).conv_stem.weight.is_meta


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("resnet20.gcu_cifar1", {}, "Did you mean gcu_cifar10"),
        (RESNET, {"features_only": True, "out_indices": (0, 3)}, "0 to 2"),
        (RESNET, {"num_classes": -1}, "num_classes"),
        (RESNET, {"in_chans": 0}, "in_chans"),
        (RESNET, {"drop_rate": 0.1}, "drop_rate"),
        (RESNET, {"global_pool": "max"}, "forward_features"),
        (RESNET, {"pretrained_cfg_overlay": {"file": "mine.pth"}}, "checkpoint_path"),
    ],
)
def test_bad_input_is_named(name, arguments, cause):
    register_with_timm()
    with pytest.raises(InputError, match=cause):
        timm.create_model(f"gcu_{name}", pretrained=True, **arguments)
