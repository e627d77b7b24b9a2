"""The resized pixels of streamed images, kept on disk so that only the first epoch decodes them."""

import math
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from gcu_zoo.data.cache import cache_folder, delete_unused, subject_name, warn_of_unwritable
from gcu_zoo.errors import InputError

LIMIT_VARIABLE = "GCU_ZOO_STREAM_CACHE_GB"
DEFAULT_LIMIT_GB = 10
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class StreamCache:
    """A file with a place for each of the first `capacity` images, which the first to decode one fills.

    Each place ends in a checksum, and one that is empty, half written or damaged is just decoded again.
    So workers, ranks and runs share the file without a lock.
    """

    path: Path
    size: int
    capacity: int

    @classmethod
    def reserve(cls, subject: str, stamp: str, count: int, size: int) -> "StreamCache":
        """Make room for `count` images within the limit, by deleting the files that were used longest ago."""
        folder, name = cache_folder() / "streamed", subject_name(subject)
        path, limit, place = folder / f"{name}-{stamp}.pixels", _limit_bytes(), _place_bytes(size)
        if not limit:
            return cls(path, size, 0)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "reserve.lock"):
                delete_unused(set(folder.glob(f"{name}-*.pixels")) - {path})
                is_new = not path.exists()
                path.touch()
                stat = path.stat()  # Windows counts no blocks, and there the file takes its whole size.
                used = getattr(stat, "st_blocks", stat.st_size // 512) * 512
                room = min(limit, (shutil.disk_usage(folder).free + used) // 2)
                capacity = min(count, room // place)
                _shrink_to(limit - capacity * place, set(folder.glob("*.pixels")) - {path})
                os.truncate(path, capacity * place)
        except OSError as error:
            warn_of_unwritable(folder, error)
            return cls(path, size, 0)
        if is_new and capacity < count:
            cause = (
                f"Raise {LIMIT_VARIABLE}" if room == limit else "Set GCU_ZOO_CACHE to a disk with more room"
            )
            warnings.warn(
                f"the cache takes only some of these {count:,} images, and the rest are decoded every epoch."
                f" {cause}: all of them need {count * place / 1e9:.3g} GB.",
                stacklevel=1,
            )
        return cls(path, size, capacity)

    def pixels(self, index: int, decode: Callable[[], np.ndarray]) -> np.ndarray:
        if index >= self.capacity:
            return decode()
        start, place = index * _place_bytes(self.size), _place_bytes(self.size)
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(start)
            stored = file.read(place)
            if len(stored) == place and stored[-_CHECKSUM_BYTES:] == _checksum(
                index, stored[:-_CHECKSUM_BYTES]
            ):
                return np.frombuffer(stored[:-_CHECKSUM_BYTES], np.uint8).reshape(self.size, self.size, 3)
        pixels = decode()
        # The disk may be full, or another run may have deleted or shortened the file.
        with suppress(OSError), self.path.open("r+b") as file:
            if start < file.seek(0, os.SEEK_END):
                file.seek(start)
                file.write(pixels.tobytes() + _checksum(index, pixels.tobytes()))
        return pixels


def _shrink_to(limit: int, files: Iterable[Path]) -> None:
    total = 0
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        total += file.stat().st_size
        if total > limit:
            delete_unused([file])


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r}.")


def _place_bytes(size: int) -> int:
    return size * size * 3 + _CHECKSUM_BYTES


def _checksum(index: int, content: bytes) -> bytes:
    """Never zero, which an empty place holds."""
    return (zlib.crc32(content, index) or 1).to_bytes(_CHECKSUM_BYTES)
