"""The named data sets. torchvision downloads tiny archives from a loopback server."""

import hashlib
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from image_folders import COLOURS, gather, picture, write_classes, write_splits
from torchvision.datasets import CIFAR10, CIFAR100, Imagenette

from gcu_zoo import ImageData, InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*classes, but")
WNIDS = ["n01440764", "n02102040"]


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves tmp_path/served, which torchvision's addresses point to."""
    (tmp_path / "served").mkdir()
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    httpd = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served"))
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    httpd.url, httpd.requests = f"http://127.0.0.1:{httpd.server_port}", requests
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GCU_ZOO_CACHE", str(tmp_path / "cache"))
    for cifar in CIFAR10, CIFAR100:
        monkeypatch.setattr(cifar, "url", f"{httpd.url}/cifar.tar.gz")
    monkeypatch.setattr(Imagenette, "_ARCHIVES", {"320px": (f"{httpd.url}/imagenette2-320.tgz", None)})
    yield httpd
    httpd.shutdown()
    httpd.server_close()


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return md5(archive)


@pytest.mark.parametrize(
    ("dataset", "cifar", "key"), [("CIFAR-10", CIFAR10, "labels"), ("cifar100", CIFAR100, "fine_labels")]
)
def test_cifar_is_downloaded_once_with_the_folders_class_order(
    tmp_path, monkeypatch, server, dataset, cifar, key
):
    (folder := tmp_path / cifar.base_folder).mkdir()
    names = ["owl", "cat", "dog"]
    rows = np.stack([np.array(picture(name)).transpose(2, 0, 1).ravel() for name in names])
    for split, repeats in ("train", 2), ("test", 1):
        batch = {"data": np.tile(rows, (repeats, 1)), key: [0, 1, 2] * repeats}
        (folder / split).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(cifar, f"{split}_list", [[split, md5(folder / split)]])
    (folder / "meta").write_bytes(pickle.dumps({"names": names}))
    monkeypatch.setattr(cifar, "meta", {"filename": "meta", "key": "names", "md5": md5(folder / "meta")})
    monkeypatch.setattr(cifar, "tgz_md5", pack(folder, tmp_path / "served/cifar.tar.gz"))

    data = ImageData(dataset)
    images, labels = gather(data.test_dataloader())
    assert (data.classes, data.class_counts, labels.tolist()) == (list(COLOURS), [2, 2, 2], [2, 0, 1])
    assert torch.equal(images.flatten(1), torch.from_numpy(rows) / 255)
    server.requests.clear()
    for root in tmp_path / "cache/downloads", tmp_path / "cache/downloads" / cifar.base_folder:
        assert ImageData(dataset, str(root)).fingerprint == data.fingerprint
    assert not server.requests


def test_imagenette_is_the_same_downloaded_or_from_folders(tmp_path):
    folder = write_splits(tmp_path / "imagenette2-320", WNIDS, train=2, val=1)
    for path in list(folder.rglob("*.png")):
        path.rename(path.with_suffix(".JPEG"))
    pack(folder, tmp_path / "served/imagenette2-320.tgz")
    (empty := tmp_path / "empty").mkdir()
    downloaded = ImageData("imagenette", str(empty))
    assert (downloaded.classes, downloaded.val_is_test, downloaded.image_size) == (WNIDS, True, 224)
    assert downloaded.fingerprint == ImageData("imagenette", str(folder)).fingerprint
    assert [path.name for path in empty.iterdir() if path.is_dir()] == [folder.name]


@pytest.mark.parametrize("dataset", ["cifar10", "imagenette"])
def test_a_failed_download_says_what_to_do(dataset):
    with pytest.raises(InputError, match=f"can't download {dataset}.*404.*data.root"):
        ImageData(dataset).setup()


@pytest.mark.parametrize(
    ("layout", "cause"),
    [({}, "is not a folder"), ({"train": 2}, "lacks"), ({"test": 2}, "no train/"), ({".": 5}, "lacks")],
)
def test_a_wrong_root_starts_no_download(tmp_path, server, layout, cause):
    with pytest.raises(InputError, match=cause):
        ImageData("cifar10", str(write_splits(tmp_path / "root", **layout))).setup()
    assert not server.requests


def test_other_images_under_a_known_name_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="3 classes, but cifar10 has 10"):
        ImageData("cifar10", str(write_splits(tmp_path / "root", train=2, test=1))).setup()
    with pytest.raises(InputError, match="set data.dataset to folder"):
        ImageData("digits", str(write_classes(tmp_path / "pets", 2))).setup()


def test_digits_has_a_fixed_test_split_and_is_never_flipped():
    data = ImageData(augment="shift_flip", val_fraction=0.1, split_seed=5)
    images, labels = gather(data.test_dataloader())
    assert images.shape == (359, 3, 32, 32) and (images.min(), images.max()) == (0, 1)
    assert set(labels.bincount().tolist()) <= {35, 36, 37}
    assert torch.equal(images, gather(ImageData().test_dataloader())[0])
    unflipped = ImageData(augment="shift", val_fraction=0.1, split_seed=5)
    assert torch.equal(gather(data.train_dataloader())[0], gather(unflipped.train_dataloader())[0])
