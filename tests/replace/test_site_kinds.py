from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from gcu_zoo import GCU, InputError, replace_activations
from gcu_zoo.replace.kinds import KINDS
from gcu_zoo.replace.trace import trace

pytestmark = pytest.mark.filterwarnings("ignore:the .* activation gcu is unused")


def replace_all(model, example_inputs=None):
    return replace_activations(model, dense="gcu", gate="gcu", norm_scale=1.0, example_inputs=example_inputs)


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("resnet18", (17, 0, 0)),
        ("resnet50", (49, 0, 0)),
        ("resnetv2_50", (49, 0, 0)),
        ("seresnet50", (49, 16, 0)),
        ("efficientnet_b0", (33, 16, 0)),
        ("mobilenetv3_large_100", (31, 8, 1)),
        ("vgg16", (13, 0, 2)),
        ("convnext_tiny", (18, 0, 0)),
        ("vit_tiny_patch16_224", (12, 0, 0)),
        ("swinv2_tiny_window8_256", (12, 0, 0)),  # has stochastic depth, and a ReLU on constants
        ("torchvision/resnet18", (17, 0, 0)),
        ("torchvision/densenet121", (121, 0, 0)),
        ("torchvision/mobilenet_v3_small", (23, 9, 1)),
    ],
)
def test_counts_of_conv_gate_and_dense_calls(name, counts):
    library, _, name = name.rpartition("/")
    with torch.device("meta"):
        model = torchvision.models.get_model(name) if library else timm.create_model(name)
    keys = list(model.state_dict())
    kinds = Counter(site.kind for site in replace_all(model))
    assert tuple(kinds[kind] for kind in KINDS) == counts
    assert list(model.state_dict()) == keys
    assert {type(call.activation(model)) for call in trace(model) if call.kind} == {GCU}


def test_sigmoid_gates_and_output_functions_stay_but_a_hidden_sigmoid_is_a_site():
    def wiring(m, x):
        x = m.hidden(m.conv(x))
        x = x * m.gate(m.excite(m.squeeze_act(m.squeeze(x.mean((2, 3))))))[:, :, None, None]
        return m.softmax(m.head(x.mean((2, 3)))), m.probability(m.head(x.amax((2, 3))))

    model = Wired(
        wiring,
        conv=nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 1)),
        **{"hidden": nn.ReLU(), "squeeze": nn.Linear(4, 3), "squeeze_act": nn.ReLU()},
        **{"excite": nn.Linear(3, 4), "gate": nn.Sigmoid(), "head": nn.Linear(4, 5)},
        **{"softmax": nn.Softmax(1), "probability": nn.Sigmoid()},
    )
    found = [(site.name, site.kind, site.old, site.new) for site in replace_all(model)]
    assert found == [
        ("conv.1", "conv", "sigmoid", "gcu"),
        ("hidden", "conv", "relu", "gcu"),
        ("squeeze_act", "gate", "relu", "gcu"),
    ]


def test_the_kernel_of_linear_attention_stays():
    def wiring(m, x):
        q, k, v = m.qkv(m.act(m.embed(x))).chunk(3, -1)
        return m.kernel(q) @ (m.kernel(k).mT @ v)

    model = Wired(wiring, embed=nn.Linear(4, 4), act=nn.ReLU(), qkv=nn.Linear(4, 12), kernel=nn.ReLU())
    assert [site.name for site in replace_all(model, torch.rand(1, 5, 4))] == ["act"]


class OwnSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.sigmoid = nn.Parameter(torch.ones(4, 1, 1)), nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(self.beta * x)


def test_users_own_activations_are_recognised_by_what_they_do():
    others = [
        Wired(lambda m, x: 2 * x + 1),
        Wired(lambda m, x: x / x.norm(dim=1, keepdim=True)),
        *(timm.layers.DropPath(0.5) for _ in range(8)),
    ]
    snake = type("Snake", (nn.Module,), {"forward": lambda self, x: x + x.sin() ** 2})()
    clip_pixels = type("Clip", (nn.Module,), {"forward": lambda self, x: x.clamp(0, 1)})()
    model = nn.Sequential(clip_pixels, nn.Conv2d(3, 4, 1), OwnSwish(), snake, *others, nn.Conv2d(4, 4, 1))
    assert [(site.name, site.old) for site in replace_all(model)] == [("2", "OwnSwish"), ("3", "Snake")]


@pytest.mark.parametrize(
    ("conv", "shape"), [(nn.Conv1d, (1, 1, 9)), (nn.Conv2d, (4, 1, 6, 6)), (nn.Conv3d, (2, 1, 4, 4, 4))]
)
def test_other_inputs_need_an_example(conv, shape):
    features = nn.Sequential(conv(1, 1, 1), nn.ReLU(), conv(1, 4, 1), nn.ReLU(), nn.Flatten(2))
    model = nn.Sequential(features, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 4), nn.ReLU())
    with pytest.raises(InputError, match="example_inputs"):
        replace_all(model)
    assert [site.kind for site in replace_all(model, torch.rand(shape))] == ["conv", "conv", "dense"]


def mlp():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("match", [False, True])
@pytest.mark.parametrize(
    "shape", [(2,), (1, 2), (8, 2), (5, 2), (1, 5, 2), (5, 1, 2), (4, 4, 2), (2, 3, 4, 2)]
)
def test_one_call_suits_an_mlp_whatever_the_shape_of_its_input(shape, match):
    sites = replace_activations(model := mlp(), "gcu", example_inputs=torch.rand(shape), match=match)
    assert [(site.name, site.new) for site in sites] == [("1", "gcu"), ("3", "gcu")]
    assert sum(isinstance(module, GCU) for module in model.modules()) == 2


def test_an_activation_given_for_dense_sites_is_the_one_that_an_mlp_gets():
    x = torch.rand(5, 2)
    sites = replace_activations(mlp(), "gcu", dense="mish", example_inputs=x)
    assert [(site.kind, site.new) for site in sites] == [("dense", "mish")] * 2
    with pytest.raises(InputError, match="no gate site.* 2 dense"):
        replace_activations(mlp(), None, gate="gcu", example_inputs=x)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.dense, self.dense_act = (
            nn.Conv2d(3, 4, 1),
            nn.ReLU(),
            nn.Linear(3, 3),
            nn.ELU(),
        )

    def forward(self, image, facts):
        return {"map": self.act(self.conv(image)), "rest": (self.dense_act(self.dense(facts)), None)}


class OneDict(TwoInputs):
    def forward(self, batch):
        return super().forward(**batch)


def test_tuples_and_dicts_go_in_and_out():
    inputs = {"image": torch.rand(2, 3, 4, 4), "facts": torch.rand(2, 3)}
    for model, example in (TwoInputs(), inputs), (TwoInputs(), tuple(inputs.values())), (OneDict(), inputs):
        assert [site.kind for site in replace_all(model, example)] == ["conv", "dense"]


def test_a_model_that_reads_its_values_is_traced_for_real():
    model = Wired(lambda m, x: m.act(m.conv(x)) if x.sum() < 1 else x, conv=nn.Conv2d(3, 4, 1), act=nn.ReLU())
    assert [site.name for site in replace_all(model)] == ["act"]


def test_a_function_called_out_of_reach_is_named_in_a_warning():
    class Backbone(nn.Module):
        def features(self, x):
            return F.relu(x)

    model = Wired(lambda m, x: m.act(m.body.features(m.conv(x))), conv=nn.Conv2d(3, 4, 1), body=Backbone())
    model.act = nn.ReLU()
    with pytest.warns(UserWarning, match="body.functional_relu"):
        assert [site.name for site in replace_all(model)] == ["act"]


def test_a_container_gets_no_child_that_it_would_run_as_a_layer():
    class Block(nn.Sequential):
        def forward(self, x):
            return F.relu(super().forward(x))

    model = Block(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    with pytest.warns(UserWarning, match="functional_relu"):
        replace_all(model)
    assert len(model) == 3


def dense_network(wiring):
    return Wired(wiring, **{name: nn.Linear(4, 4) for name in "abcd"}, act=nn.Tanh())


def sites_of(model, **options):
    return [site.name for site in replace_activations(model, example_inputs=torch.rand(3, 4), **options)]


@pytest.mark.parametrize("mix", [lambda u, v, z: (1 - z) * u + z * v, torch.lerp])
def test_every_tanh_of_a_modified_mlp_is_a_site(mix):
    def wiring(m, x, f=torch.tanh):
        return m.d(mix(f(m.a(x)), f(m.b(x)), f(m.c(x))))

    model, x = dense_network(wiring), torch.rand(3, 4)
    assert len(sites_of(model)) == 3
    assert torch.equal(model(x), wiring(model, x, GCU()))


@pytest.mark.parametrize(
    ("hidden", "is_site"),
    [
        (lambda m, x: torch.sin(30 * m.a(x)), True),
        (lambda m, x: x + m.a(x).cos(), True),
        (lambda m, x: torch.sin(x @ (2 * m.a.weight).T), True),
        (lambda m, x: torch.sin(x * 8), False),
        (lambda m, x: torch.sin(m.b(x)), False),  # Its weights are fixed.
        (lambda m, x: torch.sin(x @ torch.eye(4)), False),
        (lambda m, x: torch.sin(z := m.a(x)) + torch.cos(z), False),
        (lambda m, x: (z := m.a(x)) + z.sin() ** 2, False),
        (lambda m, x: (z := m.a(x)) * z.tanh(), False),
        (lambda m, x: m.a(x).sigmoid() * m.b(x).tanh(), False),
        (lambda m, x: m.a(x).sigmoid() * m.b(x).sigmoid(), False),
    ],
)
@pytest.mark.filterwarnings("ignore:these activations were never called")
def test_a_sirens_sine_is_a_site_but_encodings_formulas_and_gates_stay(hidden, is_site):
    model = dense_network(lambda m, x: m.d(m.act(m.c(hidden(m, x)))))
    model.b.requires_grad_(False)
    assert len(sites_of(model)) == 1 + is_site


def test_a_name_forces_a_call_that_the_rules_pass_over():
    def wiring(m, x):
        return m.act(m.c(m.act(m.a(x)) * m.b(x).sigmoid()))

    model, x = dense_network(wiring), torch.rand(3, 4)
    with pytest.raises(InputError, match="sites= can name .* such as act#0"):
        sites_of(model)
    assert sites_of(model, sites="act#0, *sigmoid") == ["act#0", "functional_sigmoid"]
    assert torch.equal(model(x), model.c(GCU()(model.a(x)) * GCU()(model.b(x))).tanh())
    assert sites_of(model, conv="mish", sites="*") == ["act#0", "functional_sigmoid"]
