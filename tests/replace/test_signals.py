import math

import pytest
import torch
import torch.nn.functional as F
from tiny_runs import TINY, column_of, same_weights
from torch import nn

from gcu_zoo import GCU, create_activation
from gcu_zoo.activations.matched import Matched
from gcu_zoo.replace.signals import Signal, with_signals

EVEN = torch.linspace(-10, 10, 100_000)[:, None]


def figures(activation, x, axis=-1):
    signal = Signal(activation, axis)
    for part in x.chunk(2):
        signal.add(part)
    return signal.figures()


@pytest.mark.parametrize(
    ("name", "flat", "beyond"),
    [
        ("relu", 0.5, 0),
        ("leaky_relu", 0, 0),
        ("tanh", 1 - math.acosh(10) / 10, 0),
        ("sin", 6 * 0.02 / 20, 1 - math.pi / 20),
        ("monotone_sin", 1 - math.acos(0.01) / 10, 1 - math.pi / 20),
    ],
)
def test_even_inputs_give_the_lengths_of_the_stretches(name, flat, beyond):
    expected = {"dead": 0, "flat": flat, "beyond_turn": beyond, "rms": 10 / 3**0.5}
    assert figures(create_activation(name), EVEN) == pytest.approx(expected, abs=1e-3)


def test_a_unit_is_dead_only_if_no_input_wakes_it():
    x = -torch.ones(4, 4, 3, 3)
    x[0, 0, 1, 1] = x[3, 1, 0, 0] = x[:, 2] = 1
    assert figures(nn.ReLU(inplace=True), x, axis=-3)["dead"] == 0.25


def test_each_channel_has_its_own_turning_points():
    prelu = nn.PReLU(2)
    prelu.weight.data = torch.tensor([0.5, -0.5])
    assert figures(prelu, EVEN.view(-1, 1, 1, 1).expand(-1, 2, 1, 1)[::100], -3)["beyond_turn"] == 0.25


def test_a_matched_site_is_read_on_its_own_curve():
    site = Matched(GCU(), torch.tensor([[0.1, 0.1], [0, -5], [9, 9], [9, 9]]), axis=-3)
    assert figures(site, torch.linspace(-3, 3, 64).view(4, 2, 4, 2), -3)["beyond_turn"] == 0.5


def test_function_calls_and_shared_modules_are_sites_too():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.head = (nn.Linear(4, 4) for _ in range(4))
            self.act = nn.SiLU()

        def forward(self, x):
            return self.head(F.relu(self.c(self.act(self.b(self.act(self.a(x)))))))

    model, x = Net(), torch.randn(50, 4)
    watched, signals = with_signals(model, x)
    assert torch.equal(watched(x), model(x))
    second = model.b(F.silu(first := model.a(x)))
    expected = [z.square().mean().sqrt().item() for z in (first, second, model.c(F.silu(second)))]
    assert [signal.figures()["rms"] for signal in signals.values()] == pytest.approx(expected)


@pytest.mark.slow
def test_fit_logs_them_and_trains_as_without(cli, tmp_path):
    run = "fit", *TINY, "--model.conv_activation=relu", "--site_signals.every_n_epochs"
    assert cli(*run, "1", "--run_dir=on").code == 0 and cli(*run, "0", "--run_dir=off").code == 0
    flat = column_of(tmp_path / "on", "flat/act2")
    assert len(flat) == 2 and all(0.1 < share < 0.9 for share in flat)
    assert column_of(tmp_path / "on", "beyond_turn/act2") == [0, 0]
    assert not column_of(tmp_path / "off", "flat/act2") and same_weights(tmp_path / "on", tmp_path / "off")
