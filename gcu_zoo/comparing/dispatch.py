"""Run `compare`'s trials through joblib, so that a crash or a CUDA error costs only its own trial."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import cloudpickle
from joblib import Parallel, delayed, effective_n_jobs

from gcu_zoo.comparing.trial import PlannedTrial
from gcu_zoo.comparing.worker import PackedWorker, Returned, Worker, packed, run_packed
from gcu_zoo.compat import joblib_internals
from gcu_zoo.files import replacing
from gcu_zoo.report.question import TUNING_SEED
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.result import FAILED, FINISHED
from gcu_zoo.runs.stored import Run, read_run


class Dispatcher:
    def __init__(self, worker: Worker, jobs: int, has_cuda_tensors: bool) -> None:
        self.worker, self.jobs, self._has_started = worker, jobs, False
        # Once a trial has broken CUDA in this process, its tensors on the GPU can't be read any more.
        self._rescued: Worker | PackedWorker = worker
        self._needs_rescuing = has_cuda_tensors and not joblib_internals.uses_other_processes(jobs)

    def run(self, trials: Sequence[PlannedTrial]) -> None:
        """Print a line as each one ends."""
        if not trials:
            return
        self._has_started = True
        if self._needs_rescuing:
            self._needs_rescuing = False
            with suppress(Exception):  # What can't be pickled is refused only if a rescue is needed.
                self._rescued = PackedWorker(cloudpickle.dumps(self.worker))
        try:
            with joblib_internals.staying_on_the_cluster():
                if joblib_internals.uses_other_processes(self.jobs):
                    packed(self.worker, trials)  # What can't be sent is refused before any trial starts.
                for count, returned in enumerate(self._surviving_crashes(trials), 1):
                    print(_line(returned, self.worker.needed, f"[{count}/{len(trials)}]"), flush=True)
        except KeyboardInterrupt:
            print(
                "Stopped. The trials that ended are kept, and the same call goes on from there.", flush=True
            )
            raise

    def close(self) -> None:
        """Idle workers would hold their GPU memory, and would run a module as it was before an edit."""
        if self._has_started:
            joblib_internals.stop_workers(self.jobs)

    def _surviving_crashes(self, trials: Sequence[PlannedTrial]) -> Iterator[Returned]:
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
            running, has_broken_cuda = [suspects.pop(0)] if suspects else list(waiting.values()), False
            try:
                for returned in self._started(running):
                    if not returned.has_run:
                        has_broken_cuda = True
                    elif returned.lost_to and len(running) > 1:
                        suspects.append(waiting[returned.folder])
                    else:
                        yield ended(returned)
            except BrokenExecutor as error:
                if len(running) == 1:
                    yield ended(Returned(running[0].folder, lost_to=error))
                    continue
                done = [folder for folder in waiting if _outcome(folder, self.worker.needed).status != FAILED]
                yield from map(ended, map(Returned, done))
                suspects = list(waiting.values())[: effective_n_jobs(self.jobs)]
            if has_broken_cuda:
                joblib_internals.stop_workers(self.jobs)

    def _started(self, trials: Sequence[PlannedTrial]) -> Iterator[Returned]:
        worker, jobs = self.worker, self.jobs
        is_cluster, is_elsewhere = worker.is_on_a_cluster, joblib_internals.uses_other_processes(jobs)
        if worker.is_broken() and (is_cluster or not is_elsewhere):
            yield from self._in_a_new_process(trials)
            return
        if jobs == 1:  # Under Dask's backend, joblib would send even these to the cluster.
            yield from map(worker, trials)
            return
        if is_elsewhere:
            calls = (
                delayed(run_packed)(str(trial.folder), packed(worker, [trial]), worker.caller, is_cluster)
                for trial in trials
            )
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

    def _in_a_new_process(self, trials: Sequence[PlannedTrial]) -> Iterator[Returned]:
        """One at a time, until CUDA breaks there too."""
        process = joblib_internals.one_new_process()
        try:
            for trial in trials:
                returned = process.submit(
                    run_packed, str(trial.folder), packed(self._rescued, [trial]), self.worker.caller
                ).result()
                yield returned
                if not returned.has_run:
                    return
        finally:
            process.shutdown(kill_workers=True)


def _line(returned: Returned, needed: Sequence[str], count: str) -> str:
    run = _outcome(returned.folder, needed)
    shown = needed[-1 if run.seed == TUNING_SEED else 0]  # A try is judged by the figure to select by.
    note = f"{shown} {run.figures[shown]:.5g}" if run.status == FINISHED else run.problem
    notes = "; ".join(filter(None, [note, returned.note]))
    return f"{run.status:<10}{run.folder.name} {count}{notes and ': '}{notes}"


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
