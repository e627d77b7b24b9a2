"""From the runs under a folder to the report's files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from gcu_zoo.files import replacing, user_path, write_csv, write_figure, write_text
from gcu_zoo.report.contents import report_blocks, tally, verdict_lines
from gcu_zoo.report.document import Block, Picture, as_markdown
from gcu_zoo.report.latex import as_latex
from gcu_zoo.report.own_files import OwnFiles
from gcu_zoo.report.plots import section_plots
from gcu_zoo.report.question import ReportOptions
from gcu_zoo.report.sections import Section, collect
from gcu_zoo.report.selection import keep_best
from gcu_zoo.report.summary import summary_rows
from gcu_zoo.report.verdict import judge
from gcu_zoo.report.web_page import as_html, as_page
from gcu_zoo.runs.stored import read_curves
from gcu_zoo.tables import printable


@dataclass(repr=False)
class Report:
    """What a report found. As text it is the verdicts, and a notebook shows all of it.

    Args:
        path: Its `report.md`, beside which lie `report.tex`, `summary.csv` and the plots.
        page: Its `report.html`, which can be sent alone.
        tally: How many runs there were, and how they ended.
        verdicts: The sentences of each section, by its title.
        warnings: What was wrong with any run.
        rows: The rows of `summary.csv`, with numbers as numbers. `pandas.DataFrame` takes them.
        blocks: The headings, tables and pictures that a notebook shows.
        notes: What was done to spare files of yours in the folder.
    """

    path: Path
    page: Path
    tally: str
    verdicts: dict[str, list[str]]
    warnings: list[str]
    rows: list[dict[str, Any]] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        sections = ("\n  ".join(map(printable, [title, *lines])) for title, lines in self.verdicts.items())
        return "\n\n".join([self.tally, *sections, *self.notes])

    def _repr_html_(self) -> str:
        return as_html([*self.blocks, *self.notes], self.path.parent)


def load_report(
    folder: str | Path,
    *,
    baseline: str | Sequence[str] | None = None,
    metric: str | None = None,
    select: str | Sequence[str] | None = None,
    mode: str | None = None,
    select_mode: str | None = None,
    detect: float | None = None,
    paired: bool | None = None,
) -> Report:
    """Compare the runs under a folder and write the report into it, as `gcu-zoo report` does.

    After `compare` or `sweep --seeds auto`, each argument defaults to what that was last given.

    Args:
        folder: Holds the runs, at any depth.
        baseline: The activation to compare with, as `conv` or `conv/dense`, or a list of several. By default
            the untouched network if it is there, else ReLU.
        metric: What the verdict goes by: "accuracy" (the default), "balanced_accuracy" or "loss", or any
            figure that trials returned.
        select: A config key such as "model.lr", or a list of several, of which each activation keeps its best
            values on validation. For trials, the figure that chooses among the grid's points.
        mode: For trials, "max" if a higher `metric` is better, and "min" if a lower one is.
        select_mode: The same for `select`.
        detect: The difference that matters; for the accuracies of `fit`, in percentage points. An activation
            whose interval lies within it is equivalent to the baseline.
        paired: Whether a seed means the same split or fold for every activation.

    Returns:
        The verdicts and their figures, and where the tables and plots are.
    """
    root = user_path(folder)
    found = collect(
        root, ReportOptions(_names(baseline), metric, mode, _names(select), select_mode, detect, paired)
    )
    keep_best(found.sections)
    judged = judge(found)
    for run in (run for section in judged for group in section.groups for run in group.finished):
        read_curves(run)

    files = OwnFiles(root)
    blocks, rows = report_blocks(found, judged, _write_plots(files, found.sections)), summary_rows(judged)
    write_csv(files.claim("summary.csv"), [list(rows[0]), *(list(row.values()) for row in rows)])
    write_text(path := files.claim("report.md"), as_markdown(blocks))
    write_text(files.claim("report.tex"), as_latex(blocks))
    write_text(page := files.claim("report.html"), as_page(blocks, root))
    files.close()
    verdicts = {section.title: verdict_lines(section, comparisons) for section, comparisons in judged.items()}
    runs = [*found.runs, *(repeat for repeat, _ in found.repeats)]
    warnings = sorted(f"{run.folder}: {run.problem}" for run in runs if run.problem)
    return Report(path, page, tally(found), verdicts, warnings, rows, blocks, files.notes)


def _names(given: str | Sequence[str] | None) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _write_plots(files: OwnFiles, sections: Sequence[Section]) -> dict[Section, list[Picture]]:
    pictures: dict[Section, list[Picture]] = {section: [] for section in sections}
    for number, section in enumerate(sections, 1):
        for kind, caption, figure in section_plots(section):
            stem = f"report_{kind}{f'_{number}' if len(sections) > 1 else ''}"
            write_figure(files.claim(f"{stem}.png"), figure)
            figure.set_layout_engine("none")  # The layout is done, and takes most of the time.
            # Many journals refuse Matplotlib's default, Type 3 fonts.
            with replacing(files.claim(f"{stem}.pdf")) as partial, rc_context({"pdf.fonttype": 42}):
                figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
            pictures[section].append(Picture(stem, kind, caption))
    return pictures
