"""`fit`, the learning-rate finder and `predict` keep each tensor on the device that it belongs on."""

import pytest
import torch
from image_folders import write_splits
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import SingleDeviceStrategy
from second_device import on_second_device

import gcu_zoo
from gcu_zoo.zoo.prediction import find_images, predict

pytestmark = pytest.mark.slow

NETWORK = {"arch": "resnet20", "arch_args": {"width": 0.125}}


class AnyAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """The strategy names the device."""


def on(device):
    strategy = {"class_path": "SingleDeviceStrategy", "init_args": {"device": str(device)}}
    return {"accelerator": {"class_path": f"{__name__}.AnyAccelerator"}, "strategy": strategy}


@pytest.mark.parametrize("as_default", [False, True])
@on_second_device
def test_fit_converts_and_fine_tunes_as_on_the_cpu(device, tmp_path, as_default):
    root = write_splits(tmp_path / "pets", size=(8, 8), train=24, val=2, test=2)
    data = {"dataset": "folder", "root": root, "image_size": 8, "batch_size": 24, "mixup": 0.2}
    trainer = {"max_epochs": 2, "precision": 32, "logger": False, "accelerator": "cpu"}
    gcu_zoo.fit({"model": NETWORK, "data": data, "trainer": trainer, "run_dir": tmp_path / "base"})
    model = {"weights": tmp_path / "base", "conv_activation": "gcu", "sites": "-2:", "ema": 0.9}
    model |= {"class_weights": "balanced", "label_smoothing": 0.1, "freeze": "bn1", "freeze_epochs": 1}
    config = {"model": model | {"optimizer": "sgd"}, "data": data, "trainer": trainer}
    here = gcu_zoo.fit(config | {"run_dir": tmp_path / "here"})
    torch.set_default_device(device if as_default else None)
    there = gcu_zoo.fit(config | {"trainer": trainer | on(device), "run_dir": tmp_path / "there"})
    assert there["hardware"] != here["hardware"]
    assert there["loss"] == pytest.approx(here["loss"], rel=0.02)
    assert (tmp_path / "there/mistakes.png").exists() and there["warnings"] == here["warnings"]
    assert next(gcu_zoo.load_pretrained(tmp_path / "there").parameters()).device.type == "cpu"


@on_second_device
def test_a_fit_follows_the_learning_rate_finder(device, tmp_path):
    data = gcu_zoo.ImageData("digits", image_size=8)
    model = gcu_zoo.Classifier("timm/test_resnet", image_size=8, class_weights="balanced", optimizer="sgd")
    trainer = Trainer(
        accelerator=AnyAccelerator(),
        strategy=SingleDeviceStrategy(device),
        callbacks=[LearningRateFinder(num_training_steps=3, update_attr=False)],
        default_root_dir=tmp_path,
        max_steps=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    assert trainer.global_step == 2 and model.normalisation != ([0] * 3, [1] * 3)


@pytest.mark.parametrize("as_default", [False, True])
@on_second_device
def test_predict_answers_as_on_the_cpu(device, tmp_path, as_default):
    files, _ = find_images([write_splits(tmp_path, test=1)])

    def answers(device):
        model = gcu_zoo.load_pretrained("resnet20.gcu_cifar10")
        return dict(each.top[0] for each in predict(model, files, 1, 2, device))

    here = answers(torch.device("cpu"))
    torch.set_default_device(device if as_default else None)
    assert answers(device) == pytest.approx(here, abs=0.01)
