"""Runs that earlier releases made with `--import`, whose digests of the code were other ones.

Each sample has `fit --import mine.py --config tiny.yaml` with ReLU and with `wave`, less the pictures. In
that of version 0.2, the network takes its width from net.json, and `watched` is a run with a callback.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from tiny_runs import result_of

from gcu_zoo import user_code
from gcu_zoo.activations import registry
from gcu_zoo.models import registry as models
from gcu_zoo.runs.stored import read_run

FLAGS = "--import", "mine.py", "--config", "tiny.yaml"
pytestmark = pytest.mark.slow


only_0_2 = pytest.mark.parametrize("released_runs", ["0_2"], indirect=True)


@pytest.fixture(autouse=True, params=["0_1", "0_2"])
def released_runs(request, tmp_path):
    sample = request.config.rootpath / f"tests/samples/imported_code_{request.param}"
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.py.txt").rename(tmp_path / "mine.py")  # under this name, no formatter touches it
    (tmp_path / "sweep.yaml").write_text(
        "method: grid\nparameters: {model.conv_activation: {values: [relu, wave]}}"
    )


def edit(old, new):
    """Edit the file, and forget that it was imported."""
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
    user_code._imported.clear()
    registry._ACTIVATIONS.pop("wave", None)
    models._MODELS.pop("net", None)


def statuses(cli, *flags):
    done = cli("sweep", "sweep.yaml", "--out=out", "--dry_run", *FLAGS, *flags)
    return [line.split() for line in done.out.splitlines() if line.startswith(("finished", "waiting"))]


def test_they_count_as_done_and_resume_while_the_file_is_unchanged(cli):
    assert statuses(cli) == [["finished", "out/relu"], ["finished", "out/wave"]]
    stored = result_of(Path("out/wave"))
    Path("out/wave/result.json").unlink()
    assert statuses(cli)[1] == ["waiting", "out/wave"]
    assert cli("fit", *FLAGS, "--model.conv_activation=wave", "--run_dir=out/wave", "--resume=true").code == 0
    assert statuses(cli)[1] == ["finished", "out/wave"]

    assert cli("fit", "--import=mine.py", "--ckpt_path=out/wave", "--trainer.max_epochs=2").code == 0
    longer = result_of(Path("out/wave"))
    assert longer["epochs"] == 2 and "continued_from" not in longer["setting"]
    assert longer["setting"]["code"] == stored["setting"]["code"]


def test_they_pool_with_new_runs(cli):
    assert (
        cli("fit", *FLAGS, "--model.conv_activation=wave", "--seed_everything=1", "--run_dir=out/new").code
        == 0
    )
    report = cli("report", "out")
    with Path("out/summary.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 2
    assert "no baseline" not in report.out and "Finished: 3" in report.out


def test_they_do_not_stand_for_a_changed_formula(cli):
    edit("x.sin()", "x.cos()")
    assert statuses(cli)[1][0] == "waiting"
    done = cli("fit", "--import=mine.py", "--ckpt_path=out/wave", "--trainer.max_epochs=2")
    assert done.code == 2 and "Give --import" in done.err


@only_0_2
def test_a_new_run_outlasts_other_edits_but_not_one_to_its_formula(cli):
    shutil.rmtree("out")
    for name in "relu", "wave":
        assert cli("fit", *FLAGS, f"--model.conv_activation={name}", f"--run_dir=out/{name}").code == 0
    edit("class Wave", "class Unused:\n    pass\n\n\nclass Wave")
    assert [status for status, _ in statuses(cli)] == ["finished", "finished"]
    edit("x.sin()", "x.cos()")
    assert [status for status, _ in statuses(cli)] == ["finished", "waiting"]
    done = cli("fit", "--import=mine.py", "--ckpt_path=out/wave", "--trainer.max_epochs=2")
    assert done.code == 2 and "activation_code was" in done.err


@only_0_2
def test_a_file_that_the_network_reads_is_part_of_it(cli):
    new = "fit", *FLAGS, "--model.conv_activation=relu", "--seed_everything=1", "--resume=true"
    assert cli(*new, "--run_dir=out/narrow").code == 0
    assert statuses(cli, "--seeds=2")[2] == ["finished", "out/narrow"]
    Path("net.json").write_text('{"width": 2, "dropout": 0.5}')
    assert "code was" in cli(*new, "--run_dir=out/narrow").err
    Path("net.json").write_text('{"width": 64}')
    assert {status for status, _ in statuses(cli, "--seeds=2")} == {"waiting"}
    assert cli(*new, "--run_dir=out/wide").code == cli("report", "out").code == 0
    with Path("out/summary.csv").open() as file:
        assert sorted(row["n"] for row in csv.DictReader(file)) == ["1", "1", "2"]


@only_0_2
def test_a_callback_that_was_left_out_of_a_setting_is_put_back(cli):
    assert read_run(Path("watched")).setting["trainer.callbacks"] == ["QuietMonitor()"]
    again = cli(
        "fit", "--import=mine.py", "--config=watched/config.yaml", "--run_dir=watched", "--resume=true"
    )
    assert "already ended" in again.out


@only_0_2
def test_an_ended_run_from_a_scripts_code_is_refused_in_plain_words_and_may_be_extended(cli):
    for file in Path("out/wave").glob("*.json"):  # A script's run has no digest of imported files.
        file.write_text(json.dumps(json.loads(file.read_text()) | {"user_code": {"files": None}}))
    exec(Path("mine.py").read_text(), {"__name__": "__main__"})
    again = "fit", "--config=tiny.yaml", "--model.conv_activation=wave", "--run_dir=out/wave", "--resume=true"
    assert "with code from the calling script" in cli(*again).err
    assert cli(*again, "--trainer.max_epochs=2").code == 0
