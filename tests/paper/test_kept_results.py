import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tiny_runs import TINY, column_of

from gcu_zoo.report.paper_tables import PAPER_TABLES, recipe_of
from gcu_zoo.zoo import read_weights

ROOT = Path(__file__).parents[2]
KEPT = sorted((ROOT / "docs/results").glob("table?/*/result.json"))


def script(name, *args):
    subprocess.run([sys.executable, ROOT / "scripts" / name, *args], check=True)


@pytest.mark.slow
def test_a_sweep_goes_on_from_kept_results(cli, tmp_path):
    assert cli("fit", *TINY, "--run_dir", "run").code == 0
    script("keep_results.py", "run", "--to", "kept")
    kept = tmp_path / "kept/run"
    assert {file.name for file in kept.iterdir()} == {"metrics.csv", "result.json"}
    assert column_of(kept, "val/loss") == pytest.approx(column_of(tmp_path / "run", "val/loss"), rel=1e-3)

    sweep = {"method": "grid", "command": ["gcu-zoo", "fit", *TINY, "${args}"]}
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep | {"parameters": {"seed_everything": {"value": 0}}}))
    assert cli("sweep", "sweep.yaml", "--out", "kept").code == 0
    assert list(kept.parent.rglob("result.json")) == [kept / "result.json"]
    assert not list(kept.parent.rglob("*.ckpt"))


@pytest.mark.slow
def test_the_papers_page_is_what_the_kept_results_give(tmp_path):
    plots = shutil.ignore_patterns("table*.png", "widths*.png", "best_rates*.png")
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=plots)
    pages = {
        docs / name: (docs / name).read_text(encoding="utf-8")
        for name in ("results/paper.md", "results/why.md")
    }
    for file, page in pages.items():
        emptied, tables = re.subn(r"-->\n\n([|-] .*\n)+", "-->\n", page)
        assert tables >= len(PAPER_TABLES)
        file.write_text(emptied, encoding="utf-8")
    script("update_paper_page.py", "--docs", docs)
    assert {file: file.read_text(encoding="utf-8") for file in pages} == pages
    for image in re.findall(r"\(\.\./(images/.*?)\)", "".join(pages.values())):
        assert (docs / image).exists() and (ROOT / "docs" / image).exists()


@pytest.mark.parametrize("file", KEPT, ids=lambda file: f"{file.parts[-3]}/{file.parts[-2]}")
def test_a_kept_run_followed_the_papers_recipe_in_full(file):
    result = json.loads(file.read_text())
    (table,) = (table for table in PAPER_TABLES if file.parts[-3] == f"table{table.number}")
    assert recipe_of(result["setting"] | {"model.arch_args.width": None}) == recipe_of(table.recipe)
    assert (result["train_samples"], result["samples"]) == table.sizes
    assert len(column_of(file.parent, "val/acc")) == 25


@pytest.mark.parametrize("activation", ["gcu", "relu"])
def test_the_best_rate_was_chosen_inside_the_grid_on_another_seed_and_split(activation):
    tried, kept = (
        {
            file.parent: json.loads(file.read_text())
            for file in ROOT.glob(f"{folder}/{activation}-*/result.json")
        }
        for folder in ("docs/results/narrow_rates", "docs/results/narrow_best_rates")
    )
    scores = {result["lr"]: sum(column_of(run, "val/acc")[-5:]) for run, result in tried.items()}
    best = max(scores, key=scores.get)
    assert min(scores) < best < max(scores)
    assert {(result["seed"], result["split"]) for result in tried.values()} == {(0, "val")}
    sweep = yaml.safe_load((ROOT / "configs/sweeps/narrow_best_rates.yaml").read_text())["parameters"]
    rates = [point["lr"] for point in sweep["model"]["values"] if point["conv_activation"] == activation]
    assert rates[0] == best
    runs = sorted((result["lr"], result["seed"], result["split"]) for result in kept.values())
    assert runs == [(rate, seed, "test") for rate in sorted(rates) for seed in range(1, 6)]


def test_each_row_of_table_4_has_three_seeds_at_its_best_rate_which_is_inside_the_grid():
    rows = {"table4_rates": {}, "table4_reduced": {}}
    for folder, found in rows.items():
        for file in ROOT.glob(f"docs/results/{folder}/*/result.json"):
            result = json.loads(file.read_text())
            assert not result["val_is_test"] and result["samples"] == 3925
            row = result["conv_activation"], result["setting"].get("model.init_scale")
            score = sum(column_of(file.parent, "val/acc")[-5:])
            found.setdefault(row, []).append((score, result["lr"], result["seed"]))
    assert len(rows["table4_rates"]) == 7
    for row, tries in rows["table4_rates"].items():
        best, rates = max(tries)[1], [rate for _, rate, _ in tries]
        assert min(rates) < best < max(rates)
        assert sorted(run[1:] for run in rows["table4_reduced"][row]) == [(best, seed) for seed in range(3)]


@pytest.mark.parametrize("activation", ["gcu", "relu"])
def test_the_shipped_compact_cnns_are_table_2s_seed_0(activation):
    result = json.loads((ROOT / f"docs/results/table2/{activation}_seed0/result.json").read_text())
    shipped = read_weights(f"compact_cnn.{activation}_cifar10")
    assert shipped.recipe["run"]["train_seconds"] == result["train_seconds"]
    assert shipped.metrics["accuracy"] == pytest.approx(result["accuracy"], abs=0.001)
