"""The package that the previous release's pickled models name. Only unpickling imports it."""

import sys
from importlib import import_module

for _name in "adapters", "rerouting", "routes", "transformers_models":
    sys.modules[f"{__name__}.{_name}"] = import_module("gcu_zoo.replace.old_models")
