"""The job scripts of docs/manual/cluster.md on a real SLURM, shrunk to two CPU tasks on one node.

As root, after `apt-get install slurm-wlm munge`: GCU_ZOO_TEST_SLURM=1 pytest tests/training/test_slurm.py
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from local_slurm import local_slurm
from tiny_runs import TINY, column_of, result_of
from wandb_mock import ENTITY, WandbMock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("GCU_ZOO_TEST_SLURM"), reason="set GCU_ZOO_TEST_SLURM=1"),
]

FLAGS = ["--config=quickstart", *TINY[2:], "--trainer.limit_train_batches=2", "--trainer.max_epochs=1"]
SWEEP = f"""
program: gcu-zoo
method: grid
command: {["${env}", "gcu-zoo", "fit", *FLAGS, "${args}"]}
parameters:
  model.conv_activation: {{values: [relu, gcu]}}
"""
SHRUNK = {
    r"#SBATCH --gpus.*\n": "",
    r"--nodes=\d+": "--nodes=1",
    r"--cpus-per-task=\d+": "--cpus-per-task=1",
    r"(ntasks-per-node=|devices |jobs )4": r"\g<1>2",
    r"--config ddp": " ".join(FLAGS),
    r" --data.root DATA/cifar10": "",
    r"sweeps/paper_table2": "sweep.yaml",
    r"ENTITY/gcu-zoo/SWEEP_ID": f"--count 1 {ENTITY}/gcu-zoo/sweep1",
}


def job_script(heading):
    page = (Path(__file__).parents[2] / "docs/manual/cluster.md").read_text()
    script = re.search(rf"## SLURM: {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    for large, small in SHRUNK.items():
        script = re.sub(large, small, script)
    return script


@pytest.fixture(scope="module")
def cluster():
    with local_slurm() as variables:
        yield variables


@pytest.fixture
def submit(cluster, tmp_path):
    """Run a job script in tmp_path, and return its output."""
    (tmp_path / "sweep.yaml").write_text(SWEEP)
    os.environ.update(cluster, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def run(script, code=0):
        (tmp_path / "job.sh").write_text(script)
        done = subprocess.run(["sbatch", "--wait", "--output=job.log", "job.sh"], cwd=tmp_path, timeout=900)
        output = (tmp_path / "job.log").read_text()
        assert done.returncode == code, output
        return output

    return run


def assert_one_run_of_two(folder):
    [run] = (folder / "runs").iterdir()
    assert (result_of(run)["processes"], result_of(run)["setting"]["global_batch_size"]) == (2, 128)


def assert_a_run_each(folder):
    runs = [file.parent for file in folder.rglob("result.json")]
    assert sorted(result_of(run)["conv_activation"] for run in runs) == ["gcu", "relu"]
    assert all(result_of(run)["processes"] == len(column_of(run, "val/acc")) == 1 for run in runs)


@pytest.mark.parametrize("heading", ["one run", "one run on one node"])
def test_one_run(submit, tmp_path, heading):
    submit(job_script(heading))
    assert_one_run_of_two(tmp_path)


def test_torchrun_in_a_job(submit, tmp_path):
    torchrun = "python -m torch.distributed.run --standalone --nproc-per-node 2 -m gcu_zoo fit"
    submit(job_script("one run on one node").replace("gcu-zoo fit --trainer.devices 2", torchrun))
    assert_one_run_of_two(tmp_path)


def test_all_ranks_end_by_themselves_if_rank_0_refuses(submit, tmp_path):
    (tmp_path / "metrics.csv").touch()
    script = job_script("one run").replace("--kill-on-bad-exit", "").replace("runs/$SLURM_JOB_ID", ".")
    assert submit(script, code=2).count("already holds a run") == 2


def test_a_sweep(submit, tmp_path):
    submit(job_script("a sweep"))
    assert_a_run_each(tmp_path / "table2")


def test_agents_under_srun_make_a_run_each(submit, tmp_path):
    with WandbMock() as server:
        os.environ.update(server.environment(tmp_path))
        subprocess.run(["wandb", "sweep", "--project=gcu-zoo", "sweep.yaml"], cwd=tmp_path, check=True)
        submit(job_script("a sweep over nodes"))
    assert_a_run_each(tmp_path / "runs")
    for run_id, assigned in server.assigned.items():
        run = server.runs[run_id]
        assert run.config["model.conv_activation"] == assigned["model.conv_activation"]
        assert run.exit_code == 0 and any("val/acc" in row for row in run.history)
