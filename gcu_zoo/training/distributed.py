"""Several processes: who started them, and what DDP needs beyond Lightning's own handling."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from timm.layers import convert_sync_batchnorm
from torch import nn

from gcu_zoo.compat.lightning_internals import set_layer_sync, spawns_its_processes, syncs_batch_norm
from gcu_zoo.errors import InputError

_MPI_RANKS = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "JSM_NAMESPACE_RANK"


def launcher_environment() -> ClusterEnvironment | None:
    """That of torchrun or srun, where one of them has started the ranks."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # It may itself be a task of srun.
        return TorchElasticEnvironment()
    return _SrunEnvironment() if _is_rank_of_srun() else None


def cluster_environment() -> ClusterEnvironment | None:
    """The Trainer's plugin. It is None, which leaves the choice to Lightning, only under mpirun or jsrun.

    Left to itself, Lightning takes any process in a SLURM job for a rank. And where mpi4py is installed it
    starts MPI to look for other ranks, which can abort a process that has none.
    """
    leaves_the_choice = "SLURM_NTASKS" not in os.environ and any(name in os.environ for name in _MPI_RANKS)
    return launcher_environment() or (None if leaves_the_choice else LightningEnvironment())


def launched_layout() -> tuple[int, int] | None:
    """(nodes, processes per node), where torchrun or srun has started the ranks."""
    environment = launcher_environment()
    if environment is None:
        return None
    if isinstance(environment, TorchElasticEnvironment):
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return environment.world_size() // per_node, per_node
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return nodes, environment.world_size() // nodes


def _is_rank_of_srun() -> bool:
    """A batch script has SLURM's rank variables too, but not those of a step."""
    return (
        int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
        and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")  # Lightning's way to opt out.
        and not _has_an_agent_of_its_own()
    )


def _has_an_agent_of_its_own() -> bool:
    """Under `srun wandb agent` each task has its own trial. If an agent calls srun, they share one."""
    if "WANDB_SWEEP_ID" not in os.environ:
        return False
    with suppress(KeyError, OSError):
        given_by_srun = Path("/proc", os.environ["SLURM_TASK_PID"], "environ").read_bytes().split(b"\0")
        return f"WANDB_RUN_ID={os.environ['WANDB_RUN_ID']}".encode() not in given_by_srun
    return True


class _SrunEnvironment(SLURMEnvironment):
    """Goes by the step that srun has started, which may be only a part of the job."""

    def __init__(self) -> None:
        # Lightning's own constructor refuses `srun --ntasks`, and its requeueing saves in mid-epoch, from
        # where no run resumes exactly.
        self.auto_requeue, self.requeue_signal = False, getattr(signal, "SIGUSR1", None)

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        """Steps that share a node get different ports, or their ranks would join each other."""
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        return int(os.environ.get("MASTER_PORT", 15000 + (job + 101 * step) % 10000))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`check_launch` has compared these with the step. Lightning would compare them with the job."""


def check_launch(trainer: Trainer) -> None:
    """Refuse a Trainer that doesn't fit the processes that were launched."""
    if spawns_its_processes(trainer):
        raise InputError(
            "trainer.strategy: use ddp, not its spawn or fork forms. A notebook can't start ddp, so there"
            " use one device, or run `gcu-zoo fit` or a script."
        )
    if not (layout := launched_layout()):
        return
    nodes, per_node = layout
    # SLURM writes equal counts as "4(x2)", and unequal ones as "5,3".
    if "," in (counts := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")) and nodes > 1:
        raise InputError(f"the nodes run unequal numbers of tasks ({counts}). Give srun --ntasks-per-node.")
    if layout != (trainer.num_nodes, trainer.num_devices):
        raise InputError(
            f"{per_node} processes were launched on each of {nodes} nodes, but trainer.devices is"
            f" {trainer.num_devices}. Leave it as auto."
        )


def require_other_nodes(trainer: Trainer) -> None:
    """Refuse to wait for nodes on which nothing was started. Nodes started by hand share an address."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    by_lightning = isinstance(environment, LightningEnvironment)
    if trainer.num_nodes > 1 and by_lightning and not {"MASTER_ADDR", "MASTER_PORT"} & set(os.environ):
        raise InputError(
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing starts the other nodes."
            " Launch with srun or torchrun."
        )


def is_child_rank(trainer: Trainer) -> bool:
    """Whether Lightning's launcher started this process. It kills rank 0 if such a one exits non-zero."""
    return trainer.local_rank > 0 and launched_layout() is None


def kill_child_ranks(trainer: Trainer) -> None:
    children = getattr(trainer.strategy.launcher, "procs", [])
    while children:
        children.pop().kill()  # It is first taken off the list that the launcher watches.


@contextmanager
def ranks_fail_together(trainer: Trainer) -> Iterator[None]:
    """Leave no rank waiting for one that has failed, and no traceback on those that lost a peer."""
    try:
        yield
    except Exception as error:
        kill_child_ranks(trainer)
        if trainer.world_size > 1 and re.search("Connection (closed|reset) by peer", str(error)):
            raise ConnectionError(f"rank {trainer.global_rank} stops, because another rank has.") from error
        raise


class _TimmSyncBatchNorm(LayerSync):
    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # In eval mode a SyncBatchNorm is an ordinary one.


def keep_activations_in_sync_batchnorm(trainer: Trainer) -> None:
    """Lightning's conversion, and its reversal, drop the activation inside timm's `BatchNormAct2d`."""
    if syncs_batch_norm(trainer):
        set_layer_sync(trainer, _TimmSyncBatchNorm())
