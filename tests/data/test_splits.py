import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_folders import gather, write_classes, write_splits
from PIL import Image

from gcu_zoo import ImageData, InputError
from gcu_zoo.data.splits import hold_out, joined_groups

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(root, dataset="folder", **arguments):
    return ImageData(dataset, str(root), image_size=32, augment=False, num_workers=0, **arguments)


def seen(data):
    """The pixels of each split's images."""
    loaders = {"train": data.train_dataloader(), "val": data.val_dataloader()}
    loaders |= {"test": data.test_dataloader()} if data.has_test else {}
    return {split: [image.numpy().tobytes() for image in gather(its)[0]] for split, its in loaders.items()}


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.floats(0.01, 0.99), st.integers(0, 99))
def test_hold_out_is_a_stratified_partition(counts, fraction, seed):
    counts = np.array([*counts, 2])
    labels = np.repeat(np.arange(len(counts)), counts)
    kept, held = hold_out(np.arange(len(labels)), labels, fraction, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert (np.abs(np.bincount(labels[held], minlength=len(counts)) - counts * fraction) <= 1).all()


def test_many_small_classes_still_give_the_fraction():
    labels = np.repeat(np.arange(50), 4)
    assert len(hold_out(np.arange(200), labels, 0.1, seed=0)[1]) == 20


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15)), max_size=80), st.integers(0, 99))
def test_no_group_is_cut_and_every_class_is_trained_on(images, seed):
    singles = [(label, 100 + 2 * label + twin) for label in range(3) for twin in range(2)]
    labels, groups = np.array([*images, *singles]).T
    kept, held = hold_out(np.arange(len(labels)), labels, 0.2, seed, groups)
    assert len(held) and sorted([*kept, *held]) == list(range(len(labels)))
    assert set(groups[kept]).isdisjoint(groups[held]) and set(labels[kept]) == {0, 1, 2}


def test_whole_groups_come_near_the_fraction_of_each_class():
    groups = np.repeat(np.arange(300), np.random.default_rng(0).integers(1, 9, 300))
    labels = groups % 3
    held = hold_out(np.arange(len(labels)), labels, 0.2, 0, groups)[1]
    assert np.abs(np.bincount(labels[held]) - 0.2 * np.bincount(labels)).max() <= 2


def test_copies_and_groups_link_up():
    groups = joined_groups(np.array([7, 8, 8, 9, 5]), [["ann"], ["ann"], ["bob"], ["bob"], []])
    assert len(set(groups[:4])) == 1 and groups[4] != groups[0]


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_copies_stay_on_one_side_of_the_splits_that_we_make(tmp_path, suffix):
    for path in list(write_classes(tmp_path, 10).rglob("*.png")):
        with Image.open(path) as image:
            image.save(path.with_name(f"{path.stem} copy{suffix}"))
    splits = seen(load(tmp_path, val_fraction=0.25))
    assert [len(images) for images in splits.values()] == [36, 12, 12]
    assert sum(len(set(images)) for images in splits.values()) == 30


def test_classes_that_are_one_image_each_are_refused(tmp_path):
    for path in list(write_classes(tmp_path, 1).rglob("*.png")):
        shutil.copy(path, path.with_name("copy.png"))
    with pytest.raises(InputError, match="copies of one image"):
        seen(load(tmp_path))


@pytest.mark.parametrize(("source", "copy"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_a_copy_in_the_users_splits_is_counted_and_not_scored(tmp_path, source, copy):
    clean = seen(load(write_splits(tmp_path, train=3, val=2, test=2)))
    shutil.copy(first := tmp_path / source / "dog/001.png", second := tmp_path / copy / "cat/other.png")
    with pytest.warns(
        UserWarning, match=f"1 of the 7 {copy} images .* left out .*{second} goes with {first}"
    ):
        assert seen(load(tmp_path)) == clean


def test_a_split_that_is_a_copy_of_another(tmp_path):
    shutil.copytree(write_splits(tmp_path, train=3, val=2) / "val", tmp_path / "test")
    with pytest.warns(UserWarning, match="the test split serves as val"):
        assert load(tmp_path).val_is_test
    shutil.rmtree(tmp_path / "val")
    shutil.copytree(tmp_path / "test", tmp_path / "train", dirs_exist_ok=True)
    with pytest.raises(InputError, match="6 of the 6 test images .* none is left to score"):
        seen(load(tmp_path))


def test_a_benchmark_keeps_its_splits_whole(tmp_path):
    write_splits(tmp_path, list("abcdefghij"), train=2, test=1)
    shutil.copy(tmp_path / "train/a/000.png", tmp_path / "test/a/copy.png")
    assert len(seen(load(tmp_path, "cifar10"))["test"]) == 11
