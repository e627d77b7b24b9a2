"""`gcu-zoo inspect WEIGHTS --images`."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from gcu_zoo import GCU, load_pretrained
from gcu_zoo.activations.matched import Matched
from gcu_zoo.zoo.site_tables import LANDMARKS, InputSpread


def shares(site, x):
    spread = InputSpread(site)
    for part in x.chunk(2):
        spread.add(part)
    return spread.shares()


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype="uint8")
    ):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def test_the_landmarks_are_the_curves_own():
    z = torch.tensor([*LANDMARKS.values()], dtype=torch.float64, requires_grad=True)
    values = z * z.cos()
    slopes = torch.autograd.grad(values.sum(), z)[0]
    assert [values[0].item(), slopes[1].item()] == pytest.approx([0, 0], abs=1e-6)


def test_even_inputs_give_the_lengths_of_the_stretches():
    expected = [1 - 1.5708 / 10, 1 - 3.4256 / 10, math.pi / 20]
    assert shares(GCU(), torch.linspace(-10, 10, 100_000)) == pytest.approx(expected, abs=1e-3)


def test_inputs_far_out_are_in_no_half_wave():
    assert shares(GCU(), torch.linspace(100, 1000, 1000)) == [1, 1, 0]


def test_each_channel_of_a_matched_gcu_has_its_own_argument_and_half_wave():
    site = Matched(GCU(), torch.tensor([[0.1, 0.1], [0, -5], [9, 9], [9, 9]]), axis=-3)
    x = torch.linspace(-3, 3, 64).view(4, 2, 4, 2)
    assert shares(site, x) == [0.5, 0.5, 1]


def test_the_command_counts_what_the_model_gets(cli, photos):
    model, seen = load_pretrained("resnet20.gcu_cifar10"), []
    model.stem_act.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(torch.stack([model.preprocess(Image.open(file)) for file in photos.iterdir()]))
    outcome = cli("inspect", "resnet20.gcu_cifar10", "--images", photos)
    rows = [line.split() for line in outcome.out.splitlines() if "%" in line]
    assert len(rows) == 20 + 11  # every site, then those with GCU, and the mean of each table
    share = (seen[0].abs() > 0.8603336).float().mean().item()
    assert rows[0][:2] == ["stem_act", "gcu"]
    assert float(rows[0][4][:-1]) == pytest.approx(100 * share, abs=0.02)
    assert float(rows[0][5]) == pytest.approx(seen[0].square().mean().sqrt().item(), rel=0.01)


def test_it_serves_a_model_without_gcu(cli, photos):
    outcome = cli("inspect", "compact_cnn.relu_cifar10", "--images", photos)
    rows = [line.split() for line in outcome.out.splitlines() if " relu " in line]
    assert len(rows) == 5 and all(float(row[3][:-1]) > 20 and row[4] == "0.00%" for row in rows)
    assert "half-wave" not in outcome.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet20.gcu_cifar10", "--images", "photos", "--match"], "--match doesn't apply"),
        (["resnet20.gcu_cifar10", "--images", "photos", "absent.png"], "absent.png"),
    ],
)
def test_refusals(cli, photos, arguments, cause):
    outcome = cli("inspect", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err
