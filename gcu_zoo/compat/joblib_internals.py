"""What `compare` needs of joblib beyond `Parallel`."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from joblib import effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor, get_reusable_executor
from joblib.parallel import LokyBackend, get_active_backend


def uses_other_processes(jobs: int) -> bool:
    return effective_n_jobs(jobs) > 1 and not getattr(get_active_backend()[0], "supports_sharedmem", False)


def is_a_cluster() -> bool:
    """Whether the workers are another program's, which the caller can't start again."""
    return not isinstance(get_active_backend()[0], LokyBackend)


def one_new_process() -> ProcessPoolExecutor:
    """Unlike multiprocessing's, it doesn't run the caller's script again."""
    return ProcessPoolExecutor(1)


def returns_results_as_they_come() -> bool:
    return getattr(get_active_backend()[0], "supports_return_generator", False)


def stop_workers(jobs: int) -> None:
    """End joblib's own worker processes, which it would keep for a later call. A cluster's are left alone."""
    if not is_a_cluster() and effective_n_jobs(jobs) > 1:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _dask_backend() -> Any:
    backend = get_active_backend()[0]
    return backend if type(backend).__module__ == "joblib._dask" else None


@contextmanager
def staying_on_the_cluster() -> Iterator[None]:
    """Count Dask's cores once. While its workers restart, joblib would run tasks in the caller, or fail."""
    if (backend := _dask_backend()) is None:
        yield
        return
    cores = max(2, backend.effective_n_jobs(-1))
    backend.effective_n_jobs = lambda n_jobs: cores
    try:
        yield
    finally:
        del backend.effective_n_jobs


@contextmanager
def answering_for_lost_tasks(answer: Callable[[tuple[Any, ...], BaseException], Any]) -> Iterator[None]:
    """Give a task that Dask has given up on the result `answer(its arguments, the error)`.

    joblib's Dask backend notes the error and never tells `Parallel`, which would wait for ever.
    """
    if (backend := _dask_backend()) is None:
        yield
        return
    name = "submit" if "submit" in vars(type(backend)) else "apply_async"  # joblib 1.5 renamed it.
    submit = getattr(backend, name)

    def watched(batch: Any, callback: Callable[[Any], None]) -> Future[Any]:
        def on_done(future: Future[Any]) -> None:
            if error := future.exception():
                callback([answer(arguments, error) for _, arguments, _ in batch.items])

        future = submit(batch, callback)
        future.add_done_callback(on_done)
        return future

    setattr(backend, name, watched)
    try:
        yield
    finally:
        delattr(backend, name)
