"""`inspect --images`: what a trained network's activations do on a user's images, site by site."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.growing_cosine import GCU
from gcu_zoo.activations.matched import Matched
from gcu_zoo.errors import InputError
from gcu_zoo.hardware import prediction_device
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.signals import FLAT_SLOPE, Signal, curve_and_argument, with_signals
from gcu_zoo.tables import text_table
from gcu_zoo.zoo.prediction import Failure, find_images, predict

# The values of |z| where z·cos z first crosses zero, and where it turns for the second time.
LANDMARKS = {"first zero": math.pi / 2, "second peak": 3.4256185}
_BINS_PER_HALF_WAVE, _HALF_WAVES = 32, 16
_BATCH_SIZE = 16
_MEAN = "mean of the sites"


class InputSpread:
    """Counts the arguments z that one GCU gets, to tell whether it oscillates at all."""

    def __init__(self, site: nn.Module) -> None:
        self._site = site
        # A matched site may put each channel on another part of the curve.
        self._channels = site.matched_constants.shape[1] if isinstance(site, Matched) else 1
        self._bins = torch.zeros(self._channels, _BINS_PER_HALF_WAVE * _HALF_WAVES, dtype=torch.int64)
        self._beyond = torch.zeros(len(LANDMARKS), dtype=torch.int64)
        self._count = 0

    def add(self, x: Tensor) -> None:
        z = curve_and_argument(self._site, x.float())[1].movedim(getattr(self._site, "axis", -1), -1)
        z, width = z.reshape(-1, self._channels), self._bins.shape[1]
        self._count += z.numel()
        self._beyond += torch.stack([(z.abs() > landmark).sum() for landmark in LANDMARKS.values()]).cpu()
        bins = (z * (_BINS_PER_HALF_WAVE / math.pi) + width / 2).nan_to_num().clamp(0, width - 1).long()
        bins += width * torch.arange(self._channels, device=z.device)
        self._bins += bins.flatten().bincount(minlength=self._bins.numel()).view_as(self._bins).cpu()

    def shares(self) -> list[float]:
        """Those beyond each landmark, and then that in the fullest stretch of half a period."""
        inner = self._bins[:, 1:-1]  # The outer two bins hold all that lies beyond them.
        fullest = inner.unfold(1, _BINS_PER_HALF_WAVE, 1).sum(2).amax(1).sum()
        return (torch.cat([self._beyond, fullest[None]]) / self._count).tolist()


def describe_sites(model: Any, paths: list[str]) -> str:
    """`model` is from `load_pretrained`."""
    files, failures = find_images(paths)
    _refuse_failures(failures)
    spreads: dict[str, InputSpread] = {}

    def count_if_gcu(name: str, site: nn.Module, x: Tensor) -> None:
        if isinstance(site.activation if isinstance(site, Matched) else site, GCU):
            spreads.setdefault(name, InputSpread(site)).add(x)

    device = prediction_device()
    example = model.preprocess(files[0]).expand(2, -1, -1, -1)
    watched, signals = with_signals(model.to(device), example, count_if_gcu)
    _refuse_failures(predict(watched, files, 1, _BATCH_SIZE, device))
    if not signals:
        raise InputError("--images describes a model's activations, and this model has none.")
    parts = [f"The input of each site, on {len(files):,} images:", *_signal_table(signals)]
    return "\n\n".join(parts + (_spread_table(spreads) if spreads else []))


def _signal_table(signals: Mapping[str, Signal]) -> list[str]:
    figures = _with_mean({name: [*signal.figures().values()] for name, signal in signals.items()})
    rows = [
        (name, activation_label(signals[name].activation) if name in signals else "")
        + (*(f"{share:.2%}" for share in shares), f"{rms:.3g}")
        for name, (*shares, rms) in figures.items()
    ]
    header = "site", "activation", "dead units", "slope nearly zero", "beyond first turning point", "RMS"
    return [
        text_table([header, *rows], right=[2, 3, 4, 5]),
        f"A slope is nearly zero under {FLAT_SLOPE}, and a channel or neuron is dead if it has no other on"
        " these images.\nAt a matched site, c·f(a·x + b) + d, the turning points are f's.",
    ]


def _spread_table(spreads: Mapping[str, InputSpread]) -> list[str]:
    shares = _with_mean({name: spread.shares() for name, spread in spreads.items()})
    header = ("site", *(f"beyond {landmark}" for landmark in LANDMARKS), "in one half-wave")
    rows = [(name, *(f"{share:.2%}" for share in row)) for name, row in shares.items()]
    limits = ", ".join(f"{landmark} {value:.2f}" for landmark, value in LANDMARKS.items())
    return [
        "Where each GCU's argument z lies:",
        text_table([header, *rows], right=[1, 2, 3]),
        f"Beyond is by |z|: {limits}. A half-wave is the fullest stretch of width π.\n"
        "At a matched site, each channel has a stretch of its own.",
    ]


def _with_mean(rows: dict[str, list[float]]) -> dict[str, list[float]]:
    return rows | {_MEAN: torch.tensor([*rows.values()]).mean(0).tolist()}


def _refuse_failures(answers: Iterable[object]) -> None:
    for answer in answers:
        if isinstance(answer, Failure):
            raise InputError(answer.message)
