"""Published models as W&B artifacts.

The client works in a process of its own, which runs this file. There it has no terminal to prompt on,
can't disturb the training run, and can't be sent to a sweep's project instead of the one asked for.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError

PREFIX = "wandb:"
# These tie a process to a run, a sweep or another process's client.
_RUN_VARIABLES = re.compile(r"WANDB_(RUN_.*|SWEEP_.*|SERVICE|LAUNCH.*|RESUME.*|NAME|NOTES|CONFIG_PATHS|ARGS)")


def full_address(address: str) -> str:
    """The address with its alias, by default `latest`."""
    if not (match := re.fullmatch(r"([^/:\s]+/[^/:]+/[\w.-]+)(?::([^/:]+))?", address[len(PREFIX) :])):
        raise InputError(f"{address} is not of the form wandb:<entity>/<project>/<artifact>:<alias>.")
    return f"{PREFIX}{match[1]}:{match[2] or 'latest'}"


def download(source: str, folder: Path, names: Sequence[str]) -> None:
    _in_client(f"can't download {source}", "download", source, str(folder), *names)


def is_taken(destination: str) -> bool:
    """Whether publishing there would move the alias from another version. Raises without a login."""
    failure = f"can't publish to {destination}"
    if re.search(r":v\d+$", full_address(destination)):
        raise InputError(f"{failure}: W&B numbers the versions itself. Give another alias, or none.")
    if (mode := os.environ.get("WANDB_MODE", "").lower()) in ("offline", "dryrun", "disabled"):
        raise InputError(f"{failure}: WANDB_MODE is {mode}. Unset it, and run `wandb login` if need be.")
    return bool(_in_client(failure, "exists", destination))


def upload(destination: str, folder: Path) -> None:
    _in_client(f"can't publish to {destination}", "upload", destination, str(folder))


def _in_client(failure: str, action: str, address: str, *args: str) -> Any:
    done = subprocess.run(
        [sys.executable, "-P", __file__, action, full_address(address).removeprefix(PREFIX), *args],
        env={key: value for key, value in os.environ.items() if not _RUN_VARIABLES.fullmatch(key)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"the client ended with code {done.returncode}."
        raise InputError(f"{failure}: {reason}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise InputError(f"{failure}: {answer['error']}")
    return answer["result"]


def _download(path: str, folder: str, *names: str) -> None:
    artifact = _api().artifact(path)
    for name in names:
        if name not in artifact.manifest.entries or artifact.manifest.entries[name].ref:
            raise InputError(f"it holds no {name}, so it was not published by gcu-zoo.")
    for name in names:
        artifact.download(folder, path_prefix=name)


def _exists(path: str) -> bool:
    return _api().artifact_exists(path)


def _upload(path: str, folder: str) -> None:
    import wandb

    entity, project, name, alias = re.split("[/:]", path)
    artifact = wandb.Artifact(name, type="model")
    # The manifest records each file's path. These are relative, and not of copies under the user's home.
    os.chdir(folder)
    for file in Path().iterdir():
        artifact.add_file(file.name, policy="immutable", skip_cache=True)
    # An artifact needs a run. By default a run would record this machine's name, paths and packages.
    settings = wandb.Settings(
        mode="online",
        host="gcu-zoo",
        program="gcu-zoo",
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs,
        wandb.init(entity=entity, project=project, job_type="publish", dir=logs, settings=settings) as run,
    ):
        run.log_artifact(artifact, aliases=[alias]).wait()


def _api() -> Any:
    import wandb

    try:
        return wandb.Api()
    except wandb.errors.UsageError as error:
        raise InputError(
            f"not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY. ({error})"
        ) from error


if __name__ == "__main__":
    actions: dict[str, Any] = {"download": _download, "exists": _exists, "upload": _upload}
    try:
        print(json.dumps({"result": actions[sys.argv[1]](*sys.argv[2:])}))
    except Exception as error:
        print(json.dumps({"error": " ".join(str(error).split())}))
