"""`gcu-zoo suite [ACTIVATION ...]`"""

import sys
from typing import Any

from gcu_zoo.commands import command_parser
from gcu_zoo.commands.report import show_report
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path

MOST_DEFAULT_JOBS = 8  # Each worker loads torch anew for each task, which more of them wouldn't earn back.


def run(argv: list[str]) -> None:
    parser = command_parser("suite")
    several: dict[str, Any] = {"action": "extend", "type": _comma_list, "default": []}
    parser.add_argument(
        "activations", nargs="*", metavar="ACTIVATION", help="with none, it reports the reference results"
    )
    parser.add_argument("--out", default="runs/suite", metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "--tasks",
        metavar="A,B",
        help="some of photo, series, helmholtz, burgers, parity, table, cnn, resnet and transformer, or all "
        "(the default), and .py files of your own",
        **several,
    )
    parser.add_argument(
        "--rivals",
        metavar="A,B",
        help="the activations to rank among (default: all 14 references)",
        **several,
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="trials at once (default: the cores, up to 8)")
    parser.add_argument(
        "--retrain", action="store_true", help="train the rivals here, and use no reference results"
    )
    args = parser.parse_intermixed_args(argv)
    if args.jobs is not None and args.jobs < 1 and args.jobs != -1:
        raise InputError(f"--jobs must be 1 or more, or -1 for every core, not {args.jobs}.")

    from gcu_zoo.hardware import usable_cores
    from gcu_zoo.suite.running import run_suite
    from gcu_zoo.suite.task import find_tasks

    names = [name for word in args.activations for name in _comma_list(word)]
    tasks, jobs = find_tasks(args.tasks or ["all"]), args.jobs or min(usable_cores(), MOST_DEFAULT_JOBS)
    report, is_whole = run_suite(names, user_path(args.out), tasks, args.rivals, jobs, args.retrain)
    show_report(report)
    if not is_whole:
        sys.exit(1)


def _comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
