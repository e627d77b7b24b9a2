import errno
import os
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from tiny_runs import TINY, column_of

from gcu_zoo import files
from gcu_zoo.files import replacing, write_text
from gcu_zoo.training.checkpoints import AtomicCheckpointIO

resource = pytest.importorskip("resource")
LIMIT = 2**20


@contextmanager
def a_full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_text(path, "x" * 2 * LIMIT),
        lambda path: AtomicCheckpointIO().save_checkpoint({"weights": torch.zeros(LIMIT)}, path),
    ],
    ids=["text", "checkpoint"],
)
def test_a_failed_write_names_its_file_and_keeps_the_old_one(tmp_path, write):
    path = tmp_path / "kept"
    path.write_text("old")
    with pytest.raises(OSError) as raised, a_full_disk():
        write(path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="source"), replacing(tmp_path / "copy") as partial:
        partial.write_bytes((tmp_path / "source").read_bytes())


@pytest.fixture
def windows(monkeypatch):
    """Renaming as on Windows. The list has a path for each time that another program will have it open."""
    in_use, replace = [], os.replace

    def replace_unless_open(source, target):
        ours = {file.path for file in psutil.Process().open_files()}
        assert not ours & {str(Path(path).resolve()) for path in (source, target)}
        if Path(target).resolve() in in_use:
            in_use.remove(Path(target).resolve())
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(files, "_RENAME_PAUSES", (0, 0))
    return in_use


def test_a_write_waits_for_a_reader_but_not_for_ever(tmp_path, windows):
    path = tmp_path / "kept"
    windows += [path] * 2
    write_text(path, "old")
    windows += [path] * 3
    with pytest.raises(PermissionError, match="in use.*kept'"):
        write_text(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_a_run_goes_by_windows_rules_while_its_metrics_are_open(cli, tmp_path, windows):
    windows += [tmp_path / "run/metrics.csv"] * 3
    flags = *TINY, "--trainer.limit_train_batches=1", "--run_dir=run", "--resume=true"
    assert cli("fit", *flags, "--trainer.max_epochs=1").code == 0
    assert cli("fit", *flags, "--publish_to=published").code == 0
    assert not windows and len(column_of(tmp_path / "run", "val/acc")) == 2
