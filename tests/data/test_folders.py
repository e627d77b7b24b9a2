import re
import shutil

import pytest
import torch
from image_folders import gather, picture, write_classes, write_splits

from gcu_zoo import ImageData, InputError


def load(root, **arguments):
    data = ImageData("folder", str(root), num_workers=0, **arguments)
    data.setup("fit")
    return data


def sizes(data):
    loaders = [data.train_dataloader(), data.val_dataloader()]
    return [len(loader.indices) for loader in loaders + ([data.test_dataloader()] if data.has_test else [])]


@pytest.fixture
def root(tmp_path):
    return write_splits(tmp_path / "pets", train=5, test=2)


@pytest.mark.filterwarnings("ignore:data.val_fraction is set")
@pytest.mark.parametrize(
    ("layout", "val_fraction", "expected", "val_is_test"),
    [
        ({"train": 10, "test": 3}, None, [30, 9, 9], True),
        ({"train": 10, "val": 4}, None, [30, 12], False),
        ({"Train": 10, "VALID": 4, "Test": 3}, None, [30, 12, 9], False),
        ({"training": 10, "validation": 4}, None, [30, 12], False),
        ({"train": 10, "test": 3}, 0.2, [24, 6, 9], False),
        ({"train": 10, "val": 4}, 0.2, [24, 6, 12], False),
        ({"train": 10, "val": 4, "test": 3}, 0.2, [24, 6, 9], False),
        ({"train": 10}, 0.2, [24, 6], False),
        ({".": 10}, None, [24, 6, 6], True),
        ({".": 10}, 0.25, [18, 6, 6], False),
    ],
)
def test_which_split_serves_what(tmp_path, layout, val_fraction, expected, val_is_test):
    data = load(write_splits(tmp_path, **layout), val_fraction=val_fraction)
    assert (sizes(data), data.val_is_test) == (expected, val_is_test)
    assert data.class_counts == [expected[0] // 3] * 3


@pytest.mark.filterwarnings("error")
def test_a_lived_in_folder_gives_the_clean_result(root, tmp_path):
    messy = shutil.copytree(root, tmp_path / "messy")
    for junk in [
        ".DS_Store",
        "README.txt",
        "train/cat/Thumbs.db",
        "train/cat/._000.png",
        "train/dog/000.CR2",
    ]:
        (messy / junk).write_bytes(b"junk")
    for junk in ["__MACOSX/train", "train/.ipynb_checkpoints", "train/cat/@eaDir", "test/$RECYCLE.BIN"]:
        (messy / junk).mkdir(parents=True)
        picture("cat").save(messy / junk / "x.png")
    (messy / "notes").mkdir()
    (messy / "train/cat/001.png").rename(messy / "train/cat/001.PNG")
    (messy / "train/owl/later/deeper").mkdir(parents=True)
    (messy / "train/owl/004.png").rename(messy / "train/owl/later/deeper/004.png")
    (messy / "train/owl/loop").symlink_to(messy / "train/owl")
    (messy / "train/owl/up").symlink_to(messy)
    (messy / "train/dog").rename(tmp_path / "elsewhere")
    (messy / "train/dog").symlink_to(tmp_path / "elsewhere")
    (messy / "test/cat").rename(messy / "test/Cat")
    clean, lived_in = load(root), load(messy)
    assert (lived_in.classes, lived_in.fingerprint) == (clean.classes, clean.fingerprint)
    assert torch.equal(gather(lived_in.train_dataloader())[0], gather(clean.train_dataloader())[0])


def test_accents_match_however_they_are_spelt(tmp_path):
    write_classes(tmp_path / "train", 2, ["cafe\u0301", "tea"])
    write_classes(tmp_path / "val", 1, ["caf\u00e9"])
    assert load(tmp_path).classes == ["caf\u00e9", "tea"]


def test_a_class_absent_from_the_held_out_split_shifts_no_label(root):
    shutil.rmtree(root / "test/cat")
    assert gather(load(root).val_dataloader())[1].tolist() == [1, 1, 2, 2]


def test_train_can_be_a_class(tmp_path):
    assert load(write_classes(tmp_path, 5, ["car", "train"])).classes == ["car", "train"]


def test_home_is_expanded(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    assert load("~/pets").num_classes == 3


@pytest.mark.parametrize(("size", "expected"), [((8, 8), 32), ((80, 48), 48), ((300, 260), 224)])
def test_default_image_size_follows_the_images(tmp_path, size, expected):
    write_splits(tmp_path, size=size, train=2, val=1)
    picture("cat", size=(100, 5)).save(tmp_path / "train/cat/odd.png")
    assert gather(load(tmp_path).train_dataloader())[0].shape == (7, 3, expected, expected)


@pytest.mark.parametrize(
    ("spoil", "named", "cause"),
    [
        (lambda path: path.write_bytes(b""), "train/dog/bad.jpg", "damaged"),
        (lambda path: path.write_bytes(b"ftypheic"), "train/dog/IMG_1.HEIC", "convert HEIC"),
        (lambda path: path.symlink_to("nowhere"), "test/dog/gone.png", "broken link"),
        (lambda path: path.symlink_to("nowhere"), "train/fox", "broken link"),
        (lambda path: path.mkdir(), "train/fox", "no images"),
        (lambda path: write_classes(path.parent, 1, ["fox"]), "test/fox", "is not in"),
        (lambda path: write_classes(path, 1), "Testing", "same split"),
        (lambda path: path.mkdir(), "val", "no class folders"),
    ],
)
def test_a_fault_is_named_by_its_path(root, spoil, named, cause):
    spoil(root / named)
    with pytest.raises(InputError, match=cause) as error:
        load(root)
    assert str(root / named) in str(error.value)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({}, "0 class folders"),
        ({"train": 2}, "neither val/ nor test/"),
        ({"test": 2}, "no train/"),
        ({"train": 2, "holdout": 2}, "looks like a split"),
        ({"a/train": 2, "a/test": 2, "b": 2}, "holds splits"),
        ({".": 1}, "each class has only one"),
    ],
)
def test_half_a_layout_is_refused(tmp_path, layout, cause):
    with pytest.raises(InputError, match=cause):
        load(write_splits(tmp_path, **layout)).train_dataloader()


def test_images_left_out_are_named(root):
    picture("cat").save(root / "train/stray.png")
    write_classes(root / "unsorted", 1)
    (root / "test/fox").mkdir()
    with pytest.warns(UserWarning) as caught:
        load(root)
    text = " ".join(str(warning.message) for warning in caught)
    assert all(re.search(name, text) for name in ("stray.png", "unsorted", "test/fox"))


def test_runs_beside_the_classes_are_no_class(tmp_path):
    write_classes(tmp_path, 5, ["cat", "dog", "runs"])
    assert load(tmp_path).classes == ["cat", "dog", "runs"]
    for run in "runs/sweep/trial", "my_run":
        write_classes(tmp_path, 1, [run])
        for name in "run.json", "config.yaml":
            (tmp_path / run / name).touch()
    assert load(tmp_path).classes == ["cat", "dog"]


def test_splits_under_other_names_are_not_silently_classes(tmp_path):
    assert sizes(load(write_splits(tmp_path / "a", training_set=5, test_set=2))) == [15, 6, 6]
    with pytest.warns(UserWarning, match="If they are splits"):
        load(write_splits(tmp_path / "b", seg_train=5, seg_test=2))
