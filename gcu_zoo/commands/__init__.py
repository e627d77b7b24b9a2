"""The `gcu-zoo` command. Each subcommand is a module here with `run(argv)`, imported only when called."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from gcu_zoo import __version__
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.user_code import import_user_code

COMMANDS = {
    "fit": "train a model",
    "validate": "score a model on the validation split",
    "test": "score a model on the test split",
    "sweep": "run a W&B sweep file on this machine, without an account",
    "report": "tables, statistics and plots from the runs under a folder",
    "inspect": "show a network's activation sites and its gradients, before and after the swap",
    "predict": "classify image files or folders",
    "publish": "write a run's model to a folder, the Hugging Face Hub or W&B",
    "verify": "score models again, and compare with the accuracy that they list",
    "export": "write a model as ONNX",
    "list": "list activations, models, weights or configs",
    "config": "print a shipped config",
    "bench": "time GCU against other activations, and training against a plain script",
    "xor": "train single neurons on XOR",
    "plot": "draw activations or feature maps",
}
IMPORT_HELP = "run your own register_activation and register_model calls first; may be repeated"


def command_parser(name: str) -> argparse.ArgumentParser:
    """A parser for a subcommand. `main` has already handled `--import`, which is listed for the help."""
    parser = argparse.ArgumentParser(prog=f"gcu-zoo {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.add_argument("--import", metavar="FILE_OR_MODULE", dest="_import", help=IMPORT_HELP)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. `sys.argv` stays intact, because Lightning relaunches it for DDP."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(argv: Sequence[str]) -> None:
    imports = argparse.ArgumentParser(prog="gcu-zoo", add_help=False, allow_abbrev=False)
    imports.add_argument("--import", dest="sources", action="append", default=[], metavar="FILE_OR_MODULE")
    options, argv = imports.parse_known_args(argv)
    if not argv or argv[0] in ("-h", "--help"):
        print(_usage())
    elif argv[0] == "--version":
        print(f"gcu-zoo {__version__}")
    elif argv[0] not in COMMANDS:
        raise unknown_name("command", argv[0], COMMANDS)
    else:
        for source in options.sources:
            import_user_code(source)
        import_module(f"{__name__}.{argv[0]}").run(argv[1:])


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: gcu-zoo COMMAND [--help] [--import FILE_OR_MODULE] ...\n\ncommands:\n{commands}\n\n"
        f"--import: {IMPORT_HELP}.\nStart with: gcu-zoo fit --config quickstart"
    )
