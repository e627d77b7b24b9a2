"""A replacement changes exactly the sites that it lists, in modules whose code is generated."""

import copy
import random
from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gcu_zoo import find_sites, gcu, replace_activations
from gcu_zoo.activations.matched import Matched

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error", "ignore:these activations were never")]
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))

# The ways to write an activation, and those in which a layer and its activation can be part of a pass.
CALLS = {
    "own": "self.own{k}({z})",
    "shared": "self.shared({z})",
    "function": "F.relu({z})",
    "method": "{z}.relu()",
    "attribute": "self.attribute({z})",
    "helper": "self.helper({z})",
}
STEPS = {
    "plain": ["h = x; x = {call}"],
    "loop": ["for _ in range(2):", "    h = x; x = {call}"],
    "checkpoint": ["x = checkpoint(lambda h: {call} * h, x, use_reentrant=False)"],
    "reentrant": ["f = lambda h: {call}", "x = reentrant(f, x) if self.training else f(x)"],
    "both modes": ["h = x", "if self.training:", "    x = 2 * {call}", "else:", "    x = {call}"],
    "training only": ["if self.training:", "    h = x; extra = extra + {call}.sum()"],
    "labels only": ["if labels is not None:", "    h = x; extra = extra + {call}.sum()"],
}  # fmt: skip
SITES_PER_STEP = {"training only": 0, "labels only": 0}
# A plain function that a checkpoint runs again would get the old activation.
REFUSED = {(step, style) for step in ("checkpoint", "reentrant") for style in ("function", "method")}
programs = st.lists(
    st.tuples(st.sampled_from([*STEPS]), st.sampled_from([*CALLS])), min_size=1, max_size=5
).filter(lambda program: any(SITES_PER_STEP.get(step, 1) for step, _ in program) and not REFUSED & {*program})


class Base(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(steps))
        self.shared, self.attribute = nn.ReLU(), F.relu
        for k in range(steps):
            setattr(self, f"own{k}", nn.ReLU())

    def helper(self, z):
        return F.relu(z)


def build(program, write_call):
    lines = ["class Generated(Base):", " def forward(self, x, labels=None):", "  extra = 0"]
    for k, (step, style) in enumerate(program):
        call = write_call(k, step, style).format(k=k, z=f"self.layers[{k}](h)")
        lines += ["  " + line.format(call=call) for line in STEPS[step]]
    namespace = {"__name__": "generated", "Base": Base, "F": F, "checkpoint": checkpoint}
    namespace["reentrant"] = partial(checkpoint, use_reentrant=True)
    exec("\n".join([*lines, "  return x.sum() + extra"]), namespace)
    torch.manual_seed(0)
    return namespace["Generated"](len(program))


def reference(program, activations):
    """The same layers, with the activation of site n looked up in a list."""
    first_sites = [sum(SITES_PER_STEP.get(step, 1) for step, _ in program[:k]) for k in range(len(program))]

    def write_call(k, step, style):
        if not SITES_PER_STEP.get(step, 1):
            return "F.relu({z})"
        return f"self.activations[{first_sites[k]}]({{z}})"

    model = build(program, write_call)
    model.activations = activations
    return model


def outcome(model, training, labels):
    model.train(training).zero_grad()
    loss = model(x := X.clone().requires_grad_(), labels)
    loss.backward()
    return loss, x.grad, [layer.weight.grad for layer in model.layers]


class Numbered(nn.Module):
    """Differs from site to site, so that a call which reaches another site's shows."""

    def __init__(self, number):
        super().__init__()
        self.register_buffer("frequency", torch.tensor(1 + number / 10))

    def forward(self, x):
        return gcu(self.frequency * x)


@pytest.mark.parametrize(("kind", "examples"), [("gcu", 30), ("numbered", 30), ("matched", 8)])
def test_exactly_the_listed_sites_change(kind, examples):
    @settings(max_examples=examples)
    @given(program=programs, data=st.data())
    def check(program, data):
        model = build(program, lambda k, step, style: CALLS[style])
        total = sum(SITES_PER_STEP.get(step, 1) for step, _ in program)
        activations, numbers, made = [F.relu] * total, count(), []

        def numbered():
            made.append(Numbered(next(numbers)))
            return made[-1]

        for _ in range(data.draw(st.integers(1, 2))):
            picked = sorted(data.draw(st.sets(st.integers(0, total - 1), min_size=1)))
            python_state, torch_state = random.getstate(), torch.get_rng_state()
            choice = "gcu" if kind == "gcu" else numbered
            sites = replace_activations(
                model, choice, sites=picked, example_inputs=X, match=kind == "matched"
            )
            assert len(sites) == len(picked)
            assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)
            wrappers = {
                module.activation: module for module in model.modules() if isinstance(module, Matched)
            }
            for at, new in zip(picked, made[-len(picked) :] or [gcu] * len(picked), strict=True):
                activations[at] = wrappers[new] if kind == "matched" else new

        assert [site.old != "relu" for site in find_sites(model, X)] == [f is not F.relu for f in activations]
        expected = reference(program, activations)
        for candidate in model, copy.deepcopy(model):
            for training, labels in (False, None), (True, None), (False, 1), (True, 1):
                assert_close(outcome(candidate, training, labels), outcome(expected, training, labels))

    check()
