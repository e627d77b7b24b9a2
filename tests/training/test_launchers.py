"""Launches under SLURM's variables. test_slurm.py runs a real SLURM."""

import os
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
from forked_tasks import batch_variables, srun_variables, task_server
from lightning.pytorch.plugins.environments import MPIEnvironment
from tiny_runs import TINY, column_of, files_of, result_of

from gcu_zoo import InputError
from gcu_zoo.training.assembly import quiet_lightning
from gcu_zoo.training.config.parsing import describe_run
from gcu_zoo.training.distributed import launcher_environment
from gcu_zoo.training.trainer import build_trainer

FIT = [
    "fit",
    *TINY,
    "--trainer.limit_train_batches=2",
    "--trainer.max_epochs=1",
    "--feature_maps.every_n_epochs=0",
]
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "x",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "RANK": "1",
    "LOCAL_RANK": "1",
}
AGENT = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}


def trainer_under(variables, *flags):
    os.environ.update(variables)
    with quiet_lightning():
        return build_trainer(describe_run("fit", [*TINY, *flags]))


@pytest.mark.parametrize(("variables", "asked"), [({}, False), ({"OMPI_COMM_WORLD_RANK": "0"}, True)])
def test_mpi_is_started_only_under_mpirun(variables, asked):
    with patch.object(MPIEnvironment, "detect", return_value=False) as detect:
        trainer_under(variables)
    assert detect.called == asked


@pytest.fixture(autouse=True)
def rank_zero_again(monkeypatch):
    from lightning.pytorch.utilities import rank_zero_only

    monkeypatch.setattr(rank_zero_only, "rank", 0)


@pytest.fixture(scope="module")
def run_tasks():
    with task_server() as run:
        yield run


@pytest.mark.parametrize(
    ("variables", "rank", "ranks"),
    [
        pytest.param(srun_variables(4, nodes=2)[3], 3, 4, id="srun"),
        pytest.param(srun_variables(2)[1] | {"SLURM_NNODES": "3"}, 1, 2, id="srun on a part of the job"),
        pytest.param(batch_variables(1) | TORCHRUN, 1, 2, id="torchrun in a batch script"),
        pytest.param(srun_variables(1)[0] | TORCHRUN, 1, 2, id="srun torchrun"),
        pytest.param(srun_variables(2)[1] | AGENT, 0, 1, id="srun wandb agent"),
        pytest.param(srun_variables(2)[1] | AGENT | TORCHRUN, 1, 2, id="an agent calls torchrun"),
        pytest.param(batch_variables(4), 0, 1, id="batch script"),
    ],
)
def test_the_launcher_decides_the_ranks(variables, rank, ranks):
    trainer = trainer_under(variables)
    assert (trainer.global_rank, trainer.world_size) == (rank, ranks)


@pytest.mark.parametrize("variables", [batch_variables(1), batch_variables(2), srun_variables(1)[0]])
def test_without_ranks_from_srun_the_trainer_starts_its_own(variables):
    trainer = trainer_under(variables, "--trainer.devices=2")
    assert trainer.world_size == 2
    assert not trainer.strategy.cluster_environment.creates_processes_externally


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
@pytest.mark.parametrize(("task_variables", "ranks"), [(AGENT, 2), ({}, 1)], ids=["agent srun", "srun agent"])
def test_a_trial_is_shared_only_if_srun_handed_it_to_the_task(task_variables, ranks):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", "echo; read _"], env=task_variables, stdin=pipe, stdout=pipe
    ) as task:
        task.stdout.readline()
        variables = srun_variables(2)[0] | AGENT | {"SLURM_TASK_PID": str(task.pid)}
        assert trainer_under(variables).world_size == ranks


def test_two_steps_of_a_job_meet_at_different_ports():
    os.environ.update(srun_variables(2)[0])
    del os.environ["MASTER_PORT"]
    first = launcher_environment().main_port
    os.environ["SLURM_STEP_ID"] = "1"
    assert launcher_environment().main_port != first


def test_a_layout_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="2 processes were launched on each of 2 nodes"):
        trainer_under(srun_variables(4, nodes=2)[0], "--trainer.devices=1")
    with pytest.raises(InputError, match="unequal numbers of tasks"):
        trainer_under({"SLURM_STEP_TASKS_PER_NODE": "3,1"})


def test_several_nodes_without_a_launcher_are_refused(cli):
    for name in "MASTER_ADDR", "MASTER_PORT":
        os.environ.pop(name, None)
    os.environ.update(batch_variables(2, nodes=2))
    outcome = cli(*FIT, "--trainer.num_nodes=2")
    assert outcome.code == 2 and "nothing starts the other nodes" in outcome.err


@pytest.mark.slow
def test_two_agents_under_srun_make_two_runs(run_tasks, tmp_path):
    commands = [
        (variables | AGENT | {"WANDB_RUN_ID": name}, [*FIT, f"--model.conv_activation={name}"])
        for variables, name in zip(srun_variables(2), ["relu", "gcu"], strict=True)
    ]
    tasks = run_tasks(tmp_path, commands)
    assert [task.code for task in tasks] == [0, 0], tasks
    runs = {result_of(run)["conv_activation"]: run for run in (tmp_path / "runs").iterdir()}
    assert runs.keys() == {"relu", "gcu"}
    for run in runs.values():
        assert result_of(run)["processes"] == len(column_of(run, "val/acc")) == 1


@pytest.mark.slow
def test_srun_makes_one_run_and_all_ranks_end_if_rank_0_refuses(run_tasks, tmp_path):
    def launch():
        return run_tasks(tmp_path, [(variables, [*FIT, "--run_dir=run"]) for variables in srun_variables(2)])

    tasks = launch()
    assert [task.code for task in tasks] == [0, 0], tasks
    assert result_of(tmp_path / "run")["processes"] == 2
    before = files_of(tmp_path / "run")
    for task in launch():
        assert task.code == 2 and "already holds a run" in task.output
    assert files_of(tmp_path / "run") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "variables", "flags", "message"),
    [
        (0, {}, ["--config=missing.yaml"], "missing.yaml"),
        (1, {}, ["--data.dataset=folder", "--data.root=missing"], "missing"),
        (0, {"WANDB_MODE": "online", "NETRC": os.devnull}, [], "you aren't logged in"),
        (1, {}, ["--model.conv_activation=relu"], "model.conv_activation is gcu and relu"),
        (1, {}, ["--seed_everything=1"], "seed_everything is 0 and 1"),
    ],
)
def test_one_ranks_trouble_ends_all(run_tasks, tmp_path, rank, variables, flags, message):
    commands = [(each, FIT) for each in srun_variables(2)]
    commands[rank] = commands[rank][0] | variables, [*FIT, *flags]
    for task in run_tasks(tmp_path, commands):
        assert task.code == 2 and message in task.output and "Traceback" not in task.output, task
    assert not (tmp_path / "runs").exists()


# A mutex that is locked twice waits as a read of the GPU does: in C, where no signal handler runs.
STUCK = """
import ctypes, os, signal, threading
from lightning.pytorch import Callback
from gcu_zoo.training import interrupts

interrupts.GRACE_SECONDS = 0.5

def wait_for_ever():
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

class InAStep(Callback):
    def on_train_batch_end(self, *_):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        wait_for_ever()

class InTeardown(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.strategy.teardown = wait_for_ever
        os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's mutex")
@pytest.mark.parametrize(("where", "number"), [("InAStep", signal.SIGTERM), ("InTeardown", signal.SIGINT)])
def test_a_signal_ends_ranks_that_wait_behind_a_collective(run_tasks, tmp_path, where, number):
    (tmp_path / "stuck.py").write_text(STUCK)
    flags = [*FIT, "--import=stuck.py", f"--trainer.callbacks=stuck.{where}"]
    tasks = run_tasks(tmp_path, [(variables, flags) for variables in srun_variables(2)])
    assert [task.code for task in tasks] == [128 + number] * 2, tasks
    assert [task.output.count("To resume, under the same launcher") for task in tasks] == [1, 0]
