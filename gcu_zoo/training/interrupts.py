"""SIGTERM and Ctrl-C stop a run at once: its last finished epoch is already on disk."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer

from gcu_zoo.training.distributed import is_child_rank, kill_child_ranks

_SIGNALS = signal.SIGINT, signal.SIGTERM
GRACE_SECONDS = 8.0


class _Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def interruptible(trainer: Trainer, hint: Callable[[], str]) -> Iterator[None]:
    """On a signal, print the hint and leave. Ctrl-C ends a notebook's cell and not its kernel."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    handler = _Handler(trainer, hint)
    trainer.callbacks.insert(0, handler)  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        if trainer.world_size > 1:
            stack.enter_context(_exit_deadline(_SIGNALS, handler.last_words))
        handler.install()
        try:
            yield
        except _Interrupted as stop:
            code = handler.last_words(stop.signal_number)
            raise KeyboardInterrupt() if code == 128 + signal.SIGINT else SystemExit(code) from None


class _Handler(Callback):
    """Lightning's handler exits 0, and under DDP broadcasts in mid-step, so each stage takes it back."""

    def __init__(self, trainer: Trainer, hint: Callable[[], str]) -> None:
        self._trainer, self._hint = trainer, hint
        self._owes_hint = trainer.is_global_zero

    def install(self, *args: Any, **kwargs: Any) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._stop)

    on_train_start = on_validation_start = on_test_start = install

    def last_words(self, number: int) -> int:
        """Returns the exit code."""
        kill_child_ranks(self._trainer)
        if self._owes_hint:
            self._owes_hint = False
            print(f"\nInterrupted. {self._hint()}", file=sys.stderr, flush=True)
        return 0 if is_child_rank(self._trainer) else 128 + number

    def _stop(self, number: int, frame: Any) -> None:
        # A second one, as from a sweep and the terminal, mustn't cut the clean-up short.
        for other in _SIGNALS:
            signal.signal(other, signal.SIG_IGN)
        kill_child_ranks(self._trainer)
        raise _Interrupted(number)


@contextmanager
def _exit_deadline(signals: Collection[int], last_words: Callable[[int], int]) -> Iterator[None]:
    """After one of the signals arrives in the block, the process has GRACE_SECONDS left to end by itself.

    Under NCCL, a read of the GPU waits for a collective that a killed rank never joins. The signal's Python
    handler can't run during that wait, and Lightning's teardown has such reads of its own.

    Args:
        signals: Each needs a Python handler.
        last_words: Called with the signal's number when the time is up. Returns the exit code.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in signals:
                    time.sleep(GRACE_SECONDS)
                    code = 128 + received[0]
                    try:
                        code = last_words(received[0])
                    finally:
                        os._exit(code)

    def detach_child() -> None:
        if writer.fileno() != -1:  # A signal to a forked data worker is none to this process.
            signal.set_wakeup_fd(-1)

    threading.Thread(target=watch, name="exit-deadline", daemon=True).start()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=detach_child)
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()
