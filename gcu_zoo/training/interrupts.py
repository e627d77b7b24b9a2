"""SIGTERM and Ctrl-C stop a run at once: its last finished epoch is already on disk."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer

from gcu_zoo.training.distributed import kill_child_ranks

_SIGNALS = signal.SIGINT, signal.SIGTERM


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


@contextmanager
def interruptible(trainer: Trainer) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    handler = _Handler(trainer)
    trainer.callbacks.insert(0, handler)  # type: ignore[attr-defined]
    handler.install()
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class _Handler(Callback):
    """Lightning's handler exits 0, and under DDP broadcasts in mid-step, so each stage takes it back."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def install(self, *args: Any, **kwargs: Any) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._stop)

    on_train_start = on_validation_start = on_test_start = install

    def _stop(self, number: int, frame: Any) -> None:
        for (
            other
        ) in _SIGNALS:  # a second one, as from a sweep and the terminal, mustn't cut the clean-up short
            signal.signal(other, signal.SIG_IGN)
        kill_child_ranks(self._trainer)
        raise Interrupted(number)
