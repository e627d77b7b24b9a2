"""`model.ema`, and the recipe with every part on."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from PIL import Image
from tiny_runs import TINY, checkpoint_of, printed, result_of, rows_of, same_weights

from gcu_zoo import Classifier, ImageData, load_pretrained

RECIPE = "--model.ema=0.9", "--data.mixup=0.2", "--data.cutmix=1", "--data.auto_augment=trivial"
SHORT = [*TINY, "--trainer.limit_train_batches=5"]
RESNET = "--model.arch=resnet20", "--model.schedule=constant"


def trainer_with(*callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {"max_epochs": 2, "limit_train_batches": 8, "limit_val_batches": 1, "accelerator": "cpu"}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **limits | arguments)


def small(ema):
    torch.manual_seed(0)
    return Classifier("resnet20", arch_args={"width": 0.25}, ema=ema), ImageData(image_size=8, batch_size=8)


def floats_of(model):
    return {key: value.clone() for key, value in model.state_dict().items() if value.is_floating_point()}


class History(Callback):
    def __init__(self):
        self.states = {}

    def on_train_start(self, trainer, model):
        self.states[0] = floats_of(model)

    def on_train_batch_end(self, trainer, model, *_):
        self.states.setdefault(trainer.global_step, floats_of(model))


@pytest.mark.slow
def test_it_is_the_average_over_the_optimisers_steps_and_leaves_training_alone(tmp_path):
    history, shape = History(), {"accumulate_grad_batches": 2, "val_check_interval": 3}
    trainer_with(history, **shape).fit(*small(0))
    averages = [history.states[0]]
    for step in range(1, 9):
        decay = min(0.3, step / (step + 9))
        averages.append(
            {k: decay * v + (1 - decay) * history.states[step][k] for k, v in averages[-1].items()}
        )
    model, data = small(0.3)
    trainer_with(ModelCheckpoint(tmp_path, "middle", every_n_train_steps=5), **shape).fit(model, data)
    torch.testing.assert_close(floats_of(model), averages[8])
    torch.testing.assert_close(
        floats_of(Classifier.load_from_checkpoint(tmp_path / "middle.ckpt")), averages[5]
    )


@pytest.mark.slow
def test_lightnings_rate_finder_leaves_nothing_in_the_average(tmp_path):
    model, data = small(0.9)
    before, trainer, history = floats_of(model), trainer_with(default_root_dir=tmp_path), History()
    Tuner(trainer).lr_find(model, datamodule=data, num_training=5, update_attr=False)
    model.hparams["lr"] = 1e-12
    trainer_with(history, max_epochs=1).fit(model, data)
    for state in history.states[1], floats_of(model):
        torch.testing.assert_close(state["network.head.weight"], before["network.head.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32", "bf16-true"])
def test_the_average_is_scored_and_kept_and_the_run_resumes_exactly(cli, tmp_path, precision):
    flags = *SHORT, *RESNET, *RECIPE, f"--trainer.precision={precision}"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert cli("fit", *flags, "--run_dir", whole).code == 0
    assert cli("fit", *flags, "--trainer.max_epochs=1", "--run_dir", parts).code == 0
    assert cli("fit", "--ckpt_path", parts, "--trainer.max_epochs=2").code == 0
    assert same_weights(whole, parts)
    assert rows_of(whole)[-1] == rows_of(parts)[-1]
    assert printed(cli("test", "--ckpt_path", whole), "test/loss") == pytest.approx(
        result_of(whole)["loss"], abs=1e-5
    )
    saved, kept = checkpoint_of(whole)["gcu_zoo"]["ema"], load_pretrained(whole).head.weight
    torch.testing.assert_close(kept, saved["average"]["head.weight"], atol=0, rtol=0.005)
    assert not torch.equal(kept, saved["trained"]["head.weight"].float())
    setting = result_of(whole)["setting"]
    assert (setting["model.ema"], setting["data.auto_augment"]) == (0.9, "trivial_augment")


@pytest.mark.slow
def test_two_processes_train_as_one_and_resume_exactly(cli, cli_process, tmp_path):
    (tmp_path / "plain.py").write_text(  # with no dropout, whose masks depend on the rank
        "import gcu_zoo\nfrom torch import nn\n"
        "gcu_zoo.register_model('plain', lambda num_classes, width: nn.Sequential("
        "nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, num_classes)))"
    )
    flags = *SHORT, *RECIPE, "--import=plain.py", "--model.arch=plain", "--model.schedule=constant"
    flags += ("--model.optimizer=sgd", "--model.lr=0.1")
    assert cli("fit", *flags, "--run_dir=one").code == 0
    halves = *flags, "--trainer.devices=2", "--data.batch_size=32", "--run_dir=two", "--resume=true"
    for epochs in 1, 2:
        outcome = cli_process("fit", *halves, f"--trainer.max_epochs={epochs}")
        assert outcome.code == 0, outcome.err
    one, two = (checkpoint_of(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(one["state_dict"], two["state_dict"])
    torch.testing.assert_close(one["gcu_zoo"]["ema"], two["gcu_zoo"]["ema"])
    sheets = [np.array(Image.open(tmp_path / name / "mistakes.png")) for name in ("one", "two")]
    assert (sheets[0] != sheets[1]).mean() < 0.001  # A percentage may round the other way.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.ema=1"], "below 1"),
        (
            [
                "--model.ema=0.9",
                "--trainer.callbacks+=StochasticWeightAveraging",
                "--trainer.callbacks.swa_lrs=1",
            ],
            "both",
        ),
    ],
)
def test_refusals(cli, flags, cause):
    outcome = cli("fit", *TINY, *flags)
    assert outcome.code == 2
    assert "model.ema" in outcome.err
    assert cause in outcome.err
