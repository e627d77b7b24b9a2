"""`model.preprocess`, and the transform that timm builds for the same model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from gcu_zoo import InputError, load_pretrained
from gcu_zoo.zoo import read_weights
from gcu_zoo.zoo.loading import build_model

NAME = "resnet20.relu_cifar10"


def photo(size):
    coarse = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def by_timm(model, image, **options):
    return create_transform(**resolve_model_data_config(model, **options))(image)


@pytest.mark.slow
def test_a_published_timm_model_describes_itself_and_not_its_base(published):
    model, image = load_pretrained(published), photo((90, 60))
    assert model.pretrained_cfg["num_classes"] == 3 and "hf_hub_id" not in model.pretrained_cfg
    for use_test_size in False, True:
        theirs = by_timm(model, image, use_test_size=use_test_size)
        torch.testing.assert_close(theirs, model.preprocess(image), atol=0.1, rtol=0)


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (32, 32), (20, 27)])
@pytest.mark.parametrize(
    "framing",
    [
        {"crop_pct": 0.875},
        {"crop_pct": 0.95, "interpolation": "bilinear"},
        {"crop_pct": 0.9, "resize": "squash"},
        {"crop_pct": 1.15},
    ],
)
def test_with_a_crop_pct_timm_gives_the_same_pixels(framing, size):
    model = build_model(replace(read_weights(NAME), framing=framing), NAME)
    torch.testing.assert_close(by_timm(model, photo(size)), model.preprocess(photo(size)))


@pytest.mark.parametrize("resize", ["crop", "squash", "pad"])
def test_without_one_timm_gives_nearly_the_same_pixels(resize):
    model, image = (
        build_model(replace(read_weights(NAME), framing={"resize": resize}), NAME),
        photo((500, 375)),
    )
    assert (by_timm(model, image) - model.preprocess(image)).abs().mean() < 0.02


def test_it_takes_a_path_an_array_or_a_tensor(tmp_path):
    preprocess, image = load_pretrained(NAME).preprocess, photo((50, 40))
    image.save(path := tmp_path / "photo.png")
    array = np.asarray(image)
    for given in (
        path,
        str(path),
        array,
        array / 255,
        array.astype(int),
        pil_to_tensor(image),
        to_tensor(image),
    ):
        assert torch.equal(preprocess(given), preprocess(image))
    assert torch.equal(preprocess(np.asarray(image.convert("L"))), preprocess(image.convert("L")))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "not a NoneType"),
        ("absent.png", "absent.png"),
        (np.zeros((0, 4, 3)), "no pixels"),
        (torch.zeros(2, 3, 8, 8), "shape"),
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "outside 0 to 1"),
    ],
)
def test_what_is_no_image_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        load_pretrained(NAME).preprocess(given)
