import numpy as np
import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torchvision.transforms import v2

from gcu_zoo import ImageData, InputError
from gcu_zoo.data.augment import AutoAugment, Mixing, create_augmentation
from gcu_zoo.data.batches import TrainingBatches

COUNT, SIZE = 40, 12
NOISE = torch.randint(256, (COUNT, SIZE, SIZE, 3), generator=torch.Generator().manual_seed(0)).byte()
GREYS = (torch.arange(COUNT) * 6).byte().view(-1, 1, 1, 1).expand_as(NOISE)


def epoch(pixels, batch_size=8, world_size=1, count=COUNT, number=0, augmentation=None, **parts):
    """Each step's images and labels, from all ranks. A sample's label is its index."""

    def read(indices, sizes):
        return iter(pixels[indices].split(sizes))

    arguments = np.arange(count), np.arange(count), read, batch_size, torch.device("cpu")
    ranks = [
        TrainingBatches(*arguments, rank, world_size, augmentation, lambda: (0, number), **parts)
        for rank in range(world_size)
    ]
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert len(batches) == len(ranks[0]) * world_size
    return [torch.cat(column) for column in zip(*batches, strict=True)]


@pytest.mark.parametrize(("mixup", "cutmix"), [(1, 0), (0, 1), (0.4, 1)])
def test_the_label_gives_each_images_share_of_the_pixels(mixup, cutmix):
    images, labels = epoch(GREYS, mixing=Mixing(mixup, cutmix, SIZE, COUNT))
    assert images.shape == (COUNT, 3, SIZE, SIZE)
    torch.testing.assert_close(labels.sum(1), torch.ones(COUNT))
    torch.testing.assert_close(images.mean((1, 2, 3)), labels @ (torch.arange(COUNT) * 6 / 255))
    parts = [len(image.unique()) for image in images[labels.amax(1) < 1]]
    assert set(parts) == {count for count, is_on in ((1, mixup), (2, cutmix)) if is_on}


@pytest.mark.parametrize("alphas", [(0.2, 0), (0, 0.2)])
def test_the_shares_follow_the_beta_distribution(alphas):
    shares = Mixing(*alphas, 224, 2).draw(20_000, np.random.default_rng(0))[:, 0]
    assert shares.mean() == pytest.approx(0.5, abs=0.01)
    assert shares.var() == pytest.approx(1 / (4 * (2 * 0.2 + 1)), abs=0.005)


@given(count=st.integers(2, COUNT), batch_size=st.integers(1, 7), world_size=st.integers(1, 4))
@example(count=11, batch_size=4, world_size=2)
def test_the_images_are_the_same_however_the_steps_are_cut(count, batch_size, world_size):
    assume(count >= 2 * world_size)
    parts = {
        "augmentation": create_augmentation("crop_flip", SIZE, may_flip=True),
        "auto_augment": AutoAugment("trivial_augment"),
        "mixing": Mixing(0.4, 1, SIZE, COUNT),
    }
    whole, cut = (epoch(NOISE, *shape, count, **parts) for shape in ((COUNT, 1), (batch_size, world_size)))
    torch.testing.assert_close(whole, cut, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "transform"), [("trivial_augment", v2.TrivialAugmentWide()), ("rand_augment", v2.RandAugment())]
)
def test_auto_augment_is_torchvisions_and_leaves_the_global_generator_alone(name, transform):
    state = torch.get_rng_state()
    changed = AutoAugment(name)(NOISE, np.arange(COUNT))
    assert torch.equal(torch.get_rng_state(), state)
    for seed in range(COUNT):
        torch.manual_seed(seed)
        assert torch.equal(changed[seed], transform(NOISE[seed].permute(2, 0, 1)).permute(1, 2, 0))
    same_image = NOISE[:1].expand_as(NOISE)
    first, second = (epoch(same_image, number=n, auto_augment=AutoAugment(name))[0] for n in (0, 1))
    assert len(first.unique(dim=0)) > COUNT / 2
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["TrivialAugment", "trivial-augment", "TrivialAugmentWide", "trivial"])
def test_the_usual_spellings_are_one_name(name):
    assert ImageData(auto_augment=name).auto_augment == "trivial_augment"


@pytest.mark.parametrize("bad", [{"auto_augment": "augmix"}, {"mixup": -1}, {"cutmix": float("nan")}])
def test_a_bad_value_names_its_key(bad):
    with pytest.raises(InputError, match=f"data.{next(iter(bad))}"):
        ImageData(**bad)
