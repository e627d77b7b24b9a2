"""Conversion, distillation and fine-tuning, through `convert` and `fit`."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from image_folders import write_classes, write_splits
from tiny_runs import TINY, result_of, same_weights

import gcu_zoo
from gcu_zoo import ImageData, load_pretrained
from gcu_zoo.activations import registry

pytestmark = pytest.mark.slow

QUIET = {"trainer.enable_progress_bar": False, "trainer.precision": 32, "feature_maps.every_n_epochs": 0}
FLAGS = [f"--{key}={value}" for key, value in QUIET.items()]
FEW_STEPS = ["--trainer.limit_train_batches=3", *FLAGS]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A published ResNet with ReLU that reads digits."""
    folder = tmp_path_factory.mktemp("trained")
    small = {"model.arch": "resnet20", "model.arch_args.width": 0.25, "data.image_size": 8, "model.lr": 0.02}
    run = {"model.conv_activation": "relu", "trainer.max_epochs": 3, "run_dir": folder / "run"}
    gcu_zoo.fit("quickstart", QUIET | small | run | {"publish_to": folder / "relu"})
    return folder / "relu"


@torch.no_grad()
def agreement(source, other):
    images = ImageData("digits", image_size=8).sample_batch("test", 400)[0]
    first, second = (load_pretrained(name)(images).argmax(1) for name in (source, other))
    return float((first == second).float().mean())


def test_convert_publishes_a_model_that_agrees_exports_and_compiles(cli, tmp_path, trained):
    outcome = cli("convert", trained, "--data.dataset", "digits", "--out", "gcu", "--fp16")
    assert outcome.code == 0, outcome.err
    assert outcome.out.count("matched gcu") == 19 and "refitted" in outcome.out
    assert agreement(trained, "gcu") > 0.93
    card, config = (tmp_path / "gcu/README.md").read_text(), (tmp_path / "gcu/config.json").read_text()
    assert "matched gcu" in card and "converted" in card and str(trained) not in card + config
    assert f"{json.loads(config)['metrics']['agreement']:.1%}" in outcome.out
    assert "already has a model" in cli("convert", trained, "--data.dataset=digits", "--out=gcu").err
    assert cli("export", "gcu", "--out", "gcu.onnx").code == 0
    model, images = load_pretrained("gcu"), torch.rand(3, 3, 8, 8)
    constants = model.stem_act.matched_constants
    assert not torch.equal(constants, constants.half().float())
    torch.testing.assert_close(
        torch.compile(model, backend="aot_eager", fullgraph=True)(images), model(images), atol=1e-3, rtol=1e-3
    )


def test_a_distillation_on_unlabelled_photos_resumes_without_its_source(cli, tmp_path, trained):
    shutil.copytree(trained, "source")
    write_classes(tmp_path / "photos", 40, ["any"])
    command = "convert", "source", "--data.root=photos", "--sites", "-3:", "--epochs=2", *FLAGS
    whole = cli(*command, "--out=whole", "--run_dir=unbroken")
    assert whole.code == 0, whole.err
    assert "agreement with the original" in whole.out
    assert load_pretrained("whole").classes == list("0123456789")
    metrics = json.loads((tmp_path / "whole/config.json").read_text())["metrics"]
    assert metrics.keys() == {"split", "samples", "agreement"} and metrics["samples"] > 30

    with patch("gcu_zoo.training.loggers.MetricsCSV.write", side_effect=SystemExit(9)):
        assert cli(*command, "--out=broken", "--run_dir=run").code == 9
    shutil.rmtree("source")
    assert cli("fit", "--ckpt_path=run").code == 0
    assert same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_fit_trains_on_from_a_conversion_that_is_poor_or_has_few_images(cli, tmp_path, trained, recwarn):
    flags = f"--model.weights={trained}", "--model.match=true", "--model.sites=-1", "--trainer.max_epochs=1"
    write_splits(tmp_path / "pets", train=3, test=1)
    few = "--model.conv_activation=gcu", "--data.dataset=folder", "--data.root=pets"
    outcome = cli("fit", *flags, *few, *FEW_STEPS, "--run_dir=few")
    assert outcome.code == 0, outcome.err
    assert "too few to tell" in outcome.out and "agreement" not in outcome.out
    with patch.dict(registry._ACTIVATIONS):
        gcu_zoo.register_activation("flat", lambda z: 0 * z)
        assert cli("fit", *flags, "--model.conv_activation=flat", *FEW_STEPS, "--run_dir=poor").code == 0
    assert any("lost much of the pretraining" in str(warning.message) for warning in recwarn)


def test_a_built_in_never_stands_in_for_the_authors_activation_of_its_name(cli, tmp_path, trained):
    flags = "--data.dataset=digits", "--trainer.limit_train_batches=1", *FLAGS
    assert cli("fit", *TINY, *flags, "--model.conv_activation=sin", "--run_dir=built_in").code == 0
    with patch.dict(registry._ACTIVATIONS):
        gcu_zoo.register_activation("sin", lambda z: torch.sin(3 * z))
        own = "--model.conv_activation=sin", "--run_dir=run", "--publish_to=published"
        assert cli("fit", *TINY, *flags, *own).code == 0
        assert cli("convert", trained, "--activation=sin", "--out=converted", *flags).code == 0
        shutil.copy(tmp_path / "run/checkpoints/last.ckpt", tmp_path)
        sources = "run", "last.ckpt", "published", "converted"
        assert all(load_pretrained(source).classes for source in sources)
    assert load_pretrained("built_in").classes
    for source in sources:
        with pytest.raises(gcu_zoo.InputError, match="own sin"):
            load_pretrained(source)


def test_two_ranks_convert_freeze_and_distil_as_one_run(cli_process, tmp_path, trained):
    flags = (
        "--data.dataset=digits",
        "--trainer.devices=2",
        "--trainer.limit_train_batches=3",
        "--model.freeze_epochs=1",
    )
    outcome = cli_process("convert", trained, "--out=gcu", "--epochs=2", "--run_dir=run", *flags, *FLAGS)
    assert outcome.code == 0, outcome.err
    assert outcome.out.count("refitted") == outcome.out.count("Published") == 1
    assert result_of(tmp_path / "run")["processes"] == 2
    assert agreement(trained, tmp_path / "gcu") > 0.9


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--out=out"], "needs data.root"),
        (["--out=out", "--data.root=pets", "--data.dataset=folder"], "set data.dataset to unlabelled"),
        (["--out=out", "--data.root=pets", "--activation=native"], "nothing to convert"),
        (["--out=out", "--data.root=pets", "--sites=layer9"], "layer9"),
        (["--out=out", "--data.root=pets"], "too few inputs"),
        (["--out=out", "--data.root=pets", "--epochs=1"], "too few inputs"),
        (["--out=out", "--data.dataset=digits", "--sites=-1", "--max_error=1e-9"], "raise --max_error"),
        (
            ["--out=out", "--data.dataset=digits", "--sites=-1", "--epochs=1", "--model.lr=0.5", *FEW_STEPS],
            "too far",
        ),
    ],
)
def test_convert_refuses_what_it_cannot_do(cli, tmp_path, trained, words, named):
    write_splits(tmp_path / "pets", train=3, test=1)
    outcome = cli("convert", trained, *words)
    assert outcome.code == 2 and named in outcome.err
    assert not (tmp_path / "out").exists()


def test_distil_needs_an_original_and_unlabelled_data_needs_distil(cli, tmp_path):
    write_classes(tmp_path / "photos", 5, ["any"])
    assert "needs trained weights" in cli("fit", *TINY, "--model.distil=true").err
    assert "only model.distil" in cli("fit", "--data.dataset=unlabelled", "--data.root=photos").err
