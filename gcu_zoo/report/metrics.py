"""A figure that runs are judged by: which way is better, what values it can have, and how it is written."""

import math
import re
from dataclasses import dataclass

from gcu_zoo.report.statistics import UNBOUNDED, Estimate, TTest

BLANK = "–"
# The names whose direction is certain. A whole name has to match, because `accuracy_drop` is no accuracy.
ERROR_NAMES = {
    *("loss", "error", "err", "error_rate", "top1_error", "top5_error", "mse", "rmse", "mae", "mape"),
    *("nll", "cross_entropy", "perplexity", "ppl", "fid", "lpips", "wer", "cer"),
    *("l2_error", "rel_l2", "relative_l2", "rel_error", "relative_error"),
}
SHARE_NAMES = {
    *("accuracy", "acc", "balanced_accuracy", "top1_accuracy", "top5_accuracy", "top1_acc", "top5_acc"),
    *("auc", "auroc", "roc_auc", "f1", "f1_score", "precision", "recall", "iou", "miou"),
}
_SCORE_NAMES = SHARE_NAMES | {"psnr", "ssim", "r2", "bleu", "reward"}
_SPLIT_WORDS = {"train", "val", "valid", "validation", "dev", "eval", "test", "best", "final", "mean"}


@dataclass(frozen=True)
class Metric:
    name: str
    words: str  # This is its name within a sentence.
    lower_is_better: bool = False
    bounds: tuple[float, float] = UNBOUNDED
    is_percent: bool = False  # It is stored as a fraction, and shown in percent.
    decimals: int | None = None  # None is for a user's metric, whose scale is unknown.

    @property
    def scale(self) -> int:
        return 100 if self.is_percent else 1

    @property
    def words_and_unit(self) -> str:
        return self.words + (" (%)" if self.is_percent else "")

    @property
    def title(self) -> str:
        """A user's own name keeps its spelling."""
        return self.words if self.decimals is None else self.words_and_unit.capitalize()

    @property
    def allows_ratio(self) -> bool:
        """An accuracy of 2% against one of 60% is still a matter of points."""
        return self.lower_is_better or self.bounds[1] == math.inf

    def text(self, value: float, spread: float | None = None) -> str:
        """With enough digits to show a change of a tenth of `spread`."""
        if self.decimals is not None:
            return f"{value * self.scale:.{self.decimals}f}" if value < 1e4 else f"{value:.2e}"
        finer = _exponent(value) - _exponent(spread) + 2 if spread else 0
        return _rounded(value, min(max(4, finer), 10))

    def mean_and_sd(self, figure: Estimate) -> str:
        if figure.mean is None or figure.sd is None:
            return BLANK if figure.mean is None else self.text(figure.mean)
        sd = _rounded(figure.sd, 2) if self.decimals is None else self.text(figure.sd)
        return f"{self.text(figure.mean, figure.sd)} ± {sd}"

    def interval(self, figure: Estimate) -> str:
        if figure.low is None or figure.high is None:
            return BLANK
        return f"{self.text(figure.low, figure.sd)} to {self.text(figure.high, figure.sd)}"

    def difference(self, value: float) -> str:
        """With enough digits to show the sign. An accuracy's is in percentage points."""
        if math.isinf(value):
            return f"{value:+}"
        if self.decimals is None:
            return ("+" if value > 0 else "") + _rounded(value, 3)
        value *= self.scale
        digits = next((d for d in range(self.decimals, 8) if round(value, d)), None)
        return f"{value:+.{digits}f}" if digits else f"{0:.{self.decimals}f}"

    def change(self, value: float, is_ratio: bool) -> str:
        """A difference, or the ratio whose logarithm is given."""
        return f"×{_rounded(ratio_from(value), 3)}" if is_ratio else self.difference(value)

    def change_interval(self, test: TTest) -> str:
        if math.isinf(test.interval[0]):
            return "unbounded"
        return " to ".join(self.change(end, test.is_ratio) for end in test.interval)

    def amount(self, value: float) -> str:
        """The size of a difference, as a user gives it."""
        unit = "" if not self.is_percent else " point" if value == 0.01 else " points"
        return f"{value * self.scale:g}{unit}"


ACCURACY = Metric("accuracy", "accuracy", bounds=(0, 1), is_percent=True, decimals=2)
BALANCED_ACCURACY = Metric(
    "balanced_accuracy", "balanced accuracy", bounds=(0, 1), is_percent=True, decimals=2
)
LOSS = Metric("loss", "loss", lower_is_better=True, bounds=(0, math.inf), decimals=3)
IMAGE_METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED_ACCURACY, LOSS)}


def bare_name(name: str) -> str:
    """Without the words that say where a figure was measured: `val/Loss` is `loss`."""
    return "_".join(word for word in re.split(r"[_/ .]|(?<=\w)-", name.lower()) if word not in _SPLIT_WORDS)


def certain_mode(name: str) -> str | None:
    """Which way is better for a figure such as `val_loss` or `test/acc`. None where the name doesn't say."""
    return "min" if bare_name(name) in ERROR_NAMES else "max" if bare_name(name) in _SCORE_NAMES else None


def ratio_from(logarithm: float) -> float:
    return math.exp(logarithm) if logarithm < 700 else math.inf


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0


def _rounded(value: float, digits: int) -> str:
    if not -4 <= (exponent := _exponent(value)) < 6:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{max(0, digits - 1 - exponent)}f}" if value else "0"
