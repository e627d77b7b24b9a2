import csv
from dataclasses import dataclass

import pytest

from gcu_zoo.report import writing


@dataclass
class Written:
    text: str
    rows: dict
    err: str


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr(writing, "section_plots", lambda *_: [])


@pytest.fixture
def report(cli, runs, monkeypatch):
    def call(*flags, plots=False):
        with monkeypatch.context() as patch:
            if not plots:  # Drawing is nearly all of a report's time.
                patch.setattr(writing, "section_plots", lambda *_: [])
            done = cli("report", runs, *flags)
        assert done.code == 0, done.err
        with (runs / "summary.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        several = len({row["dataset"] for row in rows}) > 1
        rows = {(f"{row['dataset']} " if several else "") + row["label"]: row for row in rows}
        return Written((runs / "report.md").read_text(encoding="utf-8"), rows, done.err)

    return call
