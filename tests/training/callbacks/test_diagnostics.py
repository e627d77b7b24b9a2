import io
import json
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from PIL import Image
from tiny_runs import TINY, column_of, rows_of, same_weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from wandb_mock import WandbMock

import gcu_zoo
from gcu_zoo.replace.feature_maps import capture_feature_maps, draw_feature_maps


class UsersModule(LightningModule):
    """It has no forward, as many don't."""

    def __init__(self, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.fused = fused
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), gcu_zoo.GCU(), nn.Flatten(), nn.Linear(144, 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, fused=self.fused)


def fit_users_module(folder, callback, fused=False, **options):
    images = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(8) % 2
    loader = DataLoader(TensorDataset(images, labels), batch_size=4)
    logger = CSVLogger(folder, name="", version="")
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=logger, callbacks=[callback], **options)
    trainer.fit(UsersModule(fused), loader, loader)
    return images, labels


@pytest.mark.slow
@pytest.mark.parametrize("case", ["clipped", "scaled", "scaled-fused"])
def test_gradient_rms_is_of_the_true_gradient(tmp_path, case):
    scaled = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))}
    options = {"gradient_clip_val": 1e-4} if case == "clipped" else scaled
    batch = fit_users_module(
        tmp_path, gcu_zoo.GradientRMS(), "fused" in case, accumulate_grad_batches=2, **options
    )
    twin = UsersModule()
    twin.training_step(batch, 0).backward()
    expected = twin.net[0].weight.grad.square().mean().sqrt().item()
    assert column_of(tmp_path, "grad_rms/net.0") == pytest.approx([expected], rel=1e-2)
    assert (tmp_path / "grad_rms.png").exists()


class UsersMLP(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(12, 6), nn.PReLU(6), nn.Linear(6, 6), nn.PReLU())

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) - 1).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_mlp(folder, callback, shape=(12,), **options):
    torch.manual_seed(0)
    loader, module = DataLoader(TensorDataset(torch.randn(20, *shape)), batch_size=4), UsersMLP()
    options = {"logger": CSVLogger(folder, name="", version=""), "max_epochs": 2, **options}
    trainer = Trainer(accelerator="cpu", callbacks=[callback], enable_checkpointing=False, **options)
    trainer.fit(module, loader, loader)
    return module


@pytest.mark.slow
def test_an_mlp_gets_its_gradients_and_its_activations_parameters_logged(tmp_path):
    net = fit_mlp(tmp_path, gcu_zoo.GradientRMS()).net
    assert len(column_of(tmp_path, "grad_rms/net.1")) == len(column_of(tmp_path, "grad_rms/net.3")) == 10
    assert column_of(tmp_path, "activation/net.4.weight")[1] == pytest.approx(net[4].weight.item())
    assert column_of(tmp_path, "activation/net.2.weight/max")[1] == pytest.approx(net[2].weight.max().item())
    assert (tmp_path / "grad_rms.png").exists()


@pytest.mark.parametrize(
    ("layers", "chosen"),
    [(None, ["net.0"]), (3, ["net.0"]), ([-1], ["net.3"]), ("net.*", ["net.0", "net.3"])],
)
def test_the_layers_of_gradient_rms(layers, chosen):
    assert list(gcu_zoo.GradientRMS(layers=layers).chosen_layers(UsersModule())) == chosen


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["[conv9]", "0", "[]"])
def test_layers_that_pick_nothing_are_refused_with_the_names(cli, tmp_path, layers):
    done = cli("fit", *TINY, "--run_dir=run", f"--gradient_rms.layers={layers}")
    assert done.code == 2 and "gradient_rms.layers" in done.err and "conv1, conv2" in done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"max_epochs": 10}, [0, 5]),
        ({"max_epochs": 800}, [0]),
        ({"max_epochs": -1}, [0]),
    ],
)
def test_only_a_short_run_is_read_more_often_than_the_paper_does(tmp_path, length, steps):
    class StoppedEarly(gcu_zoo.GradientRMS):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = trainer.current_epoch == 1

    callback = StoppedEarly()
    fit_mlp(tmp_path, callback, **length)
    assert column_of(tmp_path, "step") == steps
    assert callback._interval == (5 if len(steps) == 2 else 400)


@pytest.mark.parametrize("shape", [(12,), (3, 2, 2)], ids=["vectors", "images"])
def test_feature_maps_on_an_mlp_warn_once_and_let_it_train(tmp_path, shape):
    with pytest.warns(UserWarning, match="FeatureMaps draws nothing") as caught:
        module = fit_mlp(tmp_path, gcu_zoo.FeatureMaps(layers=[0], every_n_epochs=1), shape)
    assert sum("FeatureMaps" in str(warning.message) for warning in caught) == 1
    assert module.global_step == 10 and not (tmp_path / "features").exists()


def test_feature_maps_without_validation_take_training_images(tmp_path):
    fit_users_module(tmp_path, gcu_zoo.FeatureMaps(), limit_val_batches=0)
    assert (tmp_path / "features/1_epoch000.png").exists()


def test_feature_maps_in_a_users_module(tmp_path):
    fit_users_module(tmp_path, gcu_zoo.FeatureMaps())
    assert [path.name for path in (tmp_path / "features").iterdir()] == ["1_epoch000.png"]


def test_feature_maps_are_the_activations_output():
    model, images = gcu_zoo.create_model("compact_cnn", conv_activation="gcu"), torch.rand(2, 3, 32, 32)
    assert list(capture_feature_maps(model, images, 2)) == ["act1", "act4"]
    maps = capture_feature_maps(model, images, ["act1", -2])
    assert list(maps) == ["act1", "act3"]
    torch.testing.assert_close(maps["act1"], gcu_zoo.gcu(model.conv1(images)))
    assert model.training


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "shape"), [("test_vit", (256, 10, 10)), ("test_convnext", (96, 40, 40))])
def test_token_and_channels_last_maps_come_out_as_images(arch, shape):
    model = gcu_zoo.create_model(f"timm/{arch}", conv_activation="gcu")
    [maps] = capture_feature_maps(model, torch.rand(1, 3, 160, 160), [0]).values()
    assert maps.shape[2:] == shape[1:]


def test_negative_values_are_blue_and_positive_ones_red():
    maps = torch.tensor([-2.0, 0.0, 2.0]).view(1, 3, 1, 1)
    picture = draw_feature_maps(torch.rand(1, 3, 4, 4), maps, "title")
    negative, zero, positive = (picture.getpixel((100 + 68 * column, 50)) for column in range(3))
    assert negative[2] > 3 * negative[0]
    assert min(zero) > 240
    assert positive[0] > 3 * positive[2]


@pytest.mark.slow
def test_the_callbacks_change_no_result(cli, tmp_path):
    flags = *TINY, "--model.arch=resnet20", "--model.arch_args=null", "--trainer.limit_train_batches=2"
    for every in 0, 1:
        both = f"--gradient_rms.every_n_steps={every}", f"--feature_maps.every_n_epochs={every}"
        cli("fit", *flags, *both, f"--run_dir=every{every}")
    assert same_weights(tmp_path / "every0", tmp_path / "every1")
    assert not (tmp_path / "every0/features").exists()
    assert len(list((tmp_path / "every1/features").iterdir())) == 2 * 3
    assert sum(key.startswith("grad_rms/") for key in rows_of(tmp_path / "every1")[0]) == 19


@pytest.mark.slow
def test_without_a_login_wandb_records_offline(cli_process, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with WandbMock() as server:
        env = {
            k: v for k, v in server.environment(tmp_path).items() if k not in ("WANDB_MODE", "WANDB_API_KEY")
        }
        outcome = cli_process("fit", *TINY, "--run_dir=run", "--gradient_rms.every_n_steps=15", env=env)
    assert "wandb sync run/wandb/offline-run-*" in outcome.out
    assert not server.runs
    read = [sys.executable, "-m", "wandb", "leet", "summary", tmp_path / "run/wandb"]
    recorded = json.loads(subprocess.run(read, capture_output=True, check=True).stdout)
    for name in "val/acc", "test/loss", "grad_rms/conv4":
        assert recorded["summary"][name] == pytest.approx(column_of(tmp_path / "run", name)[-1])


@pytest.mark.slow
def test_with_a_login_wandb_gets_it_all_and_a_resumed_run_keeps_its_id(cli_process, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with WandbMock() as server:
        env = {key: value for key, value in server.environment(tmp_path).items() if key != "WANDB_MODE"}
        assert (
            cli_process("fit", *TINY, "--run_dir=run", "--gradient_rms.every_n_steps=15", env=env).code == 0
        )
        assert cli_process("fit", "--ckpt_path=run", "--trainer.max_epochs=3", env=env).code == 0
    [recorded] = server.runs.values()
    assert (recorded.config["model.conv_activation"], recorded.exit_code) == ("gcu", 0)
    for name in "val/acc", "train/loss", "lr", "grad_rms/conv1":
        assert [row[name] for row in recorded.history if name in row] == pytest.approx(
            column_of(tmp_path / "run", name)
        )
    uploaded = next(row for row in reversed(recorded.history) if "features/act1" in row)["features/act1"]
    picture = Image.open(io.BytesIO(recorded.files[uploaded["filenames"][0]]))
    assert picture.tobytes() == Image.open(tmp_path / "run/features/act1_epoch002.png").tobytes()
