"""Make a checkpoint's second run choose the activations that its first run chose.

That run happens in the backward pass, where the model's `forward` is not at work to tell calls apart.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import nn

from gcu_zoo.compat.torch_internals import recomputation_slot
from gcu_zoo.replace.locations import calling_method, frames

Context = Callable[[], AbstractContextManager[Any]]
_END = object()


class _State(threading.local):
    def __init__(self) -> None:
        self.replayed: dict[Hashable, Iterator[Any]] = {}


_state = _State()


def repeatable(key: Hashable, choose: Callable[[], int | None], context: Context = nullcontext) -> int | None:
    """`choose()`, or in a checkpoint's second run, the next of the first run's choices for this key.

    The second run is made within `context()`.
    """
    choice: Any = next(_state.replayed.get(key, iter(())), _END)
    if choice is _END:
        choice = choose()
    for frame in frames():
        if frame.f_code is _run_as.__code__:
            break
        if slot := recomputation_slot(frame):
            if not isinstance(replay := getattr(*slot), _Replay):
                setattr(*slot, replay := _Replay(replay, calling_method(frame)[0]))
            replay.choices[key].append(choice)
            replay.contexts[key] = context
    return choice


class _Replay:
    def __init__(self, function: Callable[..., Any], caller: nn.Module | None) -> None:
        self.function, self.caller = function, caller
        self.choices: dict[Hashable, list[int | None]] = defaultdict(list)
        self.contexts: dict[Hashable, Context] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _state.replayed
        _state.replayed = {key: iter(choices) for key, choices in self.choices.items()}
        try:
            with ExitStack() as stack:
                for context in self.contexts.values():
                    stack.enter_context(context())
                return _run_as(self.caller, self.function, args, kwargs)
        finally:
            _state.replayed = outer


def _run_as(self: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`calling_method` finds `self` here, as it found it in the method that made the checkpoint."""
    return function(*args, **kwargs)
