"""Send a module's traced calls of `F.relu` to its child `functional_relu`, and so for other functions.

The module gets a subclass of its class, with the same name, whose methods run the original ones under a
`TorchFunctionMode`. Wrapping the instance's methods is not enough: `torch.fx` takes `forward` from the
class, and a DataParallel replica would inherit methods that are bound to the original.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from gcu_zoo.compat.torch_internals import child_table, is_compiler_loaded, tree_leaves
from gcu_zoo.errors import InputError
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, PerCall, function_name
from gcu_zoo.replace.locations import calling_method
from gcu_zoo.replace.recomputation import repeatable
from gcu_zoo.replace.routes import Routes, passes

_FUNCTION_ROUTES = "_gcu_zoo_function_routes"  # on a module that calls functions: their routes, by child
_COVERED = "_gcu_zoo_covered_routes"  # the routes that its methods begin passes for, and if it is their scope
_ORIGIN = "_gcu_zoo_origin"  # on a subclass: the original class, and the wrapped methods


def function_routes(owner: nn.Module, child: str) -> Routes | None:
    return vars(owner).get(_FUNCTION_ROUTES, {}).get(child)


def set_function_routes(owner: nn.Module, child: str, routes: Routes) -> None:
    if isinstance(owner, fx.GraphModule):
        warnings.warn(
            "copying, pickling or recompiling a torch.fx graph brings its old activation functions back."
            " Replace the activations before you trace the model.",
            stacklevel=1,
        )
    vars(owner)[_FUNCTION_ROUTES] = {**vars(owner).get(_FUNCTION_ROUTES, {}), child: routes}


def cover(
    module: nn.Module, methods: Iterable[str], routes: Routes, is_scope: bool, outdated: Routes | None
) -> None:
    """Make `forward`, and those of `methods` that the module has, follow these routes while they run."""
    covered = {**vars(module).get(_COVERED, {}), routes: is_scope}
    covered.pop(outdated, None)
    vars(module)[_COVERED] = covered
    base, wrapped = vars(type(module)).get(_ORIGIN, (type(module), ()))
    own = (name for name in methods if inspect.isfunction(inspect.getattr_static(base, name, None)))
    names = tuple(sorted({"forward", *wrapped, *(name for name in own if not name.startswith("__"))}))
    module.__class__ = _subclass(base, names)
    for name in vars(module).keys() & names:  # These hide the class's methods.
        if getattr(method := vars(module)[name], "func", None) is not run_rerouted:
            vars(module)[name] = partial(run_rerouted, module, method)


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(_ORIGIN, (type(module),))[0]


def run_rerouted(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run_eagerly(module, method, True, args, kwargs)


def new_instance(base: type, methods: tuple[str, ...]) -> nn.Module:
    """Pickles name this function, because they can't name the subclass."""
    return object.__new__(_subclass(base, methods))


@cache
def _subclass(base: Any, methods: tuple[str, ...]) -> type[nn.Module]:
    def wrapped(name: str) -> Callable[..., Any]:
        @wraps(getattr(base, name))
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _run_eagerly(module, partial(getattr(base, name), module), name == "forward", args, kwargs)

        return method

    def reduce(module: nn.Module, protocol: int) -> Any:
        """As the base class would be pickled or copied, but made by `new_instance`."""
        create, arguments, *state = base.__reduce_ex__(module, max(protocol, 2))
        return (
            (new_instance, (base, methods), *state)
            if arguments == (type(module),)
            else (create, arguments, *state)
        )

    def refuse_scripting(module: nn.Module) -> None:
        raise InputError(
            f"TorchScript would compile {base.__name__} with its old activations. Use torch.export or"
            " torch.jit.trace, or give each activation call a module of its own."
        )

    namespace: dict[str, Any] = {name: wrapped(name) for name in methods}
    namespace |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {
        _ORIGIN: (base, methods),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": refuse_scripting,
    }
    return type(base.__name__, (base,), namespace)


def _run_eagerly(*arguments: Any) -> Any:
    """Finding a call's location takes real Python frames, so torch.compile has to leave this module alone."""
    return (torch.compiler.disable(_run) if is_compiler_loaded() else _run)(*arguments)


def _run(module: nn.Module, method: Callable[..., Any], is_forward: bool, args: Any, kwargs: Any) -> Any:
    covered = [
        (routes, is_scope and is_forward) for routes, is_scope in vars(module).get(_COVERED, {}).items()
    ]
    with passes(covered, inspect.currentframe()), ExitStack() as stack:
        if any(name.startswith(FUNCTION_PREFIX) for name in child_table(module)):
            mode = stack.enter_context(_Reroute(module))
            if proxy := [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, fx.Proxy)]:
                stack.enter_context(mode.also_for_methods(proxy[0].tracer))
        return method(*args, **kwargs)


class _State(threading.local):
    is_declined = False  # whether an inner mode has let the current call keep its function


_state = _State()


class _Reroute(TorchFunctionMode):
    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return self._dispatch(function_name(func), args, kwargs, partial(func, *args, **kwargs))

    @contextmanager
    def also_for_methods(self, tracer: Any) -> Iterator[None]:
        """torch.fx records `x.relu()` without asking the mode."""
        create_proxy = tracer.create_proxy

        def dispatching(kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
            unchanged = partial(create_proxy, kind, target, args, kwargs, *more, **options)
            return (
                self._dispatch(target.strip("_"), args, kwargs, unchanged)
                if kind == "call_method"
                else unchanged()
            )

        tracer.create_proxy = dispatching
        try:
            yield
        finally:
            tracer.create_proxy = create_proxy

    def _dispatch(self, function: str, args: Any, kwargs: Any, unchanged: Callable[[], Any]) -> Any:
        child = child_table(self.owner).get(name := FUNCTION_PREFIX + function)
        if child is None or _state.is_declined or calling_method()[0] is not self.owner:
            return unchanged()
        # A model pickled with format 1 has no routes, and all its calls go to the child.
        routes = function_routes(self.owner, name)
        choose = routes.next_target if routes else lambda: 0
        target = repeatable((self.owner, name), choose, partial(_Reroute, self.owner))
        if target is not None:
            x = args[0] if args else kwargs["input"]
            return child.run(target, x) if routes and isinstance(child, PerCall) else child(x)
        _state.is_declined = True
        try:
            return unchanged()
        finally:
            _state.is_declined = False
