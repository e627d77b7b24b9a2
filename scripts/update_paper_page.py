"""Rebuild the tables and plots of docs/paper.md, by running `report` on docs/results/table*.

A comment such as <!-- table2: Activation; n; Swing --> stands above each table. It names the folder, and
the columns to take from the report, each by the start of its title.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from gcu_zoo.experiments.report import write_report
from gcu_zoo.experiments.report_paper import PAPER_TABLES, PaperTable, paper_blocks

MARKED_TABLE = re.compile(r"^<!-- (table\d): (.+) -->\n(?:\n(?:\|.*\n)+)?", re.MULTILINE)


def report_blocks(table: PaperTable, docs: Path) -> list[str]:
    """Also copies the report's plots into docs/images."""
    results = docs / f"results/table{table.number}"
    if not results.exists():
        return paper_blocks(table, [])
    with tempfile.TemporaryDirectory() as scratch:
        report = write_report(shutil.copytree(results, Path(scratch) / results.name))
        if report.warnings:
            raise SystemExit("\n".join(report.warnings))
        for plot in report.path.parent.glob("report_*.png"):
            shutil.copyfile(plot, docs / "images" / plot.name.replace("report", results.name))
        return report.path.read_text(encoding="utf-8").split("\n\n")


def table_with(columns: list[str], blocks: list[str]) -> str:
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
    reports = {f"table{table.number}": report_blocks(table, docs) for table in PAPER_TABLES}

    def rebuilt(marked: re.Match[str]) -> str:
        folder, columns = marked.groups()
        return f"<!-- {folder}: {columns} -->\n\n{table_with(columns.split('; '), reports[folder])}"

    page = docs / "paper.md"
    page.write_text(MARKED_TABLE.sub(rebuilt, page.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"{page}: now hold the verdicts to the new tables.")


if __name__ == "__main__":
    main()
