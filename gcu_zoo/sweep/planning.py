"""Plan a sweep: check each setting, and find the folder that holds or will hold each trial."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from shlex import join
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from gcu_zoo.errors import InputError
from gcu_zoo.flags import as_flags, leaves
from gcu_zoo.hardware import core_ids
from gcu_zoo.process_state import using_environment
from gcu_zoo.report.groups import MATCH, NATIVE, short_names, show
from gcu_zoo.runs.setting import (
    ACTIVATION_CODE,
    CODE,
    CONV,
    DENSE,
    PRECISION,
    USER_CODE,
    Setting,
    canonical,
    differing_keys,
    identity,
)
from gcu_zoo.runs.stored import Run, find_runs
from gcu_zoo.sweep.forking import CAN_FORK
from gcu_zoo.sweep.jobs import Job, gpu_ids, share_out, without_ranks
from gcu_zoo.sweep.sweep_file import SEED, Sweep, read_sweep
from gcu_zoo.sweep.trial import SweepTrial
from gcu_zoo.user_code import import_flags, import_user_code, patches

if TYPE_CHECKING:
    from gcu_zoo.training.config.description import RunDescription

_AUTOMATIC_PRECISIONS = {"32-true", "bf16-mixed"}


@dataclass
class Plan:
    trials: list[SweepTrial]
    jobs: list[Job]
    environment: dict[str, str]
    notes: list[str]
    other_runs: int  # So many runs in the folder are not among these trials.
    # This plans some of its settings at other seeds.
    at_seeds: Callable[[Sequence[tuple[SweepTrial, int]]], "Plan"]


@dataclass(frozen=True)
class _Needs:
    """What a trial asks of the machine."""

    ranks: int
    gpus: int  # It can see so many GPUs, and none where it doesn't use CUDA.
    names_its_gpus: bool
    automatic_precision: bool


def plan_sweep(file: Path, flags: Sequence[str], out: Path, jobs: int, seeds: int | None = None) -> Plan:
    """Writes nothing."""
    sweep = read_sweep(file, flags, seeds)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder.")
    for source in sweep.imports:
        import_user_code(source)
    environment = sweep.environment | without_ranks(os.environ)
    runs, notes = find_runs(out), list[str]()
    # The check has to see what the trials will: under srun, it would count the job's tasks as ranks.
    with using_environment(environment):
        trials, needs = _check(sweep, runs, notes)
    swept = {name for point in sweep.points for name, _ in leaves(point)}
    named_keys = [key for key in differing_keys(trial.setting for trial in trials) if key in swept]

    def planned(batch: list[SweepTrial], stored: Sequence[Run]) -> Plan:
        other_runs = _place(batch, named_keys, stored, out)
        shares = _jobs(jobs, batch, needs, notes)
        return Plan(batch, shares, environment, list(dict.fromkeys(notes)), other_runs, at_seeds)

    def at_seeds(wanted: Sequence[tuple[SweepTrial, int]]) -> Plan:
        batch = [
            replace(
                trial,
                args=[*trial.args, f"--{SEED}={seed}"],
                seed=seed,
                status="waiting",
                note="",
                warnings=(),
            )
            for trial, seed in wanted
        ]
        return planned(batch, find_runs(out))

    return planned(trials, runs)


def _check(sweep: Sweep, runs: Sequence[Run], notes: list[str]) -> tuple[list[SweepTrial], list[_Needs]]:
    from gcu_zoo.training.config.parsing import describe_run
    from gcu_zoo.training.preflight import check_settings

    precisions = defaultdict(set)
    for setting in (run.setting for run in runs if run.setting):
        precisions[_subject(setting)].add(setting.get(PRECISION))
    records: dict[str, dict[str, Any]] = {}
    needs: dict[str, _Needs] = {}
    trials: dict[tuple[str, int], SweepTrial] = {}
    # A patch has to be in place before the libraries load, as it is in a `fit` on its own.
    if patch := next((place for place, _ in patches()), None):
        notes.append(f"Each trial loads the libraries anew, because {patch} may change them.")
    for point in tqdm(sweep.points, desc="Checking the settings", unit="trial", disable=None, leave=False):
        args = [*sweep.words, *as_flags(point)]
        # The seed has no bearing on the setting, so one check serves all seeds.
        key = canonical(as_flags({name: value for name, value in point.items() if name != SEED}))
        seed = point.get(SEED)
        try:
            if key not in records or SEED in point and not (type(seed) is int and 0 <= seed < 2**32):
                run = describe_run("fit", args)
                records[key], needs[key] = check_settings(run).record, _needs(run)
                seed = None
        except InputError as error:
            raise InputError(f"nothing was trained. With {join(args)}: {error}") from error
        setting, seed = records[key]["setting"], records[key]["seed"] if seed is None else seed
        if needs[key].automatic_precision:
            earlier = precisions[_subject(setting)] & _AUTOMATIC_PRECISIONS
            if earlier and setting[PRECISION] not in earlier:
                setting = setting | {PRECISION: earlier.pop()}
                notes.append(f"Keeping the precision of the runs already there, {setting[PRECISION]}.")
            args.append(f"--{PRECISION}={setting[PRECISION]}")
        if (identity(setting), seed) in trials:
            notes.append(f"Left out, as it repeats another trial's setting and seed: {join(as_flags(point))}")
        else:
            # Lightning starts the other ranks by repeating the command line, which a fork doesn't have.
            forks = CAN_FORK and not patch and needs[key].ranks == 1
            user_code = records[key].get(USER_CODE, {})
            trials[identity(setting), seed] = SweepTrial(
                Path(), [*args, *import_flags()], setting, seed, user_code=user_code, forks=forks
            )
    return list(trials.values()), list(needs.values())


def _subject(setting: Setting) -> str:
    return canonical([setting.get("model.arch"), setting.get("data.fingerprint")])


def _needs(run: "RunDescription") -> _Needs:
    import torch

    from gcu_zoo.training.devices import devices_of

    devices = devices_of(run.config["trainer"])
    if devices.nodes > 1 or run.config["trainer"]["fast_dev_run"]:
        raise InputError("a sweep's trial can have neither several nodes nor fast_dev_run.")
    gpus, ranks = torch.cuda.device_count() if devices.on_cuda else 0, len(devices.indices)
    return _Needs(ranks, gpus, gpus > 0 and devices.indices != list(range(ranks)), run.automatic_precision)


def _place(trials: Sequence[SweepTrial], named_keys: Sequence[str], runs: Sequence[Run], out: Path) -> int:
    """Give each trial its folder, and count the other runs.

    A run is recognised by its setting and seed, not its name, so grids can grow and folders move.
    """
    known = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.status == "failed"):
        known[_without_code(run.setting or {}), run.seed].append(run)
    others = {(identity(run.setting or {}), run.seed) for run in runs}
    taken = {run.folder for run in runs}
    for trial in trials:
        found = list(filter(trial.is_same_as, known[_without_code(trial.setting), trial.seed]))
        others -= {(identity(run.setting or {}), run.seed) for run in found}
        if found:
            trial.folder = found[0].folder
            if found[0].status != "failed":
                trial.take_outcome(found[0])
        else:
            name = _folder_name(trial, named_keys)
            paths = (out / (name if number == 1 else f"{name}-{number}") for number in count(1))
            trial.folder = next(path for path in paths if path not in taken)
    return len(others)


def _without_code(setting: Setting) -> str:
    """The runs of earlier releases have other digests for the same code."""
    return identity({**setting, CODE: None, ACTIVATION_CODE: None})


def _folder_name(trial: SweepTrial, keys: Sequence[str]) -> str:
    setting = trial.setting
    named = [key for key in keys if key not in (CONV, DENSE, MATCH) and setting.get(key) is not None]
    words = [setting[CONV] if setting[DENSE] == NATIVE else f"{setting[CONV]}-{setting[DENSE]}"]
    words += ["matched"] if setting.get(MATCH) else []
    words += [f"{name}-{show(setting[key])}" for key, name in short_names(named).items()]
    readable = "_".join(re.sub(r"[^a-z0-9_.-]+", "-", word.lower()).strip(".-") for word in words)
    digest = hashlib.sha256(identity(setting).encode()).hexdigest()[:8]
    return f"{readable[:80]}_seed{trial.seed}_{digest}"


def _jobs(asked: int, trials: Sequence[SweepTrial], needs: Sequence[_Needs], notes: list[str]) -> list[Job]:
    jobs = max(1, min(asked, sum(trial.status == "waiting" for trial in trials)))
    ranks, gpus, cores = max(n.ranks for n in needs), max(n.gpus for n in needs), core_ids()
    if any(n.names_its_gpus for n in needs):
        if jobs > 1:
            raise InputError(
                "with --jobs, trainer.devices must be a count. Choose GPUs by CUDA_VISIBLE_DEVICES."
            )
        gpus = 0
    if jobs * ranks > (gpus or len(cores)):
        kind = "GPUs" if gpus else "cores"
        notes.append(
            f"There are more processes ({jobs * ranks}) than {kind} ({gpus or len(cores)}), so they share."
        )
    return share_out(jobs, cores, gpu_ids(gpus), ranks)
