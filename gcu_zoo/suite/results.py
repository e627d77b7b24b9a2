"""What activations scored on a task: trained here through `compare`, or shipped as references."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gcu_zoo import __version__
from gcu_zoo.comparing.compare import compare
from gcu_zoo.files import read_json, write_json
from gcu_zoo.hardware import describe_device
from gcu_zoo.report.question import ReportOptions
from gcu_zoo.report.ranking import Entry, TaskScores
from gcu_zoo.report.sections import collect
from gcu_zoo.report.selection import keep_best
from gcu_zoo.suite.task import PICTURE_FILE, Task

REFERENCES = Path(__file__).with_name("references")
_NAMES = (
    "relu",
    "tanh",
    "gelu",
    "swish",
    "mish",
    "sin",
    "snake",
    "gcu",
    "monotone_gcu",
    "dsu",
    "ssu",
    "squ",
    "asu",
)
# The identity makes a network linear. It shows how much of a score is owed to any activation at all.
RIVALS: dict[str, Any] = {**{name: name for name in _NAMES}, "identity": nn.Identity}
CHECKED_SEEDS = 3
_CHECK_MARGIN = 4  # The references stand while this machine's figure is within so many standard errors.


@dataclass
class Results:
    entries: dict[str, Entry] = field(default_factory=dict)
    pictures: dict[str, Tensor] = field(default_factory=dict)  # Each is from the first seed that finished.
    problems: dict[str, str] = field(default_factory=dict)  # These say why an activation has no entry.


def train(task: Task, activations: Mapping[str, Any], folder: Path, jobs: int) -> Results:
    """Run the trials that the folder lacks."""
    # `compare` takes an installed package's code to stay as it is, so a shipped task names its version.
    version = task.fingerprint if task.is_shipped else None
    compare(task.module.train, activations, out=folder, jobs=jobs, version=version, **task.arguments)
    return _read(folder, activations)


def _read(folder: Path, activations: Mapping[str, Any]) -> Results:
    results, sections = Results(), collect(folder, ReportOptions()).sections
    keep_best(sections)
    for section in sections:
        for group in (group for group in section.groups if group.name in activations):
            if entry := Entry.of(group, section.question.metric):
                results.entries[group.name] = entry
            else:
                problems = (run.problem for run in group.tried_runs if run.problem)
                results.problems[group.name] = next(problems, "too few of its seeds ended")
            if group.finished and (file := group.finished[0].folder / PICTURE_FILE).exists():
                results.pictures[group.name] = torch.load(file, weights_only=True)
    return results


def references(task: Task) -> Results:
    """The shipped results, if they were measured on this very code. Otherwise there are none."""
    file = REFERENCES / f"{task.name}.json"
    if not file.exists() or (stored := read_json(file))["fingerprint"] != task.fingerprint:
        return Results()
    pictures = load_file(path) if (path := file.with_suffix(".safetensors")).exists() else {}
    entries = {label: Entry(**entry) for label, entry in stored["entries"].items()}
    return Results(entries, {label: picture.float() for label, picture in pictures.items()})


def write_references(task: Task, results: Results) -> None:
    file = REFERENCES / f"{task.name}.json"
    entries = {label: asdict(results.entries[label]) for label in RIVALS}
    for entry in entries.values():
        entry["values"] = [value and float(f"{value:.6g}") for value in entry["values"]]
        entry["seconds"] = entry["seconds"] and round(entry["seconds"], 2)
    write_json(file, {"fingerprint": task.fingerprint, "measured_on": _machine(), "entries": entries})
    if results.pictures:
        pictures = {label: picture.half().contiguous() for label, picture in results.pictures.items()}
        save_file(pictures, file.with_suffix(".safetensors"))


def disagreement(task: Task, shipped: Results, rivals: Mapping[str, Any], folder: Path) -> str | None:
    """Run the best rival's first seeds again, here. Says how they differ, if by more than seeds do."""
    metric, mode = task.arguments["metric"], task.mode
    whole = {label: shipped.entries[label] for label in rivals if None not in shipped.entries[label].values}
    if not whole:
        return None
    merits = TaskScores(task.name, metric, mode, whole).merits
    label = max(whole, key=lambda label: fmean(merits[label]))
    there, version = whole[label], f"{task.fingerprint} {_machine()}"
    arguments = {"metric": metric, "mode": mode, "seeds": CHECKED_SEEDS, "grid": [there.point]}
    compare(task.module.train, {label: rivals[label]}, out=folder, version=version, **arguments)
    here = _read(folder, {label: None}).entries.get(label, Entry([None]))
    if None in here.values:
        return f"{label} diverges or fails here"
    merits = TaskScores(task.name, metric, mode, {"here": here, "there": there}).merits
    gap = fmean(merits["here"]) - fmean(merits["there"][:CHECKED_SEEDS])
    if abs(gap) <= _CHECK_MARGIN * stdev(merits["there"]) * math.sqrt(2 / CHECKED_SEEDS):
        return None
    return f"{label} scores {fmean(here.finished):.3g} here, and {fmean(there.finished):.3g} in them"


def _machine() -> str:
    return f"{describe_device(torch.device('cpu'))}; torch {torch.__version__}; gcu-zoo {__version__}"
