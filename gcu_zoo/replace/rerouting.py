"""Send a module's calls of `F.relu` to its child `functional_relu`, and so for other functions.

The module gets a subclass of its class, with the same name, whose methods run the original ones under a
`TorchFunctionMode`. Wrapping the instance's methods is not enough: `torch.fx` takes `forward` from the
class, and a DataParallel replica would inherit methods that are bound to the original.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from gcu_zoo.compat.torch_internals import child_table, is_compiler_loaded, is_watched
from gcu_zoo.errors import InputError
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, Function, PerCall, function_name
from gcu_zoo.replace.routes import OWN_MODULE, Chooser, Routes

# A module that calls functions keeps their routes here, by child.
_FUNCTION_ROUTES = "_gcu_zoo_function_routes"
_ORIGIN = "_gcu_zoo_origin"  # A subclass keeps the original class here, with the wrapped methods.
_FUNCTIONAL, _OVERRIDES = vars(nn.functional), vars(torch.overrides)  # A call passes through these modules.


def function_routes(owner: nn.Module, child: str) -> Chooser | None:
    """None where all the calls go to the child."""
    return vars(owner).get(_FUNCTION_ROUTES, {}).get(child)


def reroute(owner: nn.Module, child: str, routes: Chooser | None, methods: Iterable[str] = ()) -> None:
    """Make `forward`, and those of `methods` that the module has, send one function's calls to `child`."""
    if isinstance(owner, fx.GraphModule):
        warnings.warn(
            "copying, pickling or recompiling a torch.fx graph brings its old activation functions back."
            " Replace the activations before you trace the model.",
            stacklevel=1,
        )
    vars(owner)[_FUNCTION_ROUTES] = {**vars(owner).get(_FUNCTION_ROUTES, {}), child: routes}
    base, wrapped = vars(type(owner)).get(_ORIGIN, (type(owner), ()))
    own = (name for name in methods if inspect.isfunction(inspect.getattr_static(base, name, None)))
    names = tuple(sorted({"forward", *wrapped, *(name for name in own if not name.startswith("__"))}))
    owner.__class__ = subclass(base, names)
    for name in vars(owner).keys() & names:  # These hide the class's methods.
        if getattr(method := vars(owner)[name], "func", None) is not run_rerouted:
            vars(owner)[name] = partial(run_rerouted, owner, method)


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(_ORIGIN, (type(module),))[0]


def frames() -> Iterator[FrameType]:
    """The frames that lead to the caller's, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def calling_module(frame: FrameType | None) -> tuple[nn.Module | None, bool]:
    """The module whose own code leads to a frame, and whether that code's backward pass is separate.

    It is separate for a plain function that a checkpoint runs again, and inside an `autograd.Function`.
    """
    is_separate = False
    while frame := frame and frame.f_back:
        if frame.f_globals is _FUNCTIONAL or frame.f_globals is _OVERRIDES:  # Asking a frame's code is slow.
            continue
        first = frame.f_code.co_varnames[:1]
        if first == ("self",) and isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module, is_separate
        is_separate |= first == ("ctx",) or frame.f_globals.get("__name__") == "torch.utils.checkpoint"
    return None, is_separate


def separate_backward_error(name: str) -> InputError:
    return InputError(
        f"{name} is called in a function that a checkpoint runs, or in an autograd.Function, whose backward"
        f" pass would keep the old activation. Checkpoint a method instead. Or: {OWN_MODULE}"
    )


def new_instance(base: type, methods: tuple[str, ...]) -> nn.Module:
    """Pickles name this function, because they can't name the subclass."""
    return object.__new__(subclass(base, methods))


@cache
def subclass(base: Any, methods: tuple[str, ...]) -> type[nn.Module]:
    def wrapped(name: str) -> Callable[..., Any]:
        @wraps(getattr(base, name))
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            original = partial(getattr(base, name), module)
            return _run_eagerly(module, original, name == "forward", args, kwargs)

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


def run_rerouted(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a method that is stored on the instance."""
    return _run_eagerly(module, method, True, args, kwargs)


def _run_eagerly(*arguments: Any) -> Any:
    """`calling_module` needs real Python frames, so torch.compile has to leave this module alone."""
    if not _uncompiled_run and is_compiler_loaded():
        _uncompiled_run.append(torch.compiler.disable(_run))
    return (_uncompiled_run[0] if _uncompiled_run else _run)(*arguments)


_uncompiled_run: list[Callable[..., Any]] = []  # It is filled on first need, because that loads the compiler.


def _run(self: nn.Module, method: Callable[..., Any], is_forward: bool, args: Any, kwargs: Any) -> Any:
    """`calling_module` finds `self` here, whatever the method itself calls its module."""
    mode, passes = _Reroute(self), []
    for routes in mode.routes.values() if is_forward else ():
        if isinstance(routes, Routes) and routes.is_entered_by_forward:
            routes.enter(self, args)
            passes.append(routes)
    for value in (*args, *kwargs.values()):
        if isinstance(value, fx.Proxy):
            method = mode.also_for_methods(value.tracer)(method)
            break
    with mode:
        output = method(*args, **kwargs)
    for routes in passes:
        routes.leave(self, args, output)
    return output


class _State(threading.local):
    is_declined = False  # It is true once an inner mode has let the current call keep its function.


_state = _State()


@lru_cache(maxsize=1024)
def _child_for(function: Any) -> str:
    return FUNCTION_PREFIX + function_name(function)


class _Reroute(TorchFunctionMode):
    def __init__(self, owner: nn.Module) -> None:
        self.owner, self.children, self.has_gradients = owner, child_table(owner), torch.is_grad_enabled()
        self.routes: dict[str, Chooser | None] = vars(owner).get(_FUNCTION_ROUTES, {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := _child_for(func)) not in self.children:
            return func(*args, **kwargs)
        return self._dispatch(name, args, kwargs, partial(func, *args, **kwargs))

    @contextmanager
    def also_for_methods(self, tracer: Any) -> Iterator[None]:
        """torch.fx records `x.relu()` without asking the mode."""
        create_proxy = tracer.create_proxy

        def dispatching(kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
            unchanged = partial(create_proxy, kind, target, args, kwargs, *more, **options)
            if kind == "call_method" and (name := FUNCTION_PREFIX + target.strip("_")) in self.children:
                return self._dispatch(name, args, kwargs, unchanged)
            return unchanged()

        tracer.create_proxy = dispatching
        try:
            yield
        finally:
            tracer.create_proxy = create_proxy

    def _dispatch(self, name: str, args: Any, kwargs: Any, unchanged: Callable[[], Any]) -> Any:
        caller, has_separate_backward = calling_module(sys._getframe(1))
        if caller is not self.owner or _state.is_declined:
            return unchanged()
        child: Any = self.children[name]
        routes, x = self.routes.get(name), args[0] if args else kwargs["input"]
        if (index := routes.choose(x) if routes else 0) is None:
            _state.is_declined = True
            try:
                return unchanged()
            finally:
                _state.is_declined = False
        chosen = child.activation_at(index) if routes and isinstance(child, PerCall) else child
        if has_separate_backward and self.has_gradients and not isinstance(chosen, Function):
            raise separate_backward_error(name)
        # Passing through a PerCall shows in the time of a small network's step, and only a watcher needs it.
        return child(x, index=index) if chosen is not child and is_watched(child) else chosen(x)
