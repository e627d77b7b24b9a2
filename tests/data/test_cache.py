import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from image_folders import gather, picture, write_splits

from gcu_zoo import ImageData
from gcu_zoo.data import image_sets
from gcu_zoo.data.cache import cached_array


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GCU_ZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return write_splits(tmp_path / "pets", train=2, val=2)


def val_images(root):
    return gather(ImageData("folder", str(root), image_size=32, num_workers=0).val_dataloader())[0]


def test_images_are_decoded_once(root, monkeypatch):
    first = val_images(root)
    monkeypatch.setattr(image_sets, "to_rgb", lambda *_: pytest.fail("decoded an image again"))
    assert torch.equal(val_images(root), first)


def test_a_change_that_keeps_size_and_date_is_noticed(root, cache):
    picture("cat", seed=1).save(path := root / "val/cat/a.bmp")
    before, fingerprint, stat = val_images(root), ImageData("folder", str(root)).fingerprint, path.stat()
    picture("cat", seed=2).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (val_images(root) != before).flatten(1).any(1).tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert ImageData("folder", str(root)).fingerprint != fingerprint
    assert len(list(cache.rglob("*.npy"))) == 3  # the pixels, the digest and the keys, with no stale ones


@pytest.mark.parametrize("length", [0, 40, 1000])
def test_a_damaged_cache_is_rebuilt(root, cache, length):
    before = val_images(root)
    for path in cache.rglob("*.npy"):
        os.truncate(path, length)
    assert torch.equal(val_images(root), before)


@pytest.mark.parametrize("start", [0, 20, 0.5])
def test_a_cache_with_zeroed_bytes_is_rebuilt(root, cache, start):
    before = val_images(root)
    content = (path := max(cache.rglob("*.npy"), key=os.path.getsize)).read_bytes()
    start = int(start * len(content)) if start < 1 else start
    path.write_bytes(content[:start] + bytes(len(content) - start))
    assert torch.equal(val_images(root), before) and path.read_bytes() == content


def test_a_cache_that_cannot_be_written_only_warns(root, cache):
    cache.write_text("a file")
    with pytest.warns(UserWarning, match="GCU_ZOO_CACHE"):
        assert len(val_images(root)) == 6


def test_those_who_ask_at_once_compute_once():
    calls = []

    def compute():
        calls.append(1)
        time.sleep(0.2)
        return np.arange(3)

    with ThreadPoolExecutor(3) as pool:
        arrays = list(pool.map(lambda _: cached_array("subject", "stamp", compute), range(3)))
    assert len(calls) == 1 and [array.tolist() for array in arrays] == [[0, 1, 2]] * 3


@pytest.mark.filterwarnings("error")
def test_a_stale_file_that_windows_keeps_open_stops_no_write(monkeypatch):
    def refuse(path, missing_ok=False):
        raise PermissionError(13, "The file is being used by another process", str(path))

    cached_array("subject", "old", lambda: np.arange(2))
    monkeypatch.setattr(Path, "unlink", refuse)
    cached_array("subject", "new", lambda: np.arange(3))
    assert len(cached_array("subject", "new", lambda: pytest.fail("computed again"))) == 3


@pytest.mark.slow
def test_a_script_without_a_main_guard_gets_pythons_error(tmp_path):
    write_splits(tmp_path / "pets", size=(4, 4), train=400, val=1)  # their paths overfill a pipe
    (tmp_path / "script.py").write_text(
        "import multiprocessing, gcu_zoo\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "gcu_zoo.ImageData('folder', 'pets', num_workers=2).setup('fit')\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1
    assert "finished its bootstrapping phase" in done.stderr and "a worker could not start" in done.stderr
