"""Published models on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.zoo.weight_format import CONFIG_FILE, PUBLISHED_FILES, WEIGHTS_FILE, read_config

PREFIX = "hf-hub:"
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN."


def download(source: str) -> Path:
    """The model's folder in the Hub's cache."""
    from huggingface_hub import hf_hub_download

    repo, revision = _parse(source)
    with _explained(f"can't download {source}"):
        folder = Path(hf_hub_download(repo, CONFIG_FILE, revision=revision)).parent
        read_config(folder, source)  # A bad config is refused before the large file is downloaded.
        hf_hub_download(repo, WEIGHTS_FILE, revision=folder.name)  # The weights must be of the same commit.
    return folder


def is_taken(destination: str) -> bool:
    """Whether publishing there would replace a file. Raises if the login can't publish."""
    from huggingface_hub import HfApi, get_token

    repo, revision = _parse(destination)
    if revision:
        raise InputError(f"can't publish to {destination}: a revision is for loading. Leave out @{revision}.")
    if not get_token():
        raise InputError(f"can't publish to {destination}: not logged in to Hugging Face. {_LOG_IN}")
    with _explained(f"can't publish to {destination}"):
        api = HfApi()
        if problem := _why_not_writable(repo, api.whoami()):
            raise InputError(f"can't publish to {destination}: {problem}")
        return any(api.file_exists(repo, name) for name in PUBLISHED_FILES)


def _why_not_writable(repo: str, account: dict[str, Any]) -> str | None:
    """From the Hub's description of the login, since trying would leave an empty repository behind."""
    namespace = repo.partition("/")[0].lower()
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", [])}
    roles[account["name"].lower()] = "admin"
    token = account.get("auth", {}).get("accessToken", {})
    scopes = token.get("fineGrained", {}).get("scoped", [])
    in_scope = any(
        scope["entity"].get("name", "").lower() in (namespace, repo.lower())
        and "repo.write" in scope["permissions"]
        for scope in scopes
    )
    if token.get("role") == "read" or (token.get("role") == "fineGrained" and not in_scope):
        return f"your Hugging Face token can't write there. {_LOG_IN}"
    if not in_scope and roles.get(namespace, "read") == "read":
        writable = ", ".join(sorted(name for name, role in roles.items() if role != "read"))
        return f"you have no right to write to {namespace}. Choose one of your namespaces: {writable}."
    return None


def upload(destination: str, folder: Path, public: bool) -> None:
    """All files in one commit. An existing repository keeps its visibility."""
    from huggingface_hub import CommitOperationAdd, HfApi

    repo, _ = _parse(destination)
    with _explained(f"can't publish to {destination}"):
        api = HfApi()
        api.create_repo(repo, private=not public, exist_ok=True)
        files = [CommitOperationAdd(name, folder / name) for name in PUBLISHED_FILES]
        api.create_commit(repo, files, commit_message="Publish with gcu-zoo")


def _parse(address: str) -> tuple[str, str | None]:
    if not (match := re.fullmatch(r"([\w.-]+/[\w.-]+)/?(?:@(\S+))?", address[len(PREFIX) :])):
        raise InputError(f"{address} is not of the form hf-hub:<org>/<repo>[@revision].")
    return match[1], match[2]


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    from huggingface_hub import errors

    reasons = {
        errors.GatedRepoError: f"the repository is gated: ask for access on its page. {_LOG_IN}",
        errors.RepositoryNotFoundError: f"there is no such repository, or it is private. {_LOG_IN}",
        errors.RevisionNotFoundError: "there is no such revision.",
        errors.LocalEntryNotFoundError: None,  # The Hub couldn't be reached, which its own message says.
        errors.EntryNotFoundError: f"it lacks {CONFIG_FILE} or {WEIGHTS_FILE}, so it is not gcu-zoo's.",
    }
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client passes on its HTTP library's errors, which have no common base.
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), None)
        raise InputError(f"{failure}: {reason or ' '.join(str(error).split())}") from error
