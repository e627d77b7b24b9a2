"""Lightning's own tools give what they promise, or are refused."""

from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.tuner import Tuner
from tiny_runs import TINY, checkpoint_of, column_of, printed, result_of, rows_of, same_weights
from torch.overrides import TorchFunctionMode

import gcu_zoo

pytestmark = pytest.mark.slow

QUIET = "--feature_maps.every_n_epochs=0", "--gradient_rms.every_n_steps=0"
SHORT = [*TINY, *QUIET, "--trainer.limit_train_batches=4", "--trainer.max_epochs=4"]
BATCH_NORM = "--model.arch=normed", "--model.arch_args=null", "--model.norm_scale=1"


def callback(name, **arguments):
    return f"--trainer.callbacks+={name}", *(f"--trainer.callbacks.{k}={v}" for k, v in arguments.items())


SWA = callback("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=9)


@pytest.fixture(autouse=True)
def normed():
    nn = torch.nn
    gcu_zoo.register_model(
        "normed",
        lambda num_classes: nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(400, num_classes)
        ),
    )


def assert_lists_the_kept_weights(cli, run):
    result = result_of(run)
    for command, split, prefix in ("test", "test", ""), ("validate", "val", "val_"):
        again = cli(command, "--ckpt_path", run)
        assert printed(again, f"{split}/loss") == pytest.approx(result[f"{prefix}loss"], abs=2e-6)
        assert column_of(run, f"{split}/loss")[-1] == result[f"{prefix}loss"]


class Watch(Callback):
    """Keeps each epoch's starting weights, and each step's rate."""

    weights, rates = [], []

    def setup(self, trainer, model, stage):
        if stage == "fit":
            Watch.weights, Watch.rates = [], []

    def on_train_epoch_start(self, trainer, model):
        Watch.weights.append({name: value.detach().clone() for name, value in model.named_parameters()})

    def on_before_optimizer_step(self, trainer, model, optimizer):
        Watch.rates.append(optimizer.param_groups[0]["lr"])


class HalveAtTheEnd(Callback):
    def on_train_end(self, trainer, model):
        for parameter in model.parameters():
            parameter.data.mul_(0.5)


WATCH = callback(f"{__name__}.Watch")


@pytest.mark.parametrize("network", [(), BATCH_NORM], ids=["plain", "batch norm"])
def test_stochastic_averaging_keeps_and_lists_the_average(cli, tmp_path, recwarn, network):
    run = tmp_path / "run"
    assert cli("fit", *SHORT, *network, *SWA, *WATCH, "--run_dir=run").code == 0
    assert not [warning for warning in recwarn if "serialize" in str(warning.message)]
    kept = checkpoint_of(run)["state_dict"]
    for name in Watch.weights[0]:
        torch.testing.assert_close(
            kept[name], torch.stack([each[name] for each in Watch.weights[1:]]).mean(0)
        )
    assert result_of(run)["epochs"] == len(Watch.weights) == 4
    assert_lists_the_kept_weights(cli, run)
    if network:
        images, _ = gcu_zoo.ImageData("digits", image_size=12).sample_batch("train", 10**6)
        model = gcu_zoo.Classifier.load_from_checkpoint(run / "checkpoints/last.ckpt")
        outputs = model.network[0](model.normalise(images))
        torch.testing.assert_close(kept["network.1.running_mean"], outputs.mean((0, 2, 3)), atol=0.02, rtol=0)


@pytest.mark.parametrize("epochs_done", [1, 3, 4])
def test_stochastic_averaging_resumes_exactly(cli, tmp_path, epochs_done):
    flags = "fit", *SHORT, *BATCH_NORM, *SWA
    stops = [None] * (epochs_done - 1) + [SystemExit(9)]
    with patch("gcu_zoo.training.loggers.MetricsCSV.write", side_effect=stops):
        assert cli(*flags, "--run_dir=run").code == 9
    assert cli("fit", "--ckpt_path=run").code == cli(*flags, "--run_dir=whole").code == 0
    assert same_weights(tmp_path / "run", tmp_path / "whole")
    assert rows_of(tmp_path / "run") == rows_of(tmp_path / "whole")
    longer = cli("fit", "--ckpt_path=run", "--trainer.max_epochs=5")
    assert longer.code == 2 and "use it as --model.weights" in longer.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*SWA, "--trainer.max_steps=6"], "only after trainer.max_epochs"),
        ([*SWA, *callback("EarlyStopping", monitor="val/loss")], "only after trainer.max_epochs"),
        ([*SWA, "--trainer.callbacks.swa_epoch_start=9"], "no trained weights"),
        (callback("LearningRateFinder"), "another value than the run lists"),
        (callback("BatchSizeFinder"), "another value than the run lists"),
    ],
)
def test_what_would_be_listed_wrongly_is_refused(cli, tmp_path, flags, message):
    outcome = cli("fit", *SHORT, *flags)
    assert outcome.code == 2 and message in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [f"{__name__}.HalveAtTheEnd", "WeightAveraging"])
def test_any_callback_that_changes_the_weights_is_listed_by_the_kept_ones(cli, tmp_path, name):
    if "." not in name and not hasattr(callbacks, name):
        pytest.skip("this Lightning is older")
    run = tmp_path / "run"
    assert cli("fit", *SHORT, *callback(name), "--run_dir=run").code == 0
    assert_lists_the_kept_weights(cli, run)
    result = result_of(run)
    (run / "result.json").unlink()  # as after a kill during the last evaluation
    assert cli("fit", "--ckpt_path=run").code == 0
    assert result_of(run) == result


def own_trainer(tmp_path, **arguments):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet, **arguments)


def test_lr_find_tries_its_range_and_the_fit_after_it_takes_the_suggestion(tmp_path):
    data = gcu_zoo.ImageData("digits", image_size=12)
    model = gcu_zoo.Classifier("normed", image_size=12, optimizer="sgd")
    trainer, used = own_trainer(tmp_path, max_steps=5, enable_progress_bar=False), []
    model.on_before_optimizer_step = lambda optimizer: used.append(optimizer.param_groups[0]["lr"])
    found = Tuner(trainer).lr_find(
        model, data, min_lr=1e-5, max_lr=1, num_training=30, early_stop_threshold=None
    )
    assert used == pytest.approx(found.results["lr"])
    assert used[0] < 2e-5 and used[-1] > 0.5
    used.clear()
    trainer.fit(model, data)
    assert used == [found.suggestion()] * 5


@pytest.mark.parametrize(("interval", "steps"), [("step", range(8)), ("epoch", [0, 4])])
def test_the_rate_monitor_logs_each_steps_own_rate_and_epoch(cli, tmp_path, interval, steps):
    monitor = callback("LearningRateMonitor", logging_interval=interval)
    flags = "--model.schedule=cosine", "--trainer.log_every_n_steps=1", "--trainer.max_epochs=2"
    assert cli("fit", *SHORT, *flags, *monitor, *WATCH, "--run_dir=run").code == 0
    rows = rows_of(tmp_path / "run")
    name = next(name for row in rows for name in row if name.startswith("lr-"))
    assert len(set(Watch.rates)) == 8
    logged = [(row["epoch"], row["step"], row[name]) for row in rows if name in row]
    assert logged == [(step // 4, step, Watch.rates[step]) for step in steps]


class CountReads(TorchFunctionMode, Callback):
    """Notes the step of each read of a tensor that, on a GPU, would wait for it."""

    READS = "item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"
    steps = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # The optimisers keep their step counts on the CPU.
        counts = [state.get("step") for state in self.trainer.optimizers[0].state.values()]
        if function.__name__ in self.READS and not any(args[0] is count for count in counts):
            CountReads.steps.append(self.trainer.global_step)
        return function(*args, **(kwargs or {}))

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.trainer = trainer
        if index == 40:
            CountReads.steps = []
            self.__enter__()
        elif index == 90:
            self.__exit__(None, None, None)


def test_steps_read_no_tensor_but_for_the_loss_check(cli):
    flags = "--data.batch_size=8", "--trainer.limit_train_batches=95", "--trainer.max_epochs=1"
    counting = callback(f"{__name__}.CountReads")
    assert cli("fit", *SHORT, *BATCH_NORM, *flags, *counting, "--trainer.enable_progress_bar=true").code == 0
    assert set(CountReads.steps) == {50}


@pytest.mark.parametrize(("name", "size"), [("googlenet", 32), ("inception_v3", 299)])
def test_networks_with_auxiliary_outputs_train_all_their_heads(tmp_path, name, size):
    models = pytest.importorskip("torchvision.models")
    build = getattr(models, name)
    gcu_zoo.register_model(name, lambda num_classes: build(num_classes=num_classes, init_weights=False))
    model = gcu_zoo.Classifier(name, conv_activation="gcu", image_size=size, optimizer="sgd")
    without_gradient = []
    model.on_before_optimizer_step = lambda _: without_gradient.append(
        [key for key, parameter in model.named_parameters() if parameter.grad is None]
    )
    batches = torch.utils.data.DataLoader(
        [(torch.rand(3, size, size), label) for label in (0, 1)], batch_size=2
    )
    own_trainer(tmp_path, max_epochs=1, enable_progress_bar=False).fit(model, batches, batches)
    assert without_gradient == [[]]
    assert model.scores["val"].samples == 2
