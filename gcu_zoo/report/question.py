"""What a section of a report is asked: by which figure, against which baselines, and by which test."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import check_format, read_json, write_json
from gcu_zoo.report.metrics import ERROR_NAMES, IMAGE_METRICS, SHARE_NAMES, Metric, bare_name, certain_mode
from gcu_zoo.report.statistics import FIXED, UNBOUNDED, Design
from gcu_zoo.runs.comparison import COMPARISON_FILE, PARAMS, ComparisonRecord
from gcu_zoo.runs.setting import Setting, differing_keys
from gcu_zoo.runs.stored import Run

MODES = "max", "min"
SWEEP_QUESTION_FILE = "sweep_question.json"
INIT_SCALE_KEYS = "model.init_scale", f"{PARAMS}init_scale"
# The seed of the tries that choose a setting. No count of seeds reaches it, so the others are fresh.
TUNING_SEED = 700_001


@dataclass(frozen=True)
class ReportOptions:
    """The arguments of `load_report`. What is left out is as `compare` or `sweep` had it, or the default."""

    baselines: Sequence[str] = ()
    metric: str | None = None
    mode: str | None = None
    select: Sequence[str] = ()
    select_mode: str | None = None
    detect: float | None = None
    paired: bool | None = None

    def __post_init__(self) -> None:
        for name, mode in ("mode", self.mode), ("select_mode", self.select_mode):
            if mode not in (None, *MODES):
                raise unknown_name(name, mode, MODES)
        if not all(isinstance(name, str) for name in (self.metric or "", *self.baselines, *self.select)):
            raise InputError("baseline, metric and select take names, such as 'relu' or 'model.lr'.")
        if self.detect is not None and not (
            isinstance(self.detect, int | float) and 0 < self.detect < math.inf
        ):
            raise InputError(f"detect must be a positive number, not {self.detect!r}.")
        if self.paired not in (None, True, False):
            raise InputError(f"paired must be True or False, not {self.paired!r}.")

    def over(self, earlier: "ReportOptions") -> "ReportOptions":
        """With what it leaves out taken from `earlier`. A size to detect belongs to its own metric."""
        if self.metric and self.metric.lower() != (earlier.metric or "accuracy").lower():
            earlier = replace(earlier, detect=None)
        given: dict[str, Any] = {
            name: value for name, value in asdict(self).items() if value or value is False
        }
        return replace(earlier, **given)

    def write(self, folder: Path) -> None:
        """Mark a folder as one whose seeds `sweep` added until this question was decided."""
        write_json(folder / SWEEP_QUESTION_FILE, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "ReportOptions | None":
        if not (file := folder / SWEEP_QUESTION_FILE).exists():
            return None
        content = read_json(file)
        check_format(content.get("format"), file)
        return cls(**{item.name: content[item.name] for item in fields(cls) if item.name in content})


@dataclass(frozen=True)
class Question:
    metric: Metric
    baselines: Sequence[str]  # With none, it is the untouched network or else ReLU.
    design: Design = FIXED
    detect: float | None = None  # This is the difference that matters, in the metric's stored scale.
    selected: Sequence[str] = ()  # Each activation keeps its best values of these keys.
    chooser: Metric | None = None  # This figure says which values are best.
    # Each key that was tuned has its range here.
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)


def question_for_fits(options: ReportOptions, runs: Sequence[Run] = ()) -> Question:
    """What a sweep with automatic seeds was asked, if one made these runs, with what `options` changes."""
    folders = dict.fromkeys(folder for run in runs for folder in run.folder.absolute().parents)
    asked = next(filter(None, map(ReportOptions.read, folders)), None)
    options = options.over(asked) if asked else options
    if not (metric := IMAGE_METRICS.get((options.metric or "accuracy").lower())):
        raise unknown_name("metric", options.metric, IMAGE_METRICS)
    for mode in options.mode, options.select_mode:
        if mode and (mode == "min") != metric.lower_is_better:
            raise InputError(f"mode {mode} doesn't suit {metric.name}. Only trials of compare() need a mode.")
    design = Design(bool(options.paired), anytime=asked is not None)
    question = Question(metric, options.baselines, design, options.detect and options.detect / metric.scale)
    if not options.select:
        return question
    chooser = replace(metric, name=f"val_{metric.name}", words=f"validation {metric.words}")
    return replace(question, selected=list(dict.fromkeys(options.select)), chooser=chooser)


def question_for_trials(options: ReportOptions, record: ComparisonRecord, runs: Sequence[Run]) -> Question:
    """What `compare` was asked, with what `options` changes."""
    name = options.metric or record.metric
    if not name:
        raise InputError(f"{runs[0].folder.parent} has no {COMPARISON_FILE}, so give --metric and --mode.")
    if options.select[1:]:
        raise InputError("for trials, select names one returned figure, which chooses among all the keys.")
    select = next(iter(options.select), record.select)
    returned = {figure for run in runs for figure in run.figures}
    for what, figure in ("metric", options.metric), ("figure to select by", options.select and select):
        if figure and returned and figure not in returned:
            raise unknown_name(what, figure, returned)
    as_stored = record if name == record.metric else ComparisonRecord(record.name)
    mode = metric_mode(name, options.mode or as_stored.mode)
    metric = trial_metric(name, mode, runs, as_stored.bounds)
    design = Design(record.paired if options.paired is None else options.paired, record.anytime)
    question = Question(
        metric, options.baselines or record.baselines, design, options.detect or as_stored.detect
    )
    ranges = {f"{PARAMS}{key}": ends for key, ends in record.ranges.items()}
    keys = list(ranges) or keys_to_choose([run.setting or {} for run in runs])
    if not (select and keys):
        return question
    if select == record.select and name != record.metric:  # Another metric changes no choice.
        select_mode = selecting_mode(
            select, options.select_mode or record.select_mode, record.metric, record.mode
        )
    else:
        given = options.select_mode or (record.select_mode if select == record.select else None)
        select_mode = selecting_mode(select, given, name, mode)
    chooser = metric if select == name else trial_metric(select, select_mode, runs)
    return replace(question, selected=keys, chooser=chooser, ranges=ranges)


def keys_to_choose(settings: Sequence[Setting]) -> list[str]:
    """The keys of a grid that vary. An equal start beside the usual one is a control, so both rows stay."""
    kept = () if all(map(has_equal_start, settings)) else INIT_SCALE_KEYS
    return [key for key in differing_keys(settings) if key.startswith(PARAMS) and key not in kept]


def has_equal_start(setting: Setting) -> bool:
    """A grid's None is stored as a word."""
    return any(setting.get(key) not in (None, "None", 0) for key in INIT_SCALE_KEYS)


def metric_mode(name: str, given: str | None) -> str:
    if mode := given or certain_mode(name):
        return mode
    raise _unknown_direction(name, "mode")


def selecting_mode(select: str, given: str | None, metric: str, mode: str) -> str:
    """The metric on another split, such as `val_score` or plain `val`, points the same way as the metric."""
    if not given and bare_name(select) in ("", bare_name(metric)):
        return mode
    if own := given or certain_mode(select):
        return own
    raise _unknown_direction(select, "select_mode")


def _unknown_direction(name: str, key: str) -> InputError:
    return InputError(f"is a higher {name} better, or a lower? Give {key} 'max' or 'min' (report: --{key}).")


def trial_metric(
    name: str, mode: str, runs: Sequence[Run], bounds: Sequence[float | None] | None = None
) -> Metric:
    """Without `bounds`, a name such as `accuracy` or `mse` gives them, unless a value lies outside."""
    values = [value for run in runs if (value := run.figures.get(name)) is not None]
    if bounds:
        low, high = (
            open_end if end is None else end for end, open_end in zip(bounds, UNBOUNDED, strict=True)
        )
        if outside := [value for value in values if not low <= value <= high]:
            raise InputError(f"a trial's {name} is {outside[0]:g}, outside the bounds {low:g} to {high:g}.")
    elif bare_name(name) in SHARE_NAMES:
        low, high = 0, 1 if max(values, default=0) <= 1 else 100
    else:
        low, high = (0, math.inf) if bare_name(name) in ERROR_NAMES else UNBOUNDED
    fits = all(low <= value <= high for value in values)
    return Metric(name, name, mode == "min", (low, high) if fits else UNBOUNDED)
