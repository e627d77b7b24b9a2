"""The module that the first release's pickled models name. Only unpickling imports it."""

from gcu_zoo.replace.old_models import Function, InPlaceSafe, PerCall, _rerouted_forward

__all__ = ["Function", "InPlaceSafe", "PerCall", "_rerouted_forward"]
