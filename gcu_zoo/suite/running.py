"""Run the suite: train what the references lack, check those, and write the report."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure

from gcu_zoo.activations.registry import NATIVE, activation_name, registered_source
from gcu_zoo.errors import InputError
from gcu_zoo.files import claimed
from gcu_zoo.process_state import using_environment
from gcu_zoo.report.plots import plain_text, write_png_and_pdf
from gcu_zoo.report.ranking import SUITE_FILE, Ranking, TaskScores
from gcu_zoo.report.writing import Report, load_report
from gcu_zoo.suite import step_cost
from gcu_zoo.suite.progress import Progress
from gcu_zoo.suite.results import CHECKED_SEEDS, RIVALS, Results, disagreement, references, train
from gcu_zoo.suite.task import Task

_CHECKS_FOLDER, _LOCK_FILE = ".checks", ".suite.lock"
_PANELS_A_ROW = 4
_METHOD = (
    "On a task, every activation tries the same points, over its learning rate and the scales of its start. "
    "Its best try by the validation figure then runs on fresh seeds, and only their test figures count. "
    "These are small tasks, trained for about a second each: a rank here says little about a large network."
)


def run_suite(
    names: Sequence[str], out: Path, tasks: Sequence[Task], rivals: Sequence[str], jobs: int, retrain: bool
) -> tuple[Report, bool]:
    """Rank the named activations among the rivals. With `retrain`, the shipped results aren't used.

    Returns:
        The report, and whether every activation has a result on every task.
    """
    own, others = _labelled(names), _rivals(rivals)
    shipped = {task.name: Results() if retrain else references(task) for task in tasks}
    # A name that the user has registered anew can't train the built-in rival.
    trainable = {label: choice for label, choice in others.items() if not _is_users(label)} | own
    lacking = {
        name: {label: choice for label, choice in trainable.items() if label not in results.entries}
        for name, results in shipped.items()
    }
    ranking = Ranking([], list(own), cost_caption=step_cost.CAPTION, method=_METHOD)
    with one_quiet_thread():
        for label, choice in own.items():
            _check_trains(label, choice)
        _check_out(out)
        with claimed(out / _LOCK_FILE, "suite"):
            work = {task.name: _work(task, len(lacking[task.name]), shipped[task.name]) for task in tasks}
            with closing(Progress(out, work)) as progress:
                for task in tasks:
                    with progress.of_task(task.name):
                        results = _run_task(task, lacking[task.name], shipped[task.name], out, jobs, ranking)
                    _add_task(ranking, task, results, [*own, *others], out)
            ranking.costs = step_cost.step_costs(trainable)
            if not ranking.labels:
                raise InputError(ranking.warnings[0])
            ranking.write(out)
            return load_report(out), trainable.keys() <= set(ranking.complete)


@contextmanager
def one_quiet_thread() -> Iterator[None]:
    """More threads would slow such small networks and change their rounding. W&B is off unless asked for."""
    environment = {"WANDB_MODE": "disabled", **os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with using_environment(environment):
            yield
    finally:
        torch.set_num_threads(threads)


def _run_task(
    task: Task, lacking: Mapping[str, Any], shipped: Results, out: Path, jobs: int, ranking: Ranking
) -> Results:
    """The shipped results, with those of the activations that they lack."""
    if not lacking:
        return shipped
    checkable = {label: RIVALS[label] for label in shipped.entries if not _is_users(label)}
    if difference := disagreement(task, shipped, checkable, out / _CHECKS_FOLDER / task.name):
        ranking.warnings.append(
            f"The reference results of {task.name} don't apply on this machine: {difference}. For a fair "
            "ranking, train the rivals here with --retrain."
        )
    try:
        trained = train(task, lacking, out / task.name, jobs)
    except InputError as error:
        trained = Results(problems=dict.fromkeys(lacking, str(error).rstrip(".")))
    for problem in dict.fromkeys(trained.problems.values()):
        labels = ", ".join(label for label, why in trained.problems.items() if why == problem)
        ranking.warnings.append(f"{task.name} has no result for {labels}: {problem}.")
    return Results(shipped.entries | trained.entries, shipped.pictures | trained.pictures)


def _add_task(ranking: Ranking, task: Task, results: Results, labels: Sequence[str], out: Path) -> None:
    entries = {label: results.entries[label] for label in labels if label in results.entries}
    scores = TaskScores(task.name, task.arguments["metric"], task.mode, entries, description=task.description)
    ranking.tasks.append(scores)
    by_merit = sorted(entries, key=lambda label: -fmean(scores.merits[label]))
    wanted = dict.fromkeys([*ranking.own, *by_merit[:1], "gcu", "relu"])
    shown = [label for label in wanted if label in entries and label in results.pictures]
    if not (shown and (draw := getattr(task.module, "draw", None))):
        return
    columns, rows = min(len(shown), _PANELS_A_ROW), -(-len(shown) // _PANELS_A_ROW)
    figure = Figure(figsize=(2.2 * _PANELS_A_ROW, 2.3 * rows), layout="constrained")
    for number, label in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number)
        draw(axes, results.pictures[label])
        axes.set_title(plain_text(label), fontsize="medium")
    write_png_and_pdf(figure, out / task.name / "picture.png", out / task.name / "picture.pdf")
    scores.picture_caption = f"{' '.join((inspect.getdoc(draw) or '').split())} Each is one seed.".strip()


def _work(task: Task, activations: int, shipped: Results) -> tuple[int, float]:
    """How many trials the task has, and the seconds that one took where the references were measured."""
    trials = activations * (task.arguments["tries"] + task.arguments["seeds"])
    seconds = [entry.seconds for entry in shipped.entries.values() if entry.seconds]
    return trials + CHECKED_SEEDS * bool(trials and seconds), min(seconds, default=1)


def _labelled(names: Sequence[str]) -> dict[str, Any]:
    """The user's own version of a rival, such as `snake`, gets a label that keeps the two apart."""
    labelled = {}
    for name in names:
        if name.strip().lower() == "identity" and not _is_users("identity"):
            labelled["identity"] = RIVALS["identity"]
        elif (key := activation_name(name)) == NATIVE:
            raise InputError(f"{name!r} is no activation: the tasks have none of their own.")
        else:
            labelled[f"{key} (yours)" if key in RIVALS and _is_users(key) else key] = key
    return labelled


def _rivals(names: Sequence[str]) -> dict[str, Any]:
    labels = [label.removesuffix(" (yours)") for label in _labelled(names)]
    return {label: RIVALS.get(label, label) for label in labels} or RIVALS


def _is_users(label: str) -> bool:
    """Whether the user has registered an activation under the name of one of the rivals."""
    try:
        return label in RIVALS and registered_source(label) is not None
    except InputError:  # `identity` is no registered name, unless the user has made it one.
        return False


def _check_trains(label: str, activation: Any) -> None:
    try:
        step_cost.training_step(activation)()
    except Exception as error:  # It runs the user's code.
        raise InputError(f"a small MLP can't train with {label}: {type(error).__name__}: {error}") from error


def _check_out(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out must be a folder, and {out} is a file.")
    if (out / SUITE_FILE).exists() and not (out / _LOCK_FILE).exists() and not Ranking.read(out):
        raise InputError(
            f"{out} has a {SUITE_FILE} of yours, which this would overwrite. Give another --out."
        )
