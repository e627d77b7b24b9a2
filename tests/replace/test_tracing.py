"""Tracing takes the models that people have, and leaves no trace."""

import random
from collections import defaultdict
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from gcu_zoo import create_model, find_sites, gcu, load_pretrained, replace_activations

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
GRIDS = {}
last_grid = None
matched_or_not = pytest.mark.parametrize("match", [False, True])


@lru_cache
def ones(size, device):
    return torch.ones(size, device=device)


class Caching(nn.Module):
    shared = {}

    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv2d(3, 3, 1), nn.ReLU()
        self.lists, self.state = defaultdict(list), SimpleNamespace(grid=None)

    def forward(self, x, default={}):  # noqa: B006
        global last_grid
        grid = ones(x.shape[-1], x.device) * (random.random() + np.random.rand() > -1)
        self.lists["grids"].append(grid)
        self.state.grid = last_grid = Caching.latest = grid
        for cache in self.shared, GRIDS, default:
            x = x * cache.setdefault(x.shape[-1], grid)
        return self.act(self.conv(x))


@matched_or_not
def test_caches_and_random_state_are_as_they_were(match):
    model, python_state, numpy_state = Caching(), random.getstate(), np.random.get_state()[1].copy()
    assert len(replace_activations(model, match=match)) == 1
    assert [Caching.shared, GRIDS, model.lists, Caching.forward.__defaults__[0]] == [{}] * 4
    assert model.state.grid is last_grid is None and not hasattr(Caching, "latest")
    assert ones.cache_info().currsize == 0
    assert random.getstate() == python_state and np.array_equal(np.random.get_state()[1], numpy_state)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.ReLU()

    def forward(self, x):
        return self.act(self.b(self.act(self.a(x))))


@matched_or_not
@pytest.mark.parametrize("sites", [None, 1])
def test_hooks_are_quiet_while_tracing_and_kept(match, sites):
    model, seen = Twice(), []
    handles = [
        model.act.register_forward_pre_hook(lambda *_: seen.append("before"), with_kwargs=True),
        model.act.register_forward_hook(lambda module, args, y: seen.append(y.detach())),
        model.act.register_full_backward_hook(lambda *_: seen.append("backward")),
        nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global")),
    ]
    try:
        for name in "mish", "gcu":
            replace_activations(model, name, sites=sites, match=match)
    finally:
        handles.pop().remove()
    assert seen == []
    (y := model(X)).sum().backward()
    assert [entry for entry in seen if isinstance(entry, str)] == ["before"] * 2 + ["backward"] * 2
    assert len(seen) == 6 and torch.equal(seen[3], y)
    for handle in handles:
        handle.remove()
    model(X).sum().backward()
    assert len(seen) == 6


def test_a_hook_that_the_model_needs_runs_on_real_tensors():
    model, devices = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Linear(4, 4), nn.ReLU()), set()

    def pool(module, args, y):
        devices.add(y.device.type)
        return y.mean((2, 3))

    model[1].register_forward_hook(pool)
    assert [site.kind for site in replace_activations(model, dense="gcu")] == ["conv", "dense"]
    assert devices == {"cpu"}
    assert_close(model(X), gcu(model[2](gcu(model[0](X)).mean((2, 3)))))


class Force(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.energy = nn.Linear(2, 4), nn.Linear(4, 1)

    def forward(self, x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(self.energy(F.silu(self.hidden(x))).sum(), x, create_graph=True)[0]


@matched_or_not
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_forward_that_takes_a_derivative(match, requires_grad):
    model, x = Force(), torch.rand(5, 2, requires_grad=requires_grad)
    assert len(replace_activations(model, example_inputs=x, match=match)) == 1
    assert x.grad is None
    x.requires_grad_()
    energy = model.energy(model.functional_silu(model.hidden(x))).sum()
    assert_close(model(x), torch.autograd.grad(energy, x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("detector", [FasterRCNN, MaskRCNN])
def test_a_detectors_box_head_is_dense_and_its_objectness_is_no_site(detector):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU())
    backbone.out_channels = 4
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    model = detector(backbone, 3, 32, 32, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=5)
    kinds = {site.name: site.kind for site in find_sites(model, [torch.rand(3, 32, 32)])}
    dense = {f"roi_heads.box_head.functional_relu#{at}" for at in range(2)}
    assert {name for name, kind in kinds.items() if kind != "conv"} == dense
    assert {kinds[name] for name in dense} == {"dense"} and not any("sigmoid" in name for name in kinds)
    assert len(kinds) == (4 if detector is FasterRCNN else 9)


@pytest.mark.parametrize("trained_with", ["relu", "gcu"])
def test_a_trained_network_without_norms_is_recognised(trained_with, recwarn):
    replace_activations(create_model("compact_cnn"), "mish")
    replace_activations(Twice(), "mish")
    assert not recwarn
    with pytest.warns(UserWarning, match="destroys their accuracy"):
        replace_activations(load_pretrained(f"compact_cnn.{trained_with}_cifar10"), "mish")
