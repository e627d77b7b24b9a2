import pytest

from gcu_zoo import compare
from gcu_zoo.report import writing


@pytest.fixture(autouse=True)
def without_plots(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):  # Drawing is nearly all of a report's time.
        monkeypatch.setattr(writing, "section_plots", lambda *_: [])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(out, capfd):
    """Call `compare`. The report gets `ran`, the number of trials that ran, and `by_label`."""

    def call(train, activations=("relu", "gcu"), **arguments):
        capfd.readouterr()
        report = compare(train, activations, **{"out": out, "metric": "psnr", "seeds": 3, **arguments})
        report.printed = capfd.readouterr().out
        report.ran = sum(
            line.startswith(("finished", "diverged", "failed")) for line in report.printed.splitlines()
        )
        report.by_label = {row["label"]: row for row in report.rows}
        return report

    return call
