"""Models that the first two releases pickled whole."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from gcu_zoo import gcu, replace_activations

FOLDER = Path(__file__).parents[1] / "samples" / "pickled_format_1"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def sample(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return torch.load(FOLDER / "model.pt", weights_only=False)


def test_it_computes_what_it_did(sample):
    for model in sample["model"], copy.deepcopy(sample["model"]):
        y = model(sample["x"])
        assert_close(y, sample["y"])
        assert_close(torch.autograd.grad(y.sum(), model.a.weight)[0], sample["gradient"])


def test_its_activations_can_be_replaced_again(sample):
    m, x = sample["model"], sample["x"]
    sites = replace_activations(m, "mish", sites="functional_*", example_inputs=x)
    assert [site.old for site in sites] == ["gcu", "relu", "gcu"]
    assert_close(m(x), F.mish(m.a(F.mish(m.d(F.mish(m.c(F.relu(m.b(gcu(m.a(x)))))))))))


@pytest.fixture(params=["Mixed", "Loop"])
def second(request, monkeypatch):
    monkeypatch.syspath_prepend(folder := FOLDER.with_name("pickled_format_2"))
    return torch.load(folder / "models.pt", weights_only=False)[request.param]


def check(model, sample):
    x = sample["x"]
    assert_close(y := torch.stack([model(x), model(x, 2 * x)]), sample["y"])
    assert_close(torch.autograd.grad(y.sum(), model.a.weight)[0], sample["gradient"])


def test_the_second_releases_models_compute_what_they_did(second):
    model = second["model"]
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        check(twin, second)


def test_their_state_dicts_load_after_the_same_replacement(second):
    [(network, options)] = [
        (network, options)
        for network, options in __import__("pickled_networks").OPTIONS.items()
        if isinstance(second["model"], network)
    ]
    replace_activations(model := network(), "gcu", example_inputs=second["x"], **options)
    model.load_state_dict(second["model"].state_dict())
    check(model, second)
