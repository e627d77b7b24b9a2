"""Share this machine's GPUs and cores among the jobs of a sweep."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

# What would make a trial take itself for one rank of a larger job, or for a run of a W&B agent.
_INHERITED_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "JSM_", "LSB_", "WANDB_SWEEP_")
_INHERITED_NAMES = (
    "RANK LOCAL_RANK GROUP_RANK NODE_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE "
    "ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT KUBERNETES_PORT PL_GLOBAL_SEED PL_SEED_WORKERS "
    "WANDB_RUN_ID WANDB_NAME WANDB_RESUME WANDB_SERVICE"
)


@dataclass(frozen=True)
class Job:
    """A place for one trial at a time."""

    cores: Sequence[int]
    gpus: Sequence[str]
    ranks: int

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        threads = max(1, len(self.cores) // self.ranks)
        variables = {**base, "PYTHONUNBUFFERED": "1"}
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
            asked = base.get(name) or base.get("OMP_NUM_THREADS", "")
            variables[name] = str(min(threads, int(asked)) if asked.isdecimal() else threads)
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        return variables

    def confine(self, pid: int) -> None:
        """Keep a new process, and those that it starts, to this job's cores."""
        with suppress(AttributeError, OSError):  # Linux only; elsewhere the thread count has to do
            os.sched_setaffinity(pid, self.cores)


def without_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    names = _INHERITED_NAMES.split()
    return {k: v for k, v in environment.items() if k not in names and not k.startswith(_INHERITED_PREFIXES)}


def gpu_ids(count: int) -> list[str]:
    """What CUDA_VISIBLE_DEVICES calls the `count` GPUs that this process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in visible.split(",")][:count] if visible else [str(i) for i in range(count)]
    )


def share_out(count: int, cores: Sequence[int], gpus: Sequence[str], ranks: int) -> list[Job]:
    """Each job gets `ranks` GPUs and a run of cores. Where there are too few, jobs take turns sharing."""
    sets = [gpus[start : start + ranks] for start in range(0, len(gpus) - ranks + 1, ranks)] or [gpus]
    jobs = []
    for index in range(count):
        first, end = index * len(cores) // count, (index + 1) * len(cores) // count
        jobs.append(Job(cores[first : max(end, first + 1)], sets[index % len(sets)], ranks))
    return jobs
