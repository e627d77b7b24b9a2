from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from gcu_zoo.report.paper_tables import PAPER_TABLES, recipe_of
from gcu_zoo.runs.setting import CONV, DENSE
from gcu_zoo.shipped_configs import shipped_configs
from gcu_zoo.sweep.planning import plan_sweep
from gcu_zoo.sweep.sweep_file import read_sweep
from gcu_zoo.training.preflight import check_settings

# Each sweep's settings, its seeds, the classes of its data, and flags that keep the check small and offline.
SWEEPS = {
    "activations": (3, range(3), 0, []),
    "learning_rates": (15, range(3), 0, []),
    "transfer": (3, range(3), 2, ["--model.pretrained=false"]),
    "paper_table2": (6, range(5), 10, []),
    "paper_table3": (6, range(5), 100, []),
    "paper_table4": (7, range(5), 10, ["--model.arch_args.width=0.1"]),
    "paper_gradients": (3, range(1), 10, []),
    "paper_width": (6, range(5), 10, []),
    "narrow_rates": (10, range(1), 10, []),
    "narrow_best_rates": (3, range(1, 6), 10, []),  # Seed 0 chose its rates.
    "why": (18, range(3), 0, []),
    "why_narrow_rates": (12, range(1), 10, []),
    "why_narrow": (4, range(1, 4), 10, []),
    "table4_rates": (23, range(1), 10, []),
    "table4_reduced": (7, range(3), 10, []),
    "zoo_vgg16": (8, range(1), 10, ["--data.image_size=32"]),
    "zoo_resnet20": (12, range(1), 10, []),
    "zoo_resnet20_muon": (4, range(1), 10, []),
}


def class_folders(root, classes):
    pixels = np.random.default_rng(0)
    for split in "train", "test":
        for index in range(classes):
            (folder := root / split / f"class{index:03}").mkdir(parents=True)
            for name in "0.png", "1.png":
                Image.fromarray(pixels.integers(0, 255, (32, 32, 3), dtype=np.uint8)).save(folder / name)
    return [f"--data.root={root}"]


def test_no_shipped_sweep_goes_unchecked():
    assert {Path(name).name for name in shipped_configs() if name.startswith("sweeps/")} == set(SWEEPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_settings(name, tmp_path):
    settings, seeds, classes, flags = SWEEPS[name]
    file = shipped_configs()[f"sweeps/{name}"]
    flags = flags + (class_folders(tmp_path / "data", classes) if classes else [])
    trials = plan_sweep(file, flags, tmp_path / "out", jobs=1).trials
    assert [trial.seed for trial in trials] == [seed for seed in seeds for _ in range(settings)]
    assert len({trial.folder for trial in trials}) == len(trials)
    first = [trial.setting for trial in trials[:settings]]

    sweep = read_sweep(file, flags)
    as_an_agent = create_sweep_command_args({"args": {k: {"value": v} for k, v in sweep.points[-1].items()}})
    record = check_settings([*sweep.words, *as_an_agent["args"]]).record
    assert (record["setting"], record["seed"]) == (trials[-1].setting, trials[-1].seed)

    if name.startswith("paper_table"):
        table = PAPER_TABLES[int(name[-1]) - 2]
        assert [(setting[CONV], setting[DENSE]) for setting in first] == list(table.rows)
        assert {recipe_of(setting | {"model.arch_args.width": None}) for setting in first} == {
            recipe_of(table.recipe)
        }
    elif name == "paper_width":
        assert [setting.get("model.arch_args.width") for setting in first[::2]] == [0.25, 0.5, None]
        assert recipe_of(first[-1]) == recipe_of(PAPER_TABLES[0].recipe)
    elif name == "paper_gradients":
        assert [setting[CONV] for setting in first] == ["relu", "leaky_relu", "gcu"]
        assert {recipe_of(setting) for setting in first} == {recipe_of(PAPER_TABLES[0].recipe)}
    elif name == "transfer":
        swaps = [(setting[CONV], setting["model.sites"]) for setting in first]
        assert swaps == [("native", None), ("gcu", ["layer4.*"]), ("gcu", None)]
    elif name in ("learning_rates", "narrow_rates", "narrow_best_rates"):
        assert first[0]["data.val_fraction"]  # or --select would refuse its runs
