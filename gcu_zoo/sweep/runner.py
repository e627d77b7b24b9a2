"""Run a sweep's trials, each a `gcu-zoo fit` in a process of its own."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from filelock import FileLock, Timeout

from gcu_zoo.files import write_json
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.sweep.display import Display
from gcu_zoo.sweep.forking import ForkedFit
from gcu_zoo.sweep.jobs import Job
from gcu_zoo.sweep.trial import SweepTrial

POLL_SECONDS, STOP_SECONDS = 0.1, 30
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass
class _Attempt:
    trial: SweepTrial
    claim: FileLock  # This keeps another sweep of the same folder away from this trial.
    process: subprocess.Popen[bytes] | ForkedFit | None = None
    log_start: int = 0
    waited: bool = False


class Runner:
    def __init__(
        self, trials: Sequence[SweepTrial], jobs: Sequence[Job], environment: Mapping[str, str]
    ) -> None:
        self.trials, self.jobs, self.environment = trials, jobs, environment
        self.queue = [trial for trial in trials if trial.status == "waiting"]
        self.active: dict[int, _Attempt] = {}
        self.signals: list[int] = []

    def run(self) -> int | None:
        """Run until every trial has ended, or return the signal that stopped them."""
        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                # What nohup has set stays in force.
                if (before := signal.getsignal(number)) != signal.SIG_IGN:
                    signal.signal(number, lambda received, _: self.signals.append(received))
                    stack.callback(signal.signal, number, before)
            self.display = stack.enter_context(closing(Display(self.trials, len(self.jobs))))
            stack.callback(self._stop_all)
            # The jobs that orphans still use come first, so that no new trial lands on their GPUs.
            self.queue.sort(
                key=lambda trial: not (trial.folder.exists() and RunFolder(trial.folder).is_busy())
            )
            while (self.queue or self.active) and not self.signals:
                self._fill_jobs()
                for job, attempt in list(self.active.items()):
                    self._advance(job, attempt)
                time.sleep(POLL_SECONDS)
        return self.signals[0] if self.signals else None

    def _fill_jobs(self) -> None:
        for trial in list(self.queue):
            if not (free := [job for job in range(len(self.jobs)) if job not in self.active]):
                return
            trial.folder.mkdir(parents=True, exist_ok=True)
            claim = FileLock(trial.folder / ".sweep.lock", timeout=0)
            with suppress(Timeout):
                claim.acquire()
                self.queue.remove(trial)
                last = trial.last_job()
                self.active[last if last is not None and last in free else free[0]] = _Attempt(trial, claim)

    def _advance(self, job: int, attempt: _Attempt) -> None:
        trial, process = attempt.trial, attempt.process
        code = process.poll() if process else None
        if process or attempt.waited:
            self.display.show_epoch(job, trial)
        if (process and code is None) or self.signals:
            return
        # The lock is tested before the result, because a run writes its result and then lets go.
        busy = RunFolder(trial.folder).is_busy()
        if trial.read_outcome():
            self._end(job)
        elif code is not None and not (code == 2 and "another process is training" in _last_line(attempt)):
            trial.status, trial.note = "failed", _failure(code, _last_line(attempt))
            self._end(job)
        elif busy:
            attempt.process = None
            if not attempt.waited:
                self.display.say(f"waiting   {trial.folder.name}: an earlier process is still training it")
            attempt.waited = True
        else:
            self._start(job, attempt)

    def _start(self, job: int, attempt: _Attempt) -> None:
        trial = attempt.trial
        write_json(
            RunFolder(trial.folder).trial_file, {"setting": trial.setting, "seed": trial.seed, "job": job}
        )
        self.display.say(
            f"{'resuming' if RunFolder(trial.folder).is_taken() else 'starting':<10}{trial.folder.name}"
        )
        with RunFolder(trial.folder).log_file.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"$ gcu-zoo {shlex.join(trial.arguments)}\n"))
            attempt.log_start = log.tell()
            environment = self.jobs[job].environment(self.environment)
            try:
                attempt.process = (
                    ForkedFit(trial.arguments, environment, RunFolder(trial.folder).log_file)
                    if trial.forks
                    else subprocess.Popen(
                        trial.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                    )
                )
            except (EOFError, OSError):
                if not self.signals:  # A signal that comes while the fork server starts ends that too.
                    raise
            else:
                self.jobs[job].confine(attempt.process.pid)

    def _end(self, job: int) -> None:
        attempt = self.active.pop(job)
        attempt.claim.release()
        self.display.show_end(job, attempt.trial)

    def _stop_all(self) -> None:
        processes = [attempt.process for attempt in self.active.values() if attempt.process]
        if processes and signal.SIGINT in self.signals:
            time.sleep(1)  # Ctrl-C reached the trials too: let them take it before a second signal comes.
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        while (
            any(p.poll() is None for p in processes) and time.monotonic() < deadline and len(self.signals) < 2
        ):
            time.sleep(POLL_SECONDS)
        for process in processes:
            process.kill()
            process.wait()
        for attempt in self.active.values():
            attempt.claim.release()


def _last_line(attempt: _Attempt) -> str:
    """The line of this attempt's log that most likely says what went wrong."""
    with RunFolder(attempt.trial.folder).log_file.open("rb") as log:
        log.seek(max(attempt.log_start, log.seek(0, os.SEEK_END) - 20_000))
        lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower()]
    return (errors or lines or [""])[-1][:300]


def _failure(code: int, line: str) -> str:
    if code < 0:
        return f"killed by signal {-code}" + (", perhaps for lack of memory" if code == -9 else "")
    return f"exit status {code}: {line}"
