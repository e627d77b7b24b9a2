"""For `torch.hub.load`: `load_pretrained`, `create_model`, and each shipped name, with _ for its dot."""

from collections.abc import Callable as _Callable

from torch import nn as _nn

from gcu_zoo import create_model as create_model
from gcu_zoo import list_pretrained as _list_pretrained
from gcu_zoo import load_pretrained as load_pretrained
from gcu_zoo.zoo import catalogue as _catalogue
from gcu_zoo.zoo import loading as _loading
from gcu_zoo.zoo import model_card as _model_card

dependencies = ["torch", "torchvision", "timm", "safetensors", "numpy", "PIL", "yaml"]


def _entry_point(name: str) -> _Callable[..., _nn.Module]:
    def load(pretrained: bool = True, num_classes: int | None = None) -> _nn.Module:
        if pretrained:
            return load_pretrained(name, num_classes=num_classes)
        return _catalogue.untrained(name, num_classes)

    load.__doc__ = (
        f"{name}: {_model_card.summary(_loading.shipped_config(name)['metrics'])}.\n\n"
        "num_classes=0 gives pooled features, and another number a new head."
        " pretrained=False leaves it untrained."
    )
    return load


# torch.hub lists every callable whose name has no leading underscore.
globals().update({name.replace(".", "_"): _entry_point(name) for name in _list_pretrained()})
