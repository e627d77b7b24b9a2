"""Choose a, b, c and d by least squares, so that c·f(a·z + b) + d follows the old activation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.adapters import unwrapped
from gcu_zoo.replace.copies import light_copy, map_tensors, placement
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.trace import Call, as_arguments, native_size

# Inputs that start small grow in training, so no site is fitted to a narrower spread than a norm layer gives.
MIN_SPREAD = 1.0
_MOST_GROWTH = 1.25
# A channel's inputs are described by a weight at each of these points, in standard deviations from its mean.
POINTS = torch.linspace(-12, 12, 145, device="cpu")
# f's argument rises by so much for each standard deviation of the input.
_SLOPES = torch.logspace(-1.3, 0.3, 41, device="cpu")
_PHASES = torch.linspace(-5, 5, 126, device="cpu")  # f's argument is this at the input's mean.
# Without a cost on c, a nearly straight target gets a huge c on a flat stretch of f, with a d to cancel it.
_RIDGE = 1e-4
_CHANNELS_AT_ONCE = 64


def normal_weights(spread: float = 1.0) -> Tensor:
    return torch.softmax(-((POINTS / spread) ** 2) / 2, 0)


class CurveGrid:
    """f at every slope and phase of a grid. Searching it needs no gradient, and finds the best half-wave."""

    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        # Where f is odd or even, a falling argument gives the same curves again, up to the sign that c has.
        right, left = f(POINTS), f(-POINTS)
        is_symmetric = torch.allclose(left, right) or torch.allclose(left, -right)
        signed = _SLOPES if is_symmetric else torch.cat([_SLOPES, -_SLOPES])
        slopes, phases = torch.cartesian_prod(signed, _PHASES).unbind(1)
        curves = f(slopes[:, None] * POINTS + phases[:, None])
        if not (finite := curves.square().isfinite().all(1)).any():
            raise InputError("the new activation can't be matched, because its values aren't finite.")
        self._slopes, self._phases, self._curves = slopes[finite], phases[finite], curves[finite].T
        self._squares = self._curves.square()

    def fit(self, mean: Tensor, std: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        """The rows a, b, c and d, with a column for each channel.

        `weights` and `targets` have a row for each channel, and a column for each of `mean + std * POINTS`.
        """
        weights = weights / weights.sum(1, keepdim=True)
        weights = weights.masked_fill(weights < 1e-20, 0)  # Products with these would be subnormal, and slow.
        parts = (table.split(_CHANNELS_AT_ONCE) for table in (weights, targets))
        best, c, d = map(torch.cat, zip(*map(self._best_curves, *parts), strict=True))
        a = self._slopes[best] / std
        return torch.stack([a, self._phases[best] - a * mean, c, d])

    def _best_curves(self, weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel, the curve that explains most of its target, with c and d in closed form."""
        target_mean = (weights * targets).sum(1, keepdim=True)
        curve_mean = weights @ self._curves
        variance = (weights @ self._squares - curve_mean.square()).clamp_(min=0)
        covariance = (weights * (targets - target_mean)) @ self._curves
        c = covariance / (variance + _RIDGE * (1 + curve_mean.square()))
        best = (c * covariance).argmax(1, keepdim=True)
        c = c.gather(1, best)
        return best[:, 0], c[:, 0], (target_mean - c * curve_mean.gather(1, best))[:, 0]


def matched(activation: nn.Module, call: Call) -> Matched:
    """With constants that change nothing, until they are fitted."""
    constants = torch.tensor([[1.0], [0.0], [1.0], [0.0]], device="cpu").expand(4, call.channels or 1)
    return Matched(activation, constants, call.axis)


def site_function(activation: nn.Module, call: Call) -> Callable[[Tensor], Tensor]:
    """An activation as a function of a (values, channels) table, on the CPU in fp32."""
    replica = light_copy(activation, lambda tensor: tensor.to("cpu", copy=True)).float().eval()

    @torch.no_grad()
    def function(table: Tensor) -> Tensor:
        shape = [1] * max(call.rank, 2)
        shape[0], shape[call.axis] = table.shape
        return replica(table.reshape(shape).clone()).reshape(table.shape)

    return function


def curve_grids(replacements: Mapping[Call, Matched]) -> dict[Call, CurveGrid]:
    """The sites that get the same activation share a grid."""
    labels = {call: activation_label(new) for call, new in replacements.items()}
    one_each = {(label, call.forced_kind): call for call, label in labels.items()}
    grids = {
        key: CurveGrid(_elementwise(replacements[call].activation, call)) for key, call in one_each.items()
    }
    return {call: grids[label, call.forced_kind] for call, label in labels.items()}


def _elementwise(activation: nn.Module, call: Call) -> Callable[[Tensor], Tensor]:
    """A new activation as an elementwise function. Its channels all start alike, so they share the values."""
    function, channels = site_function(activation, call), call.channels or 1

    def elementwise(values: Tensor) -> Tensor:
        padded = nn.functional.pad(values.flatten(), (0, -values.numel() % channels))
        return function(padded.view(-1, channels)).flatten()[: values.numel()].view_as(values)

    return elementwise


def match_to_normal_inputs(
    model: nn.Module, calls: list[Call], replacements: Mapping[Call, Any], example_inputs: Any = None
) -> None:
    """Fit the constants before the replacements are installed, to a bell curve as wide as each site's input.

    That width matters after a residual sum, where it grows with the depth.
    """
    moments = _measure_inputs(model, calls, replacements, example_inputs) if replacements else {}
    grids = curve_grids(replacements)
    for call, new in replacements.items():
        _match_site(new, call, call.activation(model), grids[call], *moments.get(call, (0.0, MIN_SPREAD)))


def _match_site(new: Matched, call: Call, old: nn.Module, grid: CurveGrid, mean: float, std: float) -> None:
    def values(activation: nn.Module, spread: float) -> Tensor:
        inputs = (mean + spread * POINTS)[:, None].expand(-1, call.channels or 1)
        return site_function(activation, call)(inputs).mean(1)

    spread = max(std, MIN_SPREAD)
    reach = abs(mean) + spread * float(POINTS[-1])
    # A curve that outgrows its input, as a parabola does, turns a rare large value into NaN over many layers.
    # Fitted to a wider range, it is flatter.
    for wide in (spread * factor for factor in (1, 2, 4, 8)):
        centre, width = torch.tensor([[mean], [wide]], device="cpu")
        new.matched_constants[:] = grid.fit(centre, width, normal_weights()[None], values(old, wide)[None])
        if values(new, spread).abs().max() <= _MOST_GROWTH * reach:
            break
    # On narrower inputs than its own, a fit lies above ReLU's corner, and that offset would drown them.
    new.matched_constants[3] += (values(old, std) - values(new, std)) @ normal_weights()


def _measure_inputs(
    model: nn.Module, calls: list[Call], watched: Iterable[Call], example_inputs: Any
) -> dict[Call, tuple[float, float]]:
    """The mean and spread at each site in training mode. A site that can't be measured is left out."""
    moments: dict[Call, tuple[float, float]] = {}

    def note(call: Call, x: Tensor, y: Tensor) -> None:
        std, mean = torch.std_mean(x.float())
        if std.isfinite():
            moments[call] = float(mean), float(std)

    device, dtype = placement(model)
    size = native_size(model)
    shapes = [(8, 3, min(size, 64), min(size, 64)), (2, 3, size, size), (8, 3, 32, 32)]
    with torch.no_grad(), private_randomness(device):
        replica = watched_copy(light_copy(model, torch.clone), calls, watched, note).train()
        noise = (torch.randn(shape, device="cpu").to(dtype) for shape in shapes)
        for inputs in noise if example_inputs is None else [example_inputs]:
            with suppress(Exception):  # The model may take another size.
                args, kwargs = as_arguments(model, map_tensors(lambda x: x.to(device, copy=True), inputs))
                replica(*args, **kwargs)
                break
    return moments


def watched_copy(
    model: nn.Module,
    calls: list[Call],
    watched: Iterable[Call],
    watch: Callable[[Call, Tensor, Tensor], None],
) -> nn.Module:
    """A model that shares this one's tensors, and shows `watch` the input and output of the watched sites."""
    replica = light_copy(model, lambda tensor: tensor)
    watchers = {call: _Watcher(unwrapped(call.activation(replica)), partial(watch, call)) for call in watched}
    install(replica, calls, watchers, apart=True)
    return replica


@contextmanager
def watching_inputs(sites: Mapping[Call, nn.Module], watch: Callable[[Call, Tensor], Any]) -> Iterator[None]:
    """Show `watch` the inputs of sites that are modules of their own. It may return another input."""

    def hook(call: Call, site: nn.Module, given: tuple[Tensor]) -> Any:
        return watch(call, given[0])

    with ExitStack() as stack:
        for call, site in sites.items():
            stack.enter_context(site.register_forward_pre_hook(partial(hook, call)))
        yield


class _Watcher(nn.Module):
    def __init__(self, activation: nn.Module, watch: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self.activation, self.watch = activation, watch

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(x.clone())  # It may work in place.
        self.watch(x, y)
        return y
