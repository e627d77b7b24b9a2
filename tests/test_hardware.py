import os

import pytest
import torch
from image_folders import picture
from lightning.pytorch.accelerators import MPSAccelerator
from tiny_runs import TINY

from gcu_zoo.hardware import gpu_problem


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_fit_names_a_gpu_that_torch_cannot_use(cli, old_driver, monkeypatch):
    with pytest.warns(UserWarning, match="runs on the CPU, because torch .* Tesla T4"):
        assert cli("fit", *TINY, "--trainer.accelerator=auto", "--trainer.fast_dev_run=true").code == 0
    assert "Older GPUs and drivers" in cli("fit", *TINY, "--trainer.accelerator=gpu").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_problem() is None


@pytest.mark.parametrize(
    ("capability", "usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)]
)
def test_a_build_without_the_gpus_kernels_is_noticed(monkeypatch, capability, usable):
    facts = {"is_available": True, "get_device_capability": capability, "get_device_name": "GPU"}
    for name, value in (
        facts | {"get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_120", "compute_120"]}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert (gpu_problem() is None) == usable


def test_predict_names_a_gpu_that_torch_cannot_use(cli, tmp_path, monkeypatch):
    facts = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, value in (facts | {"get_arch_list": ["sm_80"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    picture("cat").save(tmp_path / "cat.png")
    with pytest.warns(UserWarning, match="runs on the CPU, because .* V100"):
        assert cli("predict", "compact_cnn.gcu_cifar10", "cat.png").code == 0


def test_a_mac_stays_on_the_cpu_and_says_so(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda *_: True)
    with pytest.warns(UserWarning, match="runs on the CPU, because .*MPS"):
        assert cli("fit", *TINY, "--trainer.accelerator=auto", "--trainer.fast_dev_run=true").code == 0
    assert "set trainer.accelerator to cpu" in cli("fit", *TINY, "--trainer.accelerator=mps").err
