import csv
import json

import pytest
import torch
from image_folders import write_classes, write_splits
from lightning.pytorch import Trainer
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from tiny_runs import TINY, checkpoint_of, column_of, files_of, printed, result_of, same_weights

import gcu_zoo

OWN_CODE = """
import torch
from torch import nn
import gcu_zoo

class Wave(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.frequency = nn.Parameter(torch.full((1, 1), start))
    def forward(self, x):
        return x * torch.cos(self.frequency * x)

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.act, self.head = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(400, num_classes)
    def forward(self, x):
        return self.head(self.act(self.conv(x)).view(len(x), -1))  # fails in channels-last

gcu_zoo.register_activation("wave", Wave)
gcu_zoo.register_model("net", lambda num_classes, width: Net(num_classes))
"""


@pytest.mark.slow
def test_fit_leaves_a_complete_run_folder(cli, tmp_path):
    outcome = cli("fit", *TINY, "--trainer.enable_progress_bar=true")
    [run] = (tmp_path / "runs").iterdir()
    result = result_of(run)
    assert outcome.code == 0
    assert "Epoch 1: 100%" in outcome.out
    assert f"test accuracy {result['accuracy']:.2%}" in outcome.out
    assert outcome.out.endswith(f"Files: {run}\n")
    names = {path.name for path in run.rglob("*")}
    assert names >= {"config.yaml", "last.ckpt", "grad_rms.png", "confusion_matrix.png", "act1_epoch001.png"}
    assert (result["status"], result["split"], result["epochs"], result["format"]) == (
        "finished",
        "test",
        2,
        1,
    )
    assert len(column_of(run, "val/acc")) == len(column_of(run, "train/loss")) == 2
    assert column_of(run, "test/acc") == [result["accuracy"]]
    assert str(tmp_path) not in json.dumps(result)


@pytest.mark.slow
def test_the_figures_are_those_of_the_saved_model(cli, tmp_path):
    cli("fit", *TINY, "--run_dir", "run", "--model.label_smoothing", 0.2)
    model = gcu_zoo.Classifier.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt").eval()
    images, labels = gcu_zoo.ImageData("digits", image_size=12).sample_batch("test", 10**6)
    logits = model(images).detach()
    expected = {
        "samples": len(labels),
        "accuracy": (logits.argmax(1) == labels).float().mean().item(),
        "top5_accuracy": top_k_accuracy_score(labels, logits, k=5),
        "balanced_accuracy": balanced_accuracy_score(labels, logits.argmax(1)),
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
    }
    assert {key: result_of(tmp_path / "run")[key] for key in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_saved_config_repeats_the_run_and_another_seed_does_not(cli, tmp_path):
    cli("fit", *TINY, "--run_dir", "a")
    cli("fit", "--config", "a/config.yaml", "--run_dir", "b")
    cli("fit", "--config", "a/config.yaml", "--run_dir", "c", "--seed_everything", 1)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert not same_weights(tmp_path / "a", tmp_path / "c")
    assert result_of(tmp_path / "a")["setting"] == result_of(tmp_path / "c")["setting"]


@pytest.mark.slow
def test_a_run_folder_is_never_overwritten(cli, tmp_path):
    cli("fit", *TINY, "--run_dir", "run")
    before = files_of(tmp_path / "run")
    again = cli("fit", *TINY, "--run_dir", "run")
    other = cli("fit", *TINY, "--run_dir", "run", "--resume", "true", "--model.lr", 0.5)
    assert (again.code, other.code) == (2, 2)
    assert "already holds a run" in again.err
    assert "model.lr was 0.002, now 0.5" in other.err
    assert files_of(tmp_path / "run") == before


@pytest.mark.slow
def test_validate_and_test_need_only_the_checkpoint(cli, tmp_path, monkeypatch):
    write_splits(tmp_path / "pets", train=6, val=2, test=3)
    cli(
        "fit", *TINY, "--data.dataset=folder", "--data.root=pets", "--data.val_fraction=null", "--run_dir=run"
    )
    before, result = files_of(tmp_path / "run"), result_of(tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    tested = cli("test", "--ckpt_path", "checkpoints/last.ckpt")
    validated = cli("validate", "--ckpt_path", "checkpoints/last.ckpt")
    assert printed(tested, "test/loss") == pytest.approx(result["loss"], abs=1e-5)
    assert printed(validated, "val/loss") == pytest.approx(result["val_loss"], abs=1e-5)
    assert files_of(tmp_path / "run") == before


@pytest.mark.slow
def test_a_flag_beats_the_checkpoint(cli, tmp_path):
    cli("fit", *TINY, "--run_dir", "run")
    as_trained = cli("test", "--ckpt_path", "run")
    with pytest.warns(UserWarning, match="trained with other activations"):
        replaced = cli("test", "--ckpt_path", "run", "--model.conv_activation", "sigmoid")
    assert printed(replaced, "test/loss") != printed(as_trained, "test/loss")
    write_splits(tmp_path / "pets", train=6, test=2)
    other_classes = cli("test", "--ckpt_path", "run", "--data.dataset=folder", "--data.root=pets")
    assert other_classes.code == 2
    assert "['cat', 'dog', 'owl']" in other_classes.err


@pytest.mark.slow
def test_a_checkpoint_imports_nothing(cli, tmp_path, monkeypatch):
    cli("fit", *TINY, "--run_dir", "run")
    (tmp_path / "named_module.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint, named = checkpoint_of(tmp_path / "run"), {"class_path": "named_module.Thing"}
    checkpoint["gcu_zoo"]["config"]["trainer"]["callbacks"] = [named]
    torch.save(checkpoint, "callback.ckpt")
    checkpoint["gcu_zoo"]["config"]["model"]["arch_args"] = {"width": named}
    torch.save(checkpoint, "nested.ckpt")
    assert cli("fit", "--ckpt_path", "callback.ckpt", "--trainer.max_epochs", 3).code == 0
    assert "names a class" in cli("test", "--ckpt_path", "nested.ckpt").err
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_nan_loss_stops_the_run(cli, tmp_path):
    outcome = cli("fit", *TINY, "--run_dir=run", "--model.optimizer=sgd", "--model.lr=1e12")
    result = result_of(tmp_path / "run")
    assert (outcome.code, result["status"], result["accuracy"], result["epochs"]) == (3, "diverged", None, 1)
    assert "training diverged" in outcome.err
    assert cli("fit", "--run_dir=run", "--resume=true").code == 3


@pytest.mark.slow
def test_fit_warns_of_exploding_gradients_only_where_they_explode(cli, recwarn):
    flags = "--model.arch=resnet20", "--model.arch_args=null", "--trainer.max_steps=1"
    cli("fit", *TINY, *flags)
    assert not [warning for warning in recwarn if "gradients" in str(warning.message)]
    with pytest.warns(UserWarning, match="gradients explode"):
        cli("fit", *TINY, *flags, "--model.norm_scale=1")


@pytest.mark.slow
def test_a_users_own_network_and_activation_train(cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    flags = "--model.arch=net", "--model.conv_activation=Wave", "--model.activation_args.start=0.5"
    assert "--import" in cli("fit", *TINY, *flags).err
    assert cli("fit", *TINY, *flags, "--import", "own.py", "--run_dir=run").code == 0
    frequency = checkpoint_of(tmp_path / "run")["state_dict"]["network.act.frequency"].item()
    assert frequency != 0.5
    assert frequency == pytest.approx(0.5, abs=0.1)
    assert result_of(tmp_path / "run")["setting"]["code"]


@pytest.mark.slow
def test_class_weights_move_the_predictions(cli, tmp_path):
    cli("fit", *TINY, "--run_dir=run", "--model.class_weights={3: 1000}")
    with (tmp_path / "run/confusion_matrix.csv").open() as file:
        assert sum(int(row["3"]) for row in csv.DictReader(file)) > 300


def test_balanced_weights_give_each_class_the_same_total(tmp_path):
    write_classes(tmp_path / "train", 9, ["cat"])
    write_classes(tmp_path / "train", 3, ["dog"])
    write_classes(tmp_path / "val", 1, ["cat", "dog"])
    model = gcu_zoo.Classifier(num_classes=2, class_weights="Balanced")
    model.prepare_fit(gcu_zoo.ImageData("folder", str(tmp_path)), [])
    assert (model.loss_weights * torch.tensor([9, 3])).tolist() == pytest.approx([6, 6])


@pytest.mark.slow
def test_class_names_stay_text(cli, tmp_path):
    write_splits(tmp_path / "odd", ("=1+1", "$\\frac{$"), train=5, val=1)
    assert cli("fit", *TINY, "--data.dataset=folder", "--data.root=odd", "--run_dir=run").code == 0
    assert "'=1+1" in (tmp_path / "run/confusion_matrix.csv").read_text()


@pytest.mark.slow
def test_an_epoch_is_never_chosen_on_the_test_split(cli, tmp_path):
    early = "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/loss"
    never_better = (
        "--trainer.callbacks.patience=1",
        "--trainer.callbacks.min_delta=9",
        "--trainer.max_epochs=5",
    )
    assert "on the test split" in cli("fit", *TINY, *early, "--data.val_fraction=null").err
    assert cli("fit", *TINY, *early, *never_better, "--run_dir=run").code == 0
    assert result_of(tmp_path / "run")["epochs"] == 2
    (tmp_path / "run/result.json").unlink()  # as after a kill during the last evaluation
    assert cli("fit", "--ckpt_path=run").code == 0
    assert result_of(tmp_path / "run")["epochs"] == 2


@pytest.mark.slow
def test_weights_start_a_run_and_get_a_new_head_for_new_classes(cli, tmp_path):
    assert cli("fit", *TINY, "--run_dir=first", "--publish_to=published").code == 0
    scored = cli("test", "--model.weights=published", "--trainer.precision=32")
    assert printed(scored, "test/loss") == pytest.approx(result_of(tmp_path / "first")["loss"], abs=1e-5)

    write_splits(tmp_path / "pets", train=4, val=1)
    pets = "--data.dataset=folder", "--data.root=pets", "--trainer.max_epochs=1", "--model.lr=1e-9"
    with pytest.warns(UserWarning, match="head is new"):
        assert cli("fit", "--model.weights=published", *pets, "--run_dir=second").code == 0
    first, second = (checkpoint_of(tmp_path / name)["state_dict"] for name in ("first", "second"))
    torch.testing.assert_close(second["network.conv3.weight"], first["network.conv3.weight"])
    assert len(second["network.head.bias"]) == 3
    assert result_of(tmp_path / "second")["conv_activation"] == "gcu"
    (tmp_path / "published").rename(tmp_path / "gone")
    assert cli("fit", "--ckpt_path=second", "--trainer.max_epochs=2").code == 0
    assert result_of(tmp_path / "second")["epochs"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("trained_with", "factor"), [("gcu", 1), ("relu", 0.25)])
def test_norm_scale_applies_only_to_weights_whose_activations_are_replaced(
    cli, tmp_path, trained_with, factor
):
    flags = "--model.arch=resnet20", "--model.arch_args=null", "--trainer.max_steps=1", "--run_dir=run"
    cli("fit", *TINY, *flags, "--model.conv_activation", trained_with)
    trained = checkpoint_of(tmp_path / "run")["state_dict"]
    plain = {"conv_activation": "gcu", "norm_scale": 0.25, "match": False}
    model = gcu_zoo.Classifier("resnet20", weights=tmp_path / "run", **plain)
    key = next(key for key, value in trained.items() if value.ndim == 1 and key.endswith("weight"))
    torch.testing.assert_close(model.state_dict()[key], trained[key] * factor)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--trainer.precision=bf16-mixed", "--trainer.check_val_every_n_epoch=5"])
def test_lightnings_options_still_give_a_result(cli, tmp_path, flag):
    assert cli("fit", *TINY, flag, "--trainer.limit_train_batches=2", "--run_dir=run").code == 0
    assert 2 < result_of(tmp_path / "run")["val_loss"] < 2.5


def test_a_fast_dev_run_writes_nothing(cli, tmp_path):
    assert cli("fit", *TINY, "--trainer.fast_dev_run=true").code == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_checkpoint_from_the_python_classes_works_with_the_commands(cli, tmp_path):
    data = gcu_zoo.ImageData("folder", write_splits(tmp_path / "pets", train=4, test=2), image_size=12)
    model = gcu_zoo.Classifier(conv_activation="gcu", classes=data.classes, image_size=data.image_size)
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.save_checkpoint("own.ckpt")
    [scores] = trainer.test(model, data)
    tested = cli("test", "--ckpt_path=own.ckpt", "--trainer.precision=32", "--trainer.accelerator=cpu")
    assert printed(tested, "test/loss") == pytest.approx(scores["test/loss"], abs=1e-5)
    assert cli("fit", "--ckpt_path=own.ckpt", "--trainer.max_epochs=2", "--run_dir=run").code == 0
    assert result_of(tmp_path / "run")["setting"]["continued_from"] == "epoch 0 with unknown settings"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_fit_on_a_gpu(cli, tmp_path, precision):
    flags = "--trainer.accelerator=auto", f"--trainer.precision={precision}", "--run_dir=run"
    assert cli("fit", *TINY, *flags).code == 0
    result = result_of(tmp_path / "run")
    assert result["hardware"] == torch.cuda.get_device_name(0)
    assert result["train_seconds"] > 0
    assert result["accuracy"] > 2 * result["chance_accuracy"]


@pytest.mark.slow
def test_a_profiler_prints_its_report(cli_process):
    outcome = cli_process("fit", *TINY, "--trainer.limit_train_batches=1", "--trainer.profiler=simple")
    assert "GradientRMS.on_before_optimizer_step" in outcome.out + outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["64", "bf16-true"])
def test_true_precisions_keep_the_loss_in_fp32(cli, precision):
    flags = f"--trainer.precision={precision}", "--trainer.limit_train_batches=1"
    assert cli("fit", *TINY, *flags, "--model.class_weights=balanced", "--run_dir=run").code == 0
    one, many = (cli("test", "--ckpt_path=run", f"--data.batch_size={size}") for size in (1, 400))
    assert printed(one, "test/loss") == pytest.approx(printed(many, "test/loss"), rel=2e-3)
