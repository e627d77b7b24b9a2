"""A numbered set of images, in files or in an array, and its pixels as a model sees them."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gcu_zoo.data.cache import cached_array
from gcu_zoo.data.decoding import Picture, deep_values, opened_image, to_rgb
from gcu_zoo.data.framing import Framing
from gcu_zoo.data.stream_cache import StreamCache
from gcu_zoo.data.workers import check_workers_start, in_chunks, map_in_workers, progress_bar

_CHUNK_BYTES = 2**20
_KEYS_AT_A_TIME = 64
# Part of every cache stamp. Raise it when decoding gives other pixels.
DECODER = f"1 {Image.__version__}"


class ImageSet(ABC):
    """`subject` tells the caches which set this is, and `stamp` which state of it."""

    subject: str
    stamp: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def original(self, index: int) -> AbstractContextManager[Picture]:
        """One image as it is stored. An error in the block names it."""

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the images' content, wherever they lie."""

    def content_keys(self, workers: int) -> np.ndarray:
        """A number for each image, which all images with the same pixels share."""

        def compute(workers: int) -> np.ndarray:
            chunks = in_chunks(self._keys_of, np.arange(len(self)), _KEYS_AT_A_TIME, workers, "Comparing")
            return np.frombuffer(b"".join(keys for _, keys in chunks), np.uint64)

        return self._cached("content keys", compute, workers if len(self) > _KEYS_AT_A_TIME else 0)

    def name(self, index: int) -> str:
        """What messages call an image."""
        return f"image {index}"

    def short_name(self, index: int) -> str:
        """Its name without the path to the data set."""
        return self.name(index)

    def usable_workers(self, workers: int) -> int:
        return workers

    def pixels(self, indices: np.ndarray, framing: Framing, cache: StreamCache | None = None) -> torch.Tensor:
        """uint8, (len(indices), size, size, 3)."""

        def decode(index: int) -> np.ndarray:
            with self.original(index) as picture:
                return framing.pixels(to_rgb(picture, framing.pixel_range))

        squares = [cache.pixels(i, partial(decode, i)) if cache else decode(i) for i in indices.tolist()]
        return torch.from_numpy(np.stack(squares))

    def stream(
        self, batches: Sequence[np.ndarray], framing: Framing, workers: int, pin: bool = False
    ) -> Iterator[torch.Tensor]:
        """The pixels of each batch of indices, in order. Those that were decoded before come from disk."""
        read = partial(self.pixels, framing=framing, cache=self._stream_cache(framing))
        return map_in_workers(read, batches, self.usable_workers(workers), pin)

    def all_pixels(self, framing: Framing, workers: int) -> np.ndarray:
        workers = workers if len(self) > _chunk_size(framing) else 0
        return self._cached(f"pixels {framing}", partial(self._decode_all, framing), workers)

    def check_readable(self, indices: np.ndarray, framing: Framing, workers: int) -> None:
        """Raise now what streaming these images would raise later, which then finds them decoded."""

        def check(workers: int) -> np.ndarray:
            read = partial(self.pixels, framing=framing, cache=self._stream_cache(framing))
            for _ in in_chunks(read, indices, _chunk_size(framing), workers, "Checking"):
                pass
            return np.empty(0)

        which = f"{hashlib.sha256(indices.data).hexdigest()} {framing.pixel_range}"
        self._cached(f"checked {which}", check, workers if len(indices) > _chunk_size(framing) else 0)

    def _cached(self, what: str, compute: Callable[[int], np.ndarray], workers: int) -> np.ndarray:
        workers = self.usable_workers(workers)
        # A spawned worker runs the user's script again, and would wait for the lock that its parent holds.
        before_lock = check_workers_start if workers else None
        return cached_array(f"{what} {self.subject}", self.stamp, partial(compute, workers), before_lock)

    def _keys_of(self, indices: np.ndarray) -> bytes:
        keys = bytearray()
        for index in indices.tolist():
            with self.original(index) as picture:
                keys += pixel_hash(picture)[:8]
        return bytes(keys)

    def _stream_cache(self, framing: Framing) -> StreamCache | None:
        # Near the cache's limit, two files would delete each other every epoch.
        if framing != framing.for_training:
            return None
        return StreamCache.reserve(f"{framing} {self.subject}", self.stamp, len(self), framing.size)

    def _decode_all(self, framing: Framing, workers: int) -> np.ndarray:
        pixels = np.empty((len(self), framing.size, framing.size, 3), np.uint8)
        read = partial(self.pixels, framing=framing)
        for indices, chunk in in_chunks(
            read, np.arange(len(self)), _chunk_size(framing), workers, "Decoding"
        ):
            pixels[indices] = chunk.numpy()
        return pixels


class ArrayImages(ImageSet):
    """Images that are in memory already, so none of them is cached."""

    def __init__(self, array: np.ndarray) -> None:
        """`array` is uint8, (count, height, width, 3)."""
        self.array = np.ascontiguousarray(array)

    def __len__(self) -> int:
        return len(self.array)

    def original(self, index: int) -> AbstractContextManager[Picture]:
        return nullcontext(self.array[index])

    def digest(self) -> bytes:
        return hashlib.sha256(self.array.data).digest()

    def all_pixels(self, framing: Framing, workers: int) -> np.ndarray:
        is_framed = self.array.shape[1:3] == (framing.size, framing.size) and framing.crop_pct in (None, 1)
        return self.array if is_framed else self._decode_all(framing, workers=0)

    def check_readable(self, indices: np.ndarray, framing: Framing, workers: int) -> None:
        pass

    def _stream_cache(self, framing: Framing) -> None:
        return None


class FileImages(ImageSet):
    def __init__(self, root: Path, paths: list[str]) -> None:
        self.subject, self.root, self.paths = str(root.resolve()), root, paths
        stamp, start = hashlib.sha256(DECODER.encode()), str(root)
        for path in paths:
            stat = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
            # ctime notices a replacement that kept the size and the modification time.
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            stamp.update(os.fsencode(f"{path.removeprefix(start)}\0{state}\0"))
        self.stamp = stamp.hexdigest()[:24]

    def __len__(self) -> int:
        return len(self.paths)

    def original(self, index: int) -> AbstractContextManager[Picture]:
        return opened_image(self.paths[index])

    def name(self, index: int) -> str:
        return self.paths[index]

    def short_name(self, index: int) -> str:
        path = Path(self.paths[index])
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else path.name

    def digest(self) -> bytes:
        def hash_files() -> np.ndarray:
            whole = hashlib.sha256()
            with progress_bar(len(self), "Hashing") as progress:
                for path in self.paths:
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                        while block := file.read(_CHUNK_BYTES // 16):
                            whole.update(block)
                    progress.update()
            return np.frombuffer(whole.digest(), np.uint8)

        return cached_array(f"digest {self.subject}", self.stamp, hash_files).tobytes()


def pixel_hash(picture: Picture) -> bytes:
    """The same for a picture in any file format that keeps its pixels."""
    values = deep_values(picture)
    values = np.asarray(to_rgb(picture)) if values is None else values
    digest = hashlib.sha256(f"{values.dtype} {values.shape}".encode())
    digest.update(np.ascontiguousarray(values).data)
    return digest.digest()


def _chunk_size(framing: Framing) -> int:
    return max(1, min(128, _CHUNK_BYTES // (framing.size**2 * 3)))
