"""The plots of a report. An activation keeps its colour in all of them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from gcu_zoo.files import replacing, write_figure
from gcu_zoo.report.groups import Group, is_replacement_key, show
from gcu_zoo.report.metrics import ACCURACY, LOSS, Metric, certain_mode
from gcu_zoo.report.sections import Section
from gcu_zoo.report.selection import key_names
from gcu_zoo.report.statistics import spans_tenfold
from gcu_zoo.report.tables import split_name
from gcu_zoo.runs.setting import canonical
from gcu_zoo.runs.stored import GRADIENT

MAX_RECIPES, MAX_PANELS, MAX_LAYERS, MAX_CURVES, MAX_LINES = 8, 12, 8, 3, 28
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_LINES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv<>"
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
Plot = tuple[str, str, Figure]  # A plot is its kind, its caption and its figure.
Styles = dict[str, dict[str, Any]]


def section_plots(section: Section) -> list[Plot]:
    selected = section.question.selected
    styles: Styles = {}
    for group in section.groups:
        turn, colour = divmod(len(styles), len(_COLOURS))
        style = {"color": _COLOURS[colour], "linestyle": _LINES[turn % 4]}
        styles.setdefault(_replacement(group, selected), style)
    look = {group: styles[_replacement(group, selected)] for group in section.groups}
    with rc_context(STYLE):
        return [
            *_curves(section, look),
            *_gradients(section),
            *_selection(section, look),
            *_parameters(section, look),
        ]


def write_png_and_pdf(figure: Figure, png: Path, pdf: Path) -> None:
    write_figure(png, figure)
    figure.set_layout_engine("none")  # The layout is done, and takes most of the time.
    # Many journals refuse Matplotlib's default, Type 3 fonts.
    with replacing(pdf) as partial, rc_context({"pdf.fonttype": 42}):
        figure.savefig(partial, format="pdf", metadata={"CreationDate": None})


def _curves(section: Section, look: dict[Group, dict[str, Any]]) -> Iterator[Plot]:
    logged = _logged_metrics(section)
    metrics = logged[:MAX_CURVES]
    recipes = defaultdict(list)
    for group in section.groups:
        if any(group.curves(metric.name) for metric in metrics):
            recipes[group.recipe_label].append(group)
    shown = list(recipes.items())[:MAX_RECIPES]
    if not shown:
        return
    figure = Figure(figsize=(10 if metrics[1:] else 6.4, 0.6 + 3.2 * len(shown)), layout="constrained")
    figure.suptitle(plain_text(section.title))
    grid = figure.subplots(len(shown), len(metrics), squeeze=False)
    for (recipe, groups), row in zip(shown, grid, strict=True):
        for axes, metric in zip(row, metrics, strict=True):
            for group in groups[:MAX_LINES]:
                _draw_curve(axes, group, metric, look[group])
            xlabel = "Step" if section.has_trials else "Epoch"
            axes.set(xlabel=xlabel, ylabel=plain_text(metric.title), title=plain_text(recipe))
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            ys = [y for line in axes.lines for y in line.get_ydata() if y]
            if metric.lower_is_better and ys and 0 < 20 * min(ys) < max(ys):
                axes.set_yscale("log")
        row[0].legend(loc="best", fontsize="small")
    split = "Test" if section.fact("val_is_test") else "Validation"
    what = "What the trials logged" if section.has_trials else f"{split} accuracy and loss after each epoch"
    cuts = _cut(len(shown), len(recipes), "recipes") + _cut(len(metrics), len(logged), "curves")
    cuts += _cut(MAX_LINES, max(len(groups) for _, groups in shown), "settings")
    yield "curves", f"{what}: the mean over seeds, in a band of one SD.{cuts}", figure


def _logged_metrics(section: Section) -> list[Metric]:
    """The curves to draw. Those of the figures that trials also returned come first."""
    if not section.has_trials:
        split = "test" if section.fact("val_is_test") else "validation"
        names = {"val/acc": ACCURACY, "val/loss": LOSS}
        return [replace(metric, name=name, words=f"{split} {metric.words}") for name, metric in names.items()]
    lengths: dict[str, int] = {}
    for run in (run for group in section.groups for run in group.finished):
        for name, curve in run.curves.items():
            if name != "epoch" and not name.startswith(GRADIENT):
                lengths[name] = max(len(curve), lengths.get(name, 0))
    # A figure that was logged once, such as a test score, is drawn only where nothing else was logged.
    logged = [name for name, length in lengths.items() if length > 1] or list(lengths)
    order = dict.fromkeys([*(metric.name for metric in section.metrics if metric.name in logged), *logged])
    # A curve that isn't known to rise is drawn as a loss, which may get a log scale.
    return [Metric(name, name, certain_mode(name) != "max") for name in order]


def _draw_curve(axes: Axes, group: Group, metric: Metric, style: dict[str, Any]) -> None:
    points = group.across_seeds(metric.name)
    means, sds = _means_and_sds(list(points.values()), metric)
    label = f"{plain_text(group.replacement_label)} (n = {len(group.curves(metric.name))})"
    axes.plot(list(points), means, label=label, marker="o" if len(points) == 1 else "", **style)
    # The band of a figure that stays positive stops short of zero, which a log scale couldn't show.
    lows = [mean if 0 <= mean <= sd else mean - sd for mean, sd in zip(means, sds, strict=True)]
    highs = [min(mean + sd, metric.bounds[1] * metric.scale) for mean, sd in zip(means, sds, strict=True)]
    axes.fill_between(list(points), lows, highs, color=style["color"], alpha=0.15, lw=0)


def _gradients(section: Section) -> Iterator[Plot]:
    # A mean over seeds would smooth away the oscillation that this plot is for.
    first_runs = {
        group: run
        for group in section.groups
        if (run := next((r for r in group.finished if any(n.startswith(GRADIENT) for n in r.curves)), None))
    }
    shown = list(first_runs.items())[:MAX_PANELS]
    if not shown:
        return
    per_recipe = max(sum(g.recipe_label == group.recipe_label for g, _ in shown) for group, _ in shown)
    columns = min(len(shown), per_recipe if 2 <= per_recipe <= 4 else 3)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(2 + 3.1 * columns, 0.7 + 2.8 * rows), layout="constrained")
    figure.suptitle(plain_text(section.title))
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    layers = list(dict.fromkeys(name for _, run in shown for name in run.curves if name.startswith(GRADIENT)))
    count = min(len(layers), MAX_LAYERS)
    chosen = [layers[round(i * (len(layers) - 1) / max(count - 1, 1))] for i in range(count)]
    handles = {}
    for axes, (group, run) in zip(grid.flat, shown, strict=False):
        for index, layer in enumerate(chosen):
            if curve := {step: rms for step, rms in run.curves.get(layer, {}).items() if rms > 0}:
                colour = colormaps["viridis"](0.9 * index / max(count - 1, 1))
                marker = "." if len(curve) < 10 else ""
                (handles[layer],) = axes.plot(
                    list(curve), list(curve.values()), c=colour, lw=1, marker=marker
                )
        axes.set(title=plain_text(f"{group.label}, seed {run.seed}"), xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    if not handles:
        return
    for axes in grid.flat[len(shown) :]:
        axes.set_visible(False)
    for axes in grid[:, 0]:
        axes.set(ylabel="Gradient RMS", yscale="log")
    names = [plain_text(layer.removeprefix(GRADIENT)) for layer in handles]
    figure.legend(handles.values(), names, loc="outside right center", fontsize="small")
    caption = "Gradient RMS by layer, for each setting's first seed."
    cuts = _cut(len(shown), len(first_runs), "settings") + _cut(count, len(layers), "layers")
    yield "gradients", caption + cuts, figure


def _selection(section: Section, look: dict[Group, dict[str, Any]]) -> Iterator[Plot]:
    """A panel for each key that is a number. With one key the points form a curve, and else a cloud."""
    metric, ranges = section.question.chooser, section.question.ranges
    tried = {g: rivals for g in section.groups if (rivals := [r for r in g.rivals if r.finished])}
    everyone = [rival for rivals in tried.values() for rival in rivals]
    names = {
        key: name
        for key, name in list(key_names(section).items())[:MAX_PANELS]
        if all(type(rival.setting.get(key)) in (int, float) for rival in everyone)
    }
    if not (metric and names and 0 < len(tried) <= MAX_PANELS):
        return
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(3.4 + 3 * columns, 0.8 + 3.4 * rows), layout="constrained")
    figure.suptitle(plain_text(section.title))
    recipes = list(dict.fromkeys(group.recipe_label for group in tried))
    for panel, (key, name) in enumerate(names.items(), 1):
        axes = figure.add_subplot(
            rows, columns, panel, xlabel=plain_text(name), ylabel=plain_text(metric.title)
        )
        for number, (group, rivals) in enumerate(tried.items()):
            style: dict[str, Any] = look[group] | {"marker": _MARKERS[number % len(_MARKERS)], "ms": 4}
            if section.question.selected[1:]:
                style["linestyle"] = "none"
            elif recipes[1:]:
                style["linestyle"] = _LINES[recipes.index(group.recipe_label) % 4]
            means, sds = _means_and_sds([rival.values(metric.name) for rival in rivals], metric)
            xs = [rival.setting[key] for rival in rivals]
            label = plain_text(group.label_without(section.question.selected))
            axes.errorbar(xs, means, None if group.is_tuned else sds, capsize=3, label=label, **style)
            chosen = rivals.index(group.best_try)
            axes.plot(xs[chosen], means[chosen], "o", ms=11, mfc="none", c=style["color"])
        if metric.lower_is_better and spans_tenfold([rival.values(metric.name) for rival in everyone]):
            axes.set_yscale("log")
        else:
            low, high = axes.get_ylim()
            least, most = (end * metric.scale for end in metric.bounds)
            axes.set_ylim(max(low, least), min(high, most * 1.01))
        ticks = sorted({rival.setting[key] for rival in everyone}.union(ranges.get(key, ())))
        _tick_at(axes, ticks, [show(tick) for tick in ticks])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    what = "each try that finished" if ranges else "mean and SD over the seeds that finished"
    caption = (
        f"{metric.title} at each value of {' and '.join(names.values())}: {what}. Rings mark the choice."
    )
    yield "selection", caption, figure


def _parameters(section: Section, look: dict[Group, dict[str, Any]]) -> Iterator[Plot]:
    if section.has_trials:
        return
    metric, selected = section.question.metric, section.question.selected
    lines = defaultdict(list)
    for group in sorted((g for g in section.groups if g.finished), key=lambda g: g.fact("parameters")):
        rest = {
            k: v
            for k, v in group.setting.items()
            if not k.startswith("model.arch_args") and k not in selected
        }
        lines[canonical(rest)].append(group)
    if not any(line[0].fact("parameters") != line[-1].fact("parameters") for line in lines.values()):
        return
    one_line_each = len({_replacement(line[0], selected) for line in lines.values()}) == len(lines)
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    ylabel = f"{split_name(section).title()} {metric.words_and_unit}"
    axes = figure.add_subplot(title=plain_text(section.title), xlabel="Parameters", ylabel=ylabel)
    places = {group: place for place, group in enumerate(section.groups)}
    for line in sorted(lines.values(), key=lambda line: places[line[0]])[:MAX_LINES]:
        first = line[0]
        label = first.label_without(
            [*selected, *(k for k in first.details if k.startswith("model.arch_args"))]
        )
        means, sds = _means_and_sds([group.values(metric.name) for group in line], metric)
        style = look[first] if one_line_each else {}
        sizes = [group.fact("parameters") for group in line]
        axes.errorbar(sizes, means, sds, marker="o", ms=4, capsize=3, label=plain_text(label), **style)
    # Sizes that differ by a few learnable parameters share a tick.
    ticks = sorted({float(f"{g.fact('parameters'):.3g}") for line in lines.values() for g in line})
    _tick_at(axes, ticks, [f"{size / 1e6:g}M" if size >= 1e6 else f"{size / 1e3:g}k" for size in ticks])
    axes.legend(fontsize="small")
    caption = "The final figure against the size of the network: mean and SD over seeds."
    yield "parameters", caption + _cut(MAX_LINES, len(lines), "lines"), figure


def _tick_at(axes: Axes, ticks: Sequence[float], labels: Sequence[str]) -> None:
    axes.set_xscale("log" if min(ticks) > 0 else "linear")
    if len(ticks) <= 8:
        axes.set_xticks(ticks, labels)
        axes.xaxis.set_minor_locator(NullLocator())


def _means_and_sds(samples: Sequence[Sequence[float]], metric: Metric) -> tuple[list[float], list[float]]:
    scale = metric.scale
    means = [fmean(ys) for ys in samples]
    # A trial may log thousands of points, for which `statistics.stdev` is too slow.
    sds = [
        math.dist(ys, [m] * len(ys)) / math.sqrt(max(len(ys) - 1, 1))
        for ys, m in zip(samples, means, strict=True)
    ]
    return [scale * mean for mean in means], [scale * sd for sd in sds]


def _replacement(group: Group, selected: Sequence[str]) -> str:
    return canonical(
        {
            key: value
            for key, value in group.setting.items()
            if is_replacement_key(key) and key not in selected
        }
    )


def _cut(shown: int, total: int, what: str) -> str:
    return f" Shown: {shown} of {total} {what}." if shown < total else ""


def plain_text(text: str) -> str:
    """Matplotlib reads $…$ as mathematics, and leaves out of a legend what starts with an underscore."""
    return re.sub("^_", " _", text).replace("$", r"\$")
