"""Which finished trials `compare` reuses, and what each trial starts from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from gcu_zoo import InputError, compare, load_report
from gcu_zoo.report import writing
from gcu_zoo.runs import fingerprint

PRELUDE = """
import argparse, copy, dataclasses, enum, functools, glob, os, pathlib, random, sys, threading
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import gcu_zoo
torch.manual_seed(0)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Run a notebook's cell and compare its `train`. Gives each trial's figure, and how many of them ran."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(writing, "section_plots", lambda *_: [])

    def call(cell, seeds=1, **arguments):
        sys.modules.pop("helpers", None)
        exec(PRELUDE + cell, namespace := {"__name__": "__main__"})
        capfd.readouterr()
        report = compare(namespace["train"], ["relu"], out="out", metric="psnr", seeds=seeds, **arguments)
        call.printed = capfd.readouterr().out
        return [row["psnr_mean"] for row in report.rows], call.printed.count("finished ")

    yield call
    sys.modules.pop("helpers", None)


def returning(expression):
    return f"\ndef train(t):\n    return {expression}"


def write(name, text="'NUM'"):
    return f"pathlib.Path({name!r}).write_text({text})\n"


# In each of these, the figure is NUM.
EDITS = {
    "a config that train writes to": "C = {'n': NUM}\ndef train(t):\n C['seed'] = t.seed\n return C['n']",
    "a local named like a global": "n = NUM\ndef f(k):\n n = []\n n.append(k)\n return n[0]"
    + returning("f(n)"),
    "a lazy layer": "NET = nn.LazyLinear(NUM)" + returning("NET(torch.ones(2)).numel()"),
    "a loader": "L = DataLoader(TensorDataset(torch.ones(9)), NUM)" + returning("len(next(iter(L))[0])"),
    "an array's middle": "X = np.zeros(5000)\nX[2500] = NUM" + returning("X.sum()"),
    "a class's body": "N = NUM\ndef train(t):\n class C:\n  n = N\n return C.n",
    "a keyword's name": "f = lambda x1=0, x3=0: x1 + 3 * x3" + returning("f(xNUM=1)"),
    "a dataclass": "@dataclasses.dataclass\nclass C:\n n: int = NUM" + returning("C().n"),
    "an enum": "class E(enum.Enum):\n N = NUM" + returning("E.N.value"),
    "a decorated helper": "@torch.no_grad()\ndef f(): return NUM" + returning("f()"),
    "a compiled helper": "f = torch.compile(lambda: NUM, backend='eager')" + returning("f()"),
    "a closure": "train = (lambda n: lambda t: n)(NUM)",
    "a set": "S = {'a' * NUM, ''}" + returning("max(map(len, S))"),
    "torch's default type": "torch.set_default_dtype({1: torch.float32, 3: torch.float64}[NUM])"
    + returning("torch.ones(1).element_size() / 2 - 1"),
    "a file": write("d") + returning("float(open('d').read())"),
    "a file behind a cache": write("d")
    + "f = functools.cache(lambda: float(open('d').read()))"
    + returning("f()"),
    "a file that only a data worker reads": write("d")
    + "class D:\n __len__ = lambda _: 1\n __getitem__ = lambda *_: float(open('d').read())"
    + returning("next(iter(DataLoader(D(), num_workers=1, multiprocessing_context='fork')))"),
    "a file that Python doesn't open": "from safetensors.torch import *\nos.makedirs('w', exist_ok=True)\n"
    "save_file({'n': torch.tensor(NUM)}, 'w/n.st')" + returning("load_file(os.path.join('w', 'n.st'))['n']"),
    "a folder": "for i in range(NUM): os.makedirs(f'f/{i}', exist_ok=True)"
    + returning("len(glob.glob('f/*'))"),
    "a variable": "os.environ['EPOCHS'] = 'NUM'" + returning("float(os.getenv('EPOCHS'))"),
    "a variable that wasn't set": "if NUM > 1: os.environ['N'] = 'NUM'"
    + returning("int(os.environ.get('N', 1))"),
    "a flag": "sys.argv = ['', 'NUM']" + returning("int(sys.argv[1])"),
    "another module": write("helpers.py", "'def f(): return NUM'")
    + "import helpers"
    + returning("helpers.f()"),
    "a config that it runs": write("c.py", "'N = NUM' + ' ' * NUM")
    + "from importlib.machinery import SourceFileLoader as L\n"
    + "def train(t):\n L('c', 'c.py').exec_module(c := type(os)('c'))\n return c.N",
    "a cached property": "class C:\n n = functools.cached_property(lambda _: NUM)" + returning("C().n"),
    "a late import": write("helpers.py", "'N = NUM'") + "def train(t):\n from helpers import N\n return N",
}


@pytest.mark.parametrize("cell", EDITS.values(), ids=EDITS)
def test_an_edit_runs_the_trials_again_and_nothing_else_does(run, cell, monkeypatch, request):
    monkeypatch.setattr(sys, "argv", sys.argv)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    assert run(cell.replace("NUM", "1")) == ([1], 1)
    assert run("# A comment.\n" + cell.replace("NUM", "1").replace("(t):\n", "(t):\n\n"), seeds=2) == ([1], 1)
    assert run(cell.replace("NUM", "3")) == ([3], 1)
    assert "has changed" in run.printed and load_report("out").rows[0]["n"] == 1


def test_it_names_what_changed_and_undoing_that_brings_the_trials_back(run):
    cell = write("d") + "GAIN = 1" + returning("GAIN * float(open('d').read())")
    run(cell.replace("NUM", "1"))
    assert run(cell.replace("NUM", "2")) == ([2], 1) and "the file d has changed" in run.printed
    assert run(cell.replace("NUM", "1")) == ([1], 0)
    run(cell.replace("NUM", "1").replace("GAIN = 1", "GAIN = 2"))
    assert "GAIN has changed" in run.printed


@pytest.mark.parametrize("holder, use", [("argparse.Namespace", "args.lr"), ("dict", "args['lr']")])
def test_a_field_that_train_does_not_read_may_change(run, holder, use):
    cell = f"args = {holder}(lr=0.5, seeds=NUM)" + returning(use)
    run(cell.replace("NUM", "1"))
    assert run(cell.replace("NUM", "2"), seeds=2) == ([0.5], 1)


def test_what_a_trial_writes_is_no_input(run):
    cell = """
import time
def train(t):
    time.sleep(0.02)
    torch.save(torch.tensor(t.seed), "best.pt")
    with open("log.txt", "a") as log:
        log.write("x")
    return torch.load("best.pt") + 0 * len(open("log.txt").read())
"""
    assert [run(cell, seeds=count)[1] for count in (2, 3, 3)] == [2, 1, 0]


def test_a_file_that_changes_between_trials_is_reported(run):
    cell = write("d", "'1'") + "def train(t):\n n = float(open('d').read())\n os.utime('d')\n return n"
    with pytest.warns(UserWarning, match="the file d changed while"):
        run(cell)


@pytest.mark.parametrize(
    "cell, words",
    [
        ("LOCK = threading.Lock()" + returning("LOCK.locked()"), "LOCK, which holds a lock"),
        ("N = 0" + returning("globals()['N']"), "train, which calls globals"),
        (returning("os.system('exit 0')"), "another program"),
    ],
)
def test_where_it_cannot_tell_it_asks_for_a_version(run, cell, words):
    assert run(cell) == ([0], 1)
    with pytest.raises(InputError, match=f"{words}.*pass version=") as refusal:
        run(cell)
    assert run(cell, version=str(refusal.value).split("version='")[1][:12]) == ([0], 0)


def test_a_grids_objects_are_told_apart_or_refused(run):
    cell, rows = returning("t.params['loader'].batch_size"), [0] * 9
    assert sorted(run(cell, grid={"loader": [DataLoader(rows, size) for size in (2, 4)]})[0]) == [2, 4]
    assert run(cell, grid={"loader": DataLoader(rows, 4)})[1] == 0
    with pytest.raises(InputError, match="stored as one"):
        run(cell, grid={"batches": [1, 1.0]})


# Each of these gives 1 in a trial that starts afresh.
CARRIED = {
    "a network and its optimiser": """
NET = nn.Linear(1, 1); nn.init.zeros_(NET.bias); SGD = torch.optim.SGD(NET.parameters(), 1, momentum=0.9)
def train(t):
    (-NET.bias.sum()).backward(); SGD.step()
    return NET.bias
""",
    "an activation": """
PARTS = {"net": nn.Sequential(nn.Linear(1, 1), nn.ReLU())}
def train(t):
    was_relu = type(PARTS["net"][1]) is nn.ReLU
    PARTS["net"][1] = nn.Tanh()
    return was_relu
""",
    "a rate": "C = {'lr': 2}\ndef train(t):\n C['lr'] /= 2\n return C['lr']",
    "a global": "def train(t):\n global N\n try: N += 1\n except NameError: N = 1\n return N",
    "a class": "class C:\n seen = []\ndef train(t):\n C.seen.append(0)\n return len(C.seen)",
    "a default": "def train(t, seen=[]):\n seen.append(0)\n return len(seen)",
    "a partial": "train = functools.partial(lambda x, t: x.add_(1), torch.zeros(1))",
    "a cache": "f = functools.cache(lambda: torch.zeros(1))" + returning("f().add_(1)"),
    "a generator": "G = np.random.default_rng(0)\nFIRST = copy.deepcopy(G).random()"
    + returning("G.random() == FIRST"),
    "the seeded generator": "from random import random as r"
    + returning("r() == random.Random(t.seed).random()"),
    "a module": write("helpers.py", "'N = [0]'")
    + "import helpers\ndef train(t):\n helpers.N[0] += 1\n return helpers.N[0]",
    "the environment": returning("os.environ.setdefault('N', str(t.seed)) == str(t.seed)"),
    "beside a lock": "class C: pass\nc = C(); c.lock, c.n = threading.Lock(), 0\n"
    "def train(t):\n c.n += 1\n return c.n",
}


@pytest.mark.parametrize("cell", CARRIED.values(), ids=CARRIED)
def test_every_trial_starts_from_the_same_state(run, cell):
    assert run(cell, seeds=2) == ([1], 2)


def test_a_version_changes_nothing_in_that(run):
    assert run(CARRIED["a network and its optimiser"], seeds=2, version="1") == ([1], 2)


@pytest.mark.parametrize(
    "cell, words",
    [
        ("BATCHES = (i for i in range(9))" + returning("next(BATCHES)"), "BATCHES holds an iterator"),
        ("X = torch.zeros(99)" + returning("X.add_(1)[0]"), "train changes X"),
    ],
)
def test_state_that_cannot_be_copied_is_refused(run, monkeypatch, cell, words):
    monkeypatch.setattr(fingerprint, "_LARGE_BYTES", 100)
    with pytest.raises(InputError, match=words):
        run(cell, seeds=2)
    assert not list(Path("out").glob("*/result.json"))


@pytest.mark.slow
def test_another_process_has_the_same_fingerprint(tmp_path):
    script = f"""{PRELUDE}
from sklearn.preprocessing import StandardScaler
from gcu_zoo.runs.fingerprint import Fingerprint
import lightning, logging, pandas, typing
@dataclasses.dataclass(frozen=True)
class Options:
    names: frozenset = frozenset("abcdef")
    sizes: list = dataclasses.field(default_factory=list)
class Pair(typing.NamedTuple):
    left: int = 1
class Task(lightning.LightningModule):
    def forward(self, x):
        return super().forward(x) if x in {{"p", "q", "r"}} else None
USED = [
    Options(), Pair(), Task(), pandas.DataFrame({{"a": ["x", "y"], "b": [1.0, 2.0]}}), logging.getLogger("a"),
    StandardScaler().fit(np.eye(2)), DataLoader(TensorDataset(torch.rand(4)), shuffle=True), sys.stdout,
    nn.Sequential(nn.LazyLinear(2), gcu_zoo.GCU()), torch.compile(nn.Linear(1, 1)), torch.sin, np.random.rand,
    torch.eye(2).to_sparse(), torch.ones(2, 3, dtype=torch.bfloat16).T, pathlib.Path("a"), gcu_zoo.compare,
]
found = Fingerprint(lambda: USED)
print(found.digest, found.unknown)
"""
    printed = set()
    for seed, text in enumerate([script, script.replace("\n", "\n# A comment.\n\n")]):
        (file := tmp_path / f"script{seed}.py").write_text(text)
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        printed.add(subprocess.check_output([sys.executable, file], env=environment, text=True))
    assert len(printed) == 1 and printed.pop().endswith(" []\n")


def test_the_trials_of_version_0_2_report_and_count_under_their_version(run, request):
    shutil.copytree(request.config.rootpath / "tests/samples/trials_0_2", "out")
    assert "gcu is better than relu: psnr +5.00" in str(load_report("out"))
    assert run(returning("20.3"), seeds=4, version="7f9eee8f80c14f3a") == (pytest.approx([20.15, 25.1]), 1)
    assert run(returning("1")) == ([1], 1) and "pass version='7f9eee8f80c14f3a'" in run.printed
