"""The real client, against a mock on loopback."""

import pytest
from hub_mock import TOKEN
from tiny_runs import TINY

from gcu_zoo import InputError
from gcu_zoo.zoo import check_destination, publish, read_weights

REPO, ADDRESS = "me/pets", "hf-hub:me/pets"


@pytest.mark.slow
def test_publish_then_predict(hub, cli, cli_process, run, pets):
    assert cli("publish", run, "--to", ADDRESS).code == 0
    assert hub.private[REPO] and len(hub.commits[REPO]) == 1
    assert f"load_pretrained('{ADDRESS}')" in hub.files(REPO)["README.md"].decode()
    sent = b"".join([*hub.received, *hub.files(REPO).values()])
    assert TOKEN.encode() not in sent and pets.parent.name.encode() not in sent
    remote = cli_process("predict", ADDRESS, pets / "test")
    assert (remote.code, remote.out) == (0, cli("predict", run, pets / "test").out)


def test_overwriting_is_asked_for_and_revisions_stay(hub, cli, run):
    assert cli("publish", run, "--to", ADDRESS, "--public").code == 0
    (first,) = hub.commits[REPO]
    assert not hub.private[REPO]
    refused = cli("publish", run, "--to", ADDRESS, "--fp16")
    assert refused.code == 2 and "--overwrite" in refused.err and len(hub.commits[REPO]) == 1
    assert cli("publish", run, "--to", ADDRESS, "--fp16", "--overwrite").code == 0
    assert (
        read_weights(f"{ADDRESS}@{first}").sha256 == read_weights(run).sha256 != read_weights(ADDRESS).sha256
    )


@pytest.mark.parametrize(
    ("token", "role", "cause"),
    [
        ("", "write", "hf auth login"),
        ("hf_stale", "write", "Invalid user token"),
        (TOKEN, "read", "can't write"),
    ],
)
def test_without_a_login_that_can_write(hub, cli, run, monkeypatch, token, role, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.role = role
    refused = cli("publish", run, "--to", ADDRESS)
    assert refused.code == 2 and cause in refused.err and not hub.commits


@pytest.mark.parametrize(
    ("scopes", "writable"),
    [
        ({}, {"me", "Lab"}),
        ({"lab": ["repo.write"], "me": ["repo.content.read"]}, {"Lab"}),
        ({"me/pets": ["repo.write"], "lab/other": ["repo.write"]}, {"me"}),
    ],
)
def test_the_right_to_write_to_a_namespace_is_checked_before_training(hub, cli, tmp_path, scopes, writable):
    hub.orgs = {"lab": "contributor", "library": "read"}
    hub.role, hub.scopes = "fineGrained" if scopes else "write", scopes
    for namespace in writable:
        check_destination(f"hf-hub:{namespace}/pets")
    for namespace in {"me", "Lab", "library", "stranger"} - writable:
        refused = cli("fit", *TINY, f"--publish_to=hf-hub:{namespace}/pets")
        assert refused.code == 2 and "write" in refused.err
    assert not hub.commits and not (tmp_path / "runs").exists()


def test_a_refused_upload_can_be_repeated(hub, cli, run):
    hub.refuse_uploads = True
    refused = cli("publish", run, "--to", ADDRESS)
    assert refused.code == 2 and "storage limit" in refused.err and not hub.files(REPO)
    hub.refuse_uploads = False
    assert cli("publish", run, "--to", ADDRESS).code == 0


def test_a_download_cut_short_leaves_no_bad_copy(hub, run):
    publish(run, ADDRESS)
    hub.cut_downloads = True
    with pytest.raises(InputError, match="can't download"):
        read_weights(ADDRESS)
    hub.cut_downloads = False
    assert read_weights(ADDRESS).sha256 == read_weights(run).sha256


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("me/absent", "no such repository"),
        ("me/timm@v9", "no such revision"),
        ("me/timm", "not published by gcu-zoo"),
        ("me/notes", "lacks config.json"),
    ],
)
def test_what_is_not_our_model(hub, source, cause):
    hub.commit("me/timm", {"config.json": b'{"architecture": "resnet18"}'})
    hub.commit("me/notes", {"README.md": b"notes"})
    with pytest.raises(InputError, match=cause):
        read_weights(f"hf-hub:{source}")
