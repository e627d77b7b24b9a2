"""The statistics of a report. One run is one sample."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from statistics import NormalDist, fmean, stdev

from scipy import optimize, special, stats

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 10_000
UNBOUNDED = (-math.inf, math.inf)
# Two runs that happen to agree look like no noise at all, which gives false verdicts.
FEWEST_SEEDS = 3
# The anytime-valid test averages over effect sizes, with this variance. Any value is valid. This one
# settles a plain difference by about four seeds, and costs little power on a slight one.
_EFFECT_VARIANCE = 2

Samples = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Design:
    """How the seeds were drawn, which decides the test that suits them."""

    paired: bool = False  # A seed is the same split or fold on every side.
    anytime: bool = False  # Seeds were added until the verdict was decided.


FIXED = Design()


@dataclass(frozen=True)
class Estimate:
    """What is unknown with this few values is None."""

    n: int
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None


def estimate(values: Sequence[float], bounds: tuple[float, float] = UNBOUNDED) -> Estimate:
    """The mean, the sample SD, and the 95% interval of the mean by Student's t, cut at what is possible."""
    if len(values) < 2:
        return Estimate(len(values), *values)
    mean, sd = fmean(values), stdev(values)
    margin = _critical_t(ALPHA, len(values) - 1) * sd / math.sqrt(len(values))
    return Estimate(len(values), mean, sd, max(mean - margin, bounds[0]), min(mean + margin, bounds[1]))


@dataclass(kw_only=True)
class Test:
    p: float
    p_holm: float = 1.0
    alpha: float = ALPHA  # `p` was held to this level.

    @property
    def is_significant(self) -> bool:
        return self.p_holm < ALPHA


@dataclass
class TTest(Test):
    """A test that a weighted sum of means, such as the difference of two, is zero."""

    estimate: float
    standard_error: float
    degrees_of_freedom: float
    sds: Sequence[float]
    anytime_seeds: int | None  # If seeds were added until it was decided, there are so many.
    is_ratio: bool = False  # It was made on logarithms, so `estimate` is the logarithm of a ratio.
    widest: float = math.inf  # No larger difference is possible.

    @property
    def interval(self) -> tuple[float, float]:
        """At the level `alpha`. With few seeds, an anytime-valid one may be infinite."""
        if self.anytime_seeds:
            critical = _anytime_critical_t(self.alpha, self.degrees_of_freedom, self.anytime_seeds)
        else:
            critical = _critical_t(self.alpha, self.degrees_of_freedom)
        margin = critical * self.standard_error
        return max(self.estimate - margin, -self.widest), min(self.estimate + margin, self.widest)

    def seeds_to_detect(self, size: float) -> int | None:
        """The fewest seeds a side at which this test finds a true difference of `size` with POWER.

        It takes the SDs that were seen for the true ones. None stands for more than MOST_SEEDS.
        """
        if not (spread := math.hypot(*self.sds)):
            return FEWEST_SEEDS
        degrees_a_seed = 1 / sum((sd / spread) ** 4 for sd in self.sds)
        # A z-test needs fewer seeds than a t-test, so the search can start from its number.
        root = (NormalDist().inv_cdf(1 - self.alpha / 2) + NormalDist().inv_cdf(POWER)) * spread / size
        for n in range(max(FEWEST_SEEDS, int(min(root, MOST_SEEDS) ** 2)), MOST_SEEDS + 1):
            degrees, shift = degrees_a_seed * (n - 1), min(size * math.sqrt(n) / spread, 1e4)
            if stats.nct.sf(_critical_t(self.alpha, degrees), degrees, shift) >= POWER:
                return n
        return None


def welch(*samples: Sequence[float], weights: Sequence[float] = (1, -1), design: Design = FIXED) -> TTest:
    """Welch's t-test on a weighted sum of the samples' means. By default that is the first less the second.

    Paired samples are in the same order of seeds, and the test is then on each seed's own sum.
    """
    terms = [[w * value for value in sample] for w, sample in zip(weights, samples, strict=True) if w]
    # A user's metric may be 1e-15 or 1e100, so nothing here depends on the scale, or squares it.
    rounding = max(1e-12 * max(abs(value) for term in terms for value in term), sys.float_info.min)
    if design.paired:
        terms = [[math.fsum(values) for values in zip(*terms, strict=True)]]
    total, sds = math.fsum(map(fmean, terms)), [_sd(term) for term in terms]
    errors = [max(sd / math.sqrt(len(term)), rounding) for sd, term in zip(sds, terms, strict=True)]
    error = math.hypot(*errors)
    degrees = 1 / sum((part / error) ** 4 / (len(term) - 1) for part, term in zip(errors, terms, strict=True))
    t, seeds = abs(total) / error, min(map(len, terms)) if design.anytime else None
    p = _anytime_p(t, degrees, seeds) if seeds else 2 * float(special.stdtr(degrees, -t))
    return TTest(total, error, degrees, sds, seeds, p=p)


@dataclass
class Difference:
    """Two samples, as their verdict sees them."""

    test: TTest  # It is on logarithms where the two are compared as a ratio.
    plain: TTest  # This one is in the metric's own unit.
    hedges_g: float | None

    def finding(self, detect: float | None) -> str | None:
        """One of "higher", "lower" and "within" ±`detect`, or None. Holm's correction comes first."""
        low, high = replace(self.plain, alpha=self.test.alpha).interval
        # Errors that lie a thousand times apart differ, however small both are beside `detect`.
        differs_by_ratio = self.test.is_ratio and self.test.is_significant
        if detect and -detect < low and high < detect and not differs_by_ratio:
            return "within"
        return ("higher" if self.test.estimate > 0 else "lower") if self.test.is_significant else None


def difference_of(
    ours: Sequence[float],
    baseline: Sequence[float],
    design: Design = FIXED,
    bounds: tuple[float, float] = UNBOUNDED,
    allows_ratio: bool = True,
) -> Difference | None:
    """None with too few seeds, or where the sides differ but no seed differs from another."""
    if min(len(ours), len(baseline)) < FEWEST_SEEDS:
        return None
    is_constant = all(math.isclose(min(side), max(side), rel_tol=1e-12) for side in (ours, baseline))
    if is_constant and ours[0] != baseline[0]:
        return None
    plain = replace(welch(ours, baseline, design=design), widest=bounds[1] - bounds[0])
    if not (allows_ratio and spans_tenfold([ours, baseline])):
        return Difference(plain, plain, hedges_g(ours, baseline))
    logs = logarithms([ours, baseline])
    return Difference(replace(welch(*logs, design=design), is_ratio=True), plain, hedges_g(*logs))


def spans_tenfold(samples: Samples) -> bool:
    values = [value for sample in samples for value in sample]
    return 0 < 10 * min(values) < max(values)


def logarithms(samples: Samples) -> list[list[float]]:
    return [[math.log(value) for value in sample] for sample in samples]


def hedges_g(ours: Sequence[float], baseline: Sequence[float]) -> float | None:
    """The difference in pooled SDs, corrected for few seeds. None where there is no spread."""
    degrees = len(ours) + len(baseline) - 2
    pooled = math.hypot(*(_sd(side) * math.sqrt((len(side) - 1) / degrees) for side in (ours, baseline)))
    unbiasing = math.exp(math.lgamma(degrees / 2) - math.lgamma(degrees / 2 - 0.5)) / math.sqrt(degrees / 2)
    has_spread = len(set(ours)) > 1 or len(set(baseline)) > 1
    return unbiasing * (fmean(ours) - fmean(baseline)) / pooled if has_spread else None


def share_of(
    samples: Samples, part: Sequence[float], whole: Sequence[float], design: Design
) -> tuple[float, float, float] | None:
    """The ratio of two weighted sums of means, and the ends of its interval by Fieller's method.

    None where `whole` may be zero, because any ratio is then possible.
    """
    below = welch(*samples, weights=whole, design=design)
    if below.p >= ALPHA:
        return None
    share = welch(*samples, weights=part, design=design).estimate / below.estimate

    def acceptance(ratio: float) -> float:
        weights = [a - ratio * b for a, b in zip(part, whole, strict=True)]
        return welch(*samples, weights=weights, design=design).p - ALPHA

    ends = []
    for direction in -1, 1:
        tried = (share + direction * 2.0**power for power in range(-4, 20))
        if (outside := next((ratio for ratio in tried if acceptance(ratio) < 0), None)) is None:
            return None
        ends.append(float(optimize.brentq(acceptance, share, outside)))
    return share, ends[0], ends[1]


def fisher(ours: tuple[int, int], baseline: tuple[int, int], design: Design = FIXED) -> Test | None:
    """Fisher's exact test on each side's diverged and finished runs, or None if there is nothing to test."""
    if not (ours[0] + baseline[0] and sum(ours) and sum(baseline)):
        return None
    p, n = float(stats.fisher_exact([ours, baseline]).pvalue), max(sum(ours), sum(baseline), FEWEST_SEEDS)
    # The look at n seeds gets 2 / (n (n - 1)) of the error rate. From three seeds on, those shares sum to 1.
    return Test(p=min(1.0, p * n * (n - 1) / 2) if design.anytime else p)


def correct_by_holm(tests: Sequence[Test]) -> None:
    """Set each `p_holm`, and an `alpha` at which the interval leaves out 0 exactly when p_holm < 0.05."""
    ordered = sorted(tests, key=lambda test: test.p)
    corrected = list(accumulate((min(1.0, t.p * (len(tests) - i)) for i, t in enumerate(ordered)), max))
    rejected = sum(p < ALPHA for p in corrected)
    for rank, test in enumerate(ordered):
        test.p_holm = corrected[rank]
        test.alpha = ALPHA / (len(tests) - min(rank, rejected))


def is_at_chance(
    accuracy: float, balanced_accuracy: float, chance: float, samples: int, classes: int | None = None
) -> bool:
    """Whether guessing could score as much. A class-weighted model may rightly trail the largest class.

    `chance` is the largest class's share. Any way of guessing has a balanced accuracy of 1 / `classes`.
    Where their number is unknown, it is the possible one that would explain the score best.
    """
    if classes is None:
        fewest = max(2, math.ceil(1 / max(chance, 1 / samples) - 1e-6))
        below = max(fewest, int(1 / max(balanced_accuracy, 1 / samples)))
        classes = min(below, below + 1, key=lambda count: abs(1 / count - balanced_accuracy))
    return is_within_luck(accuracy, chance, samples) and is_within_luck(
        balanced_accuracy, 1 / classes, samples
    )


def is_within_luck(score: float, rate: float, samples: int) -> bool:
    return score * samples <= _most_by_luck(samples, rate) + 1e-3


def swing(readings: Sequence[float]) -> float | None:
    """The typical factor between one reading and the next, less 1. It doesn't depend on their scale."""
    steps = [abs(math.log(b / a)) for a, b in pairwise(readings) if a > 0 and b > 0]
    return math.expm1(fmean(steps)) if len(steps) >= 2 else None


def _sd(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def _critical_t(alpha: float, degrees: float) -> float:
    return -float(special.stdtrit(degrees, alpha / 2))


def _anytime_p(t: float, degrees: float, seeds: int) -> float:
    """One over the t-test's likelihood ratio, averaged over normal effect sizes.

    Without a true difference, the chance that this ever falls below alpha is at most alpha, however long
    seeds are added (Wang and Ramdas, arXiv:2310.03722). For two samples it takes Welch's degrees of freedom.
    """
    spread, size = 1 + _EFFECT_VARIANCE * seeds, t * t / degrees
    evidence = (degrees + 1) * (math.log1p(size) - math.log1p(size / spread)) / 2 - math.log(spread) / 2
    return min(1.0, math.exp(-evidence))


def _anytime_critical_t(alpha: float, degrees: float, seeds: int) -> float:
    """The t at which `_anytime_p` is alpha."""
    spread = 1 + _EFFECT_VARIANCE * seeds
    needed = (math.sqrt(spread) / alpha) ** (2 / (degrees + 1))
    return math.sqrt(degrees * (needed - 1) / (1 - needed / spread)) if needed < spread else math.inf


@lru_cache
def _most_by_luck(samples: int, rate: float) -> float:
    return float(stats.binom.isf(ALPHA / 2, samples, rate))
