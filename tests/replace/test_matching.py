import copy

import pytest
import torch
import torch.nn.functional as F
from tiny_runs import TINY, result_of
from torch import nn

import gcu_zoo
from gcu_zoo import create_model, find_sites, replace_activations
from gcu_zoo.activations.matched import Matched
from gcu_zoo.replace.gradients import initial_gradients


def matched_modules(model):
    return [module for module in model.modules() if isinstance(module, Matched)]


def explained(new, old):
    z = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).view(-1, 4)
    return float(1 - (new(z) - old(z)).square().mean() / old(z).var())


@pytest.mark.parametrize(
    ("old", "new", "share"),
    [(nn.ReLU, "gcu", 0.975), (nn.GELU, "gcu", 0.99), (nn.SiLU, "gcu", 0.996), (nn.ReLU, "asu", 0.975)],
)
def test_the_new_activation_follows_the_old_one(old, new, share):
    model = nn.Sequential(nn.BatchNorm1d(4), old(), nn.Linear(4, 2))
    [site] = replace_activations(model, new, match=True, example_inputs=torch.randn(5000, 4))
    assert (site.new, site.matched) == (new, True)
    assert explained(model[1], old()) > share


@pytest.mark.slow
def test_a_users_activation_needs_no_factor():
    gcu_zoo.register_activation("ripple", lambda x: x * torch.cos(3 * x))
    images, labels = torch.randn(8, 3, 16, 16), torch.arange(8)
    norms = {}
    for name, match in ("relu", False), ("ripple", False), ("ripple", True):
        torch.manual_seed(0)
        model = create_model("resnet20", width=0.5, conv_activation=name, match=match)
        norms[name, match] = initial_gradients(model, images, labels).norm
    assert not norms["ripple", False] < 100 * norms["relu", False]
    assert 0.5 < norms["ripple", True] / norms["relu", False] < 2


@pytest.mark.slow
def test_a_polynomial_is_fitted_flat_enough_not_to_run_away():
    torch.manual_seed(0)
    model = create_model("resnet20", width=0.5, conv_activation="squ", match=True)
    assert initial_gradients(model, torch.randn(8, 3, 16, 16), torch.arange(8)).norm < 100


def test_the_weights_and_the_random_state_are_those_of_the_untouched_network():
    states = []
    for options in {}, {"conv_activation": "gcu", "match": True}:
        torch.manual_seed(0)
        states.append((create_model("resnet20", width=0.25, **options).state_dict(), torch.get_rng_state()))
    (plain, plain_random), (matched, matched_random) = states
    assert all(torch.equal(matched[key], value) for key, value in plain.items())
    assert torch.equal(plain_random, matched_random)


class Layouts(nn.Module):
    """Sizes that coincide, so that only the data flow tells which axis has the channels."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix, self.head = nn.Conv2d(3, 6, 1), nn.Linear(6, 6), nn.Linear(6, 2)
        self.first, self.last, self.tokens = nn.ReLU(), nn.ReLU(), nn.GELU()

    def forward(self, x):
        x = self.last(self.conv(x).permute(0, 2, 3, 1)) + self.first(self.conv(x)).permute(0, 2, 3, 1)
        return self.head(F.silu(self.mix(self.tokens(self.mix(x.flatten(1, 2)))).transpose(1, 2)).mean(2))


def test_the_constants_lie_along_the_channels_in_every_layout():
    model = Layouts()
    replace_activations(model, "gcu", match=True, example_inputs=torch.randn(2, 3, 6, 6))
    axes = {name: module.axis for name, module in model.named_modules() if isinstance(module, Matched)}
    assert (axes.pop("first"), axes.pop("last"), axes.pop("tokens"), [*axes.values()]) == (-3, -1, -1, [-2])
    assert model(torch.randn(1, 3, 9, 4)).shape == (1, 2)


def test_matching_again_changes_nothing_and_a_plain_replacement_undoes_it():
    model = create_model("compact_cnn", width=0.125, conv_activation="gcu", match=True)
    matched_modules(model)[0].matched_constants += 1
    before = copy.deepcopy(model.state_dict())
    replace_activations(model, "gcu", match=True)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert [site.matched for site in find_sites(model)] == [True] * 4 + [False]
    replace_activations(model, "gcu")
    assert model.state_dict().keys() == create_model("compact_cnn", width=0.125).state_dict().keys()


@pytest.mark.slow
def test_inspect_says_matched(cli):
    outcome = cli("inspect", "resnet20", "--match", "--arch_args", "{width: 0.25}")
    assert outcome.out.count("matched gcu") == 19
    assert "The gradients are in range" in outcome.out


@pytest.mark.slow
def test_a_matched_run_says_so_and_loads_whole(cli, tmp_path):
    outcome = cli("fit", *TINY, "--model.match=true", "--run_dir=run", "--publish_to=model")
    result = result_of(tmp_path / "run")
    assert "conv matched gcu" in outcome.out
    assert result["matched"] is result["setting"]["model.match"] is True
    assert "matched gcu" in (tmp_path / "model/README.md").read_text()
    assert len(matched_modules(gcu_zoo.load_pretrained(tmp_path / "model"))) == 4
    assert cli("verify", "model").code == 0
    assert (
        "use it as --model.weights"
        in cli("fit", "--ckpt_path=run", "--model.match=false", "--trainer.max_epochs=3").err
    )
