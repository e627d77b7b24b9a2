import pytest
import torch
from image_folders import gather, picture, write_splits

from gcu_zoo import ImageData, InputError
from gcu_zoo.data import framing
from gcu_zoo.training import datamodule

IMAGE_BYTES = 32 * 32 * 3 + 4


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GCU_ZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datamodule, "RESIDENT_BYTES_SMALL_IMAGES", 0)
    return tmp_path / "cache/streamed"


@pytest.fixture
def root(tmp_path):
    return write_splits(tmp_path / "pets", size=(48, 32), train=3, val=1)


@pytest.fixture
def epoch(root, monkeypatch):
    """The images of one epoch, and how many of them this process decoded."""
    decoded, square = [], framing.square_pixels
    monkeypatch.setattr(framing, "square_pixels", lambda *given: decoded.append(1) or square(*given))

    def run(**arguments):
        decoded.clear()
        data = ImageData("folder", str(root), 4, 32, **{"num_workers": 0} | arguments)
        return gather(data.train_dataloader())[0], len(decoded)

    return run


def test_what_workers_decoded_is_not_decoded_again(epoch, monkeypatch):
    epoch(num_workers=2)
    cached, count = epoch()
    monkeypatch.setenv("GCU_ZOO_STREAM_CACHE_GB", "0")
    fresh, all_of_them = epoch()
    assert torch.equal(cached, fresh) and (count, all_of_them) == (0, 9)


def test_damaged_images_alone_are_decoded_again(epoch, cache):
    before, _ = epoch()
    with next(cache.glob("*.pixels")).open("r+b") as file:
        file.seek(IMAGE_BYTES + 100)
        file.write(bytes(2 * IMAGE_BYTES))
    after, count = epoch()
    assert torch.equal(after, before) and count == 3 and epoch()[1] == 0


def test_other_files_or_framing_get_other_pixels(epoch, root, cache):
    before, _ = epoch()
    picture("cat", 5).save(root / "train/cat/000.png")
    after, _ = epoch()
    assert (after != before).flatten(1).any(1).sum() == 1 and len(list(cache.glob("*.pixels"))) == 1
    assert (epoch(resize="pad")[0] != after).flatten(1).any(1).sum() == 8  # the new file is square


def test_the_limit_holds_over_all_data_sets(epoch, cache, monkeypatch):
    monkeypatch.setenv("GCU_ZOO_STREAM_CACHE_GB", str(5.5 * IMAGE_BYTES / 1e9))
    for resize in "crop", "pad":
        with pytest.warns(UserWarning, match="Raise GCU_ZOO_STREAM_CACHE_GB"):
            first, _ = epoch(resize=resize)
        second, count = epoch(resize=resize)
        assert torch.equal(first, second) and count == 4
        assert sum(path.stat().st_size for path in cache.iterdir()) == 5 * IMAGE_BYTES
    monkeypatch.setenv("GCU_ZOO_STREAM_CACHE_GB", "lots")
    with pytest.raises(InputError, match="number of gigabytes"):
        epoch()


def test_a_cache_that_cannot_be_written_only_warns(epoch, cache):
    cache.parent.write_text("a file")
    with pytest.warns(UserWarning, match="GCU_ZOO_CACHE"):
        assert epoch()[1] == 9
