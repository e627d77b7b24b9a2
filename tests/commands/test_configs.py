"""Every shipped config, through the real command."""

import pytest
from image_folders import write_splits
from tiny_runs import result_of

from gcu_zoo.shipped_configs import shipped_configs

TRAINING_CONFIGS = [name for name in shipped_configs() if not name.startswith("sweeps/")]
# No data set or backbone is downloaded, and the images are small.
SMALL = {
    "paper/cifar10": (10, [], 1_250_858),
    "paper/cifar100": (100, [], 1_297_028),
    "paper/imagenette": (10, ["--data.image_size=32"], 33_638_218),
    "paper/imagenette_reduced": (10, [], 531_634),
    "transfer": (
        3,
        ["--data.image_size=64", "--model.pretrained=false", "--model.freeze_epochs=0"],
        11_178_051,
    ),
    "ddp": (10, [], 269_722),
    **{name: (10, [], 269_722) for name in TRAINING_CONFIGS if name.startswith("zoo/resnet20_")},
    **{name: (10, [], 2_297_710) for name in TRAINING_CONFIGS if name.startswith("zoo/vgg16_")},
}
# These need their original's weights, so tests/zoo runs them on a tiny one.
DISTILLATIONS = [name for name in TRAINING_CONFIGS if name.endswith("_in1k")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in TRAINING_CONFIGS if name not in ("quickstart", *DISTILLATIONS)]
)
def test_a_shipped_config_trains(cli, cli_process, tmp_path, name):
    classes, flags, parameters = SMALL[name]
    write_splits(tmp_path / "data", [f"class{n}" for n in range(classes)], train=6, test=1)
    short = "--trainer.max_epochs=1", "--trainer.limit_train_batches=1", "--data.batch_size=8"
    run = cli_process if name == "ddp" else cli
    outcome = run("fit", "--config", name, "--data.root=data", *short, *flags, "--run_dir=run")
    assert outcome.code == 0, outcome.err
    result = result_of(tmp_path / "run")
    assert (result["conv_activation"], result["parameters"], result["samples"]) == (
        "relu" if "relu" in name else "gcu",
        parameters,
        classes,
    )


@pytest.mark.slow
def test_the_quickstart_reaches_95_percent(cli, tmp_path):
    assert cli("fit", "--config", "quickstart", "--run_dir=run").code == 0
    assert result_of(tmp_path / "run")["accuracy"] >= 0.95


def test_list_and_config(cli):
    assert set(TRAINING_CONFIGS) < {line.split()[0] for line in cli("list", "configs").out.splitlines()}
    assert cli("config", "paper/cifar10").out == shipped_configs()["paper/cifar10"].read_text()
    assert {"gcu", "dsu", "relu"} < set(cli("list", "activations").out.split())
    assert {"compact_cnn", "timm/resnet18"} < set(cli("list", "models").out.split())
    assert "Did you mean paper/cifar10" in cli("config", "paper/cifar1").err
