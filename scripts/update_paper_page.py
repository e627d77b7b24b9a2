"""Rebuild the tables and plots of docs/results/paper.md and why.md, by `report` on the kept runs.

A comment such as <!-- table2: Activation; n; Swing --> stands above each table. It names the report, and
the columns to take from it, each by the start of its title. The report `tableN` covers that folder's
full-width runs, and `against_gcuN` compares its Swish and Mish rows with GCU. `widths` covers Table 2's first
two rows at every width. `best_rates` covers the runs of sweeps/narrow_best_rates, `first_choice` leaves out
ReLU's second rate, and `rates` is the table that chose the rates. `why_narrow` and `why_rates` are
those two with the controls, and `table4_rates` and `table4_reduced` cover those folders. As columns, the word
`controls` takes the sentences on how much of a lead remains without oscillation and with an equal start.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

from gcu_zoo.report.document import as_markdown
from gcu_zoo.report.paper_tables import PAPER_TABLES, paper_blocks
from gcu_zoo.report.writing import load_report
from gcu_zoo.runs.setting import CONV
from gcu_zoo.runs.stored import Run, find_runs, read_curves
from gcu_zoo.tables import markdown_table

MARKED_TABLE = re.compile(r"^<!-- (\w+): (.+) -->\n(?:\n(?:(?:\||- ).*\n)+)?", re.MULTILINE)
LAST_EPOCHS = 5  # At a high rate, one epoch's accuracy swings too much to choose by.
SECOND_CHOICE = ("relu", 0.00025)


def report_blocks(
    name: str, runs: list[Run], docs: Path, page: str, select: str | None = None, baseline: str | None = None
) -> list[str]:
    """Also copies the plots that the page shows into docs/images."""
    with tempfile.TemporaryDirectory() as scratch:
        for run in runs:
            shutil.copytree(run.folder, Path(scratch) / run.folder.name)
        report = load_report(Path(scratch), select=select, baseline=baseline)
        if report.warnings:
            raise SystemExit("\n".join(report.warnings))
        for plot in report.path.parent.glob("report_*.png"):
            image = f"images/{plot.name.replace('report', name)}"
            if image in page:
                shutil.copyfile(plot, docs / image)
        return report.path.read_text(encoding="utf-8").split("\n\n")


def rates_table(runs: list[Run]) -> str:
    """Each activation's held-out accuracy at each rate."""
    scores: dict[str, dict[float, float]] = {"relu": {}, "gcu": {}}
    for run in sorted(runs, key=lambda run: "model.init_scale" in run.result["setting"]):
        read_curves(run)
        last = list(run.curves["val/acc"].values())[-LAST_EPOCHS:]
        name = run.result["conv_activation"] + ", equal start" * ("model.init_scale" in run.result["setting"])
        scores.setdefault(name, {})[run.result["lr"]] = 100 * fmean(last)
    rows = [
        [f"{rate:g}", *(f"{by_rate[rate]:.2f}" if rate in by_rate else "–" for by_rate in scores.values())]
        + ["; ".join(name for name, by_rate in scores.items() if by_rate.get(rate) == max(by_rate.values()))]
        for rate in sorted({rate for by_rate in scores.values() for rate in by_rate})
    ]
    return markdown_table(["Rate", *(f"{name} (%)" for name in scores), "Best for"], rows)


def page_reports(docs: Path, page: str) -> dict[str, list[str]]:
    kept = {table.number: find_runs(docs / f"results/table{table.number}") for table in PAPER_TABLES}
    reports = {}
    for table in PAPER_TABLES:
        name = f"table{table.number}"
        # An unreadable run has no setting. It stays in, so that the report names it.
        runs = [run for run in kept[table.number] if "model.arch_args.width" not in (run.setting or {})]
        not_run = as_markdown(paper_blocks(table, [])).split("\n\n")
        reports[name] = report_blocks(name, runs, docs, page) if runs else not_run
        if rivals := [run for run in runs if run.result["conv_activation"] in ("gcu", "swish", "mish")]:
            name = f"against_gcu{table.number}"
            reports[name] = report_blocks(name, rivals, docs, page, baseline="gcu")
    pair = [run for run in kept[2] if run.setting and run.setting[CONV] in ("relu", "gcu")]
    at_best_rates = find_runs(docs / "results/narrow_best_rates")
    first_choice = [
        run for run in at_best_rates if (run.result["conv_activation"], run.result["lr"]) != SECOND_CHOICE
    ]
    tries = find_runs(docs / "results/narrow_rates")
    controls = at_best_rates + find_runs(docs / "results/why_narrow")
    vgg16s = find_runs(docs / "results/table4_reduced")
    return reports | {
        "widths": report_blocks("widths", pair, docs, page),
        "rates": [rates_table(tries)],
        "best_rates": report_blocks("best_rates", at_best_rates, docs, page, select="model.lr"),
        "first_choice": report_blocks("first_choice", first_choice, docs, page, select="model.lr"),
        "why_rates": [rates_table(tries + find_runs(docs / "results/why_narrow_rates"))],
        "why_narrow": report_blocks("why_narrow", controls, docs, page, select="model.lr"),
        "table4_rates": [rates_table(find_runs(docs / "results/table4_rates"))],
        "table4_reduced": report_blocks("vgg16", vgg16s, docs, page, select="model.lr"),
    }


def table_with(columns: list[str], blocks: list[str]) -> str:
    if columns == ["controls"]:
        lines = (line for block in blocks for line in block.splitlines())
        return "".join(f"{line}\n" for line in lines if line.startswith("- ") and " remains " in line)
    for block in blocks:
        rows = [line.removeprefix("| ").removesuffix(" |").split(" | ") for line in block.splitlines()]
        # A title may repeat, so each column is looked for after the one before.
        titles = enumerate(rows[0])
        picked = [next((i for i, title in titles if title.startswith(name)), None) for name in columns]
        if block.startswith("|") and None not in picked:
            return "".join(f"| {' | '.join(row[i] for i in picked)} |\n" for row in rows)
    raise SystemExit(f"No table of the report has the columns {columns}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    docs = parser.parse_args().docs
    pages = {
        docs / name: (docs / name).read_text(encoding="utf-8")
        for name in ("results/paper.md", "results/why.md")
    }
    reports = page_reports(docs, "".join(pages.values()))

    def rebuilt(marked: re.Match[str]) -> str:
        name, columns = marked.groups()
        return f"<!-- {name}: {columns} -->\n\n{table_with(columns.split('; '), reports[name])}"

    for file, page in pages.items():
        file.write_text(MARKED_TABLE.sub(rebuilt, page), encoding="utf-8")
        print(f"{file}: now hold the verdicts to the new tables.")


if __name__ == "__main__":
    main()
