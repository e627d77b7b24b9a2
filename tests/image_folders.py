"""Small image folders, in which each class has a colour of its own."""

import zlib

import numpy as np
import torch
from PIL import Image

COLOURS = {"cat": (200, 40, 40), "dog": (40, 200, 40), "owl": (40, 40, 200)}


def picture(name, seed=0, size=(32, 32)):
    noise = np.random.default_rng(seed).integers(-40, 40, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS.get(name, (128, 128, 128))).astype(np.uint8))


def write_classes(folder, count, classes=tuple(COLOURS), size=(32, 32)):
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            seed = zlib.crc32(f"{folder.name.lower()[:3]}/{name}/{index}".encode())
            picture(name, seed, size).save(folder / name / f"{index:03}.png")
    return folder


def write_splits(root, classes=tuple(COLOURS), size=(32, 32), **counts):
    """`write_splits(root, train=6, test=2)` has that many images of each class."""
    for split, count in counts.items():
        write_classes(root / split, count, classes, size)
    return root


def gather(batches):
    images, labels = zip(*batches, strict=True)
    return torch.cat(images), torch.cat(labels)
