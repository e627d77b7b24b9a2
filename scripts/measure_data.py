"""The figures in docs/data.md. Linux only.

python scripts/measure_data.py CIFAR10_FOLDER PHOTO.jpg
"""

import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

from gcu_zoo import ImageData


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


def streaming_memory(photo: str, count: int, root: Path) -> None:
    root.mkdir()
    shutil.copy(photo, root / "photo")
    for index in range(count):
        (folder := root / str(index % 10)).mkdir(exist_ok=True)
        (folder / f"{index}.jpg").hardlink_to(root / "photo")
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
        for count in 1_000, 10_000:  # first, because a peak never falls
            streaming_memory(photo, count, Path(scratch, str(count)))
        start_up(cifar10)
        batch_cost(cifar10)
