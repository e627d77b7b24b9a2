"""Small modules that fit a new activation where assigning an attribute would change what the model does."""

from collections.abc import Callable, Iterable
from inspect import ismethoddescriptor
from typing import Any

from torch import Tensor, fx, nn

from gcu_zoo.compat.torch_internals import before_loading, child_table
from gcu_zoo.errors import InputError
from gcu_zoo.replace.routes import OWN_MODULE, Chooser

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


class PerCall(nn.Module):
    """Stands where one module or function serves several layers, and gives each an activation of its own.

    `routes` chooses among them. The calls that are no site, and that the trace didn't make, get `untraced`.
    """

    def __init__(
        self,
        activations: Iterable[nn.Module],
        routes: Chooser | None = None,
        untraced: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.calls, self.routes = nn.ModuleList(activations), routes
        if untraced is not None:
            self.untraced = untraced
            before_loading(self, accept_plain_keys)

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        """A caller that has asked the routes already passes their answer."""
        if index is None and self.routes is not None:
            index = self.routes.choose(x)
        return (self.untraced if index is None else self.activation_at(index))(x)

    def activation_at(self, index: int) -> nn.Module:
        """`self.calls[index]` takes as long as a small activation does."""
        return child_table(child_table(self)["calls"])[str(index)]  # type: ignore[arg-type, return-value]

    def __prepare_scriptable__(self) -> None:
        raise InputError(
            "TorchScript can't tell the calls of a shared activation apart. Use torch.export or"
            f" torch.jit.trace. Or: {OWN_MODULE}"
        )


def accept_plain_keys(module: PerCall, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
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
