"""`gcu-zoo suite`, through the command."""

import csv
import json
import re
import shutil
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from gcu_zoo.report.ranking import TaskScores
from gcu_zoo.suite import results
from gcu_zoo.suite.results import RIVALS, references
from gcu_zoo.suite.task import SHIPPED, find_tasks

ROOT = Path(__file__).parents[2]
TASK = '''
"""Fit <a> wave."""
import torch
from torch import nn

import gcu_zoo

COMPARE = {"metric": "mse", "select": "val_mse", "tune": {"lr": (0.03, 0.3)}, "tries": 3, "seeds": 4}
STEPS = 60


def train(trial):
    x = torch.linspace(-3, 3, 50)[:, None]
    model = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=x)
    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"])
    for _ in range(STEPS):
        optimizer.zero_grad()
        (error := (model(x) - x.cos()).square().mean()).backward()
        optimizer.step()
    torch.save(model(x).detach(), trial.folder / "picture.pt")
    return {"mse": error, "val_mse": error}


def draw(axes, picture):
    """The curve."""
    axes.plot(picture)
'''
MINE = """
import torch
from gcu_zoo import register_activation

register_activation("my_tanh", lambda x: torch.tanh(x))
register_activation("my_gcu", lambda x: x * torch.cos(x))
register_activation("not_a_number", lambda x: x * float("nan"))
register_activation("broken", lambda x: x[:, :2] if x.dim() == 2 else x)
register_activation("snake", lambda x: x.abs())
"""


@pytest.fixture
def suite(cli, tmp_path):
    (tmp_path / "wave.py").write_text(TASK)
    (tmp_path / "mine.py").write_text(MINE)
    return lambda *args: cli("suite", "--out", "out", "--import", "mine.py", "--jobs", 1, *args)


@pytest.fixture
def shipped_wave(suite, tmp_path, monkeypatch):
    """The small task, with references for two rivals."""
    monkeypatch.setattr(results, "REFERENCES", tmp_path / "references")
    monkeypatch.setattr(results, "RIVALS", rivals := {name: RIVALS[name] for name in ("tanh", "identity")})
    (task,) = find_tasks([str(tmp_path / "wave.py")])
    results.write_references(task, results.train(task, rivals, tmp_path / "measured", 1))
    return lambda *args: suite("--tasks", "wave.py", "--rivals", "tanh,identity", *args)


def ranking(folder="out"):
    with Path(folder, "ranking.csv").open(encoding="utf-8") as file:
        return {row["activation"]: row for row in csv.DictReader(file)}


def trained(folder="out/wave"):
    return {path.parent.name.partition("_lr")[0] for path in Path(folder).glob("*/result.json")}


@pytest.mark.parametrize("task", find_tasks(SHIPPED), ids=SHIPPED)
def test_a_shipped_task_has_current_references_that_tell_activations_apart(task):
    entries = references(task).entries
    assert entries.keys() == RIVALS.keys(), f"run scripts/rebuild_references.py {task.name}"
    scores = TaskScores(task.name, task.arguments["metric"], task.mode, entries)
    best = max(entries, key=lambda label: fmean(scores.merits[label]))
    assert len(scores.standing(best, list(entries)).behind) >= len(entries) / 2
    # Only two activations continue the series, so no more than two can be asked to beat the identity.
    assert len(scores.standing("identity", list(entries)).ahead) >= 2
    assert scores.metric_name != "accuracy" or scores.typical(best) < 98


@pytest.mark.slow
@pytest.mark.parametrize("task", find_tasks(SHIPPED), ids=SHIPPED)
def test_a_shipped_task_gives_its_references_figure_here(task, tmp_path):
    entry = references(task).entries["gelu"]
    torch.manual_seed(0)
    figures = task.module.train(SimpleNamespace(activation="gelu", params=entry.point, folder=tmp_path))
    low, high = min(entry.finished), max(entry.finished)
    assert 2 * low - high <= figures[task.arguments["metric"]].item() <= 2 * high - low
    assert figures[task.arguments["select"]] != figures[task.arguments["metric"]]
    assert (tmp_path / "picture.pt").exists() == hasattr(task.module, "draw")


@pytest.mark.slow
def test_with_no_activation_it_reports_the_references_and_the_docs_have_that_grid(cli):
    outcome = cli("suite", "--out", "out")
    assert outcome.code == 0 and not list(Path("out").rglob("result.json"))
    rows = ranking()
    assert rows.keys() == RIVALS.keys() and fmean(
        float(r["mean_rank"]) for r in rows.values()
    ) == pytest.approx(7.5)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 2 + 4 and page.count('class="shaded"') == 14 * 9
    assert r"\includegraphics" in Path("out/report.tex").read_text(encoding="utf-8")
    grid = re.search(
        r"\| Activation \| Mean rank.*?\n\n", Path("out/report.md").read_text("utf-8"), re.DOTALL
    )[0]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for line in grid.strip().splitlines()[2:]:
        assert line.rsplit(" | ", 1)[0] in readme  # The cost is this machine's.
    figures = re.search(
        r"\| Activation \| photo: .*?\n\n", Path("out/report.md").read_text("utf-8"), re.DOTALL
    )
    assert figures[0] in (ROOT / "docs/results/suite.md").read_text(encoding="utf-8")

    before = Path("out/ranking.csv").read_bytes()
    assert cli("report", "out").code == 0 and Path("out/ranking.csv").read_bytes() == before
    assert "takes no options" in cli("report", "out", "--baseline", "gcu").err


@pytest.mark.slow
def test_gcu_as_a_formula_ties_with_the_references_and_alone_is_trained(suite):
    outcome = suite("my_gcu", "--tasks", "table", "--jobs", 2)
    assert outcome.code == 0 and "don't apply" not in outcome.err and " left" in outcome.err
    assert trained("out/table") == {"my_gcu"}
    line = re.search(r"my\\?_gcu: rmse.*", Path("out/report.md").read_text(encoding="utf-8"))[0]
    assert re.search(r"ties with [^;]*(?<![a-z_])gcu", line)
    rows = ranking()
    assert float(rows["my_gcu"]["mean_rank"]) == pytest.approx(float(rows["gcu"]["mean_rank"]), abs=0.9)


@pytest.mark.slow
def test_your_own_task_trains_its_rivals_too_and_resumes(suite):
    arguments = "my_tanh", "--tasks", "wave.py", "--rivals", "TANH,identity"
    outcome = suite(*arguments)
    assert outcome.code == 0 and "my_tanh ties for first on wave" in outcome.out
    assert trained() == {"my_tanh", "tanh", "identity"}
    rows = ranking()
    assert [rows[name]["mean_rank"] for name in ("my_tanh", "tanh", "identity")] == ["1.5", "1.5", "3.0"]
    assert "Fit &lt;a&gt; wave." in Path("out/report.html").read_text(encoding="utf-8")

    first, *others = sorted(Path("out/wave").glob("*/result.json"))
    first.unlink()
    times = [path.stat().st_mtime_ns for path in others]
    assert suite(*arguments).code == 0
    assert first.exists() and [path.stat().st_mtime_ns for path in others] == times


@pytest.mark.slow
def test_references_serve_only_the_code_that_they_were_measured_on(shipped_wave, tmp_path):
    assert shipped_wave("my_tanh").code == 0 and trained() == {"my_tanh"}
    for name, text, expected in (
        ("reworded", TASK.replace("The curve", "It").replace("STEPS = 60", "\nSTEPS = 60  # few"), {"tanh"}),
        ("edited", TASK.replace("STEPS = 60", "STEPS = 61"), set()),
    ):
        (file := tmp_path / name / "wave.py").parent.mkdir()
        file.write_bytes(text.replace("\n", "\r\n").encode())
        assert references(find_tasks([str(file)])[0]).entries.keys() - {"identity"} == expected


@pytest.mark.slow
def test_references_that_this_machine_cannot_repeat_are_named_and_can_be_retrained(shipped_wave, tmp_path):
    assert "don't apply" not in shipped_wave("my_tanh").err
    stored = json.loads((file := tmp_path / "references/wave.json").read_text())
    stored["entries"]["tanh"]["values"] = [value / 1000 for value in stored["entries"]["tanh"]["values"]]
    file.write_text(json.dumps(stored))
    assert "of wave don't apply on this machine" in shipped_wave("my_tanh").err
    assert "--retrain" in Path("out/report.html").read_text(encoding="utf-8")
    assert "don't apply" not in shipped_wave("my_tanh", "--retrain").err
    assert ranking()["tanh"]["mean_rank"] == "1.5"


@pytest.mark.slow
def test_one_that_diverges_comes_last_and_one_that_raises_is_not_ranked(suite, tmp_path):
    assert suite("not_a_number", "--tasks", "wave.py", "--rivals", "identity").code == 0
    assert ranking()["not_a_number"]["mean_rank"] == "2.0"
    (tmp_path / "picky.py").write_text(TASK.replace("    x = ", "    assert trial.label != 'elu'\n    x = "))
    outcome = suite("elu", "--tasks", "wave.py,picky.py", "--rivals", "identity")
    assert outcome.code == 1 and "picky has no result for elu: AssertionError" in outcome.err
    assert ranking()["elu"]["mean_rank"] == "" and ranking()["elu"]["wave_mse"]


@pytest.mark.slow
def test_your_own_snake_is_trained_and_kept_apart_from_the_shipped_one(suite, tmp_path):
    assert suite("snake", "--tasks", "parity", "--jobs", 2).code == 0
    rows = ranking()
    assert rows["snake (yours)"]["parity_accuracy"] != rows["snake"]["parity_accuracy"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["gcuu"], "Did you mean gcu"),
        (["native"], "is no activation"),
        (["broken"], "a small MLP can't train with broken"),
        (["--tasks", "fotos"], "A task of your own is a .py file"),
        (["--tasks", "absent.py"], "absent.py"),
        (["--tasks", "mine.py"], "is no task"),
        (["--tasks", "my task.py"], "rename"),
        (["--tasks", "photo,photo.py"], "two tasks are named photo"),
        (["--tasks", "untuned.py"], "lacks 'tune'"),
        (["--jobs", "0"], "--jobs must be"),
        (["--out", "mine.py"], "is a file"),
        (["--out", "."], "suite.json of yours"),
    ],
)
def test_bad_input_is_refused_before_any_training(suite, args, words):
    shutil.copy("wave.py", "photo.py")
    Path("untuned.py").write_text(TASK.replace('"tune"', '"grid"'))
    Path("suite.json").write_text("{}")
    outcome = suite(*args)
    assert outcome.code == 2 and words in outcome.err
    assert not Path("out").exists() and Path("suite.json").read_text() == "{}"
