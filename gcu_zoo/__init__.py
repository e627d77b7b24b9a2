"""The Growing Cosine Unit, GCU(z) = z·cos z: activations, networks that use them, and training."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

try:
    __version__ = version("gcu-zoo")
except PackageNotFoundError:  # torch.hub imports a checkout without installing it.
    __version__ = "0+unknown"

if TYPE_CHECKING:
    from gcu_zoo.activations import *  # noqa: F403
    from gcu_zoo.comparing.compare import compare as compare
    from gcu_zoo.convert.conversion import Conversion as Conversion
    from gcu_zoo.data.registry import register_dataset as register_dataset
    from gcu_zoo.errors import InputError as InputError
    from gcu_zoo.models import list_models as list_models
    from gcu_zoo.models import register_model as register_model
    from gcu_zoo.replace import *  # noqa: F403
    from gcu_zoo.replace.equal_start import calibrate_init as calibrate_init
    from gcu_zoo.report.writing import Report as Report
    from gcu_zoo.report.writing import load_report as load_report
    from gcu_zoo.training.callbacks.feature_maps import FeatureMaps as FeatureMaps
    from gcu_zoo.training.callbacks.gradient_rms import GradientRMS as GradientRMS
    from gcu_zoo.training.classifier import Classifier as Classifier
    from gcu_zoo.training.convert_activations import convert_activations as convert_activations
    from gcu_zoo.training.datamodule import ImageData as ImageData
    from gcu_zoo.training.fit import fit as fit
    from gcu_zoo.zoo import list_pretrained as list_pretrained
    from gcu_zoo.zoo import load_pretrained as load_pretrained
    from gcu_zoo.zoo import publish as publish
    from gcu_zoo.zoo.creating import create_model as create_model
    from gcu_zoo.zoo.timm_registry import register_with_timm as register_with_timm
else:
    # Names load on first use, so that `gcu-zoo --help` waits for neither torch nor Lightning. Type checkers
    # see the imports above in place of this, so they know each name's type and catch a misspelt one.
    _EXPORTS = {
        "errors": "InputError",
        "activations": "GCU gcu create_activation list_activations register_activation Cubic cubic SQU squ"
        " NCU ncu SSU ssu DSU dsu ASU asu relu leaky_relu swish silu mish sigmoid tanh gelu"
        " LearnableGCU learnable_gcu Sin sin Snake snake prelu elu selu softplus hardswish",
        "replace": "Site find_sites replace_activations",
        "replace.equal_start": "calibrate_init",
        "models": "list_models register_model",
        "zoo": "list_pretrained load_pretrained publish",
        "zoo.creating": "create_model",
        "zoo.timm_registry": "register_with_timm",
        "training.classifier": "Classifier",
        "training.datamodule": "ImageData",
        "training.callbacks.gradient_rms": "GradientRMS",
        "training.callbacks.feature_maps": "FeatureMaps",
        "training.fit": "fit",
        "training.convert_activations": "convert_activations",
        "convert.conversion": "Conversion",
        "data.registry": "register_dataset",
        "comparing.compare": "compare",
        "report.writing": "Report load_report",
    }
    _MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
