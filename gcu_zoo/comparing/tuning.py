"""The points that `compare` tries for every activation."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import qmc

from gcu_zoo.errors import InputError

MAX_TRIES = 4096


def tuning_ranges(tune: Mapping[str, Sequence[float]] | None) -> dict[str, list[float]]:
    if tune is None:
        return {}
    if not (isinstance(tune, Mapping) and tune):
        raise InputError(f"tune must be a dict of ranges, such as {{'lr': (1e-4, 1e-1)}}, not {tune!r}.")
    return {key: _range(key, ends) for key, ends in tune.items()}


def tuning_points(ranges: Mapping[str, Sequence[float]], tries: int) -> list[dict[str, float]]:
    """The start of one scrambled Sobol sequence, so that more tries keep the earlier ones."""
    if not (type(tries) is int and 0 < tries <= MAX_TRIES):
        raise InputError(f"tries must be a whole number from 1 to {MAX_TRIES:,}, not {tries!r}.")
    keys = sorted(ranges)  # The order in which they were written changes no point.
    sobol = qmc.Sobol(len(keys), seed=np.random.default_rng(0))
    places = sobol.random_base2(math.ceil(math.log2(tries)))[:tries].tolist()
    return [{key: _value(at, *ranges[key]) for key, at in zip(keys, row, strict=True)} for row in places]


def _range(key: object, ends: Any) -> list[float]:
    match ends:
        case [Real(), Real()] if isinstance(key, str) and -math.inf < ends[0] < ends[1] < math.inf:
            return [float(end) for end in ends]
    raise InputError(
        f"tune needs a name with its least and its greatest number, such as 'lr': (1e-4, 1e-1), not "
        f"{key!r}: {ends!r}. A list of values to try belongs in grid."
    )


def _value(place: float, low: float, high: float) -> float:
    """Log-uniform where the range is positive. It is rounded, so that it can be read and typed again."""
    value = low * (high / low) ** place if low > 0 else low + (high - low) * place
    finest = min(abs(value), high - low) if low > 0 else high - low
    return min(max(round(value, 2 - math.floor(math.log10(finest))), low), high)
