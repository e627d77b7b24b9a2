"""Train the suite's rivals, and ship their results as the references. It resumes.

python scripts/rebuild_references.py              # every task
python scripts/rebuild_references.py photo cnn    # those that you have edited
"""

import argparse
from pathlib import Path

from gcu_zoo.suite.results import RIVALS, train, write_references
from gcu_zoo.suite.running import one_quiet_thread
from gcu_zoo.suite.task import find_tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["all"])
    parser.add_argument("--out", type=Path, default="runs/references")
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    with one_quiet_thread():
        for task in find_tasks(args.tasks):
            write_references(task, train(task, RIVALS, args.out / task.name, args.jobs))


if __name__ == "__main__":
    main()
