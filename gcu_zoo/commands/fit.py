import sys

from gcu_zoo.training.fit import fit


def run(argv: list[str]) -> None:
    if code := fit(argv):
        sys.exit(code)
