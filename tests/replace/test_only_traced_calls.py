"""Calls off the traced path stay, and the traced ones change however the model is run."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

from gcu_zoo import InputError, gcu, replace_activations
from gcu_zoo.activations.matched import Matched

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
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


def test_a_loop_may_run_longer_unless_its_turns_differ():
    replaced(model := Recurrent())
    longer = torch.rand(1, 3, 5, 5)
    assert_close(model(longer), model.b(gcu(model.a(gcu(model.a(gcu(model.a(longer))))))))
    replace_activations(model, "mish", sites=0, example_inputs=X)
    with pytest.raises(RuntimeError, match="3 times, but 2 times"):
        model(longer)


class Checkpointed(Layers):
    def forward(self, x):
        def outer(h):
            return checkpoint(lambda h: F.max_pool2d(F.relu(self.b(h)), 2), F.relu(h), use_reentrant=False)

        return checkpoint(outer, self.a(x), use_reentrant=False)


@matched_or_not
def test_checkpoints_within_checkpoints_give_the_right_gradients(match):
    f, g = replaced(model := Checkpointed(), match)
    outputs = model(X), F.max_pool2d(g(model.b(f(model.a(X)))), 2)
    assert_close(*(torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in outputs))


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
    with pytest.warns(UserWarning, match="Branches.forward took a path that wasn't traced"):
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


def test_an_edit_that_moves_no_call_leaves_a_pickled_model_whole(tmp_path, monkeypatch):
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
    exec(source.replace("        return", "        # A comment.\n        return  "), vars(module))
    assert_close(pickle.loads(stored)(X), gcu(F.linear(X, model.weight, model.bias)))
