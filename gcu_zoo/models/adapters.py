"""The names by which models pickled with format 1 refer to parts of `gcu_zoo.replace`."""

from gcu_zoo.replace.adapters import Function, InPlaceSafe, PerCall
from gcu_zoo.replace.rerouting import run_rerouted as _rerouted_forward

__all__ = ["Function", "InPlaceSafe", "PerCall", "_rerouted_forward"]
