import json
import shutil
from pathlib import Path

import pytest

from gcu_zoo.zoo import read_weights
from gcu_zoo.zoo.scoring import score

SAMPLE = Path(__file__).parents[1] / "samples/format1"


def test_the_figures_are_those_of_training(run, pets):
    result = json.loads((run / "result.json").read_text())
    figures = score(read_weights(run), run, str(pets))
    assert figures == pytest.approx({key: result[key] for key in figures}, abs=1e-5)
    listed = read_weights(SAMPLE).metrics
    figures = score(read_weights(SAMPLE), SAMPLE, None)
    assert len(figures) == 4 and figures == pytest.approx({key: listed[key] for key in figures}, abs=1e-3)


def test_verify_notices_a_wrong_figure_and_rescore_mends_it(cli, tmp_path):
    config_file = shutil.copytree(SAMPLE, tmp_path / "wrong") / "config.json"
    config = json.loads(config_file.read_text())
    config["metrics"]["accuracy"] += 1 / config["metrics"]["samples"]
    config_file.write_text(json.dumps(config))
    outcome = cli("verify", "wrong", SAMPLE)
    assert outcome.code == 1 and [line.split()[-1] for line in outcome.out.splitlines()] == ["DIFFERS", "ok"]

    assert cli("publish", "wrong", "--to", "right", "--fp16", "--rescore").code == 0
    outcome = cli("verify", "right")
    assert outcome.code == 0 and "listed 96.66%  measured 96.66%" in outcome.out
    assert "with these very weights" in (tmp_path / "right/README.md").read_text()


def test_other_data_is_named_and_nothing_is_published(cli, run, pets, tmp_path):
    fewer = shutil.copytree(pets, tmp_path / "fewer")
    next((fewer / "test/cat").iterdir()).unlink()
    outcome = cli("publish", run, "--to", "out", "--rescore", "--data.root", fewer)
    assert outcome.code == 2 and "scored on 9 test images" in outcome.err and "has 8" in outcome.err
    assert not (tmp_path / "out").exists()
    shutil.copy(next((fewer / "test/dog").iterdir()), fewer / "test/cat/new.png")
    assert "other images" in cli("verify", run, "--data.root", fewer).err
    for split in "train", "test":
        (fewer / split / "cat").rename(fewer / split / "cow")
    outcome = cli("verify", run, "--data.root", fewer)
    assert outcome.code == 2 and "other classes" in outcome.err
