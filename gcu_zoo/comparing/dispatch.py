"""Run `compare`'s trials through joblib, so that one which kills its worker costs only itself."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from itertools import islice
from pathlib import Path
from shlex import quote
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs

from gcu_zoo.comparing.trial import PlannedTrial, Trial
from gcu_zoo.comparing.worker import Returned, Worker, packed, run_packed, worker_for
from gcu_zoo.compat import joblib_internals
from gcu_zoo.files import replacing
from gcu_zoo.runs.folder import WANDB_FOLDER, RunFolder
from gcu_zoo.runs.result import FAILED, FINISHED
from gcu_zoo.runs.stored import Run, read_run


def run_trials(
    train: Callable[[Trial], Any],
    trials: Sequence[PlannedTrial],
    root: Path,
    needed: Sequence[str],
    jobs: int,
) -> None:
    """Print a line as each one ends."""
    if not trials:
        return
    try:
        with worker_for(train, needed, root) as worker, joblib_internals.staying_on_the_cluster():
            if joblib_internals.uses_other_processes(jobs):
                packed(worker, trials)  # What can't be sent is refused before any trial starts.
            for count, returned in enumerate(_surviving_crashes(worker, trials, jobs), 1):
                run = _outcome(returned.folder, needed)
                note = f"{needed[0]} {run.figures[needed[0]]:.5g}" if run.status == FINISHED else run.problem
                notes = "; ".join(filter(None, [note, returned.note]))
                print(
                    f"{run.status:<10}{run.folder.name} [{count}/{len(trials)}]{notes and ': '}{notes}",
                    flush=True,
                )
    except KeyboardInterrupt:
        print("Stopped. The trials that ended are kept, and the same call goes on from there.", flush=True)
        raise
    finally:
        # Idle workers would hold their GPU memory, and would run a module as it was before an edit.
        joblib_internals.stop_workers(jobs)
    if any(root.glob(f"*/{WANDB_FOLDER}/offline-run-*")):
        print(f"W&B logged offline. To upload: wandb sync {quote(str(root))}/*/{WANDB_FOLDER}/offline-run-*")


def _surviving_crashes(worker: Worker, trials: Sequence[PlannedTrial], jobs: int) -> Iterator[Returned]:
    """A trial is blamed for a worker's death only if it ran alone, so suspects run again, one at a time.

    Dask gives up on every trial that was queued at that worker. The death of one of joblib's own workers
    stops all the others. Trials start in order, so its cause is among the first that haven't ended.
    """
    waiting, suspects = {trial.folder: trial for trial in trials}, list[PlannedTrial]()

    def ended(returned: Returned) -> Returned:
        trial = waiting.pop(returned.folder)
        _keep_files(returned)
        if error := returned.lost_to:
            reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            trial.write_record(f"it took its worker with it ({type(error).__name__}: {reason})")
        return returned

    while waiting:
        running = [suspects.pop(0)] if suspects else list(waiting.values())
        try:
            for returned in _through_joblib(worker, running, jobs):
                if returned.lost_to and len(running) > 1:
                    suspects.append(waiting[returned.folder])
                else:
                    yield ended(returned)
        except BrokenExecutor as error:
            if len(running) == 1:
                yield ended(Returned(running[0].folder, lost_to=error))
                continue
            done = [folder for folder in waiting if _outcome(folder, worker.needed).status != FAILED]
            yield from map(ended, map(Returned, done))
            suspects = list(waiting.values())[: effective_n_jobs(jobs)]


def _through_joblib(worker: Worker, trials: Sequence[PlannedTrial], jobs: int) -> Iterator[Returned]:
    if joblib_internals.uses_other_processes(jobs):
        calls = (delayed(run_packed)(str(trial.folder), packed(worker, [trial])) for trial in trials)
    else:
        calls = (delayed(worker)(trial) for trial in trials)
    if not joblib_internals.returns_results_as_they_come():
        # Such a backend, as Ray's is, returns only when all are done, so it gets a few at a time.
        while some := list(islice(calls, 4 * effective_n_jobs(jobs))):
            yield from Parallel(jobs, batch_size=1)(some)
        return
    with joblib_internals.answering_for_lost_tasks(
        lambda given, error: Returned(Path(given[0]), lost_to=error)
    ):
        yield from Parallel(jobs, batch_size=1, return_as="generator_unordered")(calls)


def _keep_files(returned: Returned) -> None:
    if returned.files is None:
        return
    folder = RunFolder(returned.folder)
    folder.result_file.unlink(missing_ok=True)
    # The result comes last, because it says that the rest is there.
    for name in sorted(returned.files, key=lambda name: folder.path / name == folder.result_file):
        with replacing(folder.path / name) as partial:
            partial.write_bytes(returned.files[name])


def _outcome(folder: Path, needed: Sequence[str]) -> Run:
    run = read_run(folder)
    return run.judged_by(needed) if run and run.is_trial else Run(folder, FAILED)
