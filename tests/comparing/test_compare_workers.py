"""`compare` in other processes: joblib's own workers, a Dask cluster, and W&B's."""

import json
import os
import subprocess
import sys
import threading

import joblib
import pytest
import torch
from wandb_mock import WandbMock

from gcu_zoo import InputError, compare
from gcu_zoo.report import writing

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch, gcu_zoo

FATAL_SEED = int(sys.argv[1])

@gcu_zoo.register_activation("mine")
def mine(x):
    return x + 5

def train(trial):
    if (trial.activation, trial.seed) == ("relu", FATAL_SEED) and not os.path.exists("mended"):
        os._exit(1)
    (trial.folder / "pid").write_text(str(os.getpid()))
    return {"score": gcu_zoo.create_activation(trial.activation)(torch.rand(()))}

def tuned(out, jobs):
    def fit(trial):
        return {"mse": (trial.label == "relu") + 1 + torch.rand(()) / 100, "val_mse": trial.params["lr"]}
    search = {"tune": {"lr": (0.1, 1)}, "tries": 2, "select": "val_mse", "seeds": "auto"}
    report = gcu_zoo.compare(fit, ["relu", "gcu"], out=out, metric="mse", jobs=jobs, **search)
    assert report.rows[1]["verdict"] == "better"
    return str(report)

def go(out, jobs):
    return gcu_zoo.compare(train, ["relu", "mine"], out=out, metric="score", mode="max", seeds=3, jobs=jobs)
"""


def run_script(folder, ending, *args, env=None):
    (folder / "script.py").write_text(SCRIPT + ending)
    command = [sys.executable, "script.py", *args]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_trial_that_kills_its_worker_costs_only_itself(tmp_path):
    ending = """
print(go("out", 2))
assert not {"lightning", "wandb"} & set(sys.modules)
"""
    printed = run_script(tmp_path, ending, "2")
    assert "Runs: 6. Finished: 5. Diverged: 0. Failed or unfinished: 1." in printed
    assert "it took its worker with it" in printed


def test_a_dask_cluster_gives_the_figures_of_one_process_and_survives_a_crash(tmp_path):
    ending = """
if __name__ == "__main__":
    import dask, joblib, pathlib
    from distributed import Client, LocalCluster

    dask.config.set({"distributed.scheduler.allowed-failures": 0})  # Each further try costs an import.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        assert tuned("tuned", -1) == tuned("tuned_alone", 1)
        print(go("spread", -1))
    assert os.getpid() not in {int(file.read_text()) for file in pathlib.Path("spread").glob("*/pid")}
    pathlib.Path("mended").touch()
    assert str(go("spread", 1)) == str(go("alone", 1))
"""
    printed = run_script(tmp_path, ending, "0")  # the first, so that others are queued behind it
    assert "Runs: 6. Finished: 5." in printed and "KilledWorker" in printed and "To run: 1." in printed


def test_trials_log_to_wandb(tmp_path, monkeypatch):
    ending = """
def logging(trial):
    trial.log(10, {"loss": torch.tensor(0.5)})
    return {"score": 1 / trial.seed}

gcu_zoo.report.writing.section_plots = lambda _: []
gcu_zoo.compare(logging, ["gcu"], out="out", metric="score", mode="max", seeds=2, grid={"lr": [0.1]})
"""
    with WandbMock() as server:
        run_script(
            tmp_path, f"\nimport gcu_zoo.report.writing{ending}", "-1", env=server.environment(tmp_path)
        )
    failed, finished = server.runs.values()
    assert (failed.exit_code, finished.exit_code) == (1, 0)
    assert [(row["step"], row["loss"]) for row in finished.history] == [(10, 0.5)]
    assert {"activation": "gcu", "seed": 1, "params.lr": 0.1}.items() <= finished.config.items()


@pytest.mark.parametrize("backend", ["threading", "one that returns only at the end"])
def test_a_worker_without_the_callers_disk_sends_its_files_back(tmp_path, monkeypatch, backend):
    class Blocking(joblib.parallel.ThreadingBackend):
        supports_retrieve_callback = False

    def train(trial):
        assert tmp_path / "out" not in trial.folder.parents
        (trial.folder / "pictures").mkdir()
        (trial.folder / "pictures/last.txt").write_text(trial.label)
        trial.log(1, {"loss": 1})
        return {"score": 1 / trial.seed}

    # The marker that tells a worker that the disk is shared never appears.
    monkeypatch.setattr("pathlib.Path.touch", lambda *_: None)
    monkeypatch.setattr(writing, "section_plots", lambda *_: [])
    with joblib.parallel_config(backend=backend if backend == "threading" else Blocking()):
        report = compare(
            train, ["relu", "gcu"], out=tmp_path / "out", metric="score", mode="max", seeds=3, jobs=2
        )
    assert report.tally == "Runs: 6. Finished: 4. Diverged: 0. Failed or unfinished: 2."
    (folder,) = (tmp_path / "out").glob("gcu_seed2_*")
    assert (folder / "pictures/last.txt").read_text() == "gcu" and (folder / "metrics.csv").exists()
    assert json.loads((folder / "result.json").read_text())["metrics"] == {"score": 0.5}


def test_what_cannot_be_sent_to_a_worker_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="can't be sent to a worker"):
        compare(lambda trial: lock.locked(), ["relu"], out=tmp_path, metric="score", mode="max", jobs=2)


# As with CUDA, every later call of the process fails too.
STICKY = """
def sticky(trial):
    if (trial.activation, trial.seed) in [("relu", 0), ("mine", 1)]:
        torch.is_broken = True
    if hasattr(torch, "is_broken"):
        raise RuntimeError("CUDA error: device-side assert triggered")
    return train(trial)

print(gcu_zoo.compare(sticky, ["relu", "mine"], out="out", metric="score", mode="max", seeds=3, jobs={}))
"""


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_cuda_error_costs_only_its_own_trial(tmp_path, jobs):
    printed = run_script(tmp_path, STICKY.format(jobs), "-1")
    assert "Runs: 6. Finished: 4. Diverged: 0. Failed or unfinished: 2." in printed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_real_device_side_assert_costs_only_its_own_trial(tmp_path, jobs):
    ending = f"""
TABLE = torch.arange(4.0, device="cuda")

def on_the_gpu(trial):
    score = TABLE[trial.seed].item()
    if (trial.activation, trial.seed) in [("relu", 0), ("mine", 1)]:
        picked = TABLE[torch.tensor([99], device="cuda")]
        return picked.item() if trial.seed else score  # The first returns before CUDA has told of it.
    return score

report = gcu_zoo.compare(
    on_the_gpu, ["relu", "mine"], out="out", metric="score", mode="max", seeds=3, jobs={jobs}
)
print(report, sorted(row["score_mean"] for row in report.rows))
"""
    printed = run_script(tmp_path, ending, "-1")
    assert "Finished: 4. Diverged: 0. Failed or unfinished: 2." in printed and "[1.0, 1.5]" in printed
