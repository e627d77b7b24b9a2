"""Small modules that fit a new activation where assigning an attribute would change what the model does."""

import threading
import warnings
from collections.abc import Callable, Iterable
from inspect import ismethoddescriptor
from typing import Any

import torch
from torch import Tensor, fx, nn

from gcu_zoo.compat.torch_internals import before_loading, is_replica
from gcu_zoo.replace.recomputation import repeatable
from gcu_zoo.replace.routes import OUTSIDE_FORWARD, Routes, count_error

FUNCTION_PREFIX = "functional_"


class Function(nn.Module):
    """An activation function and its arguments, as a module."""

    def __init__(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(x, fx.Proxy) and ismethoddescriptor(self.function):  # `Tensor.relu` takes no proxy.
            return getattr(x, self.function.__name__)(*self.args, *args, **self.kwargs, **kwargs)
        return self.function(x, *self.args, *args, **self.kwargs, **kwargs)

    def extra_repr(self) -> str:
        return function_name(self.function)


class InPlaceSafe(nn.Module):
    """Keeps an activation's saved tensors away from in-place code, such as `out += shortcut`.

    With `write_back` the result also overwrites the input, for code that relied on `inplace=True`.
    """

    def __init__(self, activation: nn.Module, write_back: bool) -> None:
        super().__init__()
        self.activation, self.write_back = activation, write_back

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(x.clone())
        return x.copy_(y) if self.write_back else y.clone()


class _State(threading.local):
    chosen: int | None = None  # for the call that `PerCall.run` is making


_state = _State()


class PerCall(nn.Module):
    """Stands where one module was called several times, and gives each call an activation of its own.

    It counts the calls, which torch.compile can follow. With `routes` it goes by their place in the code
    instead, and the calls that weren't traced get `untraced`.
    """

    # Models pickled with format 1 lack these.
    routes: Routes | None = None
    path_in_scope = ""

    def __init__(
        self,
        activations: Iterable[nn.Module],
        routes: Routes | None = None,
        untraced: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.calls = nn.ModuleList(activations)
        self.made, self.in_scope, self.routes = 0, False, routes
        if untraced is not None:
            self.untraced = untraced
            before_loading(self, _accept_plain_keys)

    def forward(self, x: Tensor) -> Tensor:
        if self.routes is None and torch.compiler.is_compiling():
            return self.calls[self._count()](x)
        index, _state.chosen = _state.chosen, None
        if index is None and self.routes:
            index = repeatable(self, self.routes.next_target)
        elif index is None:
            # torch.fx runs the outermost module without its hooks.
            index = repeatable(self, lambda: self._count(warn=not isinstance(x, fx.Proxy)))
        return self.activation_for(index)(x)

    def run(self, index: int, x: Tensor) -> Tensor:
        """Make a call whose activation is already chosen, with this module's hooks."""
        _state.chosen = index
        try:
            return self(x)
        finally:
            _state.chosen = None

    def activation_for(self, index: int | None) -> nn.Module:
        return self.untraced if index is None else self.calls[index % len(self.calls)]

    def count_within(self, scope: nn.Module, path: str) -> None:
        """Start at the first activation whenever `scope` is called, even after a pass that was cut short."""
        self.path_in_scope = path
        scope.register_forward_pre_hook(self._restart)
        scope.register_forward_hook(self._check)

    def _count(self, warn: bool = True) -> int:
        if warn and not self.in_scope:
            warnings.warn(OUTSIDE_FORWARD, stacklevel=1)
        self.made += 1
        return (self.made - 1) % len(self.calls)

    def _counterpart(self, scope: nn.Module) -> "PerCall":
        """A DataParallel replica's hooks are bound to the original."""
        found = scope.get_submodule(self.path_in_scope) if is_replica(scope) else self
        return found if isinstance(found, PerCall) else self

    def _restart(self, scope: nn.Module, *_: Any) -> None:
        counter = self._counterpart(scope)
        counter.made, counter.in_scope = 0, True

    def _check(self, scope: nn.Module, *_: Any) -> None:
        counter = self._counterpart(scope)
        made, counter.made, counter.in_scope = counter.made, 0, False
        if made not in (0, len(counter.calls)):
            raise count_error(type(scope).__name__, made, len(counter.calls))


def _accept_plain_keys(module: PerCall, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Load a checkpoint that was saved with one module here: the old activation, or the new one."""
    parts = {"untraced.": module.untraced} | ({"calls.0.": module.calls[0]} if len(module.calls) == 1 else {})
    moved = [
        (key, part) for part, inner in parts.items() for key in inner.state_dict() if prefix + key in state
    ]
    for key, part in moved:
        state.setdefault(prefix + part + key, state[prefix + key])
    for key in {key for key, _ in moved} - module.state_dict().keys():
        del state[prefix + key]


def unwrapped(module: nn.Module) -> nn.Module:
    return module.activation if isinstance(module, InPlaceSafe) else module


def function_name(function: Any) -> str:
    """One name for `F.relu`, `torch.relu` and `Tensor.relu_`."""
    return getattr(function, "__name__", "").strip("_")
