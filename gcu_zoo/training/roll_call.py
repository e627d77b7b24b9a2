"""The ranks that torchrun or srun started begin a run together, or not at all."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from torch import distributed

from gcu_zoo.errors import InputError
from gcu_zoo.training.distributed import launcher_environment

_PATIENCE = timedelta(minutes=30)  # DDP waits as long. Rank 0 may have a data set to decode.
# The answers are kept in rank 0's process, which stays at most this long for the others to read them.
LINGER_SECONDS = 30.0

Facts = dict[str, Any]


@contextmanager
def starting_together() -> Iterator[Facts]:
    """An error in the block on any rank is an error on all, as is a difference in the facts it fills in.

    It needs no process group, so it also covers what goes wrong before there is a Trainer.
    """
    facts: Facts = {}
    environment = launcher_environment()
    if environment is None or environment.world_size() == 1:
        yield facts
        return
    ranks = _connected(
        environment.main_address, environment.main_port, environment.global_rank(), environment.world_size()
    )
    try:
        yield facts
    except Exception as error:
        with suppress(ConnectionError):
            ranks.exchange({"error": str(error) or type(error).__name__})
        raise
    _require_agreement(ranks.exchange({"facts": facts}))


def _require_agreement(answers: list[dict[str, Any]]) -> None:
    for rank, answer in enumerate(answers):
        if "error" in answer:
            raise InputError(f"rank {rank} could not start: {answer['error']}")
    first = answers[0]["facts"]
    for rank, other in enumerate(answer["facts"] for answer in answers):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            listed = "; ".join(f"{key} is {first.get(key)} and {other.get(key)}" for key in differing)
            raise InputError(
                f"ranks 0 and {rank} were launched as one run, but differ ({listed}). For one run, every rank"
                " needs the same flags, data and run_dir. For separate runs, launch each by itself."
            )


class _Ranks:
    """Talks through the store at the launcher's address, which DDP then shares."""

    def __init__(self, address: str, port: int, rank: int, count: int) -> None:
        self.rank, self.count, self.exchanges = rank, count, 0
        hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        with self._as_connection_error():
            self.store = distributed.TCPStore(
                address, port, is_master=hosts, timeout=_PATIENCE, wait_for_workers=False, multi_tenant=True
            )

    def exchange(self, answer: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's answer. A rank that reports an error doesn't wait for them."""
        self.exchanges += 1
        prefix = f"gcu-zoo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self.exchanges}"
        with self._as_connection_error():
            self.store.set(f"{prefix}/{self.rank}", json.dumps(answer))
            awaited = range(0 if "error" in answer else self.count)
            answers = [json.loads(self.store.get(f"{prefix}/{rank}")) for rank in awaited]
            self.store.add(f"{prefix}/done", 1)
            leave_at = time.monotonic() + LINGER_SECONDS
            while self.rank == 0 and self.store.add(f"{prefix}/done", 0) < self.count:
                if time.monotonic() > leave_at:
                    break
                time.sleep(0.02)
        return answers

    @contextmanager
    def _as_connection_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ConnectionError(f"rank {self.rank} stops, as it can't reach the others: {cause}") from error


_connected = cache(_Ranks)
