"""Which finished trials `compare` reuses, and what each trial starts from."""

import json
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
from gcu_zoo.reuse import fingerprint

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
        call.names = namespace
        call.printed = capfd.readouterr().out
        return [row["psnr_mean"] for row in report.rows], call.printed.count("finished ")

    yield call
    sys.modules.pop("helpers", None)


def returning(expression):
    return f"\ndef train(t):\n    return {expression}"


def write(name, text="'NUM'"):
    return f"pathlib.Path({name!r}).write_text({text})\n"


SAFETENSORS = """
import safetensors.numpy as st
save = lambda name, n: st.save_file({'n': np.array([n])}, name)
load = lambda name: st.load_file(name)['n'][0]
"""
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
    "a named tuple": "import typing\nclass C(typing.NamedTuple):\n n: int = NUM" + returning("C().n"),
    "a base class": "class B:\n n = NUM\nclass C(B): pass" + returning("C.n"),
    "a metaclass": "class M(type):\n __call__ = lambda _: NUM\nclass C(metaclass=M): pass" + returning("C()"),
    "a patch": "nn.Identity.forward = lambda _, x: NUM * x" + returning("nn.Identity()(1)"),
    "a slot": "class C:\n __slots__ = 'n'\nc = C(); c.n = NUM" + returning("c.n"),
    "a keyword's default": "def f(*, n=NUM): return n" + returning("f()"),
    "a bound method": "class C:\n def run(self, t): return self.n\nc = C(); c.n = NUM; train = c.run",
    "a sparse tensor": "X = (NUM * torch.eye(1)).to_sparse()" + returning("X.to_dense()"),
    "a mask": "X = np.ma.array([1, 2], mask=[0, NUM == 1])" + returning("X.sum()"),
    "tied weights": "L = nn.Linear(1, 1, False)\n"
    "NET = nn.Sequential(*[L if NUM == 1 else copy.deepcopy(L) for _ in range(3)])"
    + returning("len(list(NET.parameters()))"),
    "the class of a pickle": write("helpers.py", "'class C: n = NUM'")
    + "import helpers; torch.save(helpers.C(), 'c.pt')"
    + returning("torch.load('c.pt', weights_only=False).n"),
    "a file that appears": "if NUM > 1: open('1.flag', 'w').close()"
    + returning("3 if os.path.exists(f'{0 * t.seed + 1}.flag') else 1"),
    "a file that vanishes": "open('f', 'w').close() if NUM == 1 else os.remove('f')"
    + returning("1 if pathlib.Path('f').is_file() else 3"),
    "a file that failed to open": "if NUM > 1: np.save('n', 3)\n"
    "def train(t):\n try: return np.load('n.npy')\n except OSError: return 1",
    "a file whose name is put together": SAFETENSORS
    + "os.makedirs('w/fold0', exist_ok=True); save('w/fold0/part7.st', NUM)"
    + returning("load(f'w/fold{0 * t.seed}/part{7}.st')"),
    "a file of a kind that it also writes": SAFETENSORS
    + "os.makedirs('w', exist_ok=True); save('w/0.st', NUM)"
    + returning("save(t.folder / f'{0}.st', 0) or load(f'w/{0}.st')"),
    "a file in the folder of a variable": SAFETENSORS
    + "os.makedirs('x', exist_ok=True); save('x/0.st', NUM); os.environ['DATA'] = os.path.abspath('x')"
    + returning("load('{}/{}.st'.format(os.environ['DATA'], 0))"),
    "the files of a listed folder": SAFETENSORS
    + "os.makedirs('w', exist_ok=True); save('w/a.st', NUM)"
    + returning("sum(load(entry.path) for entry in os.scandir('w'))"),
    "a folder of shards": "import pyarrow as pa, pyarrow.parquet as pq\nos.makedirs('rows', exist_ok=True)\n"
    "pq.write_table(pa.table({'n': [NUM]}), 'rows/0.parquet')"
    + returning("pq.read_table('rows')['n'][0].as_py()"),
    "a database": "import sqlite3\nif os.path.exists('n.db'): os.remove('n.db')\n"
    "sqlite3.connect('n.db').executescript('create table t as select NUM').connection.close()"
    + returning("sqlite3.connect('n.db').execute('select * from t').fetchone()[0]"),
    "a late import": write("helpers.py", "'N = NUM'") + "def train(t):\n from helpers import N\n return N",
}


@pytest.mark.parametrize("cell", EDITS.values(), ids=EDITS)
def test_an_edit_runs_the_trials_again_and_nothing_else_does(run, cell, monkeypatch, request):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(torch.nn.Identity, "forward", torch.nn.Identity.forward)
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
    if os.path.exists("best.pt"):
        os.remove("best.pt")
    torch.save(torch.tensor(t.seed), "best.pt")
    os.makedirs("kept", exist_ok=True)
    if not os.path.exists(name := f"kept/{t.seed}.pt"):
        torch.save(torch.rand(()), name)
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
        ("N = 0" + returning("globals()['N']"), "train, which uses globals"),
        ("N = 0" + returning("sys.modules['math'].floor(N)"), "train, which uses sys.modules"),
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
    "a partial": "train = functools.partial(lambda x, t: x.append(0) or len(x), [])",
    "an array": "X = np.zeros(1)\ndef train(t):\n X[0] += 1\n return X[0]",
    "a table": "import pandas\nX = pandas.DataFrame({'n': [0]})\ndef train(t):\n X['m'] = 0\n X['n'] += 1\n"
    " return X.n[0]",
    "a list": "X = [0, 1]\ndef train(t):\n X.reverse()\n return X[0]",
    "a cache": "f = functools.cache(lambda: torch.zeros(1))" + returning("f().add_(1)"),
    "a generator": "G = np.random.default_rng(0)\nFIRST = copy.deepcopy(G).random()"
    + returning("G.random() == FIRST"),
    "the seeded generator": "from random import random as r"
    + returning("r() == random.Random(t.seed).random()"),
    "a module": write("helpers.py", "'N = []'")
    + "import helpers\ndef train(t):\n helpers.N.append(0)\n return len(helpers.N)",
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


# In each of these, `kept` should hold what is given after three seeds.
WRITES = {
    "kept = {}\ndef write(t): kept[t.seed] = 1": {0: 1, 1: 1, 2: 1},
    "kept = [9]\ndef write(t): kept.append(t.seed)": [9, 0, 1, 2],
    "kept = set()\ndef write(t): kept.add(t.seed)": {0, 1, 2},
    "kept = {'relu': []}\ndef write(t): kept[t.label].append(t.seed)": {"relu": [0, 1, 2]},
    "kept = defaultdict(list)\ndef write(t): kept[t.label].append(t.seed)": {"relu": [0, 1, 2]},
    "kept = None\ndef write(t):\n global kept\n kept = t.seed": 2,
    "kept = {'n': 8}\nn = lambda: kept['n']\ndef write(t): kept['n'] = n() + t.seed": {"n": 10},
    "class C:\n def write(self, t): self.kept.append(t.seed)\nc = C(); c.kept = kept = []; write = c.write": [
        0,
        1,
        2,
    ],
}


@pytest.mark.parametrize("cell, expected", WRITES.items())
def test_what_trials_write_reaches_the_script_and_is_no_edit(run, capfd, cell, expected):
    run(f"from collections import defaultdict\n{cell}" + returning("write(t) or 0"), seeds=2)
    compare(run.names["train"], ["relu"], out="out", metric="psnr", seeds=3)
    assert "To run: 1." in capfd.readouterr().out
    assert run.names["kept"] == expected


def test_a_value_that_the_script_takes_over_from_the_last_trial_stands(run):
    run("C = {'n': 1}\ndef train(t):\n C.update(t.params)\n return C['n']", grid={"n": [2, 3]})
    assert "Each trial set its own copy of C['n']" in run.printed
    run.names["C"]["n"] = 3
    assert compare(run.names["train"], ["relu"], out="out", metric="psnr", seeds=1).rows[0]["psnr_mean"] == 3


@pytest.mark.parametrize(
    "cell, words",
    [
        ("best = -1\ndef write(t):\n global best\n best = max(best, t.seed)", "best, a number"),
        ("X = np.zeros(2)\ndef write(t): X[t.seed] = 1", "X item by item"),
        ("X = torch.zeros(2) / 0\ndef write(t): X[t.seed] = 1", "X item by item"),
        ("X = [None, None]\ndef write(t): X[t.seed] = 1", "X item by item"),
        ("import pandas\nX = pandas.DataFrame({'n': [0]})\ndef write(t): X.loc[1] = 1", "rows to X"),
        ("X = {}\ndef write(t): X.setdefault(t.label, []).append(t.seed)", "Use a defaultdict"),
    ],
)
def test_a_write_that_would_be_lost_is_refused(run, cell, words):
    with pytest.raises(InputError, match=words):
        run(cell + returning("write(t) or 0"), seeds=2)


@pytest.mark.slow
def test_another_process_has_the_same_fingerprint(tmp_path):
    script = f"""{PRELUDE}
from sklearn.preprocessing import StandardScaler
from gcu_zoo.reuse.fingerprint import Fingerprint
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


def test_a_librarys_activation_keeps_the_digest_that_version_0_2_gave_it(run):
    def ran():
        compare(lambda t: 1, [torch.nn.Tanh], out="out", metric="psnr", seeds=1, version="1")
        return len(list(Path("out").glob("*/result.json")))

    ran()
    code = json.loads(Path("out/comparison.json").read_text())["activation_codes"]["tanh"]
    for file in Path("out").rglob("*.json"):
        file.write_text(file.read_text().replace(code, "de56e74be6fbcd7c"))
    assert ran() == 1


def test_the_trials_of_version_0_2_report_and_count_under_their_version(run, request):
    shutil.copytree(request.config.rootpath / "tests/samples/trials_0_2", "out")
    assert "gcu is better than relu: psnr +5.00" in str(load_report("out"))
    assert run(returning("20.3"), seeds=4, version="7f9eee8f80c14f3a") == (pytest.approx([20.15, 25.1]), 1)
    assert run(returning("1")) == ([1], 1) and "pass version='7f9eee8f80c14f3a'" in run.printed
