import copy
import pickle
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from second_device import on_second_device
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock

from gcu_zoo import GCU, InputError, create_model, gcu, register_activation, replace_activations
from gcu_zoo.replace.replace import activation_parameters

IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Convs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(3, 3, 1) for _ in range(3))
        self.act = nn.ReLU(inplace=True)

    def chain(self, x, first, second, third):
        return third(self.c(second(self.b(first(self.a(x))))))


class Shared(Convs):
    def forward(self, x):
        return self.chain(x, self.act, self.act, self.act)


class Functional(Convs):
    def forward(self, x):
        x = self.act(self.b(F.relu(self.a(x), inplace=True)))
        return self.c(x).relu()


class Attribute(Shared):
    def __init__(self):
        super().__init__()
        del self.act
        self.act = F.relu


class Slots(Convs):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(self.a, self.act, self.b, self.act, self.c, self.act)

    def forward(self, x):
        return self.layers(x)


STYLES = [Shared, Functional, Attribute, Slots]


def expected(model, names):
    return model.chain(IMAGES, *({"gcu": gcu, "relu": F.relu, "tanh": torch.tanh}[name] for name in names))


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@given(picked=st.sets(st.integers(0, 2), min_size=1), then=st.integers(0, 2))
def test_exactly_the_picked_calls_change_however_they_are_written(style, picked, then):
    model = style()
    names = ["gcu" if at in picked else "relu" for at in range(3)]
    sites = replace_activations(model, sites=sorted(picked), norm_scale=1.0, example_inputs=IMAGES)
    assert len(sites) == len(picked)
    assert_close(model(IMAGES), expected(model, names))
    [site] = replace_activations(model, "tanh", sites=then, example_inputs=IMAGES)
    assert site.old == names[then]
    names[then] = "tanh"
    assert_close(model(IMAGES), expected(model, names))


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("sites", [None, 0])
def test_a_replaced_model_survives_copying_pickling_compiling_and_export(style, sites):
    model = style()
    replace_activations(model, sites=sites)
    wanted = expected(model, ["gcu"] * 3 if sites is None else ["gcu", "relu", "relu"]).detach()
    torch.compiler.reset()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies.append(torch.compile(copy.deepcopy(model), backend="eager", fullgraph=style is not Functional))
    copies.append(torch.export.export(copy.deepcopy(model), (IMAGES,)).module())
    nn.init.zeros_(model.c.weight)  # no copy may lean on the original
    for twin in copies * 2:
        assert_close(twin(IMAGES), wanted)


def test_a_shared_module_recovers_from_a_pass_that_failed():
    model = Shared()
    replace_activations(model, sites=0)
    failing = model.b.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(IMAGES)
    failing.remove()
    assert_close(model(IMAGES), expected(model, ["gcu", "relu", "relu"]))


def test_calls_that_differ_in_training_are_not_mixed_up():
    class Auxiliary(Shared):
        def forward(self, x):
            return super().forward(self.act(x.clone()) if self.training else x)

    model = Auxiliary()
    replace_activations(model, sites=0)
    assert_close(model(IMAGES), model.chain(F.relu(IMAGES), gcu, F.relu, F.relu))


@pytest.mark.parametrize("style", STYLES)
def test_a_learnable_activation_is_never_tied(style):
    register_activation("learnable", nn.PReLU)
    model = style().double()
    replace_activations(model, "learnable", activation_args={"init": 0.5})
    model(IMAGES.double()).sum().backward()
    slopes = activation_parameters(model)
    assert [(slope.item(), slope.dtype, slope.grad is None) for slope in slopes] == [
        (0.5, torch.float64, False)
    ] * 3
    replace_activations(model, "learnable", activation_args={"init": 0.5})
    assert all(now is before for now, before in zip(activation_parameters(model), slopes, strict=True))


def test_activation_args_go_to_the_activation_that_takes_them():
    arguments = {"conv_activation": "leaky_relu", "dense_activation": "tanh", "width": 0.1}
    model = create_model("compact_cnn", activation_args={"negative_slope": 0.3}, **arguments)
    assert (model.act1.negative_slope, type(model.dense_act)) == (0.3, nn.Tanh)
    with pytest.raises(InputError, match="slope"):
        create_model("compact_cnn", activation_args={"slope": 0.3}, **arguments)


class InPlace(Convs):
    def forward(self, x):
        x = self.a(x)
        out = self.b(self.act(x))
        out += x  # x was activated in place
        self.act(out)
        return out


class AddsToResult(Convs):
    def forward(self, x):
        out = F.silu(before := self.a(x))
        out += x
        before *= 2
        return out + before


@pytest.mark.filterwarnings("ignore:these activations were never called")
@pytest.mark.parametrize(("name", "f"), [("gcu", gcu), ("tanh", torch.tanh)])
def test_in_place_code_keeps_its_meaning_and_its_gradient(name, f):
    for model, formula in (
        (InPlace(), lambda m, x: f(m.b(f(x)) + f(x))),
        (AddsToResult(), lambda m, x: f(x) + IMAGES + 2 * x),
    ):
        replace_activations(model, name)
        outputs = model(IMAGES), formula(model, model.a(IMAGES))
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(output.sum(), model.a.weight) for output in outputs))


@pytest.mark.parametrize("activation", ["relu", nn.GELU()])
@pytest.mark.parametrize("batch_first", [True, False])
def test_transformers_use_the_new_activation_in_eval_mode_and_in_copies(activation, batch_first):
    model = nn.Transformer(8, 2, 1, 1, 16, 0.0, activation, batch_first=batch_first)
    x = torch.randn((1, 5, 8) if batch_first else (5, 1, 8))
    before = model(x, x)
    assert [site.kind for site in replace_activations(model, example_inputs=(x, x))] == ["conv"] * 2
    after = model(x, x)
    assert not torch.allclose(before, after, atol=1e-3)
    with torch.no_grad():
        assert_close(copy.deepcopy(model).eval()(x, x), after)


def test_all_else_stays_as_it_was():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.PReLU(), BasicBlock(4, 4), nn.Dropout())
    model.lock = threading.Lock()
    model[3].eval()
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = {name: module.training for name, module in model.named_modules()}
    assert len(replace_activations(model, norm_scale=1.0)) == 3
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert {name: module.training for name, module in model.named_modules()} == modes
    assert torch.equal(torch.get_rng_state(), rng)
    assert not list(model[2].parameters())


@pytest.mark.slow
@pytest.mark.parametrize("is_default", [False, True])
@on_second_device
def test_a_model_on_another_device_gets_what_it_gets_on_the_cpu(device, is_default):
    class Own(nn.Module):
        def forward(self, x):
            return x.clamp(min=0)

    torch.manual_seed(0)
    network = nn.Sequential(Shared(), nn.Conv2d(3, 3, 1), Own(), nn.Conv2d(3, 3, 1), nn.ReLU())
    for layer in network[0].a, network[0].b, network[0].c:
        layer.weight.data *= 8  # Plain GCU then explodes, so the scale is measured.
    for options in {}, {"match": True}, {"conv": "learnable_gcu"}:
        expected, model = copy.deepcopy(network), copy.deepcopy(network).to(device)
        sites = replace_activations(expected, **options)
        assert torch.equal(expected[0].a.weight, network[0].a.weight) == ("match" in options)
        torch.set_default_device(device if is_default else None)
        assert replace_activations(model, **options) == sites
        torch.set_default_device(None)
        assert {tensor.device for tensor in model.state_dict().values()} == {device}
        y = expected(IMAGES).detach()
        assert (model(IMAGES.to(device)).cpu() - y).norm() < 0.05 * y.norm()


def test_timms_sync_batch_norm_keeps_the_activation():
    model = create_model("timm/test_efficientnet", conv_activation="gcu").eval()
    images = torch.rand(1, 3, 32, 32)
    converted = timm.layers.convert_sync_batchnorm(copy.deepcopy(model)).eval()
    assert isinstance(converted.bn1, nn.SyncBatchNorm) and isinstance(converted.bn1.act, GCU)
    assert_close(converted(images), model(images))


@pytest.mark.parametrize(
    ("sites", "numbers"),
    [
        *((spelling, [1]) for spelling in (0, "0", 0.0, [0], "act1", "ACT1", "-4", ":1")),
        *(
            (spelling, [2, 3, 4])
            for spelling in ("-3:", slice(-3, None), {-3: None}, "act[2-4]", range(1, 4))
        ),
        *((spelling, [1, 4]) for spelling in ("0, -1", ["act4", 0, 0], "act1,3:,", "::3")),
    ],
)
def test_spellings_of_sites(sites, numbers):
    found = replace_activations(create_model("compact_cnn", width=0.1), sites=sites)
    assert [site.name for site in found] == [f"act{number}" for number in numbers]


@pytest.mark.parametrize("sites", [4, -5, "9:", "akt1", [0, "layer*"], "dense_act", "", [], True, "::0", 0.5])
def test_sites_that_pick_nothing_are_an_error_and_change_nothing(sites):
    model = create_model("compact_cnn", width=0.1)
    with pytest.raises(InputError, match="sites"):
        replace_activations(model, sites=sites)
    assert not any(isinstance(module, GCU) for module in model.modules())
