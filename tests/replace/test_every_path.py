"""A replaced layer has its new activation on every path through it, and other calls keep their own."""

import copy
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.resnet import BasicBlock

from gcu_zoo import GCU, InputError, gcu, replace_activations
from gcu_zoo.activations.matched import Matched

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*stay. some calls of (relu|stages)")
matched_or_not = pytest.mark.parametrize("match", [False, True])


def replaced(model, match=False, **options):
    """The new activations, in forward order."""
    sites = replace_activations(model, "gcu", match=match, **{"example_inputs": X} | options)
    return [module for module in model.modules() if isinstance(module, Matched)] or [gcu] * len(sites)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)


class Hinge(Layers):
    def forward(self, x, y=None):
        z = self.b(F.relu(self.a(x))).mean((1, 2, 3))
        return z if y is None else F.relu(3 - y * z).mean()


@matched_or_not
def test_a_hinge_loss_stays(match):
    [f], y = replaced(model := Hinge(), match), torch.tensor([1.0, -1.0])
    z = model.b(f(model.a(X))).mean((1, 2, 3))
    for twin in model, pickle.loads(pickle.dumps(model)):
        assert_close((twin(X), twin(X, y)), (z, F.relu(3 - y * z).mean()))


def test_a_shared_modules_call_that_an_argument_adds_stays_whatever_self_is_called():
    class Optional(Auxiliary):
        def forward(net, x, more=False):
            return net.relu(net.a(x)), more and net.relu(net.b(x))

    replaced(model := Optional(nn.ReLU()))
    assert_close(model(X, True), (gcu(model.a(X)), F.relu(model.b(X))))


class Auxiliary(Layers):
    def __init__(self, activation):
        super().__init__()
        self.relu = activation

    def forward(self, x):
        aux = self.relu(self.b(x)) if self.training else None
        return self.relu(self.a(x)), aux


@pytest.mark.slow
@matched_or_not
def test_a_training_only_call_of_a_shared_module_stays(match):
    [f] = replaced(model := Auxiliary(nn.ReLU()), match)
    torch.compiler.reset()
    for twin in model, pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager"):
        assert_close(twin(X), (f(model.a(X)), F.relu(model.b(X))))


def test_checkpoints_with_one_module_at_such_a_place_still_load():
    replace_activations(model := Auxiliary(nn.PReLU()), "gcu")
    model.load_state_dict(Auxiliary(nn.PReLU(init=0.5)).state_dict())
    assert_close(model(X)[1], F.leaky_relu(model.b(X), 0.5))
    replace_activations(model := Auxiliary(nn.ReLU()), nn.PReLU)
    model.load_state_dict(Auxiliary(nn.PReLU(init=0.5)).state_dict())
    assert_close(model(X)[0], F.leaky_relu(model.a(X), 0.5))


class TwoViews(Layers):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(), self.b, nn.ReLU())

    def encode(self, x):
        return self.body(F.relu(self.a(x)))

    def forward(self, x, other=None):
        if self.training:
            return self.encode(x) + self.encode(-x)
        return self.encode(x) if other is None else self.encode(x) + self.encode(other)


@matched_or_not
def test_a_layer_keeps_its_new_activation_whichever_way_leads_to_it(match):
    replaced(model := TwoViews().eval(), match)
    expected = model(X) + model(-X)
    assert_close((model(X, -X), model.train()(X)), (expected, expected))


class Recurrent(Layers):
    def forward(self, x):
        for _ in range(x.shape[-1] - 2):
            x = torch.tanh(self.a(x))
        return self.b(x)


@matched_or_not
def test_a_loop_is_one_site_at_any_length(match):
    [f], longer = replaced(model := Recurrent(), match), torch.rand(1, 3, 5, 5)
    assert_close(model(longer), model.b(f(model.a(f(model.a(f(model.a(longer))))))))


def written(source, call):
    """A network whose methods are `source`, with each `act(` spelt as `call`."""
    namespace = {"__name__": "written", "Layers": Layers, "F": F, "checkpoint": checkpoint}
    exec(f"class Network(Layers):\n    flag = False\n{source.replace('act(', f'{call}(')}", namespace)
    model = namespace["Network"]()
    if call == "self.relu":
        model.relu = nn.ReLU()
    return model


either_way = pytest.mark.parametrize("call", ["self.relu", "F.relu"])
FLAGGED = """
    def forward(self, x):
        x = act(x) if self.flag else x
        h = act(self.a(x))
        h = act(h - 0.1) if self.flag else h
        y = self.b(h)
        return act(y) if self.flag else y
"""


@either_way
@matched_or_not
def test_clamps_behind_a_flag_stay(call, match):
    [f] = replaced(model := written(FLAGGED, call), match)
    assert_close(model(X), model.b(f(model.a(X))))
    model.flag = True
    assert_close(model(X), model.b((f(model.a(X.relu())) - 0.1).relu()).relu())


@either_way
def test_another_method_has_the_layers_activation_and_keeps_its_own_clamp(call):
    source = """
    def forward(self, x):
        return self.b(act(self.a(x)))
    def predict(self, x):
        return act(self.b(act(self.a(x))))
    def loss(self, x):
        return act(1 - self(x))
    """
    replaced(model := written(source, call))
    y = model.b(gcu(model.a(X)))
    assert_close((model(X), model.predict(X), model.loss(X)), (y, y.relu(), (1 - y).relu()))


def test_a_parents_clamp_through_its_childs_activation_stays():
    class Parent(Layers):
        def forward(self, x, clamp=False):
            y = self.b(self.block(x))
            return self.block.relu(y) if clamp else y

    model = Parent()
    model.block = written("    def forward(self, x): return act(self.a(x))", "self.relu")
    with pytest.warns(UserWarning, match="some calls of block.relu"):
        replaced(model)
    assert_close(model(X, True), model.b(gcu(model.block.a(X))).relu())


@either_way
@pytest.mark.parametrize("extra", ["act(z - 1)", "act(self.b(z))"])
def test_a_call_that_comes_between_a_layer_and_its_activation_is_refused(call, extra):
    source = f"""
    def forward(self, x):
        z = self.a(x)
        self.extra = {extra} if self.flag else None
        return self.b(act(z))
    """
    replaced(model := written(source, call))
    model.flag = True
    with pytest.raises(InputError, match="no telling which.*module of its own"):
        model(X)


@either_way
def test_a_layer_that_only_some_inputs_reach_takes_no_activation_away(call):
    source = """
    def forward(self, x):
        z = self.a(x) + (self.c(x) if self.flag else 0)
        return act(self.b(act(z)))
    """
    model = written(source, call)
    model.c = nn.Conv2d(3, 3, 1)
    replaced(model, sites=0)
    model.flag = True
    assert_close(model(X), model.b(gcu(model.a(X) + model.c(X))).relu())


def test_calls_after_bare_weights_are_told_apart_in_order_or_refused():
    class Bare(Layers):
        def forward(self, x, turns=2):
            for layer in (self.a, self.b, self.a)[:turns]:
                x = F.relu(F.conv2d(x, layer.weight))
            return x

    replaced(model := Bare(), sites=1)
    expected = gcu(F.conv2d(F.conv2d(X, model.a.weight).relu(), model.b.weight))
    assert_close((model(X), model.forward(X)), (expected, expected))
    for turns in 1, 3:
        with pytest.raises(InputError, match="no telling which"):
            model(X, turns)


DERIVATIVES = {
    "jacrev": lambda net, x: vmap(jacrev(net))(x).squeeze(1),
    "jacfwd": lambda net, x: vmap(jacfwd(net))(x).squeeze(1),
    "grad": lambda net, x: grad(lambda x: net(x).sum())(x),
    "jvp": lambda net, x: jvp(net, (x,), (torch.ones_like(x),))[1],
    "hessian": lambda net, x: vmap(hessian(net))(x).view_as(x),
}


@either_way
@pytest.mark.parametrize(
    ("name", "match", "alone"), [(name, at % 2 == 1, at > 2) for at, name in enumerate(DERIVATIVES)]
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_networks_own_derivative_is_that_of_its_new_activations(call, name, match, alone):
    class Physics(nn.Module):
        def forward(self, x):
            return None if alone else self.net(x), DERIVATIVES[name](self.net, x)

    model, x = Physics(), torch.randn(6, 1, requires_grad=True)
    model.net = net = written("    def forward(self, x): return self.c(act(self.b(act(self.a(x)))))", call)
    net.a, net.b, net.c = nn.Linear(1, 4), nn.Linear(4, 5), nn.Linear(5, 1)
    f, g = replaced(model, match, example_inputs=x)
    [expected] = torch.autograd.grad(net.c(g(net.b(f(net.a(x))))).sum(), x, create_graph=True)
    if name == "hessian":
        [expected] = torch.autograd.grad(expected.sum(), x)
    assert_close(model(x)[1], expected)


CHECKPOINTED = """
    def forward(self, x):
        return checkpoint(lambda h: act(self.b(act(self.a(h)))) * h, x, use_reentrant=False)
"""


@matched_or_not
def test_a_checkpoints_second_run_has_the_same_activations(match):
    f, g = replaced(model := written(CHECKPOINTED, "self.relu"), match)
    outputs = model(X), g(model.b(f(model.a(X)))) * X
    assert_close(*(torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in outputs))


def test_a_checkpoint_whose_second_run_would_differ_is_refused():
    with pytest.raises(InputError, match="Checkpoint a method instead"):
        replaced(written(CHECKPOINTED, "F.relu"))
    source = """
    def forward(self, x):
        return checkpoint(lambda h: act(self.b(act(h))), self.a(x), use_reentrant=False)
    """
    replaced(model := written(source, "self.relu"), sites=0)
    with pytest.raises(InputError, match="first in a checkpoint"):
        model(X).sum().backward()


def test_layers_that_are_swapped_for_others_keep_their_activations():
    replaced(model := BasicBlock(3, 3).eval(), match=True)
    assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))(X), model(X))


@pytest.mark.slow
def test_repvgg_keeps_its_activations_when_its_branches_are_fused():
    replaced(model := timm.models.byobnet.RepVggBlock(3, 3, layers=timm.models.byobnet.LayerFn()).eval())
    assert_close(timm.utils.reparameterize_model(model)(5 * X), model(5 * X), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "name", "kind"), [("test_resnet", "act1", "conv"), ("mobilenetv3_small_050", "act2", "dense")]
)
def test_an_activation_that_other_methods_only_repeat_is_a_plain_module(arch, name, kind):
    replace_activations(model := timm.create_model(arch), **{"conv": None, kind: "gcu"}, sites=name)
    assert isinstance(getattr(model, name), GCU)


class Head(nn.Conv2d):
    def forward(self, x):
        return F.relu(super().forward(x))


class Tasks(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.heads = nn.ModuleList(head() for _ in range(3))

    def forward(self, x, task=0):
        return self.heads[task](x)


@pytest.mark.parametrize(
    ("head", "names"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()), "heads.1.1, heads.2.1"),
        (lambda: Head(3, 3, 1), "heads.1, heads.2"),
    ],
)
def test_activations_that_were_never_called_are_named_until_all_are_replaced(head, names):
    with pytest.warns(UserWarning, match=f"never called.*: {names}[.] "):
        replaced(model := Tasks(head))
    with pytest.warns(UserWarning, match=f"never called.*: {names.split()[1]}[.] "):
        replaced(model, example_inputs=(X, 1))
    replaced(model, example_inputs=(X, 2))
    assert all(model(5 * X, task).min() < 0 for task in range(3))


class Branches(Layers):
    def forward(self, x, second=False):
        return F.relu(self.b(x)) if second else F.relu(self.a(x))


def test_a_path_that_was_not_traced_is_named_and_can_be_added():
    with pytest.warns(UserWarning, match="never called.*functional_relu"):
        replaced(model := Branches())
    assert_close(model(X, True), F.relu(model.b(X)))
    replace_activations(model, "mish", example_inputs=(X, True))
    assert_close((model(X), model(X, True)), (gcu(model.a(X)), F.mish(model.b(X))))


class Mixed(Layers):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(self.b(self.act(self.a(self.b(F.relu(self.a(x))).relu()))))


def replica_of(model):
    """What DataParallel's `replicate` does, which itself needs a GPU."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        for name, child in module._modules.items():
            setattr(replica, name, replicas[child])
        for name, parameter in module.named_parameters(recurse=False):
            setattr(replica, name, parameter.detach().clone())
    return replicas[model]


@matched_or_not
@pytest.mark.parametrize("sites", [None, [0, 3]])
def test_replicas_and_feature_extractors_run_the_new_network(match, sites):
    untouched = (model := Mixed())(X)
    replaced(model, match, sites=sites)
    expected = model(X)
    assert not torch.allclose(expected, untouched)
    wrapped = nn.Sequential(copy.deepcopy(model))
    assert_close(torch.fx.symbolic_trace(model)(X), expected)
    assert_close(create_feature_extractor(wrapped, {"0": "y"})(X)["y"], expected)
    assert_close(create_feature_extractor(model, {"act": "y"})(X)["y"], expected)
    replicas = [replica_of(model) for _ in range(4)]
    nn.init.zeros_(model.b.weight)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda replica: replica(X), replicas)), [expected] * 4)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_refuses_where_it_would_compile_the_old_function():
    replaced(model := Head(3, 3, 1))
    with pytest.raises(InputError, match="TorchScript would compile Head with its old"):
        torch.jit.script(model)
    assert_close(torch.jit.trace(model, X)(X), model(X))


def test_an_edit_to_its_code_leaves_a_pickled_model_whole(tmp_path, monkeypatch):
    source = (
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return torch.relu(super().forward(x))\n"
    )
    (tmp_path / "edited_network.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("edited_network")
    replaced(model := module.Net(4, 4))
    stored = pickle.dumps(model)
    exec(source.replace("        return", "        print(end=str())\n        return"), vars(module))
    assert_close(pickle.loads(stored)(X), gcu(F.linear(X, model.weight, model.bias)))


@either_way
@pytest.mark.parametrize(
    "source",
    [
        """
    def forward(self, x):
        for at, layer in enumerate([self.a, self.b]):
            x = layer(x)
            if at == 0 or self.flag:
                x = act(x)
        return x
    """,
        """
    def helper(self, z):
        return act(z)
    def forward(self, x):
        y = self.b(self.helper(self.a(x)))
        return self.helper(y) if self.flag else y
    """,
        """
    def forward(self, x):
        f = act
        y = self.b(f(self.a(x)))
        return f(y) if self.flag else y
    """,
    ],
    ids=["loop", "helper", "variable"],
)
def test_a_clamp_stays_that_goes_through_the_same_code_as_a_site(call, source):
    replaced(model := written(source.replace("= act\n", f"= {call}\n"), call))
    model.flag = True
    assert_close(model(X), model.b(gcu(model.a(X))).relu())


@pytest.mark.parametrize(
    ("site", "clamp"),
    [
        ("[f(self.a(x)) for f in self.acts][0]", "self.acts[0]"),
        ("self.acts[0](self.a(x))", "self.acts[self.flag - 1]"),
        ("self.acts['first'](self.a(x))", "self.acts['first']"),
        ("self.body(x)", "self.body[-1]"),
        ("self.stages[0](x)", "self.stages[0].inner.relu"),
    ],
)
def test_a_clamp_stays_that_reaches_a_site_by_index_or_from_afar(site, clamp):
    source = f"""
    def forward(self, x):
        y = self.b({site})
        return {clamp}(y) if self.flag else y
    """
    model, inner = (
        written(source, ""),
        written("    def forward(self, x): return act(self.a(x))", "self.relu"),
    )
    a = model.a
    if "body" in site or "stages" in site:
        del model.a
    if "body" in site:
        model.body = nn.Sequential(a, nn.ReLU())
    elif "stages" in site:
        model.stages, a = nn.ModuleList([nn.Sequential(OrderedDict(inner=inner))]), inner.a
    else:
        model.acts = nn.ModuleDict({"first": nn.ReLU()}) if "first" in site else nn.ModuleList([nn.ReLU()])
    replaced(model)
    model.flag = True
    assert_close(model(X), model.b(gcu(a(X))).relu())


@pytest.mark.parametrize(("traced", "other"), [("self.relu", "torch.relu"), ("F.relu", "self.relu")])
def test_a_layer_that_another_path_gives_the_old_activation_is_refused(traced, other):
    source = f"""
    def forward(self, x):
        return self.b({traced}(self.a(x)))
    def features(self, x):
        return {other}(self.a(x))
    """
    with pytest.raises(InputError, match="Network.features has a path"):
        replaced(written(source, "self.relu"))


def test_a_loop_that_only_spares_its_last_layer_gets_a_plain_module():
    source = """
    def forward(self, x):
        for at, layer in enumerate([self.a, self.b]):
            x = layer(x)
            if at < 1:
                x = act(x)
        return x
    """
    replaced(model := written(source, "self.relu"))
    assert isinstance(model.relu, GCU)
