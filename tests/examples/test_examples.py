import csv
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from gcu_zoo import load_report

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        (summary,) = tmp_path.rglob("summary.csv")
        assert list(summary.parent.glob("report_*.pdf"))
        return list(csv.DictReader(summary.read_text().splitlines()))

    return run


def test_the_photo_is_fitted_at_each_activations_best_try(example):
    rows = example("fit_a_photo.py", "--steps", "30", "--tries", "4", "--max_seeds", "3")
    pairs = {(row["activation"], row["baseline"]) for row in rows}
    assert {("gcu", "relu"), ("gcu", "sin"), ("monotone_gcu", "relu")} <= pairs
    # The photo's mean colour scores about 10 dB.
    assert all(row["n"] == "3" and float(row["psnr_mean"]) > 12 for row in rows)


def test_the_photos_kept_trials_give_the_verdicts_in_the_docs(tmp_path):
    report = load_report(shutil.copytree(EXAMPLES.parent / "docs/results/photo", tmp_path / "photo"))
    page = (EXAMPLES.parent / "docs/results/why.md").read_text(encoding="utf-8")
    for row in (row for row in report.rows if row["verdict"] != "baseline"):
        ends = (row[f"difference{end}"] for end in ("", "_low", "_high"))
        assert "{}: {:+.2f} ({:+.2f} to {:+.2f})".format(row["verdict"], *ends) in page.replace("−", "-")


def test_the_equation_is_solved_by_each_activation(example):
    rows = example("pinn.py", "--steps", "100", "--tries", "4", "--seeds", "3")
    assert {("gcu", "tanh"), ("gcu", "sin")} <= {(row["activation"], row["baseline"]) for row in rows}
    # A network that gives 0 everywhere has an error of 1.
    assert all(row["n"] == "3" for row in rows) and min(float(row["rel_l2_mean"]) for row in rows) < 0.5


def test_a_users_lightning_module_learns_the_table_and_its_callbacks_log(example):
    relu, gcu = example("tabular_lightning.py", "--epochs", "5", "--seeds", "2")
    assert gcu["baseline"] == "relu" and gcu["mse_mean"] != relu["mse_mean"]
    # The training rows' mean scores about 1.
    assert all(float(row["mse_mean"]) < 0.9 and float(row["grad_rms_mean"]) > 0 for row in (relu, gcu))
