"""Record one forward pass as a graph of operations, and answer questions about where values go."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gcu_zoo.compat.torch_internals import CHILD_ACCESSORS, Convolution, version, view_base
from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, Function, PerCall, function_name
from gcu_zoo.replace.code_reading import Place
from gcu_zoo.replace.copies import tensors_in
from gcu_zoo.replace.rerouting import calling_module, frames, original_class

ACTIVATION = "activation"
_MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
_PRODUCTS = _MATRIX_PRODUCTS | {"mul", "imul", "div", "truediv", "addcmul", "lerp", "where", "grid_sample"}
_LAYERS = _MATRIX_PRODUCTS | {"linear", "multi_head_attention_forward", "lstm", "gru"}
_REGION_POOLS = {"roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"}
_CHANNELS_FIRST = {"batch_norm", "group_norm", "instance_norm"}
_CHANNELS_LAST = {"linear", "layer_norm", "rms_norm", "embedding"}


@dataclass(eq=False)
class Node:
    """A value that depends on the model's input. A view shares its base's node."""

    op: str
    parents: list["Node"] = field(default_factory=list, repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)
    norm: str | None = None  # This names the normalisation layer that computed the value, if one did.
    convolution: str | None = None  # This names the convolution that computed it, if one did.
    joins_map: bool = False  # If true, it is a spatial map that was computed from one.
    channel_stride: int | None = None  # This finds the channel axis in any view of the value.
    is_index: bool = False  # It holds integers or booleans, so it picks values and passes none on.
    per_region: bool = False  # Its first axis counts a detector's regions, which are its samples.
    is_learnt: bool = False  # Its operation took trainable weights.
    label: str = ""  # This names the activation that computed it, if one did.

    @property
    def pools_regions(self) -> bool:
        return self.op in _REGION_POOLS

    @property
    def is_layer(self) -> bool:
        return self.op in _LAYERS or self.op.startswith("conv")

    @property
    def is_product(self) -> bool:
        """A product of two values that both depend on the input, as in a gate or attention."""
        return self.op in _PRODUCTS and len(self.parents) > 1

    @property
    def is_attention(self) -> bool:
        return self.is_product and self.op in _MATRIX_PRODUCTS

    def upstream(self, stop: Callable[["Node"], bool] = lambda node: False) -> Iterator["Node"]:
        return self._walk("parents", stop)

    def downstream(self, stop: Callable[["Node"], bool] = lambda node: False) -> Iterator["Node"]:
        return self._walk("children", stop)

    def _walk(self, direction: str, stop: Callable[["Node"], bool]) -> Iterator["Node"]:
        """The nodes in reach, including those that stop the walk."""
        seen, pending = set(), list(getattr(self, direction))
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                yield node
                if not stop(node):
                    pending += getattr(node, direction)


@dataclass(eq=False)
class Event:
    """One call of something that is an activation by its form. Whether it is a site depends on the graph."""

    path: str
    behaviour: str
    stack: list[str]  # These modules were running at the time.
    node: Node
    spatial: bool
    function: Function | None  # It is set where a function was called, and not a module.
    runs: str  # This is the path of the module that ran, which differs from `path` inside a `PerCall`.
    reachable: bool
    overwritten: Node | None  # After an in-place call, this is what became of the input.
    watched: list[tuple[Tensor, int]]  # These are the input and the output, each with its version.
    shape: tuple[int, ...]
    axis: int | None  # The input's channels lie on this axis, counted from the end.
    time: int  # So many layers had finished by then.
    places: set[Place]  # The calls at these places in the model's code led to this one.
    has_separate_backward: bool  # `calling_module` tells this.

    @property
    def modified_later(self) -> bool:
        return any(version(tensor) != earlier for tensor, earlier in self.watched)

    @property
    def relies_on_in_place(self) -> bool:
        return self.overwritten is not None and bool(self.overwritten.children)


class Recorder(TorchFunctionMode):
    """Records the passes of a light copy, whose modules it changes for good."""

    def __init__(self, model: nn.Module, original: nn.Module, batch: int) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.visits = Counter[str]()
        self.finished: list[str] = []  # A module with weights is added each time that it returns.
        self.entered: dict[str, int] = {}  # For each module, so many had finished when it last began.
        self._original, self._batch = original, batch
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._stack: list[nn.Module] = []
        # It holds on to each tensor, so that its id isn't reused.
        self._values: dict[int, tuple[Tensor, int, Node]] = {}
        self._behaviours: dict[tuple[type, str], str | None] = {}
        self._paused = False
        self._choice: nn.Module | None = None  # This is the first module that the running activation called.
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._learnt: dict[int, Tensor] = {id(weight): weight for weight in trainable or model.parameters()}
        self._layers = []
        for path, module in model.named_modules():
            vars(module)["forward"] = partial(self._run_module, module, module.forward)
            if path and list(module.parameters(recurse=False)):
                self._layers.append(path)
                module.register_forward_hook(lambda module, *_: self.finished.append(self._paths[id(module)]))

    def layers_in(self, scope: str) -> list[str]:
        """The modules inside one that have weights of their own, apart from learnable activations."""
        inside = [path for path in self._layers if not scope or path.startswith(f"{scope}.")]
        activations = tuple({f"{event.path}." for event in self.events})
        return [
            path
            for path in inside
            if not f"{path}.".startswith(activations)
            and not recognise.is_named_activation(self._original.get_submodule(path))
        ]

    def run(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((args, kwargs)):
            self._assign(tensor, Node("input"))
        with self:
            output = model(*args, **kwargs)
        self._add("output", tensors_in(output))
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        op, inputs = function_name(func), tensors_in((args, kwargs))
        if op in recognise.FUNCTIONS and inputs:
            return self._run_function(
                func, inputs, args[1:], {k: v for k, v in kwargs.items() if k != "input"}
            )
        result = func(*args, **kwargs)
        written = [
            tensor for tensor in tensors_in(args[0] if op == "setitem" else result) if self._is_new(tensor)
        ]
        is_learnt = any(id(view_base(tensor)) in self._learnt for tensor in inputs)
        if is_learnt and not any(map(self._node, inputs)):  # Such as the weight that weight norm computes.
            self._learnt |= {id(base): base for base in map(view_base, written)}
        if written and (node := self._add(op, inputs)):
            node.is_learnt = is_learnt
            if self._stack and recognise.is_norm(self._stack[-1]):
                node.norm = self._paths[id(self._stack[-1])]
            elif self._stack and isinstance(self._stack[-1], Convolution):
                node.convolution = self._paths[id(self._stack[-1])]
            node.is_index = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in written)
            maps = [
                tensor
                for tensor in inputs
                if (known := self._node(tensor)) and self._is_spatial(tensor, known)
            ]
            node.joins_map = bool(maps) and any(self._is_spatial(tensor, node) for tensor in written)
            node.channel_stride = self._channel_stride(op, inputs, written[0])
            for tensor in written:
                self._assign(tensor, node)
        return result

    def _run_function(self, func: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        owner, is_separate = calling_module(inspect.currentframe())
        function = Function(func, *args, **kwargs)
        reachable = owner is self._stack[-1] and len(inputs) == 1 and _may_adopt(self._stack[-1])
        holder = self._paths.get(id(owner), self._paths[id(self._stack[-1])])
        path = f"{holder}.{FUNCTION_PREFIX}{function_name(func)}".lstrip(".")
        behaviour = recognise.FUNCTIONS[function_name(func)]
        with self._pause():
            return self._run_activation(
                function, function, inputs[0], path, behaviour, reachable, is_separate
            )

    def _run_module(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            self._choice = module if self._choice is None else self._choice
            return forward(*args, **kwargs)
        path = self._paths[id(module)]
        self.visits[path] += 1
        self.entered[path] = len(self.finished)
        takes_one = len(args) == 1 and (not kwargs or isinstance(module, PerCall))
        if path and takes_one and isinstance(args[0], Tensor):
            with self._pause():
                if behaviour := self._behaviour(module, args[0]):
                    return self._run_activation(module, partial(forward, **kwargs), args[0], path, behaviour)
        self._stack.append(module)
        try:
            return forward(*args, **kwargs)
        finally:
            self._stack.pop()

    def _behaviour(self, module: nn.Module, x: Tensor) -> str | None:
        if recognise.is_known_activation(module):
            return recognise.behaviour(module, x.shape)
        if not recognise.may_be_activation(module) or not (node := self._node(x)):
            return None
        if not node.is_layer and not any(earlier.is_layer for earlier in node.upstream()):
            return None  # A custom function of the raw input is preprocessing.
        if (key := (type(module), repr(module))) not in self._behaviours:
            self._behaviours[key] = recognise.behaviour(
                self._original.get_submodule(self._paths[id(module)]), x.shape
            )
        return self._behaviours[key]

    def _run_activation(
        self,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        x: Tensor,
        path: str,
        behaviour: str,
        reachable: bool = True,
        has_separate_backward: bool = False,
    ) -> Tensor:
        earlier, source, axis = version(x), self._node(x), self._channel_axis(x)
        function = module if isinstance(module, Function) and id(module) not in self._paths else None
        self._choice = None
        y = forward(x).clone()  # The copy tells later uses of the result from those of the input.
        runs = path
        if isinstance(module, PerCall) and self._choice is not None:
            module, runs = self._choice, self._paths[id(self._choice)]
            behaviour = self._behaviour(module, x) or behaviour
        node, overwritten = self._add(ACTIVATION, [x]) or Node(ACTIVATION), None
        node.label = recognise.activation_label(module)
        if source:
            node.channel_stride = y.stride(axis) if axis and y.shape == x.shape else None
            self._assign(y, node)
            if version(x) != earlier:
                overwritten = self._add("overwrite", [y])
                if overwritten:
                    overwritten.channel_stride = source.channel_stride
                self._assign(x, overwritten or node)
        spatial = self._is_spatial(x, source) or bool(
            source and source.op.startswith("conv") and x.shape[2:].numel() > 1
        )
        self.events.append(
            Event(
                path=path,
                behaviour=behaviour,
                stack=[self._paths[id(running)] for running in self._stack],
                node=node,
                spatial=spatial,
                function=function,
                runs=runs,
                reachable=reachable,
                overwritten=overwritten,
                watched=[(x, version(x)), (y, version(y))],
                shape=tuple(x.shape),
                axis=axis,
                time=len(self.finished),
                places=set(_places()),
                has_separate_backward=has_separate_backward,
            )
        )
        return y

    def _channel_stride(self, op: str, inputs: list[Tensor], output: Tensor) -> int | None:
        """A layer with weights decides which axis has the channels, and other operations keep it."""
        if op in _CHANNELS_FIRST or op.startswith("conv"):
            return output.stride(1) if output.ndim > 1 and output.shape[1] > 1 else None
        has_weights = any(isinstance(view_base(tensor), nn.Parameter) for tensor in inputs[-1:])
        if op in _CHANNELS_LAST or (op in _MATRIX_PRODUCTS and has_weights):
            return output.stride(-1) if output.ndim and output.shape[-1] > 1 else None
        for tensor in inputs if op not in _MATRIX_PRODUCTS else []:
            axis = self._channel_axis(tensor)
            if axis and tensor.ndim == output.ndim and tensor.shape[axis] == output.shape[axis]:
                return output.stride(axis)
        return None

    def _channel_axis(self, tensor: Tensor) -> int | None:
        stride = node.channel_stride if (node := self._node(tensor)) else None
        axes = range(-tensor.ndim, 0) if stride else []
        return next((axis for axis in axes if tensor.stride(axis) == stride and tensor.shape[axis] > 1), None)

    def _is_spatial(self, tensor: Tensor, node: Node | None) -> bool:
        """Whether a sample has more than one axis: channels and positions, in any layout."""
        if node and node.per_region:  # A region's box for each class has two axes, and is no map.
            return tensor.ndim > 3 and tensor.shape[2:].numel() > 1
        axes = [size for size in tensor.shape if size > 1]
        return len(axes) - (self._batch in axes) > 1

    def _node(self, tensor: Tensor) -> Node | None:
        known = self._values.get(id(view_base(tensor)))
        return known[2] if known else None

    def _is_new(self, tensor: Tensor) -> bool:
        known = self._values.get(id(view_base(tensor)))
        return not known or known[1] != version(tensor)

    def _assign(self, tensor: Tensor, node: Node) -> None:
        self._values[id(view_base(tensor))] = (view_base(tensor), version(tensor), node)

    def _add(self, op: str, inputs: list[Tensor]) -> Node | None:
        node = Node(op, [parent for tensor in inputs if (parent := self._node(tensor))])
        node.per_region = node.pools_regions or any(parent.per_region for parent in node.parents)
        for parent in node.parents:
            parent.children.append(node)
        return node if node.parents else None

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


def _places() -> Iterator[Place]:
    for frame in takewhile(lambda frame: frame.f_code is not Recorder.run.__code__, frames()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "gcu_zoo.replace.")):
            line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            yield frame.f_code, line, column


def _may_adopt(owner: nn.Module) -> bool:
    """Whether a module can be given another child, which it must not run by looping over its children."""
    names = getattr(getattr(original_class(owner).forward, "__code__", None), "co_names", ())
    containers = (Function, nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return not isinstance(owner, containers) and not CHILD_ACCESSORS & {*names}
