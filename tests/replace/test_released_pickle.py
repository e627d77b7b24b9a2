import copy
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
