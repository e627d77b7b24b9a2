"""A numbered set of images, in files or in an array, and reading it through worker processes."""

import hashlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from gcu_zoo.data.cache import cached_array
from gcu_zoo.data.decoding import read_image, square_pixels
from gcu_zoo.errors import InputError

_CHUNK_BYTES = 2**20
# Part of every cache stamp. Raise it when decoding gives other pixels.
_DECODER_VERSION = 1


class ImageSet(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image(self, index: int) -> Image.Image:
        """One image in RGB, at its own size."""

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the images' content, wherever they lie."""

    def pixels(self, indices: np.ndarray, size: int) -> torch.Tensor:
        """uint8, (len(indices), size, size, 3)."""
        return torch.from_numpy(np.stack([square_pixels(self.image(index), size) for index in indices]))

    def stream(
        self, batches: Sequence[np.ndarray], size: int, workers: int, pin: bool = False
    ) -> Iterator[torch.Tensor]:
        """The pixels of each batch of indices, in order."""
        loader = DataLoader(
            _Reader(self, size),
            batch_size=None,
            sampler=batches,
            num_workers=min(workers, len(batches)) if len(batches) > 1 else 0,
            pin_memory=pin,
            worker_init_fn=_leave_signals_to_parent,
            generator=torch.Generator(),  # else the loader draws its seed from the global generator
        )
        for pixels in loader:
            if isinstance(pixels, InputError):
                raise pixels
            yield pixels

    def all_pixels(self, size: int, workers: int) -> np.ndarray:
        pixels = np.empty((len(self), size, size, 3), np.uint8)
        for indices, chunk in self._read_through(np.arange(len(self)), size, workers, "Decoding"):
            pixels[indices] = chunk.numpy()
        return pixels

    def check_readable(self, indices: np.ndarray, workers: int) -> None:  # noqa: B027
        """Raise now what reading these images would raise later."""

    def _read_through(
        self, indices: np.ndarray, size: int, workers: int, label: str
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        step = max(1, min(128, _CHUNK_BYTES // (size * size * 3)))
        chunks = np.split(indices, range(step, len(indices), step))
        with _progress(len(indices), label) as progress:
            for chunk, pixels in zip(chunks, self.stream(chunks, size, workers), strict=True):
                progress.update(len(chunk))
                yield chunk, pixels


class ArrayImages(ImageSet):
    def __init__(self, array: np.ndarray) -> None:
        """`array` is uint8, (count, height, width, 3)."""
        self.array = np.ascontiguousarray(array)

    def __len__(self) -> int:
        return len(self.array)

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.array[index])

    def digest(self) -> bytes:
        return hashlib.sha256(self.array.data).digest()

    def all_pixels(self, size: int, workers: int) -> np.ndarray:
        return self.array if self.array.shape[1:3] == (size, size) else super().all_pixels(size, workers=0)


class FileImages(ImageSet):
    def __init__(self, root: Path, paths: list[str]) -> None:
        self.root, self.paths = root.resolve(), paths
        stamp = hashlib.sha256(f"{_DECODER_VERSION} {Image.__version__}".encode())
        skip = len(str(root))
        for path in paths:
            stat = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
            # ctime notices a replacement that kept the size and the modification time.
            stamp.update(
                os.fsencode(f"{path[skip:]}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0")
            )
        self.stamp = stamp.hexdigest()[:24]

    def __len__(self) -> int:
        return len(self.paths)

    def image(self, index: int) -> Image.Image:
        return read_image(self.paths[index])

    def digest(self) -> bytes:
        def hash_files() -> np.ndarray:
            digest = hashlib.sha256()
            with _progress(len(self), "Hashing") as progress:
                for path in self.paths:
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                        while block := file.read(_CHUNK_BYTES // 16):
                            digest.update(block)
                    progress.update()
            return np.frombuffer(digest.digest(), np.uint8)

        return cached_array(f"digest {self.root}", self.stamp, hash_files).tobytes()

    def all_pixels(self, size: int, workers: int) -> np.ndarray:
        decode = super().all_pixels
        return cached_array(f"pixels {size} {self.root}", self.stamp, lambda: decode(size, workers))

    def check_readable(self, indices: np.ndarray, workers: int) -> None:
        def check() -> np.ndarray:
            for _ in self._read_through(indices, 1, workers, "Checking"):
                pass
            return np.empty(0)

        cached_array(f"checked {hashlib.sha256(indices.data).hexdigest()} {self.root}", self.stamp, check)


@dataclass
class _Reader(Dataset):
    images: ImageSet
    size: int

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor | InputError:
        try:
            return self.images.pixels(indices, self.size)
        except InputError as error:
            return error  # raised in a worker, it would arrive with a traceback in its message


def _leave_signals_to_parent(_worker: int) -> None:
    """Terminals and schedulers signal every process of a job. A killed worker would look like a crash."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def _progress(total: int, label: str) -> tqdm:
    return tqdm(total=total, desc=label, unit=" images", delay=2, leave=False, disable=None)
