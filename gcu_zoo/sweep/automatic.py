"""`sweep --seeds auto`: the batches of trials that it takes to decide each verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gcu_zoo.errors import InputError
from gcu_zoo.report.groups import Group
from gcu_zoo.report.question import TUNING_SEED, ReportOptions
from gcu_zoo.report.stopping import (
    FIRST_SEEDS,
    check_max_seeds,
    chosen_by_tries,
    further_seeds,
    rival_settings,
)
from gcu_zoo.runs.setting import comparable, identity
from gcu_zoo.sweep.planning import Plan, plan_sweep
from gcu_zoo.sweep.trial import SweepTrial
from gcu_zoo.yaml_files import read_yaml


def automatic_plans(
    file: Path, flags: Sequence[str], out: Path, jobs: int, options: ReportOptions, max_seeds: int
) -> Iterator[Plan]:
    """Run each plan before taking the next, and write `options` into `out` before the first."""
    check_max_seeds(max_seeds)
    grid = plan_sweep(file, flags, out, jobs, seeds=1)
    if read_yaml(file).get("run_cap"):
        raise InputError(
            "--seeds auto can't keep to the sweep's run_cap. Take that out, and give --max_seeds."
        )
    by_setting = {identity(trial.setting): trial for trial in grid.trials}

    def trial_of(group: Group) -> SweepTrial | None:
        # The runs of an earlier release have other digests for the same code.
        older = (t for run in group.runs[:1] for t in grid.trials if t.is_same_as(replace(run, seed=t.seed)))
        return by_setting.get(identity(group.setting)) or next(older, None)

    rivals = set(map(identity, rival_settings([comparable(t.setting) for t in grid.trials], options)))
    kept = [trial for setting, trial in by_setting.items() if setting not in rivals]
    if rivals:
        yield grid.at_seeds([(trial, TUNING_SEED) for trial in grid.trials if trial not in kept])
        kept += [trial for trial in chosen_by_tries(out, trial_of) if trial not in kept]
    yield grid.at_seeds([(trial, seed) for seed in FIRST_SEEDS for trial in kept])
    yield from map(grid.at_seeds, further_seeds(out, trial_of, max_seeds, jobs))
