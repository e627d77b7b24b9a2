import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from image_folders import COLOURS, gather, picture, write_splits
from torch.utils.data import Dataset, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

from gcu_zoo import ImageData, InputError, load_pretrained, register_dataset
from gcu_zoo.data import registry
from gcu_zoo.training import datamodule

pytestmark = pytest.mark.filterwarnings("error::UserWarning:gcu_zoo")


@pytest.fixture(autouse=True)
def forget_registered_names():
    with patch.dict(registry._FACTORIES):
        yield


def pairs(split, count=6):
    start = 100 * ["train", "val", "test"].index(split)
    return [(picture(list(COLOURS)[index % 3], start + index), index % 3) for index in range(count)]


def load(factory, **arguments):
    register_dataset(name := f"set{len(registry._FACTORIES)}", factory)
    data = ImageData(name, **{"num_workers": 0} | arguments)
    data.setup("fit")
    return data


@pytest.mark.parametrize(
    "form",
    [
        lambda image, label: (image, label),
        lambda image, label: [np.array(image), np.array([label])],
        lambda image, label: (np.array(image).transpose(2, 0, 1).astype(np.uint16) * 257, np.int64(label)),
        lambda image, label: (transforms.ToTensor()(image), torch.tensor(label), "more"),
        lambda image, label: (transforms.PILToTensor()(image), str(label)),
        lambda image, label: {"id": 5, "image": image, "label": label},
        lambda image, label: {"scan": image.convert("RGBA"), "kind": label},
    ],
)
def test_every_form_of_item_gives_the_same_batch(form):
    data = load(lambda split: [form(*pair) for pair in pairs(split)])
    images, labels = gather(data.test_dataloader())
    assert (data.classes, data.val_is_test, labels.tolist()) == (["0", "1", "2"], False, [0, 1, 2] * 2)
    assert torch.equal(images, torch.stack([transforms.ToTensor()(image) for image, _ in pairs("test")]))


@pytest.mark.parametrize(
    "factory",
    [
        lambda split: None if split == "val" else pairs(split),
        lambda name: {"train": pairs("train"), "test": pairs("test")}[name],
        lambda split: pairs("train" if split == "train" else "test"),
        lambda split: pairs("test" if split == "test" else "train"),
        lambda train=True: pairs("train" if train else "test"),
        lambda count=6: {"Training": pairs("train", count), "test": pairs("test", count)},
    ],
)
def test_every_form_of_factory_gives_the_same_splits(factory):
    data = load(factory)
    assert data.val_is_test
    assert data.fingerprint == load(lambda: {"train": pairs("train"), "test": pairs("test")}).fingerprint


def test_a_test_split_that_is_of_no_use_gives_way_to_a_fifth():
    train = pairs("train", 15)
    with pytest.warns(UserWarning, match="has no labels"):
        secret = load(lambda: {"train": train, "test": [(image, -1) for image, _ in pairs("test")]})
    with pytest.warns(UserWarning, match="all 15 images.*are those of train"):
        assert load(lambda split: train).fingerprint == secret.fingerprint
    assert secret.class_counts == [4, 4, 4] and secret.fingerprint == load(lambda: train).fingerprint


def test_image_folders_are_matched_by_class_name_and_stream_alike(tmp_path, monkeypatch):
    write_splits(write_splits(tmp_path, train=3), classes=["dog", "owl"], test=2)
    expected = gather(ImageData("folder", str(tmp_path), num_workers=0).test_dataloader())
    monkeypatch.setattr(datamodule, "RESIDENT_BYTES_SMALL_IMAGES", 0)
    data = load(
        lambda split, root: ImageFolder(f"{root}/{split}"), root=str(tmp_path), num_workers=2, batch_size=2
    )
    assert data.classes == list(COLOURS) and data.is_streamed
    assert all(map(torch.equal, gather(data.test_dataloader()), expected))


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.fixture
def folder(tmp_path):
    """ImageFolders `all` and `more` of cat, dog and owl, and `two`, whose 0 and 1 are dog and owl."""
    write_splits(write_splits(tmp_path, all=2, more=2), classes=["dog", "owl"], two=2)
    return lambda name, **arguments: ImageFolder(tmp_path / name, **arguments)


@pytest.mark.parametrize(
    "splits",
    [
        lambda folder: (folder("all") + folder("more"), folder("two")),
        lambda folder: (Subset(folder("two") + folder("all"), torch.arange(1, 10)), folder("more")),
        lambda folder: (Wrapper(folder("all")), Wrapper(folder("two"))),
        lambda folder: [folder(name, target_transform=torch.tensor) for name in ("all", "two")],
        lambda folder: (folder("all"), folder("two", target_transform=lambda label: label + 1)),
    ],
)
def test_folders_that_number_their_classes_differently(folder, splits):
    data = load(lambda: dict(zip(["train", "test"], splits(folder), strict=True)))
    assert data.classes == list(COLOURS)
    for loader in data.train_dataloader(), data.test_dataloader():
        images, labels = gather(loader)
        assert images.mean((2, 3)).argmax(1).tolist() == labels.tolist()


def test_a_wrapper_that_hides_which_class_is_which_is_refused(folder):
    class AllButLast(Wrapper):
        def __len__(self):
            return len(self.inner) - 1

    assert load(lambda: {"train": folder("all"), "test": AllButLast(folder("more"))}).num_classes == 3
    with pytest.raises(InputError, match="differently, and the test split .* which class is which"):
        load(lambda: {"train": folder("all"), "test": AllButLast(folder("two"))})


def test_a_target_transform_keeps_its_numbers_where_they_agree(folder):
    def merged(test):
        parts = {"train": "all", "test": test}
        return lambda: {split: folder(parts[split], target_transform=bool) for split in parts}

    assert load(merged("more")).class_counts == [2, 4]
    with pytest.raises(InputError, match="images of 'dog' have the labels 1 and 0"):
        load(merged("two"))


@pytest.mark.parametrize(
    "error", [ValueError("bad row"), KeyError("split"), NameError("train_x"), FileNotFoundError("val.csv")]
)
@pytest.mark.parametrize("failing", [["val"], ["val", "test", "no_such_split"]])
def test_a_real_error_for_a_held_out_split_is_shown(error, failing):
    def factory(split):
        if split in failing:
            raise error
        return pairs(split)

    with pytest.raises(InputError, match=f"asked for 'val': {type(error).__name__}"):
        load(factory)


@pytest.mark.parametrize("message", ["unknown split {}", "split must be train or test", "{}", ""])
def test_a_factory_may_refuse_val_as_it_does_any_unknown_name(message):
    def factory(split):
        if split not in ("train", "test"):
            raise ValueError(message.format(split))
        return pairs(split)

    assert load(factory).val_is_test


@pytest.mark.parametrize(("key", "given"), [("who", "who"), ("patient_id", None)])
def test_a_key_of_the_items_can_be_the_group(key, given):
    items = [
        {"image": image, "kind": label, key: at % 15} for at, (image, label) in enumerate(pairs("val", 45))
    ]
    held = load(lambda: items, group_column=given).test_dataloader().indices
    assert (len(held), len(set(held % 15))) == (9, 3)


def test_randomness_is_fixed_whatever_the_runs_seed(tmp_path):
    def factory(split):
        whole = ImageFolder(write_splits(tmp_path, all=5) / "all", transforms.RandomRotation(90))
        return dict(zip(["train", "test"], random_split(whole, [12, 3]), strict=True))[split]

    fingerprints = set()
    for seed in 1, 2:
        state = torch.manual_seed(seed).get_state()
        with pytest.warns(UserWarning, match="random transform"):
            fingerprints.add((data := load(factory)).fingerprint)
        assert torch.equal(torch.get_rng_state(), state) and data.classes == list(COLOURS)
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda split: 1 / 0, "factory of set0: ZeroDivisionError"),
        (lambda split: iter(pairs(split)), "not a Dataset with a length"),
        (lambda: {"test": pairs("test")}, "no train split"),
        (lambda split, root: [], "needs data.root"),
        (lambda: [*pairs("train"), (picture(""), 0.5)], "item 6 of the train split of set0: a label must"),
        (lambda: [*pairs("train"), (picture(""), None)], "item 6 .* has no label"),
        (lambda: [(np.zeros(64), 0)], r"item 0 .* shape \(64,\)"),
        (lambda: [{"img": picture(""), "fine": 0, "coarse": 0}], "'fine', 'coarse'. Set data.label_column"),
        (
            lambda: {"train": pairs("train", 2), "test": pairs("test")},
            "item 2 of the test .* no training class",
        ),
        (lambda: TensorDataset(torch.randn(6, 1, 8, 8), torch.arange(6) % 2), "outside 0 to 1.*pixel_range"),
    ],
)
def test_a_fault_is_named(factory, cause):
    with pytest.raises(InputError, match=cause):
        load(factory)


def test_names():
    register_dataset("My_Set", pairs)
    assert ImageData("my-set").dataset == "my_set"
    assert registry.dataset_factory("MYSET") is pairs and registry.dataset_factory("digits") is None
    for name, factory in ("my-set", pairs), ("CIFAR-10", pairs), ("a b", pairs), ("new", pairs("train")):
        with pytest.raises(InputError):
            register_dataset(name, factory)


@pytest.mark.slow
def test_a_parquet_file_trains_resumes_and_verifies(cli, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(COLOURS)))

    def write(split, count):
        table = [{"image": image, "label": label} for image, label in pairs(split, count)]
        datasets.Dataset.from_list(table, features).to_parquet(tmp_path / f"{split}.parquet")

    def factory(split):
        path = {name: str(tmp_path / f"{name}.parquet") for name in ("train", "test")}[split]
        return datasets.Dataset.from_parquet(path, cache_dir=str(tmp_path / "hub"))

    write("train", 24), write("test", 6)
    register_dataset("pets", factory)
    fit = "fit", "--data.dataset=pets", "--data.batch_size=4", "--data.num_workers=0", "--resume=true"
    for folder, epochs in ("whole", 2), ("parts", 1), ("parts", 2):
        done = cli(*fit, f"--run_dir={folder}", f"--trainer.max_epochs={epochs}")
        assert done.code == 0, done.err
    whole, parts = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("whole", "parts"))
    assert (whole["accuracy"], whole["loss"]) == (1, parts["loss"])
    assert load_pretrained(tmp_path / "parts").classes == list(COLOURS)
    assert cli("verify", "parts").code == 0
    write("train", 21)
    assert "data.fingerprint" in cli(*fit, "--run_dir=parts", "--trainer.max_epochs=3").err
