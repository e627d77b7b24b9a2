"""`gcu-zoo sweep FILE --out DIR [FIT_FLAGS...]`"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

from gcu_zoo.commands import command_parser
from gcu_zoo.commands.report import add_question_flags, show_report
from gcu_zoo.errors import InputError
from gcu_zoo.runs.folder import LOG_FILE
from gcu_zoo.shipped_configs import find_config
from gcu_zoo.tables import printable

if TYPE_CHECKING:
    from gcu_zoo.sweep.planning import Plan
    from gcu_zoo.sweep.trial import SweepTrial

_FOR_AUTO = "max_seeds", "baseline", "metric", "select", "detect", "paired"


def run(argv: list[str]) -> None:
    parser = command_parser("sweep")
    parser.usage = "%(prog)s FILE --out DIR [--seeds N|auto] [--jobs N] [--dry_run] [FIT_FLAGS ...]"
    parser.epilog = "Other flags go to every trial's `fit`: --data.root DIR, --config mine.yaml and so on."
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="holds a folder per trial; run again to continue"
    )
    parser.add_argument(
        "--seeds",
        metavar="N",
        type=count_or_auto,
        help="run seeds 0 to N-1, in place of the file's; auto adds seeds until each verdict is decided",
    )
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="trials at a time (default: 1)")
    parser.add_argument("--dry_run", action="store_true", help="check and list the trials, and train nothing")
    automatic = parser.add_argument_group("with --seeds auto")
    automatic.add_argument("--max_seeds", metavar="N", type=int, help="where to give up (default: 30)")
    add_question_flags(automatic)
    parser.description = (
        f"{parser.description}. FILE is a grid sweep, or a shipped one such as sweeps/activations."
    )
    args, rest = parser.parse_known_args(argv)
    if not rest or rest[0].startswith("-"):
        parser.error("give FILE, before any flags for fit")
    if args.out is None:
        parser.error("give --out DIR")
    if args.jobs < 1:
        raise InputError(f"--jobs must be 1 or more, not {args.jobs}.")
    if args.seeds != "auto" and (
        given := [name for name in _FOR_AUTO if getattr(args, name) not in (None, [])]
    ):
        raise InputError(f"--{given[0]} needs --seeds auto. With fixed seeds, `report` asks the question.")
    sweep = _automatic_sweep if args.seeds == "auto" else _fixed_sweep
    sweep(find_config(rest[0]), rest[1:], args.out.expanduser(), args)


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _fixed_sweep(file: Path, flags: list[str], out: Path, args: argparse.Namespace) -> None:
    from gcu_zoo.sweep.planning import plan_sweep

    plan = plan_sweep(file, flags, out, args.jobs, args.seeds)
    if plan.other_runs:
        plan.notes.append(
            f"Runs in {out} that are not in this grid: {plan.other_runs}. They stay, and `report` shows them."
        )
    _run(plan, plan.notes, args.dry_run)
    if not args.dry_run:
        _sum_up(plan.trials)
        print(f"Next: gcu-zoo report {quote(str(out))}", flush=True)
        _exit_if_failed(plan.trials)


def _automatic_sweep(file: Path, flags: list[str], out: Path, args: argparse.Namespace) -> None:
    from gcu_zoo.report.question import ReportOptions
    from gcu_zoo.report.writing import load_report
    from gcu_zoo.sweep.automatic import automatic_plans

    options = ReportOptions(
        args.baseline, args.metric, select=args.select, detect=args.detect, paired=args.paired
    )
    trials: list[SweepTrial] = []
    max_seeds = 30 if args.max_seeds is None else args.max_seeds
    for plan in automatic_plans(file, flags, out, args.jobs, options, max_seeds):
        if not (trials or args.dry_run):
            options.write(out)
        _run(plan, [] if trials else plan.notes, args.dry_run)
        if args.dry_run:
            return
        trials += plan.trials
        if all(trial.status == "failed" for trial in trials):
            _exit_if_failed(trials)
    _sum_up(trials)
    show_report(load_report(out))
    _exit_if_failed(trials)


def _run(plan: "Plan", notes: Sequence[str], dry_run: bool) -> None:
    from gcu_zoo.sweep.runner import Runner

    waiting = sum(trial.status == "waiting" for trial in plan.trials)
    print(f"Trials: {len(plan.trials)}. Already done: {len(plan.trials) - waiting}. To run: {waiting}.")
    for note in notes:
        print(note)
    if dry_run:
        print(*(f"{trial.status:<10}{trial.folder}" for trial in plan.trials), sep="\n")
    elif stopped_by := Runner(plan.trials, plan.jobs, plan.environment).run():
        print("Stopped. The same command continues the sweep.", file=sys.stderr)
        sys.exit(128 + stopped_by)


def _sum_up(trials: Sequence["SweepTrial"]) -> None:
    counts, warned = Counter(trial.status for trial in trials), defaultdict(list)
    print(
        f"Finished: {counts['finished']}. Diverged: {counts['diverged']}. Failed: {counts['failed']}.",
        flush=True,
    )
    for trial in trials:
        for warning in trial.warnings:
            warned[str(warning)].append(trial.folder.name)
    for warning, (first, *others) in warned.items():
        names = f"{first} and {len(others)} more" if others else first
        print(f"warning: {names}: {printable(warning)}", file=sys.stderr)


def _exit_if_failed(trials: Sequence["SweepTrial"]) -> None:
    failed = [trial for trial in trials if trial.status == "failed"]
    for trial in failed:
        print(
            f"error: {trial.folder.name} failed ({trial.note}). See {trial.folder / LOG_FILE}",
            file=sys.stderr,
        )
    if failed:
        sys.exit(1)
