"""Training does what the config says: matching, freezing and class weights, and what stored runs meant."""

import shutil

import pytest
import torch
from image_folders import write_classes
from tiny_runs import TINY, checkpoint_of, column_of, result_of
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import gcu_zoo
from gcu_zoo import Classifier, InputError, load_pretrained
from gcu_zoo.training.freezing import freeze_parameters, frozen_norms
from gcu_zoo.training.loss import summed_loss
from gcu_zoo.training.preflight import check_settings

QUIET = {"trainer.enable_progress_bar": False, "trainer.precision": 32, "feature_maps.every_n_epochs": 0}
FLAGS = [f"--{key}={value}" for key, value in QUIET.items()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A ResNet with its own ReLU that reads digits."""
    run = tmp_path_factory.mktemp("trained") / "run"
    small = {"model.arch": "resnet20", "model.arch_args.width": 0.25, "data.image_size": 8, "model.lr": 0.02}
    gcu_zoo.fit(
        "quickstart", QUIET | small | {"model.conv_activation": None, "trainer.max_epochs": 3, "run_dir": run}
    )
    return run


def setting_of(*flags):
    return check_settings([*FLAGS, *flags]).record["setting"]


@pytest.mark.slow
def test_trained_weights_keep_what_they_learnt_under_another_activation(cli, tmp_path, trained):
    flags = "--model.conv_activation=gcu", "--model.lr=1e-9", "--model.freeze_norm_statistics=true"
    outcome = cli(
        "fit", f"--model.weights={trained}", *flags, "--trainer.max_steps=1", *FLAGS, "--run_dir=run"
    )
    assert outcome.code == 0, outcome.err
    result = result_of(tmp_path / "run")
    assert result["accuracy"] > result_of(trained)["accuracy"] - 0.05 > 0.8
    assert result["matched"] and not result["warnings"]
    assert "\n  match: true\n" in (tmp_path / "run/config.yaml").read_text()
    assert "original" not in checkpoint_of(tmp_path / "run")["gcu_zoo"]


@pytest.mark.slow
def test_only_another_activation_is_matched(trained):
    weights = f"--model.weights={trained}"
    assert "model.match" not in setting_of(weights) | setting_of(weights, "--model.conv_activation=relu")
    with pytest.warns(UserWarning, match="lose their accuracy"):
        assert "model.match" not in setting_of(weights, "--model.conv_activation=gcu", "--model.match=false")
    small = {"arch_args": {"width": 0.25}, "conv_activation": "gcu", "weights": trained}
    assert Classifier("resnet20", **small).original
    with pytest.raises(InputError, match="norm_scale.*model.match"):
        Classifier("resnet20", **small, norm_scale=0.5)
    with pytest.raises(InputError, match="Name the activation.*model.match"):
        setting_of("--model.weights=compact_cnn.gcu_cifar10", "--model.conv_activation=native")


@pytest.mark.slow
def test_the_head_trains_first_and_the_backbone_then_more_slowly(cli, tmp_path, trained):
    rates = "--model.lr=0.01", "--model.backbone_lr_scale=0.1", "--model.freeze_norm_statistics=true"
    steps = "--model.freeze_epochs=1", "--trainer.max_epochs=2", "--trainer.limit_train_batches=1"
    saving = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.save_top_k=-1"
    saving += "--trainer.callbacks.dirpath=epochs", "--trainer.callbacks.filename='{epoch}'"
    assert (
        cli("fit", f"--model.weights={trained}", *rates, *steps, *saving, *FLAGS, "--run_dir=run").code == 0
    )
    start = load_pretrained(trained).state_dict()
    first, second = (
        {
            key: float((value - start[key]).abs().max())
            for key, value in load_pretrained(file).state_dict().items()
        }
        for file in sorted((tmp_path / "epochs").iterdir())
    )
    assert {key for key, step in first.items() if step} == {"head.weight", "head.bias"}
    assert first["head.bias"] == pytest.approx(0.01, rel=0.01)  # Adam's first step is the rate.
    assert second["conv1.weight"] == pytest.approx(0.001, rel=0.01)
    assert second["bn1.running_mean"] == 0
    assert column_of(tmp_path / "run", "lr") == [0.01, 0.01]


@pytest.mark.parametrize(
    ("limit", "enough"),
    [("max_epochs=2", "max_epochs=3"), ("max_steps=10", "max_steps=11")],
)
def test_a_run_in_which_the_backbone_never_trains_is_refused(cli, tmp_path, limit, enough):
    flags = *TINY, "--trainer.max_epochs=9", "--trainer.limit_train_batches=5", "--model.freeze_epochs=2"
    outcome = cli("fit", *flags, f"--trainer.{limit}")
    assert outcome.code == 2 and "model.freeze_epochs" in outcome.err
    assert not list(tmp_path.iterdir())
    assert setting_of(*flags, f"--trainer.{enough}")["model.freeze_epochs"] == 2


@pytest.mark.slow
def test_frozen_layers_never_change_their_outputs(cli, tmp_path, trained):
    flags = f"--model.weights={trained}", "--trainer.limit_train_batches=2", *FLAGS, "--run_dir=run"
    for patterns, cause in ("layr1", "layr1"), ("*", "nothing to train"):
        outcome = cli("fit", *flags, f"--model.freeze={patterns}")
        assert (outcome.code, cause in outcome.err) == (2, True)
    stages = "--model.freeze=Layer1, *.conv2", "--model.freeze_epochs=1", "--trainer.max_epochs=3"
    assert cli("fit", *flags, *stages, "--trainer.val_check_interval=1").code == 0
    before, after = (load_pretrained(source).state_dict() for source in (trained, "run"))
    still = {name for name in before if torch.equal(before[name], after[name])}
    assert still == {name for name in before if name.startswith("layer1.") or ".conv2." in name}
    assert result_of(tmp_path / "run")["setting"]["model.freeze"] == ["Layer1", "*.conv2"]


def test_a_norm_layer_is_frozen_with_all_its_parameters_or_with_its_block():
    tracking = nn.InstanceNorm2d(1, affine=True, track_running_stats=True)
    block = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1, affine=False), tracking)
    network, patterns = nn.ModuleDict({"block": block, "last": nn.BatchNorm2d(1)}), ["block", "*.bias"]
    freeze_parameters(network, patterns)
    assert frozen_norms(network, patterns) == ["block.1", "block.2"]


@pytest.mark.parametrize("share", [1, 0.7])
def test_each_image_is_weighted_by_its_own_class(share):
    logits, weights = (
        torch.randn(5, 3, generator=torch.Generator().manual_seed(0)),
        torch.tensor([1.0, 0, 50]),
    )
    labels, partners = torch.tensor([[0, 1, 2, 2, 0], [2, 2, 0, 1, 0]])
    own, other = (
        (weights[each] * cross_entropy(logits, each, label_smoothing=0.1, reduction="none")).sum()
        for each in (labels, partners)
    )
    targets = labels if share == 1 else share * one_hot(labels) + (1 - share) * one_hot(partners)
    torch.testing.assert_close(
        summed_loss(logits, targets, weights, 0.1, False), share * own + (1 - share) * other
    )


@pytest.mark.slow
def test_balanced_weights_with_smoothing_learn_a_rare_class(cli, tmp_path):
    write_classes(tmp_path / "pets/train", 100, ["cat", "dog"])
    write_classes(tmp_path / "pets/train", 2, ["owl"])
    write_classes(tmp_path / "pets/test", 5)
    flags = (
        *TINY,
        "--data.dataset=folder",
        "--data.root=pets",
        "--data.val_fraction=null",
        "--data.batch_size=16",
    )
    flags += "--trainer.max_epochs=6", "--model.class_weights=balanced", "--model.label_smoothing=0.1"
    assert cli("fit", *flags, "--run_dir=run").code == 0
    assert result_of(tmp_path / "run")["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "former", "changed", "unchanged"),
    [
        ("weighted_smoothing", "true", "--model.class_weights=balanced", "--model.class_weights=null"),
        ("freeze_norm_statistics", "false", "--model.freeze=bn1", "--model.freeze=conv1"),
    ],
)
def test_only_runs_that_now_train_differently_have_a_new_setting(key, former, changed, unchanged):
    flags = *TINY, "--model.arch=resnet20", "--model.label_smoothing=0.1"
    assert f"model.{key}" in setting_of(*flags, changed)
    assert f"model.{key}" not in setting_of(*flags, unchanged) | setting_of(
        *flags, changed, f"--model.{key}={former}"
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--ckpt_path=run", "--resume=true", "--config=first.yaml"])
def test_a_stored_run_goes_on_as_it_was_trained(cli, tmp_path, request, way):
    """The sample has plain GCU on trained weights, frozen layers, and class weights with smoothing."""
    run = shutil.copytree(
        request.config.rootpath / "tests/samples/run_with_former_defaults", tmp_path / "run"
    )
    lines = (run / "config.yaml").read_text().splitlines(keepends=True)
    unset = [line for line in lines if not line.strip().startswith(("match:", "freeze_norm_statistics:"))]
    (tmp_path / "first.yaml").write_text("".join(unset))
    before, flags = result_of(run)["setting"], [way, "--run_dir=run", f"--resume={'ckpt' not in way}"]
    assert "had already ended" in cli("fit", *flags).out
    assert cli("fit", *flags, "--trainer.max_epochs=2").code == 0
    assert result_of(run)["setting"] == before | {"trainer.max_epochs": 2}
    assert column_of(run, "train/loss")[1] == pytest.approx(2.3580, abs=2e-4)  # as version 0.2 gives
