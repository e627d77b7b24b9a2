"""Give each call of a shared activation, or of a function, the activation of the layer that ran before it.

Hooks on the layers tell which one that was. So the choice holds on every path through a layer: in another
method, in a loop of any length, under `torch.func` and in a checkpoint's second run. Where the last layer
doesn't settle it, the call raises an error.
"""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from torch import Tensor, fx, nn

from gcu_zoo.compat.torch_internals import child_table, forward_hooks, forward_pre_hooks, is_in_backward
from gcu_zoo.errors import InputError

START = ""  # This stands for a layer until the scope has run one.
OWN_MODULE = "Give each call a module of its own, such as `self.act2 = nn.ReLU()`."

# For each layer that was traced, the indices of the activations that are called after it, in order.
Table = dict[str, tuple[int, ...]]


class Chooser(Protocol):
    def choose(self, x: Tensor) -> int | None:
        """The index of the activation for the call that is being made. None if it keeps the old one."""


class _Pass:
    """How far a pass has come."""

    layer: str | None = None  # This names the layer that ran last. It is None between passes.
    targets: tuple[int, ...] = ()  # This is that layer's row of the table.
    output: Any = None
    made = 0  # So many calls were made since that layer.
    took_output = False  # If true, the last of them was given that very output.
    is_overtaken = False  # If true, an earlier layer still waits for its call.
    graph: fx.Graph | None = None
    nodes_read = 0


class _Position(threading.local):
    """Each thread has a pass of its own. Attributes of this class itself would be slow."""

    def __init__(self) -> None:
        self.at = _Pass()

    def __reduce__(self) -> Any:
        return type(self), ()


class Routes:
    """Chooses among the activations at one attribute.

    Args:
        name: The attribute's path in the model.
        table: Its layers are named from the scope: a module that holds them and makes all the calls.
        has_other_calls: Whether the code has calls that the trace didn't make.
    """

    def __init__(self, name: str, table: Table, has_other_calls: bool) -> None:
        self.name, self.table, self.has_other_calls = name, table, has_other_calls
        self._position = _Position()
        self.is_entered_by_forward = self._has_lost_a_layer = False
        # torch numbers hooks from 0 in each process, so a new hook could push out a pickled one's number.
        self._key = f"gcu_zoo {name}"
        self._feeders = {path: path.split(".") for path, targets in table.items() if path and targets}

    def watch(self, scope: nn.Module, layers: Iterable[str], is_rerouted: bool) -> None:
        """A scope that calls the function itself needs no hooks: its rerouted `forward` begins each pass."""
        key, self.is_entered_by_forward = self._key, is_rerouted
        if not is_rerouted:
            forward_pre_hooks(scope)[key], forward_hooks(scope)[key] = self.enter, self.leave
        for path in layers:
            forward_hooks(scope.get_submodule(path))[key] = partial(self._after_layer, path)

    def stop_watching(self, model: nn.Module) -> None:
        key = self._key
        for module in model.modules():
            for hooks in forward_pre_hooks(module), forward_hooks(module):
                if key in hooks and getattr(hooks[key], "func", hooks[key]).__self__ is self:
                    del hooks[key]

    def choose(self, x: Tensor) -> int | None:
        at = self._pass_at(x)
        targets, turn, takes_output = at.targets, at.made, x is at.output
        at.made += 1
        if turn < len(targets):
            at.took_output = takes_output
            return targets[turn]
        if self._has_lost_a_layer:  # It was fused with another, as RepVGG's are, so this call may be its own.
            if any(map(any, self.table.values())):
                raise self._error()
            return 0
        if at.layer is None:
            is_no_site = self.has_other_calls and not self.table.get(START) and not is_in_backward()
        elif not self.has_other_calls:
            is_no_site = at.layer not in self.table
        elif targets:
            is_no_site = at.took_output and not takes_output  # The layer has had its activation.
        else:
            is_no_site = not at.is_overtaken
        if not is_no_site:
            raise self._error()
        return None

    def enter(self, scope: nn.Module, args: tuple[Any, ...]) -> None:
        self._move(self._pass_at(args[0] if args else None), START)
        for path, names in self._feeders.items():
            layer: nn.Module | None = scope
            for name in names:  # `get_submodule` would show in the time of a small network's step.
                layer = None if layer is None else child_table(layer).get(name)
            if layer is None:
                self._has_lost_a_layer = True
            elif self._key not in forward_hooks(layer):  # It is new, as after `convert_sync_batchnorm`.
                forward_hooks(layer)[self._key] = partial(self._after_layer, path)

    def leave(self, scope: nn.Module, args: Any, output: Any) -> None:
        at = self._pass_at(output)
        self._check_count(at)
        self._move(at, None)

    def _after_layer(self, path: str, layer: nn.Module, args: Any, output: Any) -> None:
        at = self._pass_at(output)
        is_waiting = at.made < len(at.targets)
        # Where all calls are known, a layer that only some inputs reach doesn't take another's activation.
        if path in self._feeders or self.has_other_calls or not is_waiting:
            if is_waiting:
                self._check_count(at)
            self._move(at, path, output if self.has_other_calls else None, is_waiting or at.is_overtaken)

    def _move(self, at: _Pass, layer: str | None, output: Any = None, is_overtaken: bool = False) -> None:
        targets = () if layer is None else self.table.get(layer, ())
        at.layer, at.targets, at.output, at.made = layer, targets, output, 0
        at.is_overtaken = is_overtaken and not targets

    def _check_count(self, at: _Pass) -> None:
        """If only some of the calls after a layer were made, there is no telling which."""
        if 0 < at.made < len(at.targets) and len(set(at.targets)) > 1 and not is_in_backward():
            raise self._error()

    def _pass_at(self, value: Any) -> _Pass:
        """torch.fx writes torch's layers into its graph without running their hooks, so this runs ours."""
        at = self._position.at
        if not isinstance(value, fx.Proxy):
            return at
        tracer = value.tracer
        if at.graph is not tracer.graph:
            at.graph, at.nodes_read = tracer.graph, 0
            self._move(at, START)
        nodes = list(tracer.graph.nodes)[at.nodes_read :]
        at.nodes_read += len(nodes)
        for node in nodes:
            if node.op == "call_module":
                layer = tracer.root.get_submodule(node.target)  # type: ignore[attr-defined]
                if hook := forward_hooks(layer).get(self._key):
                    hook(layer, (), None)
        return at

    def _error(self) -> InputError:
        layer = self._position.at.layer
        start = "at the start" if layer == START else "outside `forward`, or first in a checkpoint,"
        where = f"after {layer}" if layer else start
        return InputError(
            f"{self.name} stands for several activations, and its calls {where} aren't those that were"
            f" traced, so there is no telling which one is meant. {OWN_MODULE}"
        )
