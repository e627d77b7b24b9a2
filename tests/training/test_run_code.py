"""Which edits to the user's code make a run another one."""

import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from gcu_zoo import user_code
from gcu_zoo.activations import registry as activations
from gcu_zoo.data import registry as datasets
from gcu_zoo.models import registry as models
from gcu_zoo.training.run_code import OwnCode

MINE = '''
"""My activations."""
import functools, math, random
import torch
from torch import nn
import gcu_zoo
import helpers
from helpers import OFFSET
from kit import shapes

SLOPE = 2.0
NOISE = 0
TABLE = {"power": 1}
TABLE["shift"] = 5
CALLS = []
x = "not the x of forward"

def bend(x):
    return x * SLOPE + TABLE["shift"] + NOISE

class Base(nn.Module):
    gain = 1.5

class Wave(Base):
    """A wave."""
    def forward(self, x):
        from late import twist
        CALLS.append(1)
        return self.gain * helpers.wobble(bend(x)) + OFFSET + shapes.square(twist(x))  # the formula

class Scaled(nn.Module):
    def __init__(self, k=1, j=1):
        super().__init__()
        self.k = k
    def forward(self, x):
        return torch.sin(self.k * x)

def make(rate):
    class Made(nn.Module):
        def forward(self, x):
            return x.cos() * rate
    return Made

class Square(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x**2)

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.LazyLinear(16), gcu_zoo.create_activation("made"))

def stripes(split):
    return [(torch.ones(3, 8, 8), 0)] * 40

gcu_zoo.register_activation("wave", Wave, norm_scale=0.5)
gcu_zoo.register_activation("made", make(7))
gcu_zoo.register_activation("square", Square.apply)
for k in (1, 2):
    gcu_zoo.register_activation(f"scaled{k}", functools.partial(Scaled, k, j=3))
for name, factory in {"low": lambda: Scaled(0.25), "high": lambda: Scaled(40)}.items():
    gcu_zoo.register_activation(name, factory)
gcu_zoo.register_model("net", Net)
gcu_zoo.register_dataset("stripes", stripes)

@gcu_zoo.register_activation("plain")
def plain(x):
    return x * x.tanh()

if __name__ == "__main__":
    pass  # a demo
'''
FILES = {
    "mine.py": MINE,
    "helpers.py": "OFFSET = 0.125\ndef wobble(x): return x.sinh()\ndef spare(x): return x.exp()\n",
    "late.py": "def twist(x): return x.atan()\n",
    "kit/__init__.py": "from . import shapes\n",
    "kit/shapes.py": "from .base import *\ndef square(x): return x**EXPONENT\n",
    "kit/base.py": "EXPONENT = 4\nSPARE = 99\n",
}
ACTIVATIONS = {"wave", "made", "square", "scaled1", "scaled2", "low", "high", "plain"}
USING_SCALED = {"scaled1", "scaled2", "low", "high"}
ALL_RUNS = ACTIVATIONS | {"relu", "net", "stripes"}


def own_code(name):
    model = {"arch": "net" if name == "net" else "compact_cnn", "arch_args": None, "activation_args": None}
    model |= {"conv_activation": "relu" if name == "net" else name, "dense_activation": None}
    trainer = dict.fromkeys(["callbacks", "plugins", "strategy", "accelerator"])
    data = {"dataset": "stripes" if name == "stripes" else "digits"}
    return OwnCode(SimpleNamespace(config={"model": model, "data": data, "trainer": trainer}))


def entries(name):
    return own_code(name).entries


@pytest.fixture
def load(tmp_path):
    """Write the files with an edit, load them as a new process would, and give each run's entries."""
    folders = (tmp_path / str(number) for number in count())

    def call(old="", new="", *, how="--import", then=lambda namespace: None):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        folder = next(folders)
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            edited = text.replace(old, new) if old else text + new * (name == "mine.py")
            (folder / name).write_text(edited)
        with (
            patch.object(sys, "path", [*sys.path, str(folder)]),
            patch.dict(activations._ACTIVATIONS),
            patch.dict(models._MODELS),
            patch.dict(datasets._FACTORIES),
            patch.dict(user_code._imported),
        ):
            try:
                if how == "--import":
                    user_code.import_user_code(str(folder / "mine.py"))
                    namespace = vars(sys.modules["gcu_zoo_user_0"])
                elif how == "import":
                    namespace = vars(__import__("mine"))
                else:  # as a notebook runs a cell
                    exec((folder / "mine.py").read_text(), namespace := {"__name__": "__main__"})
                then(namespace)
                return {name: entries(name) for name in ALL_RUNS}
            finally:
                for name in "gcu_zoo_user_0", "mine", "helpers", "late", "kit", "kit.shapes", "kit.base":
                    sys.modules.pop(name, None)

    return call


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


def test_each_entry_is_none_where_it_does_not_apply(load):
    found = load()
    assert {name for name in found if found[name]["code"]} == {"net", "stripes"}
    assert {name for name in found if found[name]["activation_code"]} == ACTIVATIONS
    assert len({found[name]["activation_code"] for name in ACTIVATIONS}) == len(ACTIVATIONS)


EDITS = [
    ("", "class Unused(nn.Module):\n    pass\ngcu_zoo.register_activation('unused', Unused)\n", set()),
    ("", "print('loaded')\nSPARE = torch.zeros(3)\nSPARE.add_(1)\n", set()),
    ("# the formula", "# another comment\n\n", set()),
    ('    """A wave."""\n', "", set()),
    ("def bend(x):\n", 'def bend(\n    x,\n):\n    """Bend it."""\n', set()),
    ('SLOPE + TABLE["shift"]', "(SLOPE)+TABLE[ 'shift' ]", set()),
    ("import functools, math, random", "import random, functools, os, math", set()),
    ("not the x of forward", "still not", set()),
    ("x.exp()", "x.log()", set()),
    ("SPARE = 99", "SPARE = 98", set()),
    ("pass  # a demo", "torch.manual_seed(1)", set()),
    ("for k in (1, 2)", "for k in (1, 2, 3)", set()),
    ("+ OFFSET", "- OFFSET", {"wave"}),
    ("SLOPE = 2.0", "SLOPE = 2.5", {"wave"}),
    ("", "SLOPE *= 2\n", {"wave"}),
    ("", "Wave.gain = 9\n", {"wave"}),
    ('"shift"] = 5', '"shift"] = 6', {"wave"}),
    ("gain = 1.5", "gain = 1.6", {"wave"}),
    ("x.sinh()", "x.cosh()", {"wave"}),
    ("OFFSET = 0.125", "OFFSET = 0.25", {"wave"}),
    ("EXPONENT = 4", "EXPONENT = 6", {"wave"}),
    ("norm_scale=0.5", "norm_scale=0.4", {"wave"}),
    ("torch.sin(", "torch.cos(", USING_SCALED),
    ("j=3", "j=4", {"scaled1", "scaled2"}),
    ("Scaled(40)", "Scaled(50)", {"high"}),
    ("make(7)", "make(8)", {"made", "net"}),
    ("x.cos() * rate", "x.cos() / rate", {"made", "net"}),
    ("x**2", "x**3", {"square"}),
    ("x * x.tanh()", "x + x.tanh()", {"plain"}),
    ("LazyLinear(16)", "LazyLinear(32)", {"net"}),
    ("* 40", "* 41", {"stripes"}),
    ("x.atan()", "x.asin()", {"wave"}),
]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--import", "cell"])
def test_an_edit_changes_the_runs_that_use_it_and_no_others(load, how):
    before = load(how=how)
    found = {(old, new): changed(before, load(old, new, how=how)) for old, new, _ in EDITS}
    assert found == {(old, new): runs for old, new, runs in EDITS}


@pytest.mark.parametrize(
    "patch_with",
    [
        "nn.Module.ours = {}",
        "setattr(nn.Module, 'ours', {})",
        "target = nn.Module\ntarget.ours = {}",
        "def mark(cls):\n    cls.ours = {}\nmark(nn.Module)",
        "SEED = {}\ntorch.manual_seed(SEED)",
        "helpers.OFFSET = {}",
        "exec('SLOPE = {}')",
    ],
)
def test_a_patch_counts_for_every_run(load, monkeypatch, patch_with):
    monkeypatch.setattr("torch.nn.Module.ours", 0, raising=False)
    first, second = (load("", patch_with.format(value)) for value in (1, 2))
    assert all(first[name]["code"] not in (None, second[name]["code"]) for name in ALL_RUNS)


def test_the_whole_file_counts_for_code_that_looks_names_up(load):
    looked_up = "gcu_zoo.register_activation('elu', lambda: globals()['Scaled']())\n"
    digests = []
    for old, new in ("", looked_up), ("", looked_up), ("", looked_up + "Scaled.gain = 2"):
        load(old, new, then=lambda _: digests.append(entries("elu")))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("block", ["running", "on_copies"])
def test_running_the_code_is_no_edit(load, block):
    def use(names):
        with getattr(own_code("wave"), block)():
            names["Wave"]()(torch.ones(2))

    assert load(then=use) == load()


def test_what_a_file_draws_as_it_is_imported_is_the_same_each_time(load):
    drawn = "NOISE = 0", "NOISE = random.random() + torch.rand(())"
    assert load(*drawn) == load(*drawn) != load()


def test_a_monotone_twin_depends_on_its_formula(load):
    found = []
    for edit in (), ("x * x.tanh()", "x + x.tanh()"):
        load(*edit, then=lambda _: found.append(entries("monotone_plain")["activation_code"]))
    assert None not in found and found[0] != found[1]


def test_a_file_is_the_same_code_whether_a_script_or_the_command_imports_it(load):
    assert load(how="import") == load()


def test_what_runs_counts_where_the_file_says_otherwise(load):
    def edit_the_file(namespace):
        Path(namespace["__file__"]).write_text(MINE.replace("+ OFFSET", "- OFFSET"))

    assert load(then=edit_the_file) == load()
    two, three = (load(how="import", then=lambda names, to=to: names.update(SLOPE=to)) for to in (2.5, 3.0))
    assert changed(two, three) == {"wave"}


def test_the_fields_of_a_notebooks_own_object_count(load):
    cell = "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Options:\n    slope: float\n"
    cell += "options = Options({})\ndef bend(x): return x * options.slope\n"
    first, same, other = (load("", cell.format(slope), how="cell") for slope in (1, 1, 2))
    assert changed(first, same) == set() and changed(first, other) == {"wave"}


def test_only_the_arguments_that_a_script_reads_count(load):
    script = "import argparse\nargs = argparse.Namespace(slope={}, seed={})\n"
    script += "def bend(x): return x * args.slope\n"
    first, other_seed, other_slope = (
        load("", script.format(*a), how="cell") for a in [(1, 0), (1, 1), (2, 0)]
    )
    assert changed(first, other_seed) == set() and changed(first, other_slope) == {"wave"}


def test_a_relative_path_counts_whole_and_an_absolute_one_by_its_name(load):
    cell = "import pathlib\nTERMS = pathlib.Path({!r})\ndef bend(x): return x * float(TERMS.read_text())\n"
    first, second, here, there = (
        load("", cell.format(path), how="cell") for path in ("v1/terms", "v2/terms", "/a/terms", "/b/terms")
    )
    assert changed(first, second) == {"wave"} and changed(here, there) == set()
