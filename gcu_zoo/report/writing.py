"""From the runs under a folder to the report's files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path, write_csv, write_text
from gcu_zoo.report.contents import report_blocks, tally, verdict_lines
from gcu_zoo.report.document import Block, Heading, Picture, as_markdown
from gcu_zoo.report.latex import as_latex
from gcu_zoo.report.own_files import OwnFiles
from gcu_zoo.report.plots import Plot, section_plots, write_png_and_pdf
from gcu_zoo.report.question import ReportOptions
from gcu_zoo.report.ranking import Ranking
from gcu_zoo.report.ranking_contents import places_table, ranking_blocks, ranking_lines, ranking_rows
from gcu_zoo.report.ranking_plots import ranking_plots
from gcu_zoo.report.sections import Section, collect
from gcu_zoo.report.selection import keep_best
from gcu_zoo.report.summary import summary_rows
from gcu_zoo.report.verdict import judge
from gcu_zoo.report.web_page import as_html, as_page
from gcu_zoo.runs.stored import read_curves
from gcu_zoo.tables import printable, text_table


@dataclass(repr=False)
class Report:
    """What a report found. As text it is the verdicts, and a notebook shows all of it.

    Args:
        path: Its `report.md`, beside which lie `report.tex`, `summary.csv` and the plots.
        page: Its `report.html`, which can be sent alone.
        tally: How many runs there were, and how they ended. For a suite, its grid of places.
        verdicts: The sentences of each section, by its title.
        warnings: What was wrong with any run.
        rows: The rows of `summary.csv`, or a suite's `ranking.csv`, as dicts. `pandas.DataFrame` takes them.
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
    options = ReportOptions(_names(baseline), metric, mode, _names(select), select_mode, detect, paired)
    if suite := Ranking.read(root):
        if options != ReportOptions([], select=[]):
            raise InputError(f"{root} holds a suite, whose report takes no options. Give a task's folder.")
        return _suite_report(root, suite)
    found = collect(root, options)
    keep_best(found.sections)
    judged = judge(found)
    for run in (run for section in judged for group in section.groups for run in group.finished):
        read_curves(run)

    files, rows = OwnFiles(root), summary_rows(judged)
    blocks = report_blocks(found, judged, _write_plots(files, found.sections))
    verdicts = {section.title: verdict_lines(section, comparisons) for section, comparisons in judged.items()}
    if ranking := Ranking.of_sections(found.sections):
        blocks[:0] = _write_ranking(files, ranking)
        verdicts = {ranking.title: ranking_lines(ranking), **verdicts}
    _write_rows(files.claim("summary.csv"), rows)
    runs = [*found.runs, *(repeat for repeat, _ in found.repeats)]
    warnings = sorted(f"{run.folder}: {run.problem}" for run in runs if run.problem)
    return Report(*_write_pages(files, blocks), tally(found), verdicts, warnings, rows, blocks, files.notes)


def _suite_report(root: Path, ranking: Ranking) -> Report:
    files = OwnFiles(root)
    blocks, verdicts = _write_ranking(files, ranking), {ranking.title: ranking_lines(ranking)}
    grid = places_table(ranking)
    shown = text_table([grid.header, *([str(cell) for cell in row] for row in grid.rows)])
    rows = ranking_rows(ranking)
    return Report(*_write_pages(files, blocks), shown, verdicts, ranking.warnings, rows, blocks, files.notes)


def _write_ranking(files: OwnFiles, ranking: Ranking) -> list[Block]:
    _write_rows(files.claim("ranking.csv"), ranking_rows(ranking))
    plots = [_write_plot(files, f"report_{plot[0]}", plot) for plot in ranking_plots(ranking)]
    return ranking_blocks(ranking, plots)


def _write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    write_csv(path, [list(rows[0]), *(list(row.values()) for row in rows)])


def _write_pages(files: OwnFiles, blocks: list[Block]) -> tuple[Path, Path]:
    """Put the title before the blocks. Returns the Markdown file and the web page."""
    blocks.insert(0, Heading(1, "Activation report"))
    write_text(path := files.claim("report.md"), as_markdown(blocks))
    write_text(files.claim("report.tex"), as_latex(blocks))
    write_text(page := files.claim("report.html"), as_page(blocks, files.root))
    files.close()
    return path, page


def _names(given: str | Sequence[str] | None) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _write_plots(files: OwnFiles, sections: Sequence[Section]) -> dict[Section, list[Picture]]:
    pictures: dict[Section, list[Picture]] = {section: [] for section in sections}
    for number, section in enumerate(sections, 1):
        suffix = f"_{number}" if len(sections) > 1 else ""
        pictures[section] = [_write_plot(files, f"report_{p[0]}{suffix}", p) for p in section_plots(section)]
    return pictures


def _write_plot(files: OwnFiles, stem: str, plot: Plot) -> Picture:
    kind, caption, figure = plot
    write_png_and_pdf(figure, files.claim(f"{stem}.png"), files.claim(f"{stem}.pdf"))
    return Picture(stem, kind, caption)
