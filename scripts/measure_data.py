"""The figures in docs/results/speed.md. Linux only.

python scripts/measure_data.py CIFAR10_FOLDER PHOTO.jpg
python scripts/measure_data.py --large PHOTO.jpg
"""

import hashlib
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gcu_zoo import ImageData
from gcu_zoo.training import datamodule


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # this process and its finished workers


def start_up(root: str) -> None:
    for state in "cold", "warm":
        cpu, wall = cpu_seconds(), time.perf_counter()
        data = ImageData("cifar10", root)
        data.setup("fit")
        print(data.fingerprint, end=" ")
        print(f"{state} start: {cpu_seconds() - cpu:.1f} CPU s, {time.perf_counter() - wall:.1f} s")


def batch_cost(root: str) -> None:
    for augment in "none", "shift_flip", "crop_flip", "resized_crop":
        batches = ImageData("cifar10", root, augment=augment)
        batches.setup("fit")
        start = time.process_time()
        count = sum(1 for _ in batches.train_dataloader())
        print(f"{augment}: {(time.process_time() - start) / count * 1000:.2f} CPU ms a batch")


def write_versions(photo: Image.Image, count: int, root: Path) -> None:
    """Each has its number written on it, since exact copies would all stay on one side of the split."""
    for index in range(count):
        (folder := root / str(index % 10)).mkdir(parents=True, exist_ok=True)
        ImageDraw.Draw(version := photo.copy()).text((0, 0), str(index), "red")
        version.save(folder / f"{index}.jpg", quality=92)


def large_photos(photo: str, scratch: Path) -> None:
    """Epochs over 12-megapixel JPEGs, without the cache on disk and with it."""
    enlarged = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000)))
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1))  # so that it is as large as a camera's
    large = Image.fromarray((enlarged + grain).clip(0, 255).astype(np.uint8))
    datamodule.RESIDENT_BYTES_LARGE_IMAGES = 0  # sets this small would stay in memory
    for count in 30, 120:
        write_versions(large, count, root := scratch / str(count))
        os.environ["GCU_ZOO_CACHE"] = str(cache := scratch / f"cache{count}")
        data = ImageData("folder", str(root), batch_size=8, image_size=224, num_workers=2)
        cpu = cpu_seconds()
        print(f"{data.fingerprint}, hashing and finding copies: {cpu_seconds() - cpu:.2f} CPU s")
        for name, limit in ("no cache", "0"), ("first epoch", ""), ("later epoch", ""):
            os.environ["GCU_ZOO_STREAM_CACHE_GB"] = limit
            cpu, wall = cpu_seconds(), time.perf_counter()
            batches = [images for images, _ in data.train_dataloader()]
            times = f"{cpu_seconds() - cpu:.2f} CPU s, {time.perf_counter() - wall:.2f} s"
            pixels = hashlib.sha256(b"".join(images.numpy().tobytes() for images in batches)).hexdigest()[:8]
            print(f"{sum(data.class_counts)} training photos, {name}: {times}, pixels {pixels}", flush=True)
        size = sum(path.stat().st_size for path in cache.rglob("*.pixels"))
        print(f"{size / 1e6:.1f} MB of cache for all {count} photos")


def streaming_memory(photo: str, count: int, root: Path) -> None:
    write_versions(Image.open(photo).convert("RGB"), count, root)
    data = ImageData("folder", str(root), image_size=224, num_workers=2)
    data.setup("fit")
    batches = sum(1 for _ in data.train_dataloader())
    main, worker = (
        resource.getrusage(who).ru_maxrss // 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"{count} images, {batches} batches, streamed {data.is_streamed}: {main} MiB, worker {worker} MiB")


if __name__ == "__main__":
    cifar10, photo = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GCU_ZOO_CACHE"] = scratch
        if cifar10 == "--large":
            large_photos(photo, Path(scratch))
            sys.exit()
        for count in 1_000, 10_000:  # first, because a peak never falls
            streaming_memory(photo, count, Path(scratch, str(count)))
        start_up(cifar10)
        batch_cost(cifar10)
