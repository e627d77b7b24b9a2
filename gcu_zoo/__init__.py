"""The Growing Cosine Unit, GCU(z) = z·cos z: activations, networks that use them, and training."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcu_zoo.activations import *  # noqa: F403

__version__ = version("gcu-zoo")

# Names load on first use, so that `gcu-zoo --help` waits for neither torch nor Lightning.
_EXPORTS = {
    "errors": "InputError",
    "activations": "GCU gcu create_activation list_activations register_activation"
    " Cubic cubic SQU squ NCU ncu SSU ssu DSU dsu ASU asu relu leaky_relu swish silu mish sigmoid tanh gelu",
    "models": "Site create_model list_models register_model replace_activations",
    "zoo": "list_pretrained load_pretrained",
    "training.classifier": "Classifier",
    "training.datamodule": "ImageData",
    "training.gradient_rms": "GradientRMS",
    "training.feature_maps": "FeatureMaps",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
