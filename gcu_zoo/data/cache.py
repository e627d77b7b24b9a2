"""Arrays that are slow to compute, kept on disk between runs."""

import hashlib
import os
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from gcu_zoo.files import PARTIAL_SUFFIX, replacing


def cache_folder() -> Path:
    if chosen := os.environ.get("GCU_ZOO_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gcu-zoo"


def cached_array(
    subject: str, stamp: str, compute: Callable[[], np.ndarray], before_lock: Callable[[], None] | None = None
) -> np.ndarray:
    """`compute()`, run once however many processes ask. A new stamp replaces the subject's old array."""
    folder, name = cache_folder() / "decoded", subject_name(subject)
    path = folder / f"{name}-{stamp}.npy"
    if (array := _stored(path)) is not None:
        return array
    if before_lock:
        before_lock()
    with ExitStack() as stack:
        with suppress(OSError):  # A read-only cache can't be locked.
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{name}.lock"))
        if (array := _stored(path)) is not None:  # Another process had the lock.
            return array
        array = compute()
        try:
            delete_unused([*folder.glob(f"{name}-*.npy"), *folder.glob(f".{name}-*{PARTIAL_SUFFIX}")])
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, array)
                file.write(_checksum(array))
        except OSError as error:
            warn_of_unwritable(folder, error)
        return array


def delete_unused(paths: Iterable[Path]) -> None:
    """Windows refuses to delete a file that another process has open. That one goes another time."""
    for path in paths:
        with suppress(PermissionError):
            path.unlink(missing_ok=True)


def subject_name(subject: str) -> str:
    return hashlib.sha256(os.fsencode(subject)).hexdigest()[:24]


def warn_of_unwritable(folder: Path, error: OSError) -> None:
    reason = error.strerror or error
    warnings.warn(f"can't write the cache in {folder} ({reason}). Set GCU_ZOO_CACHE.", stacklevel=1)


def _stored(path: Path) -> np.ndarray | None:
    with suppress(Exception), path.open("rb") as file:  # A damaged header can raise nearly anything.
        array = np.load(file)
        if file.read() == _checksum(array):
            return array
    return None


def _checksum(array: np.ndarray) -> bytes:
    layout = zlib.crc32(f"{array.dtype} {array.shape}".encode())
    return zlib.crc32(np.ascontiguousarray(array).data, layout).to_bytes(4)
